"""The oracle, against values worked out by hand."""

import math

import numpy as np
import pytest
import torch

from moe_contracts import (
    Fp8BlockFormat,
    Fp8TensorFormat,
    Int4Format,
    MoEProblem,
    Mxfp4Format,
    Nvfp4Format,
    RoutingSpec,
    SimpleActivation,
    SiTuActivation,
    SwigluActivation,
    SwigluBiasActivation,
)
from moe_core.testing.case import Case
from moe_core.testing.catalog import ACTIVATIONS, FORMATS
from moe_core.testing.decoding import decode
from moe_core.testing.inputs import make_batch
from moe_core.testing.oracle import Oracle, activate
from moe_core.testing.routing_oracle import expected_routing
from moe_core.testing.weights import Experts


def uint8(rows):
    return torch.tensor(rows, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("activation", "gate", "up", "expected"),
    [
        (SwigluActivation(), 1, 2, 1.4621),
        (SwigluActivation(clamp=10), 20, 20, 99.995),
        (SwigluActivation(clamp=1), -2, -3, 0.2384),
        (SwigluActivation(clamp=1, clamp_after_silu=True), 2, 3, 1),
        (SwigluBiasActivation(1.702, 1, 7), 1, 9, 6.766),
        (SiTuActivation(2, 3), 50, -50, -6),
        (SimpleActivation("geglu"), 1, 2, 1.6827),
        (SimpleActivation("geglu_tanh"), 1, 2, 1.6824),
        (SimpleActivation("relu2"), 3, 1, 9),
    ],
)
def test_activations(activation, gate, up, expected):
    result = activate(activation, np.array([gate], float), np.array([up], float))
    assert result[0] == pytest.approx(expected, rel=7e-5)


def test_every_e4m3_code_is_what_torch_reads():
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)[None]
    decoded = decode(Fp8TensorFormat(), {"weight": codes, "weight_scale": torch.tensor(2.0)})
    np.testing.assert_array_equal(decoded, 2 * codes.double().numpy())


def test_fp4_has_its_even_element_in_the_low_nibble():
    weight = uint8([[0x10, 0x32, 0x54, 0xF6] * 4])
    values = [0, 0.5, 1, 1.5, 2, 3, 4, -6]
    mxfp4 = decode(Mxfp4Format(), {"weight": weight, "weight_scale": uint8([[129]])})
    assert mxfp4[0].tolist() == [4 * value for value in values] * 4
    scales = torch.tensor([[1.0, 3.0]]).to(torch.float8_e4m3fn)
    tensors = {"weight": weight, "weight_scale": scales, "weight_scale_2": torch.tensor(0.5)}
    assert decode(Nvfp4Format(), tensors)[0, [7, 15, 23]].tolist() == [-3, -3, -9]


def test_ragged_blocks():
    weight = torch.ones(3, 4).to(torch.float8_e4m3fn)
    tensors = {"weight": weight, "weight_scale_inv": torch.tensor([[1.0, 2], [3, 4]])}
    expected = [[1, 1, 1, 2], [1, 1, 1, 2], [3, 3, 3, 4]]
    assert decode(Fp8BlockFormat(block=(2, 3)), tensors).tolist() == expected


def test_int4_with_zero_points_an_input_order_and_input_scales():
    weight_format = Int4Format(
        group_size=2, has_zero_point=True, has_input_order=True, has_pre_quant_scale=True
    )
    tensors = {
        "weight_codes": uint8([[0x21, 0x43]]),
        "weight_zero": uint8([[0, 5]]),
        "weight_scale": torch.tensor([[1.0, 10.0]]),
        "input_order": torch.tensor([1, 2, 3, 0], dtype=torch.int32),
        "pre_quant_scale": torch.tensor([1.0, 1.0, 1.0, 2.0]),
    }
    assert decode(weight_format, tensors).tolist() == [[-10, 1, 2, -40]]


def test_the_weighted_sum_has_the_bias_inside_and_counts_a_repeated_id_twice():
    problem = MoEProblem(
        num_experts=2,
        top_k=3,
        hidden_size=1,
        intermediate_size=1,
        dtype=torch.float32,
        activation=SimpleActivation("relu"),
        bias=True,
    )

    def expert(e):  # 3 * relu(2x + 1) + 10e
        values = {"w1.weight": [[2]], "w1.bias": [1], "w2.weight": [[3]], "w2.bias": [10 * e]}
        return {key: torch.tensor(value).float() for key, value in values.items()}

    x, ids = torch.tensor([[1.0], [-1.0]]), torch.tensor([[1, 1, 0], [-1, 1, -1]])
    weights = torch.tensor([[0.5, 0.25, 2], [math.nan, 3, math.nan]])
    assert Oracle(problem, expert)(x, ids, weights).values.tolist() == [[32.25], [30]]


def expectation(**fields):
    case = Case(**fields)
    batch = make_batch(case)
    oracle = Experts(case.problem, 0, 1, "varied").oracle
    return oracle(batch.x, batch.ids, batch.weights)


@pytest.mark.parametrize(("dtype", "error"), [("bf16", 0.04), ("fp16", 0.005), ("fp32", 2e-5)])
def test_each_row_is_judged_by_its_own_size(dtype, error):
    expected = expectation(dtype=dtype)
    result = torch.tensor(expected.values)
    assert expected.mismatch(result * (1 + error / 8)) is None
    smallest = int(result.norm(dim=1).argmin())
    result[smallest] *= 1 + error
    assert expected.mismatch(result).startswith(f"1 of 13 rows are wrong. Row {smallest} ")


def test_a_row_without_experts_must_be_exactly_zero():
    assert "13 of 13" in expectation(ids="none").mismatch(torch.full((13, 64), 1e-30))


def test_each_activation_in_the_catalog_gives_another_answer():
    results = {name: expectation(dtype="fp32", activation=name, tokens=2) for name in ACTIVATIONS}
    for name, expected in results.items():
        same = [n for n, r in results.items() if not expected.mismatch(torch.tensor(r.values))]
        assert same == [name]


@pytest.mark.parametrize("name", FORMATS)
def test_drawn_weights_keep_values_within_an_order_of_magnitude_of_one(name):
    assert 0.1 < expectation(format=name, tokens=4).values.std() < 10


def test_routing_ties_groups_and_negative_keys():
    bias = torch.tensor([-2, -2.1, -2.2, -2.3, -3, -3, -3, -3]).flip(0)
    spec = RoutingSpec(
        top_k=2,
        scoring="sigmoid",
        renormalize=True,
        scaling_factor=2.5,
        selection_bias=bias,
        n_group=2,
    )
    routing = expected_routing(spec, torch.zeros(1, 8))
    assert (routing.ids.tolist(), routing.weights.tolist()) == ([[7, 6]], [[1.25, 1.25]])

    spec = RoutingSpec(top_k=2, scoring="softmax", renormalize=False)
    routing = expected_routing(spec, torch.tensor([[0, 0, 0, 0], [1, 1 + 1e-6, 0, 0]]))
    assert (routing.ids.tolist(), routing.decided) == ([[0, 1], [1, 0]], [0])
    assert routing.weights[0].tolist() == pytest.approx([0.25, 0.25])
