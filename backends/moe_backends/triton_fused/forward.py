"""One call: sort, first projection, last projection, sum.

Scratch comes from torch's allocator on every call and nothing is kept. A captured graph therefore
owns its scratch, and neither another thread nor a larger call can disturb it.
"""

from dataclasses import replace

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moe_contracts import (
    Activation,
    ActivationConstants,
    ActivationType,
    MoERunContext,
    SimpleActivation,
)

from .device import Device
from .encoding import KernelFormat
from .experts import Experts, Projection, check_buffer
from .kernels.project import project
from .kernels.rows import quantize_groups, sum_choices
from .schedule import Schedule, make_schedule
from .tiles import Tile, choose_tiles

_IDENTITY = SimpleActivation(ActivationType.Identity)
_NO_CONSTANTS = ActivationConstants()
_SUM_BLOCK = 1024
_MOST_PAIRS = 2**29  # so that positions, and the tile table's three entries for each, fit int32


def run_experts(device: Device, experts: Experts, ctx: MoERunContext, regime: str) -> Tensor:
    _check_call(experts, ctx)
    num_tokens, top_k = ctx.slot_ids.shape
    first_tile, last_tile = choose_tiles(experts, regime, device.sm)
    schedule = make_schedule(device, ctx, experts.num_slots, first_tile)

    def run(
        rows: tuple[Tensor, Tensor | None],
        projection: Projection,
        activation: Activation | None,
        dtype: torch.dtype = experts.dtype,
        gates: Tensor | None = None,
    ) -> Tensor:
        out = ctx.x.new_empty((num_tokens * top_k, projection.width), dtype=dtype)
        tile = last_tile if activation is None else first_tile
        _project(device, schedule, tile, experts.encoding, projection, activation, rows, gates, out)
        return out

    x = (ctx.x, ctx.x_sf)
    gates = None if experts.gate is None else run(x, experts.gate, _IDENTITY, torch.float32)
    hidden = run(x, experts.first, experts.activation, gates=gates)
    totals = None if schedule.unsorted else schedule.totals
    terms = run(quantize(device, experts.encoding, hidden, totals), experts.last, None)

    y = ctx.x.new_empty(ctx.x.shape, dtype=ctx.output_dtype)
    device.launch(
        sum_choices, (num_tokens, -(-y.shape[1] // _SUM_BLOCK)),
        terms, ctx.slot_ids, y, y.shape[1], top_k, experts.num_slots,
        BLOCK=_SUM_BLOCK, num_warps=4,
    )  # fmt: skip
    return y


def quantize(
    device: Device, encoding: KernelFormat, rows: Tensor, totals: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Rows as the tensor cores take them with these weights, and their scales."""
    if encoding.codes != "fp8":
        return rows, None
    num_rows, width = rows.shape
    group_size = encoding.group if encoding.is_grouped else width
    codes = rows.new_empty(rows.shape, dtype=torch.float8_e4m3fn)
    scales = rows.new_empty((num_rows, -(-width // group_size)), dtype=torch.float32)
    tile_rows, block = (32, group_size) if encoding.is_grouped else (4, 1024)
    if num_rows:
        device.launch(
            quantize_groups, (-(-num_rows // tile_rows), scales.shape[1]),
            rows.contiguous(), totals, codes, scales, num_rows, width, group_size,
            ROWS=tile_rows, BLOCK=block, num_warps=4,
        )  # fmt: skip
    return codes, scales


def _project(
    device: Device,
    schedule: Schedule,
    tile: Tile,
    encoding: KernelFormat,
    projection: Projection,
    activation: Activation | None,
    scaled_rows: tuple[Tensor, Tensor | None],
    gates: Tensor | None,
    out: Tensor,
) -> None:
    (rows, row_scales), codes = scaled_rows, projection.codes
    rows_tma = codes_tma = None
    if tile.tma and codes.dim() == 3 and _suits_tma(codes):
        codes_tma = TensorDescriptor.from_tensor(codes, [1, tile.outputs, tile.inputs])
        if activation is None and _suits_tma(rows):  # a first projection gathers its rows
            rows_tma = TensorDescriptor.from_tensor(rows, [tile.rows, tile.inputs])
    if tile.flatten and rows_tma is None:
        tile = replace(tile, flatten=False)  # it would hold every stage's addresses in registers

    most_work = schedule.most_tiles * -(-projection.width * projection.parts // tile.outputs)
    # Beyond a few dozen waves, a program that finds no work costs more than balance gains.
    programs = min(most_work, device.multiprocessors * (1 if tile.persistent else 64))
    constants = _NO_CONSTANTS if activation is None else activation.constants
    device.launch(
        project, (programs,),
        rows, row_scales, rows_tma,
        codes, codes_tma, projection.output_scale, projection.group_scale, projection.zero,
        projection.input_order, projection.input_factor, projection.bias,
        schedule.totals, schedule.tiles, schedule.pairs, schedule.weights,
        gates, out, out.shape[1], rows.shape[1],
        codes.stride(0), codes.stride(1), codes.stride(2) if codes.dim() == 4 else None,
        codes.stride(-1),
        out.shape[0], schedule.top_k, codes.shape[0], int(schedule.unsorted),
        constants.alpha, constants.beta, constants.limit,
        ACTIVATION=_kernel_name(activation), PARTS=projection.parts, ENCODING=encoding, TILE=tile,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def _kernel_name(activation: Activation | None) -> str | None:
    if activation is None:
        return None
    # Swiglu is SwigluBias at the default constants, so the two share their kernels.
    is_swiglu = activation.kind is ActivationType.Swiglu
    return (ActivationType.SwigluBias if is_swiglu else activation.kind).value


def _suits_tma(tensor: Tensor) -> bool:
    *outer, inner = tensor.stride()
    steps = [stride * tensor.itemsize for stride in outer]
    return inner == 1 and tensor.data_ptr() % 16 == 0 and all(s > 0 and s % 16 == 0 for s in steps)


def _check_call(experts: Experts, ctx: MoERunContext) -> None:
    device, encoding = experts.last.codes.device, experts.encoding
    (num_tokens, top_k), hidden = ctx.slot_ids.shape, experts.last.width
    if not 0 < num_tokens * top_k <= _MOST_PAIRS:
        raise ValueError(f"one call takes 1 to {_MOST_PAIRS} expert ids, got {num_tokens * top_k}")
    is_fp8 = encoding.codes == "fp8"
    dtype = torch.float8_e4m3fn if is_fp8 else experts.dtype
    check_buffer("x", ctx.x, (num_tokens, hidden), dtype, device)
    check_buffer("slot_ids", ctx.slot_ids, (num_tokens, top_k), torch.int32, device)
    check_buffer("weights", ctx.weights, (num_tokens, top_k), torch.float32, device)
    if is_fp8 != (ctx.x_sf is not None):
        raise ValueError("x_sf must be given exactly if x is FP8")
    if ctx.x_sf is not None:
        shape = (num_tokens, -(-hidden // encoding.group))
        check_buffer("x_sf", ctx.x_sf, shape, torch.float32, device)
