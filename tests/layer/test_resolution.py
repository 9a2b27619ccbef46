import json
from dataclasses import replace

import pytest
import torch

from moe_contracts import (
    MoEDeployment,
    MoEEligibility,
    MoEEnvironment,
    MoEProblem,
    MoEProvider,
    MoERejectReason,
    MoEStaticCapability,
    Nvfp4Format,
    SimpleActivation,
    SwigluActivation,
)
from moe_core import ModelConfig, MoEResolutionError, QuantConfig, create_moe
from moe_core.layer import build as layer_build
from moe_core.layer.probe import probe, probe_borrowed
from moe_core.resolution import resolve
from moe_core.resolution.resolve import find_units
from moe_core.routing import RenormalizeMoeRoutingMethod
from tests.support.layers import (
    UNITS,
    E,
    H,
    Plain,
    assert_close,
    build,
    randn,
    random_weights,
    routed_loop,
    unit_class,
)

PROBLEM = MoEProblem(
    num_experts=8, top_k=2, hidden_size=64, intermediate_size=32, dtype=torch.float32
)
DEPLOYMENT = MoEDeployment(env=MoEEnvironment(), num_local_slots=8, local_intermediate_size=32)


@pytest.mark.parametrize(
    ("name", "winner"),
    [
        ("auto", "CpuFusedMoE"),
        ("Cpu", "CpuFusedMoE"),
        ("VANILLA", "VanillaMoE"),
        (" vanillamoe", "VanillaMoE"),
    ],
)
def test_names_in_any_case(name, winner):
    moe = build(unit=name)
    assert (
        type(moe.backend).__name__
        == winner
        == json.loads(json.dumps(moe.resolution.to_dict()))["winner"]
    )


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(MoEResolutionError, match=r"'WIDEEP'.*VANILLA.*VanillaMoE"):
        build(unit="WIDEEP", config={"allow_backend_degradation": True})


def test_a_named_unit_that_cannot_run_raises_unless_degradation_is_allowed(caplog):
    with pytest.raises(MoEResolutionError, match=r"MarlinFusedMoE refused \(device_unsupported\)"):
        build(unit="MARLIN")
    report = build(unit="MARLIN", config={"allow_backend_degradation": True}).resolution
    assert (report.winner, report.selected_by) == ("CpuFusedMoE", "degraded")
    assert "MarlinFusedMoE refused" in caplog.text


@pytest.mark.parametrize(
    ("problem", "deployment", "reason"),
    [
        ({"bias": True}, {}, "bias_unsupported"),
        ({"activation": SwigluActivation(7)}, {}, "activation_unsupported"),
        ({"activation": SimpleActivation("relu")}, {}, "activation_unsupported"),
        ({"weight_format": Nvfp4Format()}, {}, "quant_unsupported"),
        ({"borrowed_weights": True}, {}, "option_unsupported"),
        ({}, {"eplb_enabled": True}, "eplb_unsupported"),
    ],
)
def test_what_a_unit_has_not_declared_is_refused_for_it(problem, deployment, reason):
    unit = unit_class("Agreeable")
    assert resolve(PROBLEM, DEPLOYMENT, unit).winner == "Agreeable"
    report = resolve(replace(PROBLEM, **problem), replace(DEPLOYMENT, **deployment), unit)
    assert (report.winner, report.rejected[0].reason.value) == (None, reason)


@pytest.mark.parametrize(
    ("providers", "detail"),
    [
        ((), "fast is not installed: pip install fast"),
        ((("fast", "1.9"),), "needs fast>=2, not 1.9"),
        ((("fast", "2.1"),), None),
    ],
)
def test_providers_are_judged_from_the_environment(providers, detail):
    provider = MoEProvider(module="fast", versions=">=2", install="pip install fast")
    deployment = replace(DEPLOYMENT, env=MoEEnvironment(providers=providers))
    report = resolve(PROBLEM, deployment, unit_class("Needy", providers=(provider,)))
    assert detail in report.rejected[0].detail if detail else report.winner == "Needy"


