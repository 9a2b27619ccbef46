"""The kernel's own conversions and functions, value by value."""

import math

import pytest
import torch

from moe_backends.cpu import _kernels
from moe_contracts import (
    Fp8ChannelFormat,
    Int4Format,
    Int8Format,
    Mxfp4Format,
    Mxfp8Format,
    Nvfp4Format,
    SimpleActivation,
    SiTuActivation,
    SwigluActivation,
    SwigluBiasActivation,
)
from tests.cpu.cases import call, every_tile_height, random_layer

PATHS = _kernels.paths()
IDENTITY = SimpleActivation("identity")
ACTIVATIONS = [
    SwigluActivation(),
    SwigluActivation(clamp=2.5),
    SwigluActivation(clamp=2.5, clamp_after_silu=True),
    SwigluBiasActivation(1.702, 1.0, clamp=7.0),
    SiTuActivation(4.0, 2500.0),
    *map(SimpleActivation, ["geglu", "geglu_tanh", "relu2", "relu", "silu", "gelu", "identity"]),
]


def to_expert_zero(x, **options):
    return call(x, torch.zeros(len(x), 1), **options)


def scalar_layer(activation, **matrices):
    layer = random_layer(1, 1, num_experts=1, activation=activation)
    for key, tensor in layer.experts[0].items():
        tensor.fill_(matrices.get(key.removesuffix(".weight"), 1))
    layer.load()
    return layer


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda a: a.kind.name)
def test_activation_from_tiny_to_huge_inputs(activation):
    sizes = torch.cat((torch.logspace(-12, 12, 500), torch.linspace(0, 100, 1000)))
    gate = torch.cat((sizes, -sizes, torch.tensor([math.nan])))[:, None]
    up = -2 * gate.double() if activation.is_gated else None
    expected = activation.apply(gate.double(), up)
    # Far out on the negative side the results vanish, and only their absolute error matters.
    slack = 1e-7 * (gate * (1 if up is None else up)).abs().clamp(max=20)
    for path in PATHS:
        got = scalar_layer(activation, w3=-2).run(to_expert_zero(gate), path)
        assert got[-1].isnan()
        assert ((got - expected).abs() <= 1e-6 * expected.abs() + slack)[:-1].all(), path


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_is_read_and_rounded_as_torch_does(path, dtype):
    layer = scalar_layer(IDENTITY)
    values = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    exact = values.float()
    got = layer.run(to_expert_zero(values), path)
    torch.testing.assert_close(got, exact, rtol=0, atol=0, equal_nan=True)
    midway = (exact[1:] + exact[:-1]) / 2
    x = torch.cat((midway, midway * (1 + 2**-22), exact * 1.5))
    got = layer.run(to_expert_zero(x, output_dtype=dtype), path)
    torch.testing.assert_close(got, x.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "weight_format",
    [
        Fp8ChannelFormat(),
        Mxfp4Format(),
        Int4Format(has_zero_point=True),
        Int8Format(has_zero_point=True),
    ],
    ids=lambda f: f.name,
)
def test_every_code_is_widened_exactly(weight_format):
    layer = random_layer(32, 32, num_experts=1, weight_format=weight_format, activation=IDENTITY)
    expert = layer.experts[0]
    for key, tensor in expert.items():
        if key.endswith(("weight", "weight_codes")):
            codes = torch.randperm(tensor.numel()).byte().view(tensor.shape)
            is_nan = (codes & 0x7F == 0x7F) & (weight_format.name == "fp8_channel")
            expert[key] = codes.masked_fill(is_nan, 0).view(tensor.dtype)
        elif key.endswith("weight_scale"):
            tensor.fill_(127 if tensor.dtype == torch.uint8 else 1)
    if weight_format.name == "fp8_channel":  # products of two FP8 matrices do not sum exactly
        expert["w2.weight"] = torch.eye(32).to(torch.float8_e4m3fn)
    layer.load()
    ctx = to_expert_zero(torch.eye(32))
    for path in PATHS:
        assert torch.equal(layer.run(ctx, path).double(), layer.expected(ctx)), path


@pytest.mark.parametrize(
    "weight_format",
    [Int4Format(has_zero_point=True), Int8Format(has_zero_point=True), Mxfp4Format()],
    ids=lambda f: f.name,
)
@pytest.mark.parametrize(("byte", "zero"), [(0xFF, 0), (0x00, 16), (0x77, 0)])
def test_int8_sums_do_not_overflow_at_the_extremes(weight_format, byte, zero):
    layer = random_layer(
        64,
        64,
        num_experts=1,
        weight_format=weight_format,
        activation=IDENTITY,
        activation_format="int8",
    )
    for key, tensor in layer.experts[0].items():
        if tensor.dtype == torch.uint8:
            tensor.fill_({"weight_zero": zero, "weight_scale": 127}.get(key[3:], byte))
        elif key.endswith("weight_scale"):
            tensor.fill_(1)
    layer.load()
    ctx = to_expert_zero(torch.tensor([[1.0], [-1.0]]).expand(2, 64))
    for path in PATHS:
        torch.testing.assert_close(
            layer.run(ctx, path).double(), layer.expected(ctx), rtol=1e-6, atol=0
        )


def test_a_zero_point_beyond_the_codes_is_refused():
    layer = random_layer(8, 8, num_experts=1, weight_format=Int4Format(has_zero_point=True))
    layer.experts[0]["w2.weight_zero"][0] = 17
    with pytest.raises(ValueError, match=r"w2\.weight_zero holds 17"):
        layer.load()


def test_a_nan_fp8_weight_spoils_its_own_tokens_only():
    layer = random_layer(32, 32, weight_format=Fp8ChannelFormat())
    layer.experts[4]["w3.weight"].view(torch.uint8)[5, 6] = 0xFF
    layer.load()
    ctx = every_tile_height(layer.problem)
    assert torch.equal(layer.run(ctx).isnan().any(dim=1), (ctx.slot_ids == 4).any(dim=1))


@pytest.mark.parametrize("activation_format", [None, "int8"])
@pytest.mark.parametrize(
    ("weight_format", "code"),
    [(Nvfp4Format(), 0x7F), (Nvfp4Format(), 0xFF), (Mxfp4Format(), 0xFF), (Mxfp8Format(), 0xFF)],
)
def test_a_nan_scale_is_not_clamped_away(weight_format, code, activation_format):
    options = {"activation": SwigluActivation(7), "activation_format": activation_format}
    layer = random_layer(32, 32, weight_format=weight_format, **options)
    layer.experts[4]["w3.weight_scale"].view(torch.uint8)[5, 0] = code
    layer.load()
    ctx = every_tile_height(layer.problem)
    for path in PATHS:
        assert torch.equal(layer.run(ctx, path).isnan().any(dim=1), (ctx.slot_ids == 4).any(dim=1))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_int8_rounding_does_not_hide_a_bad_row(path, bad):
    layer = random_layer(64, 32, weight_format=Int4Format(), activation_format="int8")
    x = torch.randn(3, 64)
    x[1, 40], x[2] = bad, 0
    y = layer.run(to_expert_zero(x), path)
    assert y[0].isfinite().all() and y[1].isnan().all() and not y[2].any()
