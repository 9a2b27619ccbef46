"""The calls to vLLM's two ops."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from moe_contracts import Int4Format, MoERunContext, WeightFormat

from ..shared.packing import Tensors
from ..shared.sorted_rows import padded_capacity

_BLOCK_ROWS = (8, 16, 32, 48, 64)
# The kernel wants up to four for each multiprocessor.
_NUM_LOCKS = 2048


@cache
def load_ops() -> None:
    """Registers torch.ops._moe_C. Importing vllm would change Inductor's settings for everyone."""
    spec = find_spec("vllm")
    if spec is None or spec.origin is None:
        raise ImportError('Marlin needs vllm: pip install "moe-core[marlin]"')
    torch.ops.load_library(Path(spec.origin).with_name("_moe_C_stable_libtorch.abi3.so"))


def weight_type_id(weight_format: WeightFormat) -> int:
    """vLLM's ScalarType.id: exponent bits, mantissa bits, sign, bias, finiteness and NaN kind."""
    if isinstance(weight_format, Int4Format):
        bias = 0 if weight_format.has_zero_point else 8
        return 4 << 8 | bias << 17 | 1 << 50
    return 2 | 1 << 8 | 1 << 16 | 1 << 49


class MarlinGemm:
    """One call's choices, sorted into blocks of rows that share a slot."""

    def __init__(
        self, ctx: MoERunContext, weights: Tensors, type_id: int, rows_per_slot: float
    ) -> None:
        load_ops()
        self._ctx, self._weights, self._type_id = ctx, weights, type_id
        ids, num_slots = ctx.slot_ids, len(weights["weight1"])
        block = next((b for b in _BLOCK_ROWS if rows_per_slot < 0.9 * b), _BLOCK_ROWS[-1])
        capacity = padded_capacity(ids.numel(), num_slots, block)
        self._block = block
        self._sorted_choices = ids.new_empty(capacity)
        self._block_slots = ids.new_empty(capacity // block)
        self._num_rows = ids.new_empty(1)
        self._locks = ids.new_zeros(_NUM_LOCKS)
        torch.ops._moe_C.moe_align_block_size(
            ids,
            num_slots,
            block,
            self._sorted_choices,
            self._block_slots,
            self._num_rows,
            None,
        )

    def multiply(self, rows: Tensor, gemm: int) -> Tensor:
        """A row for each token, or for each choice, to [T, K, N], unwritten at an id of -1."""
        ids, codes = self._ctx.slot_ids, self._weights[f"weight{gemm}"]
        out = rows.new_empty(ids.numel(), codes.shape[2] // 2)
        torch.ops._moe_C.moe_wna16_marlin_gemm(
            a=rows,
            c_or_none=out,
            b_q_weight=codes,
            b_bias_or_none=None,
            b_scales=self._weights[f"scale{gemm}"],
            global_scale=self._weights.get(f"global{gemm}"),
            b_zeros_or_none=self._weights.get(f"zeros{gemm}"),
            workspace=self._locks,
            sorted_token_ids=self._sorted_choices,
            expert_ids=self._block_slots,
            num_tokens_past_padded=self._num_rows,
            topk_weights=self._ctx.weights,
            moe_block_size=self._block,
            top_k=ids.numel() // len(rows),
            mul_topk_weights=False,
            b_type_id=self._type_id,
            size_m=len(rows),
            size_n=out.shape[1],
            size_k=rows.shape[1],
            use_atomic_add=False,
            use_fp32_reduce=True,
            is_zp_float=False,
            thread_k=-1,
            thread_n=-1,
            blocks_per_sm=-1,
        )
        return out.view(*ids.shape, -1)
