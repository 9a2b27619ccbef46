"""The two calls into a unit, with what it returns held to the contract."""

import torch
from torch import Tensor

from moe_contracts import MoEImplBase, MoERunContext


def quantized(unit: MoEImplBase, x: Tensor) -> tuple[Tensor, Tensor | None]:
    rows, scales = unit.quantize_input(x)
    return rows.contiguous(), None if scales is None else scales.contiguous()


def run_unit(
    unit: MoEImplBase,
    x: Tensor,
    x_sf: Tensor | None,
    slot_ids: Tensor,
    weights: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    ctx = MoERunContext(x=x, x_sf=x_sf, slot_ids=slot_ids, weights=weights, output_dtype=dtype)
    y = unit.run_moe(ctx)
    shape = (x.shape[0], unit.setup.problem.hidden_size)
    if y.shape != shape or y.dtype != dtype:
        raise RuntimeError(
            f"{type(unit).__name__}.run_moe returned {y.dtype} {list(y.shape)}, "
            f"expected {dtype} {list(shape)}"
        )
    return y.contiguous()
