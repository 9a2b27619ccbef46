"""A small run of a freshly built unit against the reference, before any weights are loaded."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moe_contracts import (
    MoEBorrowedWeights,
    MoEImplBase,
    MoEProblem,
    MoERunContext,
    MoESchedulerKind,
    MoEUnitSetup,
    RoutingSpec,
)
from moe_contracts.formats.fp8 import FP8_MAX
from moe_contracts.unit import build_unit
from moe_contracts.weight_owner import load_slots, stage_weights
from moe_core.resolution.discovery import reference_unit
from moe_core.routing.top_k import route_in_torch

_Normal = Callable[..., Tensor]
_Run = Callable[[MoERunContext], Tensor]

PROBED_DEVICE_TYPE = "cuda"
_EXPERTS = 3
_TOKEN_COUNTS = (1, 5, 24, 160)
_PREFILL_ROWS_PER_SLOT = 65  # enough for a unit to turn to its largest tiles
# Largest error of a row, relative to its norm. The probe looks for wrong layouts and broken
# builds, whose errors are near 1; `moe-core check` is the one that looks closely.
_TOLERANCES = {None: 0.03, "int8": 0.08, "fp8": 0.15, "mxfp8": 0.15, "nvfp4": 0.45, "mxfp4": 0.5}
_verdicts: dict[object, str | None] = {}


class _UnitError(Exception):
    """The unit itself has raised."""


def probe(unit: MoEImplBase) -> str | None:
    """What is wrong with the unit, or None. Each class is tried once for a problem and device."""
    setup = unit.setup
    if type(unit) is reference_unit():
        return None
    key = (type(unit), setup.problem, setup.deployment, setup.device, setup.tuning)
    # A fused exchange needs all ranks, so none may skip it on the strength of its own memory.
    if key not in _verdicts or setup.group is not None:
        _verdicts[key] = _verdict(lambda: _compare_packed(unit), setup.device)
    return _verdicts[key]


def probe_borrowed(
    unit: type[MoEImplBase], problem: MoEProblem, device: torch.device
) -> str | None:
    if unit is reference_unit():
        return None

    def compare() -> str | None:
        normal, width = _seeded_normal(device), problem.intermediate_size
        tensors: dict[str, Any] = {"w3": None}
        for name, (n, k) in problem.projections(width).items():
            tensors[name] = (normal(_EXPERTS, n, k) * k**-0.5).to(problem.dtype)
            if problem.bias:
                tensors[name.replace("w", "b")] = normal(_EXPERTS, n).to(problem.dtype)
        small, weights = replace(problem, num_experts=_EXPERTS), MoEBorrowedWeights(**tensors)
        return _compare(
            lambda ctx: unit.run_borrowed(small, weights, ctx),
            lambda ctx: reference_unit().run_borrowed(small, weights, ctx),
            _contexts(problem, normal, _EXPERTS, _TOKEN_COUNTS),
            _TOLERANCES[None],
        )

    return _verdict(compare, device)


def _verdict(compare: Callable[[], str | None], device: torch.device) -> str | None:
    """Verdicts are remembered, so an error that is not the unit's is raised, and gives none."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "a unit is compared with the reference before its first use, which cannot be done in "
            "a CUDA graph capture. Make one call before capturing, or set probe_backends=False"
        )
    try:
        with torch.no_grad():
            return compare()
    except _UnitError as error:
        return str(error)
    except Exception as error:
        error.add_note("This came from probing a unit, which probe_backends=False leaves out.")
        raise


@contextlib.contextmanager
def _blaming_the_unit() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise  # no fault of the unit's
    except Exception as error:
        raise _UnitError(f"its probe raised {type(error).__name__}: {error}") from error