def test_auto_takes_only_units_that_ask_and_survives_a_faulty_one():
    unit_class("Shy")
    unit_class("Faulty", auto_priority=999, can_implement=classmethod(lambda *_: 1 / 0))
    report = resolve(PROBLEM, DEPLOYMENT)
    reasons = {rejection.name: rejection.reason for rejection in report.rejected}
    assert report.winner == "CpuFusedMoE"
    assert reasons["Shy"] is MoERejectReason.BY_NAME_ONLY
    assert reasons["Faulty"] is MoERejectReason.PLUGIN_BROKEN
    eager = unit_class("Eager", auto_priority=500)

    class Heir(eager):
        pass

    assert (resolve(PROBLEM, DEPLOYMENT).winner, Heir.auto_priority) == ("Eager", None)


def test_defining_a_unit_again_replaces_it():
    unit_class("Again")
    second = unit_class("Again")
    assert find_units("again") == (second,)


def test_the_report_says_whether_activations_are_quantized():
    problem = replace(PROBLEM, weight_format=Nvfp4Format(), activation_format="nvfp4")
    assert "runs weight-only" in resolve(problem, DEPLOYMENT, "VANILLA").describe()
    unit = unit_class(
        "Rounding",
        capabilities=MoEStaticCapability(weight_formats={"nvfp4"}),
        can_implement=classmethod(lambda *_: MoEEligibility.accept(activation_format="nvfp4")),
    )
    assert "quantized to nvfp4" in resolve(problem, DEPLOYMENT, unit).describe()
    assert (
        "unasked" in resolve(replace(problem, activation_format=None), DEPLOYMENT, unit).describe()
    )


@pytest.mark.parametrize(
    "algorithm", ["NO_QUANT", "FP8", "FP8_BLOCK_SCALES", "NVFP4", "W4A16_MXFP4", "W4A16_AWQ"]
)
def test_the_probe_passes_a_right_unit_and_leaves_it_unloaded(algorithm):
    config = ModelConfig(moe_backend="CPU", quant_config=QuantConfig(algorithm))
    moe = create_moe(
        RenormalizeMoeRoutingMethod(4), 8, 64, 32, torch.bfloat16, model_config=config, bias=True
    )
    assert probe(moe.backend) is None
    assert not moe.backend.weights_loaded


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda y: y.roll(1, 1), "its error is"),
        (lambda y: y if len(y) < 100 else y * torch.nan, "at 160 tokens its error is nan"),
        (lambda y: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_unit_that_fails_its_probe_is_refused(monkeypatch, spoil, fault):
    monkeypatch.setattr(layer_build, "PROBED_DEVICE_TYPE", "cpu")
    unit_class(
        "Wrong", auto_priority=999, run_moe=lambda self, ctx: spoil(Plain.run_moe(self, ctx))
    )
    with pytest.raises(MoEResolutionError, match=f"probe_failed.*{fault}"):
        build(unit="Wrong")
    moe, x, logits = build(), randn(3, H), randn(3, E)
    assert "Wrong refused (probe_failed)" in moe.resolution.describe()
    assert_close(moe(x, logits), routed_loop(random_weights(), x, logits))
    assert build(config={"probe_backends": False}).resolution.winner == "Wrong"


def test_the_probe_does_not_depend_on_the_default_dtype():
    config = ModelConfig(moe_backend="CPU", quant_config=QuantConfig("FP8"))
    torch.set_default_dtype(torch.bfloat16)
    try:
        moe = create_moe(RenormalizeMoeRoutingMethod(2), 300, 16, 16, model_config=config)
        assert probe(moe.backend) is None
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_probe_covers_a_units_own_routing(monkeypatch):
    def route(self, spec, logits):
        return (-logits).topk(spec.top_k).indices.int(), logits[:, : spec.top_k]

    monkeypatch.setattr(layer_build, "PROBED_DEVICE_TYPE", "cpu")
    unit_class("BadRouter", route=route)
    with pytest.raises(MoEResolutionError, match="routes differently"):
        build(unit="BadRouter")


@pytest.mark.parametrize("name", UNITS)
def test_the_probe_of_borrowed_weights(name):
    (unit,), problem, cpu = find_units(name), replace(PROBLEM, bias=True), torch.device("cpu")
    assert probe_borrowed(unit, problem, cpu) is None

    def swapped(cls, problem, weights, ctx):
        return unit.run_borrowed(problem, replace(weights, w1=weights.w3, w3=weights.w1), ctx)

    assert "its error is" in probe_borrowed(
        unit_class("Swapped", run_borrowed=classmethod(swapped)), problem, cpu
    )
