"""Building a layer's working parts in one step: resolve, agree, probe, construct."""

import logging
from dataclasses import dataclass, replace

import torch

from moe_contracts import (
    MoEDeployment,
    MoEEplbBinding,
    MoEImplBase,
    MoESchedulerKind,
    MoEUnitSetup,
)
from moe_contracts.unit import build_unit
from moe_core.comm import Communication, CommunicationSetup
from moe_core.comm.choice import choose_strategy
from moe_core.comm.local import LocalCommunication
from moe_core.comm.ranks import Ranks
from moe_core.placement.table import SlotTable
from moe_core.resolution import MoEResolutionReport, detect_environment, resolve
from moe_core.resolution.discovery import reference_unit
from moe_core.resolution.report import CommunicationReport
from moe_core.resolution.resolve import Unit, find_units, winner_of
from moe_core.resolution.tuned import follow_tuning

from .blueprint import Blueprint
from .columns import ColumnFitter
from .devices import as_current
from .probe import PROBED_DEVICE_TYPE, probe
from .schedulers import (
    AddUpRanks,
    ExternalCommScheduler,
    FusedCommScheduler,
    Scheduler,
    ShareOutTokens,
)

_log = logging.getLogger(__name__)
_DEFAULT_TOKENS_PER_RANK = 8192


@dataclass(frozen=True, kw_only=True)
class Assembly:
    unit: MoEImplBase
    comm: Communication | None
    columns: ColumnFitter
    report: MoEResolutionReport
    capturable: bool  # by a compiler's CUDA graphs, whatever the arguments of the call
    differentiable: bool
    has_collectives: bool
    # Up to this many rows of `top_k` columns need no scheduler: nothing travels and nothing is cut.
    direct_rows: int


def assemble(
    blueprint: Blueprint, ranks: Ranks, slots: SlotTable, device: torch.device
) -> Assembly:
    """A collective: every rank gets the same unit and strategy, or every rank raises."""
    ranks.use_device(device)
    failed_probes: dict[Unit, str] = {}
    while True:
        with ranks.together("choosing a unit") as facts:
            strategy, report = plan(blueprint, slots.num_local_slots, device, failed_probes)
            setup = _unit_setup(blueprint, report, ranks, slots, device)
            facts |= {"device": device.type, "dtype": str(blueprint.problem.dtype)}
            facts |= {"unit": report.winner, "strategy": strategy and strategy.name}
            facts |= {
                "tuning": report.tuning,
                "moe_max_num_tokens": setup.deployment.max_num_tokens,
            }
        with ranks.together("building the unit"), as_current(device):
            unit = build_unit(winner_of(report), setup)
        with ranks.together("probing the unit"), as_current(device):
            should_probe = device.type == PROBED_DEVICE_TYPE and blueprint.config.probe_backends
            fault = probe(unit) if should_probe else None
        faults = [fault for fault in ranks.gather_json("probing the unit", fault) if fault]
        if not faults:
            break
        failed_probes[type(unit)] = faults[0]
        del unit  # its storage is freed before the next candidate's is allocated
    if report.selected_by == "degraded" or failed_probes:
        _log.warning("layer %d: %s", blueprint.layer_idx, report.describe())
    return _connect(blueprint, ranks, slots, unit, strategy, report)


def plan(
    blueprint: Blueprint, num_local_slots: int, device: torch.device, failed_probes: dict[Unit, str]
) -> tuple[type[Communication] | None, MoEResolutionReport]:
    """The strategy and the unit. Nothing is built, and the report may have no winner."""
    report = _resolve(blueprint, num_local_slots, device, failed_probes)
    strategy, choice = choose_strategy(
        report.problem,
        report.deployment,
        blueprint.communication_method,
        blueprint.config.use_low_precision_moe_combine,
    )
    if report.unit_class and report.unit_class.scheduler_kind is MoESchedulerKind.FUSED_COMM:
        choice = CommunicationReport(strategy="FUSED", detail="the unit does its own exchange")
        return None, replace(report, communication=choice)
    return strategy, replace(report, communication=choice)