def _compare_packed(unit: MoEImplBase) -> str | None:
    setup, deployment = unit.setup, unit.setup.deployment
    normal = _seeded_normal(setup.device)
    count = min(_EXPERTS, deployment.num_local_slots)
    experts = [_random_expert(setup, normal) for _ in range(count)]
    small = replace(setup, deployment=replace(deployment, num_local_slots=count))
    reference = build_unit(reference_unit(), small)
    load_slots(reference, experts.__getitem__)
    # The last slots, where offsets are largest. Staging leaves the unit counted as not loaded.
    first = deployment.num_local_slots - count
    with _blaming_the_unit():
        stage_weights(unit, lambda slot: experts[slot - first] if slot >= first else None)
    if unit.scheduler_kind is MoESchedulerKind.FUSED_COMM:
        first += setup.binding.slot_end % setup.binding.num_slots  # the next rank's copies

    def run(ctx: MoERunContext) -> Tensor:
        rows, scales = unit.quantize_input(ctx.x)
        slot_ids = torch.where(ctx.slot_ids < 0, -1, ctx.slot_ids + first)
        return unit.run_moe(replace(ctx, x=rows, x_sf=scales, slot_ids=slot_ids))

    most_rows = max(deployment.max_num_tokens // deployment.ep_size, 1)
    prefill = _PREFILL_ROWS_PER_SLOT * deployment.num_slots // setup.problem.top_k + 1
    token_counts = sorted({min(tokens, most_rows) for tokens in (*_TOKEN_COUNTS, prefill)})
    contexts = _contexts(setup.problem, normal, count, token_counts)
    fault = _compare(run, reference.run_moe, contexts, _TOLERANCES[setup.activation_format])
    return fault or _compare_routing(unit, normal)


def _compare_routing(unit: MoEImplBase, normal: _Normal) -> str | None:
    problem = unit.setup.problem
    # Well apart, so that rounding cannot change the order.
    logits = normal(5, problem.num_experts).argsort(dim=1).float() * (8 / problem.num_experts) - 4
    for bias in (None, torch.zeros_like(logits[0])):
        spec = RoutingSpec(
            top_k=problem.top_k, scoring="softmax", renormalize=True, selection_bias=bias
        )
        ids, weights = route_in_torch(spec, logits)
        with _blaming_the_unit():
            if (routed := unit.route(spec, logits)) is None:
                continue
            if not (torch.equal(routed[0], ids) and torch.allclose(routed[1], weights, rtol=1e-3)):
                return "it routes differently from the reference"
    return None


def _compare(
    run: _Run, run_reference: _Run, contexts: Iterator[MoERunContext], allowed: float
) -> str | None:
    faults = []
    for ctx in contexts:  # all of them even after a fault, since other ranks may be waiting
        expected = run_reference(replace(ctx, output_dtype=torch.float32))
        with _blaming_the_unit():
            errors = (run(ctx).float() - expected).norm(dim=1)
        sizes = expected.norm(dim=1)
        worst = (errors / sizes.clamp(min=sizes.mean() + 1e-20)).max().item()
        if not worst <= allowed:
            faults.append(f"at {len(ctx.x)} tokens its error is {worst:.2g}, over {allowed}")
    return faults[0] if faults else None


def _contexts(
    problem: MoEProblem, normal: _Normal, num_experts: int, token_counts: Sequence[int]
) -> Iterator[MoERunContext]:
    for tokens in (*token_counts, token_counts[0]):  # a size seen before may take a shorter way
        x = normal(tokens, problem.hidden_size).to(problem.dtype)
        ids = x.new_full((tokens, problem.top_k), -1, dtype=torch.int32)
        ids[:, :num_experts] = normal(tokens, num_experts).argsort(dim=1)[:, : problem.top_k]
        weights = normal(*ids.shape).sigmoid()
        yield MoERunContext(x=x, x_sf=None, slot_ids=ids, weights=weights, output_dtype=x.dtype)


def _seeded_normal(device: torch.device) -> _Normal:
    generator = torch.Generator(device).manual_seed(0)
    return lambda *shape: torch.randn(
        shape, generator=generator, device=device, dtype=torch.float32
    )


def _random_expert(setup: MoEUnitSetup, normal: _Normal) -> dict[str, Tensor]:
    """Unit-variance outputs, with scales that every provider can hold exactly."""
    problem, specs = setup.problem, setup.canonical_specs
    top_code = FP8_MAX * (6 if setup.activation_format == "nvfp4" else 1)
    tensors: dict[str, Tensor] = {}
    for name, (n, k) in problem.projections(setup.deployment.local_intermediate_size).items():
        parts = problem.weight_format.quantize(normal(n, k) * k**-0.5, name)
        parts["bias"] = normal(n)
        parts["input_scale"] = parts["bias"].new_tensor((32 if name == "w2" else 6) / top_code)
        if "weight_scale_inv" in parts:
            exponents = parts["weight_scale_inv"].log2()
            parts["weight_scale_inv"] = (exponents + normal(*exponents.shape) / 2).round().exp2()
        tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in parts.items()}
    return {key: tensors[key].to(setup.device, spec.dtype) for key, spec in specs.items()}
