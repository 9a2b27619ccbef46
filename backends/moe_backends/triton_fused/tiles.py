"""Tile shapes, and the choice among them.

Each kind of weight has three, by the number of rows that an expert can expect. A decode tile is
narrow and deep: one token has to keep every multiprocessor's loads in flight. A prefill tile is
as large as registers allow. Nothing here depends on the routing, only on the token count.
Variants whose worth only timing can show are offered to the tuner.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from .encoding import KernelFormat
from .experts import Experts, Projection

if TYPE_CHECKING:
    from .device import Device

REGIMES = ("decode", "batch", "prefill")
_MOST_SPLIT_PAIRS = 256  # more fill the multiprocessors unsplit


@dataclass(frozen=True)
class Tile:
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    transposed: bool = False  # weights @ rows.T, in place of rows @ weights.T
    tma: bool = False  # where strides allow it
    flatten: bool = False  # load the next tile's operands during this one's epilogue
    persistent: bool = False  # one program for each multiprocessor
    splits: int = 1  # programs that each take a part of the inputs, and write a sum of their own
    synchronous: bool = False  # wait for each step's product before the next step's upcast

    @property
    def takes_unsorted(self) -> bool:
        return self.rows == 16


def _family(decode: Tile, batch: Tile, prefill: Tile) -> dict[str, Tile]:
    return dict(zip(REGIMES, (decode, batch, prefill), strict=True))


_FP32 = _family(Tile(16, 32, 32, 4, 3), Tile(32, 64, 16, 4, 3), Tile(32, 64, 16, 4, 3))
_HALF = _family(Tile(16, 32, 128, 4, 5), Tile(64, 128, 64, 4, 4), Tile(128, 128, 64, 8, 3))
_FP8 = _family(
    Tile(16, 64, 128, 4, 6, transposed=True), Tile(64, 128, 128, 4, 4), Tile(128, 128, 128, 8, 3)
)
_PACKED = _family(
    Tile(16, 64, 256, 4, 4, transposed=True),
    Tile(64, 64, 128, 4, 3, transposed=True),
    Tile(128, 128, 64, 8, 3, transposed=True),
)
# Rows gathered element by element need an address for each.
_REORDERED = _family(
    Tile(16, 64, 128, 4, 3, transposed=True),
    Tile(32, 128, 64, 8, 3, transposed=True),
    Tile(32, 128, 64, 8, 3, transposed=True),
)


def tile_choices(encodings: Iterable[KernelFormat], dtype: torch.dtype, sm: int) -> tuple[str, ...]:
    """The regimes, and those of their variants that differ from them for these weights."""
    choices = [*REGIMES, "decode_split_k"]
    for encoding in encodings:
        has_tensor_cores = dtype != torch.float32 or encoding.codes == "fp8"
        if _is_large(sm) and has_tensor_cores:
            choices.append("prefill_tma" if encoding.per_element > 1 else "prefill_dynamic")
            if encoding.codes == "fp8" and encoding.is_grouped:
                choices.append("prefill_small")
    return tuple(dict.fromkeys(choices))


def default_choice(rows_per_slot: float, beside_exchanges: bool = False) -> str:
    # Routing is uneven, so a tile is chosen while the mean fills only part of it.
    if rows_per_slot <= 64:
        return "decode" if rows_per_slot <= 8 else "batch"
    # A persistent program would wait for a multiprocessor that NCCL holds, and all others for it.
    return "prefill_dynamic" if beside_exchanges else "prefill"


def choose_tiles(
    experts: Experts, choice: str, device: "Device", num_pairs: int
) -> tuple[Tile, Tile, Tile]:
    """For a separate gate, the first projection and the last. All have the same number of rows."""
    regime, _, variant = choice.partition("_")

    def choose(projection: Projection) -> Tile:
        tile = _regime_tile(experts, projection, regime, device.sm)
        if variant == "split_k" and num_pairs <= _MOST_SPLIT_PAIRS and projection is experts.last:
            tile = replace(tile, splits=4)  # the first's activation needs whole sums
        elif variant == "dynamic":
            tile = replace(tile, persistent=False)
        elif variant == "tma":
            # In the compiled code it saves some registers, and adds barriers to each step.
            tile = replace(tile, tma=True)
        elif variant == "small":
            # Two programs fit a multiprocessor, so one multiplies while the other scales its sums.
            tile = replace(tile, rows=64, warps=4, persistent=False)
        if projection.encoding.per_element > 1 and device.has_wgmma_race:
            return replace(tile, synchronous=True)
        return tile

    return choose(experts.gate or experts.first), choose(experts.first), choose(experts.last)


def _is_large(sm: int) -> bool:
    """The data-centre chips from Hopper on have 227 KiB of shared memory, the others 99 or more."""
    return sm // 10 in (9, 10)


def _regime_tile(experts: Experts, projection: Projection, regime: str, sm: int) -> Tile:
    encoding = projection.encoding
    is_packed, is_large = encoding.per_element > 1, _is_large(sm)
    if experts.dtype == torch.float32 and encoding.codes != "fp8":
        tile = _FP32[regime]
        # Codes are interleaved over eight words, which a step cannot cut.
        return replace(tile, inputs=max(32, 8 * encoding.per_element)) if is_packed else tile
    is_reordered = any(p and p.input_order is not None for p in (experts.gate, experts.first))
    if is_packed:
        tile = (_REORDERED if is_reordered else _PACKED)[regime]
        # On SM100, zero points that are applied in fp32 would spill from the deeper tile.
        spills = sm // 10 == 10 and projection.zero is not None and experts.dtype == torch.float16
        if regime == "decode" and (encoding.per_element == 2 or spills):
            tile = replace(tile, inputs=128)
        return tile
    if is_reordered and regime != "decode":
        return replace(_HALF["batch"], rows=_REORDERED[regime].rows)

    is_strided = experts.last.codes.stride(-1) != 1
    if is_strided and experts.gate is not None and regime == "prefill":
        regime = "batch"  # a prefill tile has no registers for strided addresses and gates both
    tile = (_FP8 if encoding.codes == "fp8" else _HALF)[regime]
    if is_strided and regime != "decode":
        # More threads share its addresses. The smaller chips also stage it in registers.
        tile = replace(tile, warps=8, stages=tile.stages if is_large else 2)
    elif regime == "batch" and not is_large and sm != 80:
        tile = replace(tile, stages=3)  # two programs fit in 99 KiB
    if regime != "prefill" or not is_large:
        return tile
    tile = replace(tile, stages=4, tma=True, persistent=True)
    if encoding.is_grouped or experts.gate is not None or is_strided:
        return tile  # a block's partial sums, gates or strided addresses need the registers
    if sm == 90:  # SM100's epilogue would spill while it reads so wide a tile from tensor memory
        tile = replace(tile, outputs=256)
    # The last projection has few inputs, so its epilogue is a large share of each tile.
    # Overlapping it with the next tile leaves no registers for a bias 256 outputs wide.
    can_overlap = projection.bias is None or tile.outputs < 256
    return replace(tile, flatten=projection is experts.last and can_overlap)