def _resolve(
    blueprint: Blueprint, num_local_slots: int, device: torch.device, failed_probes: dict[Unit, str]
) -> MoEResolutionReport:
    config, mapping, problem = blueprint.config, blueprint.config.mapping, blueprint.problem
    wants_strategy = blueprint.communication_method or config.use_low_precision_moe_combine
    deployment = MoEDeployment(
        env=blueprint.environment or detect_environment(device),
        num_local_slots=num_local_slots,
        local_intermediate_size=len(blueprint.span),
        ep_size=mapping.moe_ep_size,
        tp_size=mapping.moe_tp_size,
        use_dp=mapping.dp_size > 1,
        eplb_enabled=config.moe_load_balancer is not None,
        external_comm_required=bool(wants_strategy) and mapping.tp_size > 1,
        max_num_tokens=config.moe_max_num_tokens or _DEFAULT_TOKENS_PER_RANK * mapping.dp_size,
    )
    if device.type == "meta":
        if str(blueprint.requested).strip().upper() != "AUTO":
            find_units(blueprint.requested)  # a wrong name need not wait for a real device
        note = "on the meta device; a unit is chosen when the layer gets a real one"
        return replace(resolve(problem, deployment, reference_unit()), notes=(note,))
    report = resolve(
        problem,
        deployment,
        blueprint.requested,
        allow_degradation=config.allow_backend_degradation,
        failed_probes=failed_probes,
    )
    if config.tuning_file is None or report.unit_class is None:
        return report
    return follow_tuning(report, config.tuning_file, device, failed_probes)


def _unit_setup(
    blueprint: Blueprint,
    report: MoEResolutionReport,
    ranks: Ranks,
    slots: SlotTable,
    device: torch.device,
) -> MoEUnitSetup:
    unit, deployment = winner_of(report), report.deployment
    if (most := unit.input_requirement.max_num_tokens) is not None:
        deployment = replace(deployment, max_num_tokens=min(most, deployment.max_num_tokens))
    return MoEUnitSetup(
        problem=report.problem,
        deployment=deployment,
        device=device,
        binding=MoEEplbBinding(
            layer_idx=blueprint.layer_idx,
            num_experts=report.problem.num_experts,
            num_slots=deployment.num_slots,
            slot_start=slots.slot_start,
            slot_end=slots.slot_start + slots.num_local_slots,
        ),
        activation_format=report.activation_format,
        group=ranks.group if unit.scheduler_kind is MoESchedulerKind.FUSED_COMM else None,
        tuning=report.tuning,
    )


def _connect(
    blueprint: Blueprint,
    ranks: Ranks,
    slots: SlotTable,
    unit: MoEImplBase,
    strategy: type[Communication] | None,
    report: MoEResolutionReport,
) -> Assembly:
    deployment = unit.setup.deployment
    senders = 1 if strategy is LocalCommunication else ranks.size
    comm = None
    scheduler: Scheduler
    if strategy is None:
        scheduler = FusedCommScheduler(unit, senders)
    else:
        setup = CommunicationSetup(
            problem=report.problem,
            deployment=deployment,
            mapping=blueprint.config.mapping,
            group=ranks.group,
            low_precision_combine=blueprint.config.use_low_precision_moe_combine,
        )
        with ranks.together("building the strategy"):
            comm = strategy(setup)
        scheduler = ExternalCommScheduler(unit, comm, senders)
    if ranks.size > 1 and not deployment.use_dp:
        if senders > 1:
            scheduler = ShareOutTokens(scheduler, ranks)
        if blueprint.reduce_results:
            scheduler = AddUpRanks(scheduler, ranks)
    is_direct = ranks.size == 1 and comm and not report.problem.apply_router_weight_on_input
    return Assembly(
        unit=unit,
        comm=comm,
        columns=ColumnFitter(scheduler, unit),
        report=report,
        capturable=senders == 1 and not (unit.capabilities.syncs_host or slots.syncs_host),
        differentiable=ranks.size == 1 and unit.capabilities.supports_backward,
        has_collectives=ranks.size > 1 and (senders > 1 or blueprint.reduce_results),
        direct_rows=deployment.max_num_tokens if is_direct else 0,
    )
