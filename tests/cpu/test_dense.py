"""The kernel's linear layers, norms, rotations and quantizer, against float64 and transformers."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from transformers.models.mixtral.modeling_mixtral import apply_rotary_pos_emb

from moe_backends.cpu import dense
from moe_contracts import Int4Format, Int8Format, Mxfp4Format
from tests.cpu.cases import worst_row_error
from tests.cpu.test_products import (
    DTYPES,
    FP32_ERROR,
    INTEGER_CASES,
    PATHS,
    WEIGHT_ONLY_CASES,
    case_id,
    rounded_to_int8,
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_rounded_once(got, exact):
    slack = torch.finfo(got.dtype).eps / 2 * exact.abs() + FP32_ERROR * exact.abs().max()
    assert got.shape == exact.shape
    assert ((got - exact).abs() <= slack).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("n", "k"), [(1, 1), (17, 33), (150, 1063)])
def test_a_linear_layer_reads_its_weights_where_they_lie(dtype, n, k):
    weight, bias = torch.randn(n, k).to(dtype), torch.randn(n).to(dtype)
    for shape in ((k,), (1, 3, k), (19, k), (2, 101, k)):
        x = torch.randn(shape).to(dtype)
        exact = F.linear(x.double(), weight.double())
        assert_rounded_once(dense.linear(x, weight, None), exact)
        assert_rounded_once(dense.linear(x, weight, bias), exact + bias)


def test_what_the_kernel_cannot_read_is_left_to_torch():
    x, weight = torch.randn(4, 4), torch.randn(4, 4)
    spoilt = [x.T, x.double(), x.half(), x.to("meta"), x.to_sparse(), x.to_sparse_csr()]
    spoilt += [torch._neg_view(x), torch._efficientzerotensor(4, 4), x[:, :3].clone(), x[:0]]
    spoilt += [x[0, 0], torch.nested.nested_tensor([x, x])]
    for tensor in spoilt:
        assert dense.linear(tensor, weight, None) is None
        assert dense.linear(x, tensor, None) is None
        assert dense.linear(x, weight, tensor) is None
        assert dense.rms_norm(tensor, weight[0], 0.1, 0, False) is None


@pytest.mark.parametrize("activations", [None, "int8"])
@pytest.mark.parametrize(
    ("weight_format", "k", "n"), INTEGER_CASES + WEIGHT_ONLY_CASES, ids=case_id
)
def test_a_packed_matrix(weight_format, k, n, activations):
    weight_format = weight_format.of("w1")
    tensors = weight_format.quantize(torch.randn(n, k) * (torch.rand(n, 1) + 0.3), "w1")
    extras = {"input_order": torch.randperm(k).int(), "pre_quant_scale": torch.rand(k) + 0.5}
    tensors |= {name: extras[name] for name in extras.keys() & tensors.keys()}
    weight, rows = weight_format.dequantize(tensors), torch.tensor([n - 1, 0, 17, 64, 17])
    matrix = copy.deepcopy(dense.pack(tensors, (n, k), weight_format, activations))
    assert torch.equal(matrix.dequantize(), weight)
    assert torch.equal(matrix.dequantize(rows), weight[rows])

    x, bias = torch.randn(211, k), torch.randn(n)
    is_rounded = matrix.encoding.int8_block
    seen = rounded_to_int8(x, tensors, weight_format) if is_rounded else x.double()
    y = matrix.multiply(x, bias)
    assert worst_row_error(y, seen @ weight.double().T + bias) < FP32_ERROR
    assert torch.equal(matrix.multiply(x[5], bias), y[5])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1, 64, 1063])
def test_a_norm(dtype, size):
    x, weight = torch.randn(2, 40, size).to(dtype), torch.randn(size).to(dtype)
    exact = F.rms_norm(x.double(), (size,), 1 + weight.double(), 0.25)
    assert_rounded_once(dense.rms_norm(x, weight, 0.25, 1.0, False), exact)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("batch", "sequences", "tokens"), [(1, 1, 1), (3, 1, 5), (3, 3, 1), (2, 2, 70)]
)
@pytest.mark.parametrize("size", [2, 64, 70])
def test_a_rotation_has_the_bits_of_transformers(dtype, batch, sequences, tokens, size):
    q, k = (torch.randn(batch, tokens, heads, size).to(dtype).transpose(1, 2) for heads in (4, 2))
    cos, sin = torch.randn(2, sequences, tokens, size).to(dtype)
    expected = apply_rotary_pos_emb(q, k, cos, sin)
    torch.testing.assert_close(dense.rotate(q, k, cos, sin), expected, rtol=0, atol=0)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_searched_scales_beat_the_largest_weights_own(path, dtype):
    weight_format = Int4Format(group_size=32, scale_dtype=torch.float16)
    weight = (torch.randn(100, 1070) * (torch.rand(100, 1) + 0.1)).to(dtype)
    searched, plain = (
        dense.quantize(weight, weight_format, path),
        weight_format.quantize(weight, "w1"),
    )
    errors = [(weight_format.dequantize(t) - weight).norm() for t in (searched, plain)]
    assert errors[0] < 0.9 * errors[1]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("weight_format", [Int4Format(group_size=8), Int8Format()])
def test_weights_on_the_formats_grid_are_kept(path, weight_format):
    middle = 2**weight_format.bits // 2
    codes = torch.randint(1 - middle, middle, (6, 200)).float()
    codes[:, ::8] = -8 if middle == 8 else -127
    weight = codes * torch.tensor([1, -1, 2.0**-20, 0, 2.0**30, -3])[:, None]
    found = weight_format.dequantize(dense.quantize(weight, weight_format, path))
    torch.testing.assert_close(found, weight, rtol=1e-6, atol=0)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, 1e9])
def test_what_no_scale_can_hold_is_not_quantized(bad):
    weight = torch.randn(3, 64)
    weight[1, 40] = bad
    assert dense.quantize(weight, Int4Format(group_size=32, scale_dtype=torch.float16)) is None


def test_other_formats_are_left_to_their_own_quantizer():
    for weight_format in (Mxfp4Format(), Int4Format(has_zero_point=True), Int4Format()):
        assert dense.quantize(torch.randn(3, 256), weight_format) is None
