"""Our packing against FlashInfer's own helpers."""

from importlib import import_module

import pytest
import torch

from moe_backends.shared.flashinfer_calls import ACTIVATION_CODES, mma_scale_view
from moe_contracts import ActivationType
from tests.providers.kernels import KERNELS, same_bits, stacked

pytestmark = pytest.mark.providers

HIDDEN, WIDTH = 512, 256
MEGA = "moe_ep.backends.mega.kernel.sm100"


def flashinfer(module):
    return import_module(f"flashinfer.{module}")


def load(name):
    return KERNELS[name].sized(HIDDEN, WIDTH).load()


def swizzled(scales):
    """block_scale_interleave needs a GPU; this is FlashInfer's torch version of it."""
    swizzle = flashinfer("fused_moe.prepare")._swizzle_cutile_fp4_scales
    return swizzle(scales.view(torch.uint8), scale_block_size=16).view(scales.shape)


def test_trtllm_gen_bf16():
    unit, experts = load("flashinfer-gen-bf16")
    theirs = flashinfer("fused_moe.prepare").prepare_trtllm_bf16_weights(
        stacked(experts, "w3.weight", "w1.weight"),
        stacked(experts, "w2.weight"),
        num_local_experts=len(experts),
        hidden_size=HIDDEN,
        intermediate_size=WIDTH,
    )
    assert same_bits(unit.weights["weight1"], theirs["gemm1_weights"])
    assert same_bits(unit.weights["weight2"], theirs["gemm2_weights"])


def test_trtllm_gen_fp8_rows():
    x = torch.randn(5, HIDDEN, generator=torch.Generator().manual_seed(0)).bfloat16()
    codes, scales = KERNELS["flashinfer-gen-fp8"].build().quantize_input(x)
    theirs = flashinfer("fused_moe.prepare")._deepseek_fp8_quantize_activations(x)
    assert all(map(same_bits, (codes, scales.T), theirs))


@pytest.mark.parametrize("name", ["flashinfer-gen-nvfp4", "flashinfer-gen-mxfp4"])
def test_trtllm_gen_fp4(name):
    core = flashinfer("fused_moe.core")
    unit, experts = load(name)
    for gemm, projections, row_order in (
        (1, ("w3", "w1"), core._maybe_get_cached_w3_w1_permute_indices),
        (2, ("w2",), core.get_w2_permute_indices_with_cache),
    ):
        codes = stacked(experts, *(f"{p}.weight" for p in projections))
        order = row_order({}, codes[0], 128)
        assert same_bits(unit.weights[f"weight{gemm}"], codes[:, order])

        scales = stacked(experts, *(f"{p}.weight_scale" for p in projections)).view(torch.uint8)
        scale_order = row_order({}, scales[0], 128, num_elts_per_sf=16)
        assert same_bits(unit.weights[f"scale{gemm}"], swizzled(scales[:, scale_order]))

        if KERNELS[name].bias:
            bias = stacked(experts, *(f"{p}.bias" for p in projections)).float()
            assert same_bits(unit.weights[f"bias{gemm}"], bias[:, order])


def test_cutedsl_hopper():
    unit, experts = load("flashinfer-cutedsl-bf16")
    kernel = flashinfer("fused_moe.cute_dsl.sm90_contiguous_gather_grouped_gemm_act_fusion")
    theirs = kernel.interleave_up_gate_sm90(stacked(experts, "w1.weight", "w3.weight"))
    assert same_bits(unit.weights["weight1"], theirs)


def test_cutedsl_blackwell():
    unit, experts = load("flashinfer-cutedsl-nvfp4")
    codes, scales = flashinfer("fused_moe.prepare").interleave_cute_dsl_moe_weights(
        stacked(experts, "w3.weight", "w1.weight"),
        stacked(experts, "w3.weight_scale", "w1.weight_scale"),
    )
    assert same_bits(unit.weights["weight1"], codes)
    theirs = flashinfer("cute_dsl.utils").convert_sf_to_mma_layout(
        swizzled(scales), m=2 * WIDTH, k=HIDDEN, num_groups=len(experts)
    )
    ours = mma_scale_view(unit.weights["scale1"])
    assert same_bits(ours, theirs)
    assert ours.stride() == theirs.stride()


def test_b12x_reads_our_scales_in_place():
    unit, experts = load("flashinfer-b12x")
    read = flashinfer("cute_dsl.utils").convert_sf_from_mma_layout(
        mma_scale_view(unit.weights["scale1"]), m=2 * WIDTH, k=HIDDEN, num_groups=len(experts)
    )
    theirs = swizzled(stacked(experts, "w3.weight_scale", "w1.weight_scale"))
    assert same_bits(read, theirs.flatten(0, 1))
    assert read.data_ptr() == unit.weights["scale1"].data_ptr()


def test_mega(monkeypatch):
    monkeypatch.setattr(flashinfer("quantization"), "block_scale_interleave", swizzled)
    unit, experts = load("flashinfer-mega")
    pack = flashinfer("moe_ep").MoEWeightPack(
        stacked(experts, "w1.weight", "w3.weight"),
        stacked(experts, "w2.weight"),
        stacked(experts, "w1.weight_scale", "w3.weight_scale"),
        stacked(experts, "w2.weight_scale"),
    )
    theirs = flashinfer(f"{MEGA}.bf16_nvfp4_bf16_cutedsl.weights").preprocess_mega_weights(
        pack, intermediate_size=WIDTH, hidden_size=HIDDEN
    )
    for gemm, (codes, scales) in enumerate(theirs, 1):
        assert same_bits(unit.weights[f"weight{gemm}"], codes.mT.view(torch.uint8))
        assert same_bits(unit.weights[f"scale{gemm}"].flatten(1), scales)


def test_activation_codes():
    theirs = flashinfer("tllm_enums").ActivationType
    for kind in (ActivationType.Swiglu, ActivationType.Relu2, ActivationType.GegluTanh):
        assert ACTIVATION_CODES[kind] == theirs[kind.name]
