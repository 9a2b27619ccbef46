"""Exact changes to canonical tensors, which bring all projections of a layer into one format."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from moe_contracts import Fp8BlockFormat, IntFormat, WeightFormat


def common_format(formats: Collection[WeightFormat]) -> WeightFormat | None:
    """One format that holds each of these without loss, or None if they differ in kind."""
    first = next(iter(formats))
    if all(other == first for other in formats):
        return first
    if any(type(other) is not type(first) for other in formats):
        return None
    if blocks := [other.block for other in formats if isinstance(other, Fp8BlockFormat)]:
        rows, columns = zip(*blocks, strict=True)
        return Fp8BlockFormat(block=(math.gcd(*rows), math.gcd(*columns)))
    ints = [other for other in formats if isinstance(other, IntFormat)]
    if not ints:
        return None
    scale_dtypes = {other.scale_dtype for other in ints}
    return replace(
        ints[0],
        group_size=math.gcd(*(other.group_size for other in ints)),
        scale_dtype=scale_dtypes.pop() if len(scale_dtypes) == 1 else torch.float32,
        has_zero_point=any(other.has_zero_point for other in ints),
        has_input_order=any(other.has_input_order for other in ints),
        has_pre_quant_scale=any(other.has_pre_quant_scale for other in ints),
    )


def conform(
    tensors: Mapping[str, Tensor], source: WeightFormat, target: WeightFormat, n: int, k: int
) -> dict[str, Tensor]:
    """An [n, k] projection in `target`, which is a common format of `source` and others."""
    result = dict(tensors)
    if source == target:
        return result
    if isinstance(source, Fp8BlockFormat) and isinstance(target, Fp8BlockFormat):
        if common_format((source, target)) != target:
            raise ValueError(f"its scales need blocks of {source.block}, not {target.block}")
        rows = _refine(result["weight_scale_inv"], 0, n, source.block[0], target.block[0])
        result["weight_scale_inv"] = _refine(rows, 1, k, source.block[1], target.block[1])
    elif isinstance(source, IntFormat) and isinstance(target, IntFormat):
        scale = result["weight_scale"]
        result["weight_scale"] = scale.to(target.scale_dtype)
        if not torch.equal(result["weight_scale"].float(), scale.float()):
            raise ValueError(f"{scale.dtype} scales would lose bits as {target.scale_dtype}")
        if target.has_zero_point and not source.has_zero_point:
            result["weight_zero"] = torch.full_like(scale, 2**source.bits // 2, dtype=torch.uint8)
        if target.has_input_order and not source.has_input_order:
            result["input_order"] = torch.arange(k, dtype=torch.int32, device=scale.device)
        if target.has_pre_quant_scale and not source.has_pre_quant_scale:
            result["pre_quant_scale"] = scale.new_ones(k, dtype=torch.float32)
        for suffix in result.keys() & {"weight_scale", "weight_zero"}:
            groups = (source.group_size or k, target.group_size or k)
            result[suffix] = _refine(result[suffix], 1, k, *groups)
    return result


def take_rows(
    tensors: Mapping[str, Tensor], weight_format: WeightFormat, rows: slice | Tensor
) -> dict[str, Tensor]:
    """Some of a projection's outputs. No tensor of the format may tile rows in blocks."""
    specs = weight_format.tensors("w1", torch.float32)
    by_row = {suffix for suffix, spec in specs.items() if spec.n_block} | {"bias"}
    return {suffix: t[rows] if suffix in by_row else t for suffix, t in tensors.items()}


def _refine(per_block: Tensor, axis: int, size: int, old: int, new: int) -> Tensor:
    """Repeat values that cover `old` elements each, so that they cover `new` each."""
    starts = torch.arange(0, size, new, device=per_block.device)
    return per_block.index_select(axis, starts // old)
