"""Stands in for two ops of vLLM, after marlin_moe_wna16/ and moe_align_sum_kernels.cu."""

import functools
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from .boundary import expect, expect_aligned, expect_multiple, not_modelled, require, standing_in
from .numerics import FP4_VALUES, FP8, HALVES, as_bytes, ceil_div, nibbles, scaled

LIBRARY = "_moe_C_stable_libtorch.abi3.so"
ALIGN_SCHEMA = (
    "moe_align_block_size(Tensor topk_ids, int num_experts, int block_size, "
    "Tensor! sorted_token_ids, Tensor! experts_ids, Tensor! num_tokens_post_pad, "
    "Tensor? maybe_expert_map, Tensor(a!)? scatter_idx=None) -> ()"
)
GEMM_SCHEMA = (
    "moe_wna16_marlin_gemm(Tensor! a, Tensor? c_or_none, Tensor! b_q_weight, "
    "Tensor? b_bias_or_none, Tensor! b_scales, Tensor? global_scale, Tensor? b_zeros_or_none, "
    "Tensor! workspace, Tensor sorted_token_ids, Tensor! expert_ids, "
    "Tensor! num_tokens_past_padded, Tensor! topk_weights, int moe_block_size, int top_k, "
    "bool mul_topk_weights, int b_type_id, int size_m, int size_n, int size_k, "
    "bool use_atomic_add, bool use_fp32_reduce, bool is_zp_float, int thread_k, int thread_n, "
    "int blocks_per_sm) -> Tensor"
)

# The most multiprocessors that a card of each generation has.
MULTIPROCESSORS = {80: 108, 86: 84, 89: 142, 90: 132, 100: 148, 120: 188}


def _type_id(exponent=0, mantissa=0, signed=0, bias=0, finite_only=0, nan_repr=1):
    return exponent | mantissa << 8 | signed << 16 | bias << 17 | finite_only << 49 | nan_repr << 50


UINT4 = _type_id(mantissa=4)
UINT4B8 = _type_id(mantissa=4, bias=8)
FLOAT4 = _type_id(exponent=2, mantissa=1, signed=1, finite_only=1, nan_repr=0)


@contextmanager
def installed(sm):
    """The package is a folder with an empty library in it. Importing the package is an error."""
    operators = {ALIGN_SCHEMA: _align, GEMM_SCHEMA: functools.partial(_gemm, MULTIPROCESSORS[sm])}
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        package = Path(folder, "vllm")
        package.mkdir()
        (package / "__init__.py").write_text('raise ImportError("this changes Inductor settings")')
        (package / LIBRARY).touch()
        patch.setattr(sys, "path", [folder, *sys.path])
        patch.setattr(torch.ops, "load_library", lambda path: Path(path).stat())
        with standing_in([], {}, {"_moe_C": operators}) as calls:
            yield calls


