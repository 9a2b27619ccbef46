"""One call: sort, first projection, last projection, sum.

Scratch comes from torch's allocator on every call and nothing is kept. A captured graph therefore
owns its scratch, and neither another thread nor a larger call can disturb it.
"""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from moe_contracts import (
    Activation,
    ActivationConstants,
    ActivationType,
    MoERunContext,
    SimpleActivation,
)

from .device import Device, device_of
from .encoding import WHOLE_ROW, KernelFormat
from .experts import Experts, Projection, check_buffer
from .kernels.project import project
from .kernels.rows import quantize_groups, sum_choices
from .plan import Planner, Tma, run_planned
from .schedule import Schedule, make_schedule, sort_wave
from .tiles import Tile, choose_tiles

_IDENTITY = SimpleActivation(ActivationType.Identity)
_NO_CONSTANTS = ActivationConstants()
_SUM_BLOCK = 1024
_MOST_PAIRS = 2**29  # so that positions, and the tile table's three entries for each, fit int32


def run_experts(
    experts: Experts,
    ctx: MoERunContext,
    choice: str,
    most_scratch: int | None = None,
    device: Device | None = None,
) -> Tensor:
    """`choice` names the tiles. Rows that need more than `most_scratch` bytes run in waves."""
    tensors = ctx.x, ctx.x_sf, ctx.slot_ids, ctx.weights
    settings = experts.on_meta, choice, most_scratch, ctx.output_dtype
    device = device or device_of(experts.last.codes.device)
    return run_planned(device, _plan_experts, tensors, settings, experts.tensors)[0]


def quantize(
    encoding: KernelFormat, x: Tensor, device: Device | None = None
) -> tuple[Tensor, Tensor]:
    """FP8 rows for these weights, and their scales."""
    device = device or device_of(x.device)
    codes, scales = run_planned(device, _plan_quantize, (x.contiguous(),), (encoding.group,))
    return codes, scales


