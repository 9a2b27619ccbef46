"""Every format on every path that this CPU has, against float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from moe_backends.cpu import CpuFusedMoE, _kernels, binding
from moe_contracts import (
    BlockIntFormat,
    Fp8BlockFormat,
    Fp8ChannelFormat,
    Fp8TensorFormat,
    Int4Format,
    Int8Format,
    MixedFormat,
    MoEBorrowedWeights,
    Mxfp4Format,
    Mxfp8Format,
    Nvfp4Format,
)
from moe_contracts.weight_owner import unpack_slot
from tests.cpu.cases import call, every_tile_height, random_layer, worst_row_error

PATHS = _kernels.paths()
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
FP32_ERROR = 3e-6
EXTRAS = {"has_zero_point": True, "has_input_order": True, "has_pre_quant_scale": True}
Q4_K = BlockIntFormat(super_group=256, has_offset=True)
Q6_K = BlockIntFormat(bits=6, group_size=16, super_group=256)

# (format, H, I). H spans several sums, and panels and groups are ragged where they may be.
INTEGER_CASES = [
    (Int8Format(), 1063, 83),
    (Int8Format(group_size=32, scale_dtype=torch.float16), 531, 83),
    (Int8Format(group_size=96, **EXTRAS), 1063, 83),
    (Int4Format(), 530, 86),
    (Int4Format(group_size=32, scale_dtype=torch.bfloat16), 1062, 86),
    (Int4Format(group_size=128, has_zero_point=True), 530, 86),
    (Int4Format(group_size=384, has_input_order=True), 802, 86),
    (Int4Format(group_size=64, **EXTRAS), 530, 86),
    (Mxfp4Format(), 544, 96),
    (Nvfp4Format(), 528, 80),
    (Q4_K, 1056, 288),
    (Q6_K, 800, 96),
    (BlockIntFormat(bits=2, group_size=16, super_group=256, has_offset=True), 544, 96),
    (BlockIntFormat(bits=3, group_size=16, super_group=256), 544, 96),
    (BlockIntFormat(bits=5, has_offset=True), 544, 96),
    (BlockIntFormat(super_group=256, is_nonlinear=True), 544, 96),
    (MixedFormat(w1=Q4_K, w3=Int8Format(group_size=32), w2=Q6_K), 544, 96),
]
WEIGHT_ONLY_CASES = [
    (Int4Format(group_size=8), 530, 86),
    (Int8Format(group_size=20, has_pre_quant_scale=True), 531, 83),
    (Fp8TensorFormat(), 531, 83),
    (Fp8ChannelFormat(), 531, 83),
    (Fp8BlockFormat(), 531, 150),
    (Fp8BlockFormat(block=(24, 12)), 531, 83),
    (Mxfp8Format(), 544, 96),
]


def case_id(value):
    return f"{value.name}-{getattr(value, 'group_size', '')}" if hasattr(value, "name") else None


def assert_bits_do_not_depend_on_the_batch(run, ctx, path):
    together = run(ctx, path)
    for size in (1, 5):
        parts = zip(*(t.split(size) for t in (ctx.x, ctx.slot_ids, ctx.weights)), strict=True)
        assert torch.equal(torch.cat([run(call(*part), path) for part in parts]), together)


def assert_right_in_any_batch(run, ctx, path, expected):
    assert (run(ctx, path) - expected).abs().max() <= FP32_ERROR * expected.abs().max()
    assert_bits_do_not_depend_on_the_batch(run, ctx, path)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (33, 17), (1063, 150)])
def test_unquantized(path, dtype, shape):
    layer = random_layer(*shape, dtype, bias=True)
    ctx = every_tile_height(layer.problem)
    assert_right_in_any_batch(layer.run, ctx, path, layer.expected(ctx))


@pytest.mark.parametrize(
    ("weight_format", "h", "i"), INTEGER_CASES + WEIGHT_ONLY_CASES, ids=case_id
)
def test_quantized_weights(weight_format, h, i):
    layer = random_layer(h, i, torch.bfloat16, weight_format=weight_format, bias=True)
    ctx = every_tile_height(layer.problem)
    expected = layer.expected(ctx)
    for path in PATHS:
        assert worst_row_error(layer.run(ctx, path), expected) < FP32_ERROR, path
        assert_bits_do_not_depend_on_the_batch(layer.run, ctx, path)
    for key, tensor in unpack_slot(layer.unit, 3).items():
        original = layer.experts[3][key]
        assert torch.equal(
            tensor.flatten().view(torch.uint8), original.flatten().view(torch.uint8)
        ), key


def rounded_to_int8(rows, tensors, weight_format):
    """Rounds what the codes are multiplied by: the inputs after their scales and their order."""
    has_16 = weight_format.name == "nvfp4" or getattr(weight_format, "group_size", 0) == 16
    k, block = rows.shape[1], 16 if has_16 else 32
    scale = tensors.get("pre_quant_scale", torch.ones(k))
    order = tensors.get("input_order", torch.arange(k)).long()
    blocks = F.pad((rows.float() * scale)[:, order], (0, -k % block)).unflatten(1, (-1, block))
    largest = blocks.abs().amax(dim=2, keepdim=True)
    codes = (blocks * (torch.tensor(127.0) / largest)).round()
    return (codes.double() * largest / 127).flatten(1)[:, order.argsort()] / scale


@pytest.mark.parametrize(("weight_format", "h", "i"), INTEGER_CASES, ids=case_id)
def test_int8_activations(weight_format, h, i):
    layer = random_layer(h, i, weight_format=weight_format, activation_format="int8", bias=True)
    assert layer.unit.setup.activation_format == "int8"
    ctx = every_tile_height(layer.problem)
    exact = layer.expected(ctx)
    rounded = layer.expected(ctx, rounded_to_int8)
    for path in PATHS:
        got = layer.run(ctx, path)
        assert 1e-3 < worst_row_error(got, exact) < 0.03, path
        # A hidden value that lies almost midway may round the other way, so a few rows may differ.
        errors = (got - rounded).norm(dim=1) / rounded.norm(dim=1).clamp(min=1e-30)
        assert errors.quantile(0.9) < FP32_ERROR and errors.max() < 3e-3, path
        assert_bits_do_not_depend_on_the_batch(layer.run, ctx, path)


@pytest.mark.parametrize(("weight_format", "h", "i"), WEIGHT_ONLY_CASES, ids=case_id)
def test_int8_activations_are_declined_where_there_is_no_such_product(weight_format, h, i):
    layer = random_layer(h, i, num_experts=2, weight_format=weight_format, activation_format="int8")
    assert layer.unit.setup.activation_format is None


def interleaved(first, second):
    both = torch.stack((first, second), dim=2).flatten(1, 2)
    return both[:, 0::2], both[:, 1::2]


def transposed(stack):
    return stack.mT.contiguous().mT


def interleaved_and_transposed(first, second):
    both = transposed(torch.stack((first, second), dim=2).flatten(1, 2))
    return both[:, 0::2], both[:, 1::2]


def scattered(stack):
    return torch.stack((stack, stack, stack), dim=3)[..., 1]


LAYOUTS = {
    "rows": lambda w1, w3, w2: (*torch.cat((w1, w3), dim=1).chunk(2, dim=1), w2),
    "interleaved rows": lambda w1, w3, w2: (*interleaved(w1, w3), w2),
    "columns": lambda *stacks: map(transposed, stacks),
    "interleaved columns": lambda w1, w3, w2: (*interleaved_and_transposed(w1, w3), transposed(w2)),
    "scattered": lambda *stacks: map(scattered, stacks),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(33, 17), (291, 112), (1312, 64), (1063, 40)])
def test_borrowed_weights_in_any_layout(dtype, shape):
    layer = random_layer(*shape, dtype, bias=True)
    ctx = every_tile_height(layer.problem)
    stacks = {key: torch.stack([e[key] for e in layer.experts]) for key in layer.experts[0]}
    b1, b3 = interleaved(stacks["w1.bias"], stacks["w3.bias"])
    expected = layer.expected(ctx)
    for arrange in LAYOUTS.values():
        w1, w3, w2 = arrange(*(stacks[f"{p}.weight"] for p in ("w1", "w3", "w2")))
        weights = MoEBorrowedWeights(w1=w1, w3=w3, w2=w2, b1=b1, b3=b3, b2=stacks["w2.bias"])
        run = partial(binding.run_borrowed, layer.problem, weights)
        for path in PATHS:
            assert_right_in_any_batch(run, ctx, path, expected)


def test_borrowed_weights_of_the_wrong_shape_are_refused():
    layer = random_layer(8, 4)
    w1 = torch.zeros(9, 4, 8)
    ctx = every_tile_height(layer.problem)
    with pytest.raises(ValueError, match=r"w2 must be torch.float32 \[9, 8, 4\]"):
        CpuFusedMoE.run_borrowed(layer.problem, MoEBorrowedWeights(w1=w1, w3=w1, w2=w1), ctx)
