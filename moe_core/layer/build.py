"""Building a layer's working parts in one step: resolve, agree, construct, probe."""

import logging
from dataclasses import replace

import torch

from moe_contracts import MoEEplbBinding, MoEImplBase, MoESchedulerKind, MoEUnitSetup
from moe_contracts.unit import build_unit
from moe_core.comm import Communication, CommunicationSetup
from moe_core.comm.probe import note_probed, probe_strategy, was_probed
from moe_core.comm.ranks import Ranks
from moe_core.comm.wire import LayerCommunicationSetup
from moe_core.resolution import MoEResolutionReport
from moe_core.resolution.plan import LayerSpec, plan, plan_strategy
from moe_core.resolution.resolve import Unit, winner_of
from moe_core.resolution.strategy import Strategy
from moe_core.runtime.pipeline import Pipeline
from moe_core.store.slots import SlotTable
from moe_core.tensors import as_current, without_autocast

from .caching import within_budget
from .probe import PROBED_DEVICE_TYPE, probe, probe_borrowed
from .row_kernels import choose_row_ops

_log = logging.getLogger(__name__)


def build(
    spec: LayerSpec, ranks: Ranks, slots: SlotTable, device: torch.device, shared: bool = False
) -> tuple[Pipeline, MoEResolutionReport, MoEImplBase | None]:
    """A collective: all ranks get the same, or all raise. Borrowed weights need no unit."""
    ranks.use_device(device)
    should_probe = device.type == PROBED_DEVICE_TYPE and spec.config.probe_backends
    failed_probes: dict[Unit, str] = {}
    while True:
        unit = fault = None  # a refused unit's storage is freed before the next is allocated
        with ranks.all_or_none("choosing a unit") as same:
            strategy, report = plan(spec, slots.num_local_slots, device, failed_probes)
            unit_class = winner_of(report)
            setup = unit_setup(spec.layer_idx, report, ranks, slots.slot_start, device)
            same |= {"device": device.type, "dtype": str(spec.problem.dtype)}
            same |= {"unit": report.winner, "strategy": strategy.name, "tuning": report.tuning}
            same |= {"moe_max_num_tokens": setup.deployment.max_num_tokens}
        with as_current(device), without_autocast(device):
            with ranks.all_or_none("building the unit"):
                if not spec.problem.borrowed_weights:
                    own = within_budget(unit_class, setup, spec.config)
                    unit = build_unit(unit_class, own, shared_memory=shared)
            if not should_probe:
                break
            with ranks.all_or_none("probing the unit"):
                fault = probe(unit) if unit else probe_borrowed(unit_class, spec.problem, device)
        if not (fault := _first_fault(ranks, "probing the unit", fault)):
            break
        failed_probes[unit_class] = fault
    if report.selected_by == "degraded" or failed_probes:
        _log.warning("layer %d: %s", spec.layer_idx, report.describe())
    with as_current(device), without_autocast(device):
        with ranks.all_or_none("choosing the steps round the unit"):
            ops = choose_row_ops(unit_class, setup, should_probe)
        comm_setup = LayerCommunicationSetup(
            problem=spec.problem,
            deployment=setup.deployment,
            mapping=spec.config.mapping,
            group=ranks.group,
            low_precision_combine=spec.config.use_low_precision_moe_combine,
            device=device,
            row_ops=ops,
        )
        comm, report = _build_strategy(spec, report, comm_setup, ranks)
    is_cached = unit is not None and unit.setup is not setup
    pipeline = Pipeline(unit_class, setup, slots, comm, ranks, ops, spec.reduce_results, is_cached)
    return pipeline, report, unit


def _build_strategy(
    spec: LayerSpec, report: MoEResolutionReport, setup: CommunicationSetup, ranks: Ranks
) -> tuple[Communication, MoEResolutionReport]:
    """The first that every rank can build, and whose provider passes the probe."""
    failed: dict[Strategy, str] = {}
    while True:
        with ranks.all_or_none("choosing a strategy") as same:
            strategy, report = plan_strategy(spec, report, failed)
            same["strategy"] = strategy.name
        fault = None
        try:
            comm = strategy(setup)
            vars(comm).setdefault("setup", setup)  # its __init__ need not have called ours
        except Exception as error:
            fault = f"building it raised {type(error).__name__}: {error}"
        fault = _first_fault(ranks, "building the strategy", fault)
        # On the CPU, the conformance kit has run the real thing.
        needs_probe = strategy.providers and setup.deployment.env.device_type == PROBED_DEVICE_TYPE
        if not fault and needs_probe and spec.config.probe_backends and not was_probed(comm):
            with ranks.all_or_none("probing the strategy"):
                fault = probe_strategy(comm)
            if not (fault := _first_fault(ranks, "probing the strategy", fault)):
                note_probed(comm)
        if not fault:
            return comm, report
        failed[strategy] = fault


def unit_setup(
    layer_idx: int, report: MoEResolutionReport, ranks: Ranks, first_slot: int, device: torch.device
) -> MoEUnitSetup:
    unit, deployment = winner_of(report), report.deployment
    if (most := unit.input_requirement.max_num_tokens) is not None:
        deployment = replace(deployment, max_num_tokens=min(most, deployment.max_num_tokens))
    return MoEUnitSetup(
        problem=report.problem,
        deployment=deployment,
        device=device,
        binding=MoEEplbBinding(
            layer_idx=layer_idx,
            num_experts=report.problem.num_experts,
            num_slots=deployment.num_slots,
            slot_start=first_slot,
            slot_end=first_slot + deployment.num_local_slots,
        ),
        activation_format=report.activation_format,
        group=ranks.group if unit.scheduler_kind is MoESchedulerKind.FUSED_COMM else None,
        tuning=report.tuning,
    )


def _first_fault(ranks: Ranks, action: str, fault: str | None) -> str | None:
    return next(filter(None, ranks.gather(action, fault)), None)
