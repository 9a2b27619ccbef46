"""`expert_memory`: how many slots a unit gets, and which store keeps the other experts."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from moe_contracts import MoEImplBase, MoEUnitSetup
from moe_contracts.unit import build_unit
from moe_core.config import ModelConfig
from moe_core.config.memory import budget_bytes, check_budget
from moe_core.resolution.eligibility import judge
from moe_core.resolution.environment import detect_environment
from moe_core.resolution.resolve import Unit, resolve, winner_of
from moe_core.store import PackedStore
from moe_core.store.cache import DiskCachedStore, HostCachedStore
from moe_core.tensors import bytes_per_slot


class Footprint(NamedTuple):
    """The bytes that a rank's experts of one layer take in their unit."""

    each: int
    least: int  # with slots for this rank's share of one token's experts
    whole: int


def footprint(unit: Unit, setup: MoEUnitSetup) -> Footprint:
    count, share = (
        setup.deployment.num_local_slots,
        -(-setup.problem.top_k // setup.deployment.ep_size),
    )
    least = next(filter(partial(_accepts, unit, setup), range(share, count)), count)
    # Only a unit knows what an expert takes in its layout.
    sample = build_unit(unit, _with_slots(setup, least))
    each = bytes_per_slot(sample.weights)
    return Footprint(each, least * each, count * each)


def within_budget(unit: Unit, setup: MoEUnitSetup, config: ModelConfig) -> MoEUnitSetup:
    """`setup` itself if all of the rank's experts fit, and otherwise one with fewer slots."""
    if config.expert_memory is None or setup.device.type == "meta":
        return setup
    each, least, whole = footprint(unit, setup)
    budget = budget_bytes(config.expert_memory, setup.device)
    if budget >= whole:
        return setup
    needs = f"{least // each} experts of layer {setup.binding.layer_idx} in {setup.problem.dtype}"
    check_budget(budget, least, needs)
    counts = range(budget // each, 0, -1)
    return _with_slots(setup, next(filter(partial(_accepts, unit, setup), counts)))


def store_for(
    config: ModelConfig, unit: MoEImplBase, setup: MoEUnitSetup, *rest: Any
) -> PackedStore:
    """The arguments after `config` are a store's."""
    if unit.setup is setup:
        return PackedStore(unit, setup, *rest)
    if setup.device.type == "cpu":
        return DiskCachedStore(config.expert_cache_dir, unit, setup, *rest)
    deployment = replace(setup.deployment, env=detect_environment("cpu"))
    report = resolve(setup.problem, deployment)
    on_host = replace(
        setup,
        deployment=deployment,
        device=torch.device("cpu"),
        activation_format=report.activation_format,
        tuning=(),
    )
    return HostCachedStore(build_unit(winner_of(report), on_host), unit, setup, *rest)


def _accepts(unit: Unit, setup: MoEUnitSetup, slots: int) -> bool:
    verdict = judge(unit, setup.problem, _with_slots(setup, slots).deployment)
    return verdict.eligible and verdict.activation_format == setup.activation_format


def _with_slots(setup: MoEUnitSetup, count: int) -> MoEUnitSetup:
    deployment = replace(setup.deployment, num_local_slots=count)
    start = setup.binding.slot_start // setup.deployment.num_local_slots * count
    binding = replace(
        setup.binding, num_slots=deployment.num_slots, slot_start=start, slot_end=start + count
    )
    return replace(setup, deployment=deployment, binding=binding)
