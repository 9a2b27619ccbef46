"""Which unit and strategy a layer would get on a device. Nothing is built."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from moe_contracts import MoEDeployment, MoEEnvironment, MoEProblem, MoESchedulerKind
from moe_core.comm.base import LocalCommunication
from moe_core.config import ModelConfig
from moe_core.config.hardware import describe_hardware
from moe_core.config.tuning import TuningFile

from .discovery import all_units, reference_unit
from .environment import detect_environment
from .report import CommunicationReport, MoEResolutionError, MoEResolutionReport
from .resolve import Unit, check_backend_name, resolve, winner_of
from .strategy import Strategy, choose_strategy, find_strategy


@dataclass(frozen=True, kw_only=True)
class SimulatedConfig(ModelConfig):
    """For a machine that is not here, such as one with a test double of a provider."""

    environment: MoEEnvironment


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """What the layer's author asked for, checked. It outlives a move to another device."""

    problem: MoEProblem
    config: ModelConfig
    span: range  # this rank's part of the expert width
    layer_idx: int = 0
    pinned: str | Unit | None = None  # in place of the config's `moe_backend`
    communication_method: str | None = None
    reduce_results: bool = False
    tuning: TuningFile | None = None  # read once, since the file may be gone by the next move

    def __post_init__(self) -> None:
        if self.tuning is None and self.config.tuning_file is not None:
            object.__setattr__(self, "tuning", TuningFile.load(self.config.tuning_file))


def plan(
    spec: LayerSpec, num_local_slots: int, device: torch.device, failed_probes: Mapping[Unit, str]
) -> tuple[Strategy, MoEResolutionReport]:
    """The report may have no winner."""
    report = _choose_unit(spec, _deployment(spec, num_local_slots, device), device, failed_probes)
    return plan_strategy(spec, report, {})


def plan_strategy(
    spec: LayerSpec, report: MoEResolutionReport, failed: Mapping[Strategy, str]
) -> tuple[Strategy, MoEResolutionReport]:
    """The strategy for the report's unit, and the report with that choice."""
    strategy: Strategy | None = LocalCommunication
    if spec.communication_method is not None:
        find_strategy(spec.communication_method)  # a wrong name is an error wherever it is given
    if report.unit_class and report.unit_class.scheduler_kind is MoESchedulerKind.FUSED_COMM:
        choice = CommunicationReport(strategy="FUSED", detail="the unit does its own exchange")
    elif report.deployment.env.device_type == "meta":
        choice = CommunicationReport(strategy="LOCAL", detail="on the meta device")
    else:
        strategy, choice = choose_strategy(
            report.problem,
            report.deployment,
            spec.communication_method,
            low_precision=spec.config.use_low_precision_moe_combine,
            has_adapters=spec.config.lora is not None,
            reduce_results=spec.reduce_results,
            failed=failed,
        )
    report = replace(report, communication=choice)
    if strategy is None:
        raise MoEResolutionError(choice.detail, report)
    return strategy, report


def _deployment(spec: LayerSpec, num_local_slots: int, device: torch.device) -> MoEDeployment:
    config, mapping = spec.config, spec.config.mapping
    wants_strategy = spec.communication_method or config.use_low_precision_moe_combine
    wants_strategy = wants_strategy or config.lora is not None
    may_cache = config.expert_memory is not None  # which moves experts between slots, as EPLB does
    return MoEDeployment(
        env=config.environment
        if isinstance(config, SimulatedConfig)
        else detect_environment(device),
        num_local_slots=num_local_slots,
        local_intermediate_size=len(spec.span),
        ep_size=mapping.moe_ep_size,
        tp_size=mapping.moe_tp_size,
        use_dp=mapping.dp_size > 1,
        eplb_enabled=config.moe_load_balancer is not None or may_cache,
        external_comm_required=may_cache or (bool(wants_strategy) and mapping.tp_size > 1),
        max_num_tokens=config.moe_max_num_tokens or MoEDeployment.max_num_tokens * mapping.dp_size,
    )


def _choose_unit(
    spec: LayerSpec,
    deployment: MoEDeployment,
    device: torch.device,
    failed_probes: Mapping[Unit, str],
) -> MoEResolutionReport:
    requested = spec.pinned or spec.config.moe_backend
    if device.type == "meta":
        check_backend_name(requested)  # a wrong name need not wait for a real device
        note = "on the meta device; a unit is chosen when the layer gets a real one"
        return replace(resolve(spec.problem, deployment, reference_unit()), notes=(note,))
    report = resolve(
        spec.problem,
        deployment,
        requested,
        allow_degradation=spec.config.allow_backend_degradation,
        failed_probes=failed_probes,
    )
    if spec.tuning is None or report.unit_class is None:
        return report
    return _follow_tuning(report, spec.tuning, device, failed_probes)


def _follow_tuning(
    report: MoEResolutionReport,
    tuning: TuningFile,
    device: torch.device,
    failed_probes: Mapping[Unit, str],
) -> MoEResolutionReport:
    """Lets a tuning file overrule AUTO's order of preference."""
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