def _plan_experts(
    plan: Planner,
    x: Tensor,
    x_sf: Tensor | None,
    slot_ids: Tensor,
    weights: Tensor,
    experts: Experts,
    choice: str,
    most_scratch: int | None,
    output_dtype: torch.dtype,
) -> None:
    _check_call(experts, x, x_sf, slot_ids, weights)
    plan.inputs += experts.tensors
    (num_tokens, top_k), (_, hidden_size) = slot_ids.shape, x.shape
    num_slots, width = experts.num_slots, experts.first.width
    encoding = experts.last.encoding  # if one product is FP8 x FP8, all are
    gate_tile, first_tile, last_tile = choose_tiles(experts, choice, plan.device, slot_ids.numel())

    # The columns and dtype of each tensor that has a row for each pair.
    terms_dtype = experts.dtype if last_tile.splits == 1 else torch.float32
    kinds = {
        "hidden": (width, experts.dtype),
        "terms": (last_tile.splits * hidden_size, terms_dtype),
    }
    if experts.gate is not None:
        kinds["gates"] = width, torch.float32
    if encoding.codes == "fp8":
        kinds["codes"] = width, torch.float8_e4m3fn
        kinds["scales"] = -(-width // encoding.group), torch.float32
    row_bytes = sum(columns * dtype.itemsize for columns, dtype in kinds.values())
    most_rows = _MOST_PAIRS if most_scratch is None else most_scratch // row_bytes
    schedule = make_schedule(plan, slot_ids, weights, num_slots, first_tile, most_rows)
    rows = {name: plan.scratch((schedule.num_rows, n), dtype) for name, (n, dtype) in kinds.items()}
    y = plan.output(x.shape, output_dtype)
    gates, hidden, terms = rows.get("gates"), rows["hidden"], rows["terms"]
    product = functools.partial(plan_projection, plan, schedule)
    last = functools.partial(product, last_tile, experts.last, None)

    for wave in range(schedule.num_waves):
        sort_wave(plan, schedule, slot_ids, weights, num_slots, first_tile, wave)
        if experts.gate is not None:
            product(gate_tile, experts.gate, _IDENTITY, x, x_sf, None, rows["gates"])
        product(first_tile, experts.first, experts.activation, x, x_sf, gates, hidden)
        if encoding.codes == "fp8":
            totals = None if schedule.unsorted else schedule.totals
            _quantize(plan, hidden, totals, rows["codes"], rows["scales"], encoding.group)
        last(rows.get("codes", hidden), rows.get("scales"), None, terms)
        # An empty wave should start few programs.
        programs = num_tokens if schedule.bounds is None else 16 * plan.device.multiprocessors
        plan.launch(
            sum_choices, (programs, -(-hidden_size // _SUM_BLOCK)),
            terms, slot_ids, None if schedule.unsorted else schedule.positions, y,
            schedule.bounds, wave, num_tokens, top_k, hidden_size, num_slots,
            SPLITS=last_tile.splits, BLOCK=_SUM_BLOCK, num_warps=4,
            maxnreg=128,  # left to itself, ptxas spills to fit one more program
        )  # fmt: skip


def _plan_quantize(plan: Planner, x: Tensor, group: int) -> None:
    codes = plan.output(x.shape, torch.float8_e4m3fn)
    scales = plan.output((len(x), -(-x.shape[1] // group)), torch.float32)
    _quantize(plan, x, None, codes, scales, group)


def _quantize(
    plan: Planner, rows: Tensor, totals: Tensor | None, codes: Tensor, scales: Tensor, group: int
) -> None:
    num_rows, width = rows.shape
    group_size, tile_rows, block = (width, 4, 1024) if group == WHOLE_ROW else (group, 32, group)
    plan.launch(
        quantize_groups, (-(-num_rows // tile_rows), scales.shape[1]),
        rows, totals, codes, scales, num_rows, width, group_size,
        ROWS=tile_rows, BLOCK=block, num_warps=4,
    )  # fmt: skip


def plan_projection(
    plan: Planner,
    schedule: Schedule,
    tile: Tile,
    projection: Projection,
    activation: Activation | None,
    rows: Tensor,
    row_scales: Tensor | None,
    gates: Tensor | None,
    out: Tensor,
) -> None:
    codes, encoding, rows_tma, codes_tma = projection.codes, projection.encoding, None, None
    if tile.tma and codes.dim() == 3 and projection.is_aligned and _suits_tma(codes):
        codes_tma = Tma(codes, [1, tile.outputs, tile.inputs // encoding.per_element])
        if activation is None and _suits_tma(rows):  # only a first projection gathers its rows
            rows_tma = Tma(rows, [tile.rows, tile.inputs])
    if tile.flatten and rows_tma is None:
        tile = replace(tile, flatten=False)  # it would hold every stage's addresses in registers

    most_work = schedule.most_tiles * -(-projection.width * projection.parts // tile.outputs)
    # Beyond a few dozen waves, a program that finds no work costs more than balance gains.
    programs = min(most_work, plan.device.multiprocessors * (1 if tile.persistent else 64))
    constants = _NO_CONSTANTS if activation is None else activation.constants
    plan.launch(
        project, (programs, tile.splits),
        rows, row_scales, rows_tma,
        codes, codes_tma, projection.output_scale, projection.group_scale,
        projection.group_offset, projection.subscale, projection.suboffset, projection.zero,
        projection.input_order, projection.input_factor, projection.bias,
        schedule.totals, schedule.tiles, schedule.pairs, schedule.weights,
        gates, out, projection.width, rows.shape[1],
        codes.stride(0), codes.stride(1), codes.stride(2) if codes.dim() == 4 else None,
        codes.stride(-1),
        schedule.num_rows, schedule.top_k, codes.shape[0], int(schedule.unsorted),
        constants.alpha, constants.beta, constants.limit,
        ACTIVATION=_kernel_name(activation), PARTS=projection.parts, ENCODING=encoding,
        TILE=replace(tile, persistent=False),  # only the grid differs, so one kernel serves both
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
    return inner == 1 and all(step > 0 and step * tensor.itemsize % 16 == 0 for step in outer)


def _check_call(
    experts: Experts, x: Tensor, x_sf: Tensor | None, slot_ids: Tensor, weights: Tensor
) -> None:
    (num_tokens, top_k), hidden = slot_ids.shape, experts.last.width
    if not 0 < num_tokens * top_k <= _MOST_PAIRS:
        raise ValueError(f"one call takes 1 to {_MOST_PAIRS} expert ids, got {num_tokens * top_k}")
    is_fp8 = experts.first.encoding.codes == "fp8"
    check_buffer("x", x, (num_tokens, hidden), torch.float8_e4m3fn if is_fp8 else experts.dtype)
    check_buffer("slot_ids", slot_ids, (num_tokens, top_k), torch.int32)
    check_buffer("weights", weights, (num_tokens, top_k), torch.float32)
    if is_fp8 != (x_sf is not None):
        raise ValueError("x_sf must be given exactly if x is FP8")
    if x_sf is not None:
        shape = (num_tokens, -(-hidden // experts.first.encoding.group))
        check_buffer("x_sf", x_sf, shape, torch.float32)