def _align(ids, experts, block, sorted_ids, block_experts, total, expert_map, scatter_idx=None):
    not_modelled(expert_map=expert_map, scatter_idx=scatter_idx)
    expect("topk_ids", ids, (torch.int32, torch.int64), (None, None))
    (capacity,) = expect("sorted_token_ids", sorted_ids, torch.int32, (None,))
    expect("experts_ids", block_experts, torch.int32, (None,))
    expect("num_tokens_post_pad", total, torch.int32, (1,))
    require(len(block_experts) >= ceil_div(capacity, block), "experts_ids is too short")
    require(experts <= 992, "the experts, padded to whole warps, must number under 1024")
    sorted_ids.fill_(ids.numel())
    block_experts[: ceil_div(capacity, block)] = -1
    start = 0
    for expert in ids[(ids >= 0) & (ids < experts)].unique().tolist():
        # Atomics decide the order within an expert, so the double does not keep it ascending.
        slots = torch.where(ids.flatten() == expert)[0].flip(0)
        end = start + ceil_div(len(slots), block) * block
        require(end <= capacity, "sorted_token_ids is too short")
        sorted_ids[start : start + len(slots)] = slots
        block_experts[start // block : end // block] = expert
        start = end
    total.fill_(start)


def read_codes(words):
    """[C / 16, 2 N] words to [N, C] codes. A word is one lane's share of a 16 x 16 MMA tile."""
    # Axes: 16 inputs, 64 outputs, lane / 4, lane % 4, 16 outputs, odd input, 8 outputs, 8 inputs.
    fields = nibbles(words).view(len(words), -1, 8, 4, 4, 2, 2, 2)
    return fields.permute(1, 4, 6, 2, 0, 7, 3, 5).reshape(-1, 16 * len(words))


def _transpose_runs(values, rows, columns):
    return values.unflatten(-1, (-1, rows, columns)).mT.flatten(-3)


def read_scales(stored):
    """[groups, N] in the lanes' order to [N, groups]. A single group has an order of its own."""
    if len(stored) == 1:
        return stored.view(-1, 4, 4, 2).transpose(1, 2).reshape(-1, 1)
    return _transpose_runs(stored, 8, 8).T


def read_zero_points(words):
    return _transpose_runs(_transpose_runs(nibbles(words), 2, 4), 8, 8).T


def read_fp4_scales(stored, dtype):
    """Shifts each byte into a 16-bit float, as the kernel does, with no change of exponent bias."""
    bits = read_scales(_transpose_runs(as_bytes(stored), 2, 2)).to(torch.int16)
    if stored.dtype == FP8 and dtype == torch.bfloat16:
        return ((bits & 0x80) << 7 | (bits & 0x7F) << 4).view(dtype).float()
    return (bits << 7).view(dtype).float()


def _check_quantization(type_id, dtype, scales, global_scale, zeros, experts, outputs, inputs):
    not_modelled(b_type_id=type_id not in (UINT4, UINT4B8, FLOAT4))
    scale_dtypes = (FP8, torch.float8_e8m0fnu) if type_id == FLOAT4 else dtype
    _, groups, _ = expect("b_scales", scales, scale_dtypes, (experts, None, outputs))
    expect_multiple(groups, size_k=inputs)
    sizes = {FP8: (16,), torch.float8_e8m0fnu: (32,)}.get(scales.dtype, (32, 64, 128, inputs))
    require(inputs // groups in sizes, f"no kernel takes groups of {inputs // groups}")
    if scales.dtype == torch.float8_e8m0fnu:
        require(dtype == torch.bfloat16, "MXFP4 has bf16 kernels only")
    if scales.dtype == FP8:
        require(global_scale is not None, "NVFP4 needs global_scale")
        expect("global_scale", global_scale.flatten(), torch.float32, (experts,))
    else:
        require(global_scale is None, "global_scale is for NVFP4 only")
    if type_id == UINT4:
        expect("b_zeros", zeros, torch.int32, (experts, groups, outputs // 8))
    else:
        require(zeros is None, "zero points need the uint4 type")


def _product(a_MC, words, scales, zeros, type_id):
    """The accumulator, before the global scale and the routing weight."""
    codes_NC, dtype = read_codes(words), a_MC.dtype
    group = codes_NC.shape[1] // len(scales)
    if type_id == FLOAT4:
        weight_NC = scaled(FP4_VALUES[codes_NC.int()], read_fp4_scales(scales, dtype), group)
        # NVFP4 codes keep their own exponent bias too; global_scale has to make up for both.
        unbiased = 2.0 ** (-14 if dtype == torch.float16 else -126) if scales.dtype == FP8 else 1
        return (a_MC.float() @ weight_NC.T).double() * unbiased
    zero = 8 if zeros is None else read_zero_points(zeros).repeat_interleave(group, 1)
    levels_NC, scales_NG = codes_NC.float() - zero, read_scales(scales).float()
    if len(scales) == 1:  # the sum is rounded first, and only then meets its scale
        return (a_MC.float() @ levels_NC.T).to(dtype).float() * scales_NG.T
    return a_MC.float() @ scaled(levels_NC, scales_NG, group).to(dtype).float().T


def _slots_by_expert(sorted_ids, block_experts, total, block, slots, experts):
    expect("sorted_token_ids", sorted_ids, torch.int32, (None,))
    expect("expert_ids", block_experts, torch.int32, (None,))
    expect("num_tokens_past_padded", total, torch.int32, (1,))
    blocks = int(total) // block
    require(blocks <= min(len(sorted_ids) // block, len(block_experts)), "too few blocks given")
    table, owners = sorted_ids[: blocks * block].view(blocks, block), block_experts[:blocks]
    require(bool(((owners >= 0) & (owners < experts)).all()), "a block in use has no expert")
    real = table < slots
    require(
        bool((table >= 0).all() and (real[:, :-1] >= real[:, 1:]).all()),
        "a block must hold its slots first and its padding last",
    )
    for expert in owners.unique().tolist():
        yield expert, table[real & (owners == expert)[:, None]].long()


def _gemm(
    multiprocessors,
    a,
    c,
    words,
    bias,
    scales,
    global_scale,
    zeros,
    workspace,
    sorted_ids,
    block_experts,
    total,
    topk_weights,
    block,
    top_k,
    mul_topk_weights,
    type_id,
    size_m,
    size_n,
    size_k,
    use_atomic_add,
    use_fp32_reduce,
    is_zp_float,
    thread_k,
    thread_n,
    blocks_per_sm,
):
    tuned = (thread_k, thread_n, blocks_per_sm) != (-1, -1, -1)
    not_modelled(b_bias=bias, is_zp_float=is_zp_float, thread_config=tuned)
    require(block in (8, 16, 32, 48, 64), f"unsupported moe_block_size {block}")
    require(min(size_m, size_n, size_k) > 0, "the product must not be empty")
    expect_multiple(64, size_n=size_n, size_k=size_k)
    require(size_n % 128 == 0 or size_k % 128 == 0, "no thread tile is 64 x 64")
    expect("a", a, HALVES, (size_m, size_k))
    experts, _, _ = expect("b_q_weight", words, torch.int32, (None, size_k // 16, 2 * size_n))
    _check_quantization(type_id, a.dtype, scales, global_scale, zeros, experts, size_n, size_k)
    slots = size_m * top_k
    c = a.new_full((slots, size_n), torch.nan) if c is None else c
    expect("c", c, a.dtype, (slots, size_n))
    expect_aligned(a=a, c=c, b_q_weight=words, b_scales=scales, sorted_token_ids=sorted_ids)
    expect("workspace", workspace, torch.int32, (None,))
    locks = min(size_n // 64 * (len(sorted_ids) // block), 4 * multiprocessors)
    require(len(workspace) >= locks, f"workspace must hold {locks} locks")
    require(not workspace.any(), "the workspace's locks must start at zero")
    if mul_topk_weights:
        require(topk_weights.is_contiguous(), "topk_weights must be contiguous")
        expect("topk_weights", topk_weights.flatten(), torch.float32, (slots,))

    for expert, rows in _slots_by_expert(sorted_ids, block_experts, total, block, slots, experts):
        zero_points = None if zeros is None else zeros[expert]
        out_MN = _product(a[rows // top_k], words[expert], scales[expert], zero_points, type_id)
        factor = 1.0 if global_scale is None else global_scale.flatten()[expert]
        if mul_topk_weights:
            weights_M1 = topk_weights.flatten()[rows, None] * factor
            c[rows] = out_MN.to(a.dtype) * weights_M1.to(a.dtype)
        else:
            c[rows] = (out_MN * factor).to(a.dtype)
    return c
