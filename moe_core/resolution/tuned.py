"""Letting a tuning file overrule AUTO's order of preference."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from moe_core.config.hardware import describe_hardware
from moe_core.config.tuning import TuningFile

from .discovery import all_units
from .report import MoEResolutionReport
from .resolve import Unit, resolve, winner_of


def follow_tuning(
    report: MoEResolutionReport,
    tuning: TuningFile,
    device: torch.device,
    failed_probes: Mapping[Unit, str],
) -> MoEResolutionReport:
    problem, deployment = report.problem, report.deployment
    entry, sentence = tuning.lookup(problem, deployment, describe_hardware(device))
    if entry is None:
        return _noting(report, sentence)
    if report.selected_by == "auto" and entry.unit in (unit.__name__ for unit in all_units()):
        tuned = resolve(problem, deployment, entry.unit, failed_probes=failed_probes)
        if tuned.unit_class is not None:
            others = tuple(r for r in report.rejected if r.name != entry.unit)
            eligible = tuple(dict.fromkeys(tuned.eligible + report.eligible))
            report = replace(
                tuned,
                requested=report.requested,
                selected_by="tuned",
                eligible=eligible,
                rejected=others,
            )
    if report.winner != entry.unit:
        return _noting(report, f"the tuning file is not followed: it is for {entry.unit}")
    offered = {"", *winner_of(report).tuning_choices(problem, deployment)}
    if stale := sorted({choice for _, choice in entry.choices} - offered):
        return _noting(
            report, f"the tuning file has {stale[0]}, which {entry.unit} no longer offers"
        )
    return _noting(replace(report, tuning=entry.choices), sentence)


def _noting(report: MoEResolutionReport, note: str) -> MoEResolutionReport:
    return replace(report, notes=(*report.notes, note))
