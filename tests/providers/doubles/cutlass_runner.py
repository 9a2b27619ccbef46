"""The CUTLASS MoE runner inside both TensorRT-LLM and FlashInfer, after its moe_kernels.cu."""

import torch

from .boundary import expect, expect_aligned
from .numerics import entry, require_distinct, route, swiglu


def check_routing(x, ids, weights):
    _, top_k = expect("token_selected_experts", ids, torch.int32, (len(x), None))
    expect("token_final_scales", weights, torch.float32, (len(x), top_k))
    expect_aligned(input=x)


def run(
    x_TH,
    ids_TK,
    weights_TK,
    experts,
    dtype,
    first,
    second,
    biases=(None, None),
    swiglu_parameters=(),
):
    """`first` and `second` are the two products, each taking (expert, rows) and scaling itself.

    Both round to `dtype` before their bias is added. The first gives up, then gate.
    """
    require_distinct(ids_TK, experts)
    first_bias, second_bias = biases

    def run_expert(expert, tokens, weights_M1):
        both = first(expert, x_TH[tokens]).to(dtype).float() + entry(first_bias, expert, 0)
        up, gate = both.chunk(2, -1)
        inner_MI = swiglu(gate, up, *(entry(values, expert) for values in swiglu_parameters))
        out_MH = second(expert, inner_MI).to(dtype).float() + entry(second_bias, expert, 0)
        return out_MH * weights_M1

    return route(ids_TK, weights_TK, experts, x_TH.shape[1], run_expert).to(dtype)
