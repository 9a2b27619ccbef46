"""The backward pass, its products, and adapters, on the native kernels."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from moe_contracts import MoEAdapters, MoELoraFactors, MoERunContext, MoEUnitSetup
from moe_contracts.adapters import GroupedProduct

from . import _kernels
from ._kernels import Operand
from .binding import FLOATS, PackedExperts, operand_of, run_native
from .encoding import float_encoding


def run_backward(
    experts: PackedExperts, ctx: MoERunContext, dy: Tensor
) -> tuple[Tensor, Tensor] | None:
    if any(linear.transforms_input() for linear in experts.linears.values()):
        return None
    if not (
        dy.shape == ctx.x.shape and dy.dtype is ctx.x.dtype and dy.is_cpu and dy.is_contiguous()
    ):
        raise ValueError(f"dy must be contiguous and like x, got {dy.dtype} {list(dy.shape)}")
    dweights = torch.empty_like(ctx.weights)
    run = partial(experts.native.run_backward, dy.data_ptr(), dweights.data_ptr())
    return run_native(run, experts.hidden_size, replace(ctx, output_dtype=torch.float32)), dweights


def bind_products(experts: PackedExperts, setup: MoEUnitSetup) -> GroupedProduct:
    deployment = setup.deployment
    shapes = setup.problem.projections(deployment.local_intermediate_size)
    # As in torch, a bf16 layer's gradients are multiplied in bf16, where that is faster.
    bf16 = float_encoding(torch.bfloat16)
    rounds = operand_of(experts.path, bf16, setup.problem.dtype) is not Operand.f32

    def multiply(name: str, rows: Tensor, counts: Mapping[int, int], transposed: bool) -> Tensor:
        outputs, inputs = shapes[name][::-1] if transposed else shapes[name]
        slots = range(deployment.num_local_slots)
        if not (
            rows.shape == (sum(counts.values()), inputs)
            and rows.is_cpu
            and all(slot in slots and count > 0 for slot, count in counts.items())
        ):
            raise ValueError(f"{name} cannot take rows {list(rows.shape)} for the slots {counts}")
        rows = (rows.bfloat16() if transposed and rounds else rows).contiguous()
        y = rows.new_empty(len(rows), outputs, dtype=torch.float32)
        experts.linears[name].run_grouped(
            rows.data_ptr(), FLOATS[rows.dtype], y.data_ptr(),
            [*counts.items()], transposed, torch.get_num_threads(),
        )  # fmt: skip
        return y

    return multiply


def run_with_adapters(
    experts: PackedExperts, setup: MoEUnitSetup, ctx: MoERunContext, adapters: MoEAdapters
) -> Tensor:
    shapes = setup.problem.projections(setup.deployment.local_intermediate_size)
    ids, entries, alive = adapters.ids, [*adapters.entries], []
    if not (
        (ids.shape, ids.dtype) == ((len(ctx.x),), torch.int32)
        and ids.is_cpu and ids.is_contiguous()
        and max(ids.tolist()) < len(adapters.factors)
        and len(entries) == setup.deployment.num_local_slots and min(entries) >= 0
    ):  # fmt: skip
        raise ValueError("expected a known adapter for each token, and an entry for each slot")
    # With many rows for each entry, copying the factors is quicker than gathering from them.
    is_large, last = ctx.slot_ids.numel() > len(entries), max(entries)

    def bind(name: str, f: MoELoraFactors | None) -> _kernels.LowRank:
        if f is None:
            return _kernels.LowRank()
        a, b = (t.contiguous() if is_large and t.stride(2) != 1 else t for t in (f.a, f.b))
        (count, rank, inputs), dtype = a.shape, a.dtype
        if not (
            (b.shape, inputs) == ((count, rank, shapes[name][0]), shapes[name][1])
            and count > last and b.dtype is dtype and a.is_cpu and b.is_cpu
        ):  # fmt: skip
            raise ValueError(f"the factors {list(a.shape)} and {list(b.shape)} do not fit {name}")
        alive.append((a, b))
        sides = a.data_ptr(), a.stride(), b.data_ptr(), b.stride()
        return _kernels.LowRank(rank, f.scale, FLOATS[dtype], *sides)

    bound = [
        _kernels.Adapter(*(bind(name, one.get(name)) for name in ("w1", "w3", "w2")))
        for one in adapters.factors
    ]
    run = experts.native.run_with_adapters
    return run_native(
        lambda *rest: run(bound, ids.data_ptr(), entries, *rest), shapes["w2"][0], ctx
    )
