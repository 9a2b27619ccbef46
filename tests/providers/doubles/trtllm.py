"""Stands in for tensorrt-llm's fused_moe op, after torch_custom_ops.py and thop/moeOp.cpp."""

import functools

import torch

from . import cutlass_runner
from .autotuner import Autotuner
from .boundary import expect, expect_aligned, expect_multiple, not_modelled, require, standing_in
from .numerics import FP8, HALVES, entry, to_fp8

# The op's later arguments (tuning hints, activation_type, unpadded_hidden_size, out_tensor) differ
# between releases, so the double refuses them.
SCHEMA = (
    "fused_moe(Tensor input, Tensor token_selected_experts, Tensor token_final_scales, "
    "Tensor fc1_expert_weights, Tensor? fc1_expert_biases, Tensor fc2_expert_weights, "
    "Tensor? fc2_expert_biases, ScalarType output_dtype, Tensor[] quant_scales, "
    "Tensor? input_sf=None, bool swizzled_input_sf=True, Tensor? swiglu_alpha=None, "
    "Tensor? swiglu_beta=None, Tensor? swiglu_limit=None, int tp_size=1, int tp_rank=0, "
    "int ep_size=1, int ep_rank=0, int cluster_size=1, int cluster_rank=0, "
    "bool enable_alltoall=False, bool use_deepseek_fp8_block_scale=False, "
    "bool use_w4_group_scaling=False, bool use_int8_woq_per_channel=False, "
    "bool use_mxfp8_act_scaling=False, bool min_latency_mode=False, "
    "bool use_fused_finalize=True, int tune_max_num_tokens=8192) -> Tensor[]"
)


def installed(sm):
    tuner = Autotuner()
    operators = {"trtllm": {SCHEMA: functools.partial(_fused_moe, sm, tuner)}}
    modules = {
        "tensorrt_llm": {"fallbacks": tuner.fallbacks},
        "tensorrt_llm._torch": {},
        "tensorrt_llm._torch.autotuner": {"autotune": tuner.autotune},
    }
    return standing_in([], modules, operators)


def _fp8_products(fc1, fc2, quant_scales):
    require(len(quant_scales) == 4, "FP8 takes four quant_scales")
    fc1_dequant, fc2_quant, fc2_dequant, input_dequant = quant_scales
    expect("fc1 dequant", fc1_dequant, torch.float32, (len(fc1),))
    expect("fc2 quant", fc2_quant, torch.float32, (len(fc1),) if fc2_quant.dim() else ())
    expect("fc2 dequant", fc2_dequant, torch.float32, (len(fc1),))
    expect("fc1 input dequant", input_dequant, torch.float32, ())  # Only LoRA reads it.

    def first(expert, x_MH):
        return x_MH @ fc1[expert].float().T * fc1_dequant[expert]

    def second(expert, inner_MI):
        codes_MI = to_fp8(inner_MI * entry(fc2_quant, expert)).float()
        return codes_MI @ fc2[expert].float().T * fc2_dequant[expert]

    return first, second


def _plain_products(fc1, fc2):
    return (
        lambda expert, x_MH: x_MH @ fc1[expert].float().T,
        lambda expert, inner_MI: inner_MI.to(fc2.dtype).float() @ fc2[expert].float().T,
    )


def _fused_moe(
    sm,
    tuner,
    x,
    ids,
    weights,
    fc1,
    fc1_bias,
    fc2,
    fc2_bias,
    dtype,
    quant_scales,
    input_sf=None,
    swizzled_input_sf=True,
    alpha=None,
    beta=None,
    limit=None,
    tp_size=1,
    tp_rank=0,
    ep_size=1,
    ep_rank=0,
    cluster_size=1,
    cluster_rank=0,
    enable_alltoall=False,
    fp8_blocks=False,
    w4_groups=False,
    int8_channels=False,
    mxfp8_activations=False,
    min_latency_mode=False,
    use_fused_finalize=True,
    tune_max_num_tokens=8192,
):
    not_modelled(
        input_sf=input_sf,
        parallelism=(tp_size, tp_rank, ep_rank) != (1, 0, 0) or enable_alltoall,
        quantization=fp8_blocks or w4_groups or int8_channels or mxfp8_activations,
        min_latency_mode=min_latency_mode,
    )
    require((cluster_size, cluster_rank) == (1, 0), "clusters need min_latency_mode")
    require(sm >= (89 if x.dtype == FP8 else 80), f"SM{sm} has no {x.dtype} kernel")
    _, hidden = expect("input", x, (*HALVES, FP8), (None, None))
    experts, _, intermediate = expect("fc2_expert_weights", fc2, x.dtype, (None, hidden, None))
    expect("fc1_expert_weights", fc1, x.dtype, (experts, 2 * intermediate, hidden))
    expect_multiple(16 // x.element_size(), hidden_size=hidden, inter_size=intermediate)
    expect_aligned(fc1_expert_weights=fc1, fc2_expert_weights=fc2)
    require(dtype in HALVES and x.dtype in (dtype, FP8), f"{x.dtype} input cannot give {dtype}")
    cutlass_runner.check_routing(x, ids, weights)
    tuner.choose("fused_moe", ids, tune_max_num_tokens)
    if fc1_bias is not None or fc2_bias is not None:
        expect("fc1_expert_biases", fc1_bias, dtype, (experts, 2 * intermediate))
        expect("fc2_expert_biases", fc2_bias, dtype, (experts, hidden))
    for name, values in (("alpha", alpha), ("beta", beta), ("limit", limit)):
        if values is not None:
            expect(f"swiglu_{name}", values, torch.float32, (experts,))

    fp8 = x.dtype == FP8
    products = _fp8_products(fc1, fc2, quant_scales) if fp8 else _plain_products(fc1, fc2)
    biases, activation = (fc1_bias, fc2_bias), (alpha, beta, limit)
    return [
        cutlass_runner.run(x.float(), ids, weights, experts, dtype, *products, biases, activation)
    ]
