"""Decoding by hand, and rounding within each format's step. Dialect tests add outside oracles."""

import pytest
import torch

from moe_contracts import (
    BlockIntFormat,
    Fp8BlockFormat,
    Fp8ChannelFormat,
    Fp8TensorFormat,
    Int4Format,
    Int8Format,
    Mxfp4Format,
    Mxfp8Format,
    Nvfp4Format,
    SimpleActivation,
    SiTuActivation,
    SwigluActivation,
)
from tests.support.layers import randn


def u8(*rows):
    return torch.tensor(rows, dtype=torch.uint8)


def test_fp4_codes_are_read_low_nibble_first():
    codes = u8([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE])
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([values, -values])[None]
    scales = {
        "weight_scale": torch.tensor([[3.0]]).to(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(0.5),
    }
    assert torch.equal(Nvfp4Format().dequantize({"weight": codes, **scales}), 1.5 * values)
    decoded = Mxfp4Format().dequantize({"weight": codes.repeat(1, 2), "weight_scale": u8([125])})
    assert torch.equal(decoded, values.repeat(1, 2) / 4)


def test_a_ragged_block_takes_its_size_from_the_format():
    tensors = {
        "weight": torch.ones(192, 1).to(torch.float8_e4m3fn),
        "weight_scale_inv": torch.tensor([[1.0], [2.0]]),
    }
    assert Fp8BlockFormat().dequantize(tensors).flatten().tolist() == [1] * 128 + [2] * 64


def test_integer_zero_points_order_and_input_scale():
    weight_format = Int4Format(
        group_size=2, has_zero_point=True, has_input_order=True, has_pre_quant_scale=True
    )
    tensors = {
        "weight_codes": u8([0x21, 0xF0]),
        "weight_zero": u8([3, 8]),
        "weight_scale": torch.tensor([[1.0, 10.0]]),
        "input_order": torch.tensor([2, 0, 3, 1], dtype=torch.int32),
        "pre_quant_scale": torch.tensor([1.0, 1, 1, 0.5]),
    }
    assert weight_format.dequantize(tensors).tolist() == [[-1, 70, -2, -40]]
    with pytest.raises(ValueError, match="not a permutation"):
        weight_format.check_values(tensors | {"input_order": torch.tensor([0, 1, 2, 9])})


@pytest.mark.parametrize(
    ("weight_format", "step"),  # the largest error, as a share of the largest weight
    [
        (Fp8TensorFormat(), 1 / 16),
        (Fp8ChannelFormat(), 1 / 16),
        (Fp8BlockFormat(block=(8, 48)), 1 / 16),
        (Mxfp8Format(), 1 / 16),
        (Nvfp4Format(), 1 / 6),
        (Mxfp4Format(), 1 / 5),
        (Int8Format(), 1 / 254),
        (Int4Format(group_size=24), 1 / 14),
        (Int4Format(group_size=32, has_zero_point=True, scale_dtype=torch.float16), 1 / 15),
        (BlockIntFormat(bits=5), 1 / 30),
        (BlockIntFormat(bits=6, group_size=16, super_group=64), 1 / 61),
        (BlockIntFormat(bits=2, has_offset=True), 1 / 3),
        (BlockIntFormat(is_nonlinear=True), 12 / 113),
    ],
)
def test_rounding_stays_within_half_a_step(weight_format, step):
    weight = randn(20, 64)
    weight[3] = 0
    tensors = weight_format.quantize(weight, "w1")
    for suffix, canonical in weight_format.tensors("w1", torch.float32).items():
        if canonical.default is None:
            spec = canonical.spec(20, 64)
            assert (tensors[suffix].shape, tensors[suffix].dtype) == (spec.shape, spec.dtype)
    assert (weight_format.dequantize(tensors) - weight).abs().max() <= step * weight.abs().max()


@pytest.mark.parametrize(
    "make",
    [
        lambda: SwigluActivation(0),
        lambda: SwigluActivation(float("nan")),
        lambda: SwigluActivation(torch.ones(4)),
        lambda: SwigluActivation(clamp_after_silu=True),
        lambda: type("Mine", (SwigluActivation,), {}),
        lambda: SiTuActivation(1, -1),
        lambda: SimpleActivation("swiglu_bias"),
    ],
)
def test_meaningless_activations_are_refused(make):
    with pytest.raises((TypeError, ValueError), match=r"clamp|softcap|one of|subclassed"):
        make()
