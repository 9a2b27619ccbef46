"""What the unit refuses, before an address reaches the extension."""

from dataclasses import replace

import pytest
import torch

from moe_backends.cpu import CpuFusedMoE, binding, limits
from moe_contracts import (
    Fp8BlockFormat,
    Int4Format,
    Int8Format,
    MoERejectReason,
    Mxfp4Format,
    Nvfp4Format,
    RoutingSpec,
    UnquantizedFormat,
)
from tests.cpu.cases import empty_unit, every_tile_height, random_layer


@pytest.fixture(scope="module")
def layer():
    return random_layer(8, 4)


def test_groups_that_end_inside_a_line_are_refused(layer):
    problem = replace(layer.problem, weight_format=Int4Format(group_size=12))
    answer = CpuFusedMoE.can_implement(problem, layer.unit.setup.deployment)
    assert answer.reason is MoERejectReason.SHAPE_UNALIGNED
    assert "multiple of 8 inputs, not 12" in answer.detail


@pytest.mark.parametrize(
    ("field", "spoil"),
    [
        ("x", lambda t: t[:, :4].contiguous()),
        ("x", lambda t: t.T.contiguous().T),
        ("x", lambda t: t.to("meta")),
        ("slot_ids", lambda t: t.long()),
        ("weights", lambda t: t[1:]),
    ],
)
def test_a_call_that_breaks_the_contract_is_refused(layer, field, spoil):
    ctx = every_tile_height(layer.problem)
    with pytest.raises(ValueError, match="expected contiguous CPU tensors"):
        layer.unit.run_moe(replace(ctx, **{field: spoil(getattr(ctx, field))}))


def test_an_unknown_path_is_refused(layer):
    with pytest.raises(ValueError, match="no path named sse9"):
        layer.run(every_tile_height(layer.problem), "sse9")


@pytest.mark.parametrize(
    "settings", [{"top_k": 9}, {"n_group": 3}, {"n_group": 8, "topk_group": 4}]
)
def test_routing_that_does_not_fit_the_experts_is_refused(settings):
    spec = RoutingSpec(**{"top_k": 2, "scoring": "sigmoid", "renormalize": False} | settings)
    with pytest.raises(ValueError, match="experts"):
        binding.route(spec, torch.zeros(1, 8))


@pytest.mark.parametrize(
    "weight_format",
    [
        UnquantizedFormat(),
        Fp8BlockFormat(),
        Int8Format(),
        Int4Format(group_size=32, has_zero_point=True),
        Mxfp4Format(),
        Nvfp4Format(),
    ],
    ids=lambda f: f.name,
)
def test_packed_weights_are_barely_larger_than_canonical_ones(layer, weight_format):
    sizes = {"num_experts": 1, "hidden_size": 2880, "intermediate_size": 352}
    unit = empty_unit(replace(layer.problem, weight_format=weight_format, **sizes))
    canonical = sum(
        torch.Size(s.shape).numel() * s.dtype.itemsize for s in unit.setup.canonical_specs.values()
    )
    assert sum(t.nbytes for t in unit.weights.values()) <= 1.01 * canonical


def test_the_limits_can_be_measured():
    assert 1e7 < limits.BandwidthMeter(1 << 24).read() < 1e14
    assert 1e7 < limits.multiply_rate("bf16") < 1e15
