"""The products of backward passes and adapters, each run as a last projection.

The host knows the counts, so it writes the schedule itself. A transposed product swaps the matrix's
strides. Codes can only be read along their inputs, so quantized matrices are expanded first.
Shapes: R rows, S slots, N outputs and K inputs of a matrix.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .device import Device, device_of
from .experts import Experts, Projection
from .forward import plan_projection
from .kernels.expand import expand
from .plan import Planner
from .schedule import Schedule
from .tiles import Tile, choose_tiles, default_choice

_MOST_EXPANDED = 2**28  # bytes, unless one matrix is larger
_EXPAND_TILE = Tile(rows=0, outputs=64, inputs=64, warps=8, stages=1)


def multiply(
    experts: Experts,
    name: str,
    rows: Tensor,
    counts: Mapping[int, int],
    transposed: bool,
    device: Device | None = None,
) -> Tensor:
    """A `GroupedProduct`, once `experts` is bound."""
    stored, part = _find(experts, name)
    shape = stored.width, (experts.first if name == "w2" else experts.last).width
    outputs, inputs = shape[::-1] if transposed else shape
    device = device or device_of(stored.codes.device)
    if not (
        (rows.shape, rows.device) == ((sum(counts.values()), inputs), stored.codes.device)
        and all(0 <= slot < experts.num_slots and count > 0 for slot, count in counts.items())
    ):
        raise ValueError(
            f"{name} cannot take rows {list(rows.shape)} on {rows.device} for the slots {counts}"
        )
    y = rows.new_empty(len(rows), outputs, dtype=torch.float32)
    if not counts:
        return y
    rows, row_scales = _round_rows(rows, experts.dtype)
    bias = None if transposed or stored.bias is None else stored.bias[:, part :: stored.parts]
    choice, ones = default_choice(len(rows) / len(counts)), y.new_ones(len(y))
    plan = Planner(device)

    def project(matrices: Tensor, bias: Tensor | None, spans: Mapping[int, range]) -> None:
        plain = Projection(
            codes=matrices.mT if transposed else matrices,
            is_aligned=matrices.data_ptr() % 16 == 0,
            bias=None if bias is None else bias.contiguous(),
        )
        alone = Experts(experts.dtype, experts.activation, first=plain, last=plain)
        tile = choose_tiles(alone, choice, device, len(rows))[-1]
        # fp32 results leave through shared memory, where a wide or overlapped tile has no room.
        tile = replace(tile, outputs=min(tile.outputs, 128), flatten=False)
        schedule = _schedule(spans, tile, ones)
        plan_projection(plan, schedule, tile, plain, None, rows, row_scales, None, y)

    edges = itertools.pairwise(itertools.accumulate(counts.values(), initial=0))
    slots, spans = [*counts], [range(*pair) for pair in edges]
    if stored.encoding.codes == "plain":
        project(stored.codes[:, part :: stored.parts], bias, dict(zip(slots, spans, strict=True)))
    else:
        step = max(_MOST_EXPANDED // (outputs * inputs * rows.itemsize), 1)
        scratch = rows.new_empty(min(step, len(slots)), *shape)
        for start in range(0, len(slots), step):
            some = _int32(slots[start : start + step], rows.device)
            _expand(plan, stored, part, some, scratch)
            own_bias = None if bias is None else bias.index_select(0, some)
            project(scratch, own_bias, dict(enumerate(spans[start : start + step])))
    plan.run_once()
    return y


def _find(experts: Experts, name: str) -> tuple[Projection, int]:
    """The stored matrix that holds this projection, and which of its parts that is."""
    found = {"w1": (experts.gate or experts.first, 0), "w2": (experts.last, 0)}
    if experts.activation.is_gated:
        found["w3"] = experts.first, experts.first.parts - 1
    return found[name]


def _round_rows(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Rows in `dtype`; for fp16, whose range is too small for gradients, also their scales [R]."""
    scales = None
    if dtype == rows.dtype == torch.float16:
        scales = rows.new_ones(len(rows), dtype=torch.float32)  # so that one kernel serves both
    elif dtype == torch.float16:
        scales = (rows.abs().amax(dim=1).float() / 2**15).clamp_min(torch.finfo(torch.float32).tiny)
        rows = rows / scales[:, None]
    rows = rows.to(dtype).contiguous()
    return rows.clone() if rows.data_ptr() % 16 else rows, scales  # TMA needs the alignment


def _int32(values: Sequence[int], place: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cpu").to(place)


def _schedule(spans: Mapping[int, range], tile: Tile, ones: Tensor) -> Schedule:
    """`spans` has each matrix's rows. A last projection reads neither `pairs` nor `positions`."""
    tiles = [(slot, row, span.stop) for slot, span in spans.items() for row in span[:: tile.rows]]
    table = _int32([len(tiles), len(ones), *itertools.chain(*tiles)], ones.device)
    return Schedule(
        totals=table[:2],
        tiles=table[2:].view(-1, 3),
        pairs=table,
        weights=ones,
        positions=table,
        num_rows=len(ones),
        most_tiles=len(tiles),
        top_k=1,
    )


def _expand(plan: Planner, stored: Projection, part: int, slots: Tensor, out: Tensor) -> None:
    """Writes these slots' matrices to the start of `out`, [S, N, K]."""
    (_, width, inputs), tile = out.shape, _EXPAND_TILE
    plan.launch(
        expand, (-(-inputs // tile.inputs), -(-width // tile.outputs), len(slots)),
        stored.codes, stored.output_scale, stored.group_scale, stored.group_offset,
        stored.subscale, stored.suboffset, stored.zero, stored.input_order, stored.input_factor,
        slots, out, part, width, inputs, stored.codes.stride(0), stored.codes.shape[2],
        PARTS=stored.parts, ENCODING=stored.encoding, TILE=tile, num_warps=tile.warps,
        maxnreg=128,  # left to itself, ptxas may spill to fit one more program
    )  # fmt: skip
