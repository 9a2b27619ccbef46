"""DeepGEMM's two ways of grouping rows by slot.

Shapes: T tokens, K experts per token, L slots, C inputs and N outputs of one GEMM.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from ..shared.sorted_rows import sort_by_slot

# Rows for each slot. The kernel stores whole tiles, so one that overhangs corrupts the next.
_MASKED_CAPACITY = 128

_Operand = Tensor | tuple[Tensor, Tensor]


def fits_masked_layout(num_tokens: int) -> bool:
    """Blackwell's tile is a setting of the whole process, which other libraries change."""
    import deep_gemm

    tile_rows: int = deep_gemm.get_mk_alignment_for_contiguous_layout()
    return num_tokens <= _MASKED_CAPACITY and _MASKED_CAPACITY % tile_rows == 0


class Groups(ABC):
    """Where each (token, choice) lies in the GEMM's operands."""

    def __init__(self, positions: Tensor, shape: tuple[int, ...]) -> None:
        self._positions = positions
        self._shape = torch.Size(shape)

    def multiply(
        self, rows: Tensor, row_scales: Tensor | None, matrices: Tensor, scales: Tensor | None
    ) -> Tensor:
        """[T, K or 1, C] by [L, N, C] to bf16 [T, K, N], which holds anything at an id of -1."""
        out = rows.new_empty(self._shape.numel() + 1, matrices.shape[1], dtype=torch.bfloat16)
        if row_scales is None or scales is None:
            self._gemm(self._place(rows), matrices, self._operand(out))
        else:
            codes = self._place(rows.view(torch.uint8)).view(rows.dtype)
            # Blackwell checks the scales of unused rows too.
            a = (codes, self._place(row_scales, fill=1))
            self._gemm(a, (matrices, scales), self._operand(out))
        return out[self._positions]

    @abstractmethod
    def _gemm(self, a: _Operand, b: _Operand, out: Tensor) -> None: ...

    def _place(self, rows: Tensor, fill: float | None = None) -> Tensor:
        buffer = rows.new_empty(self._shape.numel() + 1, rows.shape[2])
        if fill is not None:
            buffer.fill_(fill)
        buffer[self._positions] = rows
        return self._operand(buffer)

    def _operand(self, buffer: Tensor) -> Tensor:
        # The extra last row absorbs the choices whose id is -1.
        return buffer[:-1].view(*self._shape, -1)


class ContiguousGroups(Groups):
    """One list of rows, in which each slot starts at a tile.

    Given each slot's end, the kernel visits only the tiles in use. Given each row's slot, it would
    load and store those of the padding and of the ids of -1 too.
    """

    def __init__(self, slot_ids: Tensor, num_slots: int, expected_rows: int) -> None:
        import deep_gemm

        align = deep_gemm.get_mk_alignment_for_contiguous_layout()
        rows = sort_by_slot(slot_ids, num_slots, align=align)
        super().__init__(rows.positions, (len(rows.slots),))
        self._ends, self._expected_rows = rows.unpadded_ends, expected_rows

    def _gemm(self, a: _Operand, b: _Operand, out: Tensor) -> None:
        import deep_gemm

        if isinstance(a, tuple):
            gemm = deep_gemm.m_grouped_fp8_fp4_gemm_nt_contiguous
        else:
            gemm = deep_gemm.m_grouped_bf16_gemm_nt_contiguous
        gemm(
            a,
            b,
            out,
            self._ends,
            use_psum_layout=True,
            expected_m_for_psum_layout=self._expected_rows,
        )


class MaskedGroups(Groups):
    """A fixed tile for each slot, with a count of the rows in use. Idle slots cost nothing."""

    def __init__(self, slot_ids: Tensor, num_slots: int, expected_rows: int) -> None:
        rows = sort_by_slot(slot_ids, num_slots)
        self._counts = rows.ends.diff(prepend=rows.ends.new_zeros(1))
        self._expected_rows = expected_rows
        places = slot_ids * _MASKED_CAPACITY + rows.positions - (rows.ends - self._counts)[slot_ids]
        positions = torch.where(slot_ids < 0, num_slots * _MASKED_CAPACITY, places)
        super().__init__(positions, (num_slots, _MASKED_CAPACITY))

    def _gemm(self, a: _Operand, b: _Operand, out: Tensor) -> None:
        import deep_gemm

        if isinstance(a, tuple):
            deep_gemm.m_grouped_fp8_fp4_gemm_nt_masked(a, b, out, self._counts, self._expected_rows)
        else:
            deep_gemm.m_grouped_bf16_gemm_nt_masked(a, b, out, self._counts, self._expected_rows)
