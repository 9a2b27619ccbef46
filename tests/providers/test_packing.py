"""Packing needs no provider: its inverse, and the weights that it must refuse."""

from dataclasses import replace

import pytest
import torch

from moe_contracts import Int4Format
from moe_contracts.weight_owner import pack_expert, unpack_slot
from tests.providers.kernels import KERNELS, same_bits


@pytest.mark.parametrize("sizes", [(512, 512), (160, 96)], ids=["whole-tiles", "padded"])
@pytest.mark.parametrize("name", KERNELS)
def test_unpack_restores_every_bit_and_pack_leaves_its_argument(name, sizes):
    kernel = replace(KERNELS[name].sized(*sizes), num_experts=2)
    unit, experts = kernel.load()
    restored, original = unpack_slot(unit, 1), kernel.expert(1)
    assert restored.keys() == original.keys()
    for key, tensor in original.items():
        assert same_bits(restored[key], tensor), key
        assert same_bits(experts[1][key], tensor), key


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("deepgemm-fp8-100", "w3.weight_scale_inv", 0.75, "not powers of two"),
        ("deepgemm-fp8-100", "w2.weight_scale_inv", -0.5, "not powers of two"),
        ("flashinfer-b12x", "w2.input_scale", 0, "calibrated"),
        ("flashinfer-b12x", "w3.weight_scale_2", 0, "must be positive"),
        ("flashinfer-b12x", "w2.weight_scale", torch.nan, "NaN or infinity"),
        ("flashinfer-b12x", "w1.weight_scale_2", torch.inf, "NaN or infinity"),
        ("flashinfer-cutedsl-nvfp4", "w1.weight_scale_2", 0, "must be positive"),
        ("flashinfer-mega", "w1.weight_scale_2", 0, "must be positive"),
        ("trtllm-fp8", "w1.input_scale", 0, "calibrated"),
        ("marlin-int4-zeros", "w2.weight_zero", 16, "0-15"),
        ("marlin-int4-zeros", "w1.weight_scale", 1e5, "beyond the range"),
        ("marlin-int4-zeros", "w1.weight_scale", 1e-7, "beyond the range"),
        ("marlin-nvfp4", "w2.weight_scale", -1, "negative"),
    ],
)
def test_values_that_the_kernel_would_misread_are_refused(name, key, value, message):
    kernel = KERNELS[name].sized(128, 128)
    expert = kernel.expert()
    expert[key] = torch.full_like(expert[key], value)
    with pytest.raises(ValueError, match=f"{key}.*{message}"):
        pack_expert(kernel.build(), expert)


def test_scales_of_gate_and_up_both_reach_a_kernel_that_takes_one():
    kernel = KERNELS["trtllm-fp8"].sized(64, 64)
    scales = {
        "w1.weight_scale": 0.5,
        "w3.weight_scale": 2.0,
        "w2.weight_scale": 3.0,
        "w1.input_scale": 0.25,
        "w3.input_scale": 0.25,
        "w2.input_scale": 8.0,
    }
    packed = pack_expert(
        kernel.build(),
        kernel.expert() | {key: torch.tensor(value) for key, value in scales.items()},
    )
    # The kernel scales up by the gate's 0.5, so its activation is a quarter of the real one.
    assert packed["alpha1"] == 0.25 * 0.5
    assert packed["inverse_step2"] == 4 / 8
    assert packed["alpha2"] == 8 * 3


@pytest.mark.parametrize("ratio", [1e-4, 1e4])
def test_fp16_refuses_scales_of_gate_and_up_that_lie_far_apart(ratio):
    kernel = KERNELS["trtllm-fp8"].sized(64, 64)
    expert = kernel.expert()
    expert["w3.weight_scale"] = expert["w1.weight_scale"] * ratio
    pack_expert(kernel.build(), expert)
    with pytest.raises(ValueError, match="Use bfloat16"):
        pack_expert(replace(kernel, dtype=torch.float16).build(), expert)


def test_marlin_keeps_tiny_nvfp4_scales_that_its_kernel_reads_as_zero():
    kernel = KERNELS["marlin-nvfp4"].sized(128, 64)
    unit, expert = kernel.build(), kernel.expert()
    expert["w2.weight_scale"][0] = 2.0**-9
    packed = pack_expert(unit, expert)
    assert (packed["scale2"].view(torch.uint8) == 0).sum() == 64 // 16
    restored = unit.quant_method.unpack(packed)
    assert same_bits(restored["w2.weight_scale"], expert["w2.weight_scale"])


def test_padding_is_reported():
    assert KERNELS["marlin-mxfp4"].sized(2880, 2880).resolve().notes == (
        "pads experts of 2880 x 2880 to 2944 x 2880",
    )
    assert replace(KERNELS["marlin-int4"], weight_format=Int4Format()).resolve().notes == ()


@pytest.mark.parametrize(
    ("hidden_size", "padded"), [(64, 512), (1536, 2048), (2560, 3072), (3584, 3584), (7168, 7168)]
)
def test_hopper_mega_rows_divide_into_the_chunks_that_it_sums(hidden_size, padded):
    unit = replace(KERNELS["deepgemm-mega-fp8"].sized(hidden_size, 256), num_experts=2).build()
    assert unit.weights["weight2"].shape == (2, padded, 256)
