import copy
import io
import weakref
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file, save
from torch import nn

from moe_contracts import PlainQuantMethod, UnquantizedFormat
from moe_core import ConfigurableMoE, ModelConfig, QuantConfig, SimpleActivation, create_moe
from moe_core.layer import live_layers
from moe_core.routing import MiniMaxM2MoeRoutingMethod, RenormalizeMoeRoutingMethod
from tests.support.layers import (
    UNITS,
    E,
    H,
    I,
    K,
    assert_close,
    build,
    randn,
    random_weights,
    routed_loop,
    unit_class,
)

WEIGHTS, OTHER = random_weights(bias=True), random_weights(bias=True, seed=1)
X, LOGITS = randn(5, H, seed=1), randn(5, E, seed=2)
EXPECTED = routed_loop(WEIGHTS, X, LOGITS)
each_unit = pytest.mark.parametrize("unit", UNITS)


def empty(unit="AUTO", **options):
    config = ModelConfig(moe_backend=unit)
    return create_moe(
        RenormalizeMoeRoutingMethod(K), E, H, I, bias=True, model_config=config, **options
    )


def fused(weights):
    def stack(names, suffix):
        names = [name for name in names if f"0.{name}.{suffix}" in weights]
        return torch.stack(
            [torch.cat([weights[f"{e}.{n}.{suffix}"] for n in names]) for e in range(E)]
        )

    return {
        "gate_up_proj": stack(["w1", "w3"], "weight").mT,
        "down_proj": list(stack(["w2"], "weight").mT),
        "gate_up_proj.bias": stack(["w1", "w3"], "bias"),
        "down_proj.bias": stack(["w2"], "bias"),
    }


@each_unit
@pytest.mark.parametrize("form", [dict, lambda w: [w], fused])
def test_each_key_form_loads_over_earlier_weights(unit, form):
    moe = build(OTHER, unit=unit)
    moe.load_weights(form(WEIGHTS))
    assert_close(moe(X, LOGITS), EXPECTED)


@pytest.mark.parametrize("form", [lambda w: w | {"0.w3.weight": torch.empty(0)}, fused])
def test_ungated_experts_take_an_empty_w3_or_the_fused_form(form):
    weights = random_weights(gated=False, bias=True)
    moe = build(random_weights(gated=False, bias=True, seed=1), activation=SimpleActivation("relu"))
    moe.load_weights(form(weights))
    assert_close(moe(X, LOGITS), routed_loop(weights, X, LOGITS, activation=lambda g, _: g.relu()))


@each_unit
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"5.w2.bias": None}, "missing tensor 5.w2.bias"),
        ({"6.w1.weight": randn(I, H)}, "unexpected tensor 6.w1.weight"),
        ({"0.w1.weight_scale": randn(1)}, "unexpected tensor 0.w1.weight_scale"),
        ({"5.w2.weight": randn(I, H)}, r"5.w2.weight is \[10, 24\], expected \[24, 10\]"),
        ({"5.w2.weight": randn(H, I).to(torch.float8_e4m3fn)}, "5.w2.weight is torch.float8"),
        ({"5.w2.weight": randn(H, I).to("meta")}, "5.w2.weight is a meta tensor"),
        ({"format_version": torch.tensor(2)}, "format_version is 2"),
    ],
)
def test_a_bad_load_names_the_tensor_and_changes_nothing(unit, change, message):
    bad = {key: t for key, t in (OTHER | change).items() if t is not None}
    moe = build(WEIGHTS, unit=unit)
    with pytest.raises(ValueError, match=message):
        moe.load_weights(bad)
    with pytest.raises(RuntimeError, match=message):
        moe.load_state_dict(bad)
    assert_close(moe(X, LOGITS), EXPECTED)

    fresh = empty(unit)
    with pytest.raises(ValueError, match=message):
        fresh.load_weights(bad)
    with pytest.raises(RuntimeError, match="no weights yet"):
        fresh(X, LOGITS)


def test_a_unit_that_refuses_the_last_expert_keeps_the_old_weights():
    class Picky(PlainQuantMethod):
        def pack(self, canonical):
            if canonical["w1.weight"].isnan().any():
                raise ValueError("no NaN here")
            return super().pack(canonical)

    unit_class("PickyUnit", _get_quant_method=lambda self: Picky(self.setup))
    weights = random_weights()
    moe = build(weights, unit="PickyUnit")
    with pytest.raises(ValueError, match="no NaN"):
        moe.load_weights(random_weights(seed=1) | {"5.w1.weight": torch.full((I, H), torch.nan)})
    assert_close(moe(X, LOGITS), routed_loop(weights, X, LOGITS))


@each_unit
def test_the_layer_owns_its_weights(unit):
    weights = copy.deepcopy(WEIGHTS)
    with torch.inference_mode():
        moe = build(weights, unit=unit)
    moe.load_weights(weights)
    for tensor in [*weights.values(), *moe.state_dict().values()]:
        tensor.zero_()
    assert_close(moe(X, LOGITS), EXPECTED)


@pytest.mark.parametrize("source", UNITS)
@pytest.mark.parametrize("target", UNITS)
def test_a_state_dict_is_canonical_and_moves_between_units(source, target):
    state = load(save(nn.ModuleDict({"moe": build(WEIGHTS, unit=source)}).state_dict()))
    assert state.keys() == {f"moe.{key}" for key in [*WEIGHTS, "format_version"]}
    assert all(torch.equal(state[f"moe.{key}"], t) for key, t in WEIGHTS.items())
    model = nn.ModuleDict({"moe": empty(target)})
    model.load_state_dict(state)
    assert_close(model["moe"](X, LOGITS), EXPECTED)


def test_a_stored_state_dict_of_version_1_opens():
    moe = create_moe(RenormalizeMoeRoutingMethod(1), 2, 1, 1, bias=True)
    moe.load_state_dict(load_file(Path(__file__).parents[1] / "stored/state_dict_v1.safetensors"))
    y = moe(torch.ones(2, 1), torch.eye(2))  # expert e: gate 1, up 2, down e + 1, down bias 10
    assert y.flatten().tolist() == pytest.approx([11.4621171, 12.9242342])


def test_a_state_dict_without_the_layer_reports_missing_keys():
    model = nn.ModuleDict({"moe": empty()})
    assert "moe.0.w1.weight" in model.load_state_dict({}, strict=False).missing_keys
    with pytest.raises(RuntimeError, match="meta tensor"):
        model.load_state_dict(model.state_dict())  # nothing was loaded, so nothing was saved


@pytest.mark.parametrize("loader", [ConfigurableMoE.load_weights, ConfigurableMoE.load_state_dict])
def test_a_selection_bias_is_saved_too(loader):
    def layer(weights, bias):
        return build(weights, MiniMaxM2MoeRoutingMethod(K, e_score_correction_bias=bias))

    source, target = layer(WEIGHTS, 3 * randn(E)), layer(OTHER, torch.zeros(E))
    loader(target, source.state_dict())
    assert torch.equal(target(X, LOGITS), source(X, LOGITS))


def test_a_subclass_keeps_its_own_state_and_pins_a_unit():
    class Scaled(ConfigurableMoE):
        pinned_backend = "VanillaMoE"

        def __init__(self, scale):
            super().__init__(RenormalizeMoeRoutingMethod(K), E, H, I, bias=True)
            self.scale = nn.Parameter(torch.tensor(scale))

    source, target = Scaled(2.0), Scaled(1.0)
    source.load_weights(WEIGHTS)
    target.load_state_dict(source.state_dict())
    assert_close(target(X, LOGITS), EXPECTED)
    assert (target.half().scale.item(), target.scale.dtype) == (2, torch.float16)
    assert target.resolution.winner == "VanillaMoE"


@each_unit
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_casting_equals_building_in_that_dtype(unit, dtype):
    moe = nn.Sequential(build(WEIGHTS, unit=unit)).to(dtype)[0]
    direct = build(WEIGHTS, unit=unit, dtype=dtype)
    assert torch.equal(moe(X.to(dtype), LOGITS), direct(X.to(dtype), LOGITS))
    assert moe.resolution.problem.dtype == dtype


@each_unit
def test_a_cast_that_cannot_work_leaves_the_layer_intact(unit):
    moe = build(WEIGHTS | {"0.w1.bias": torch.full((I,), 1e6)}, unit=unit)
    before = moe(X, LOGITS)
    with pytest.raises(ValueError, match="float64"):
        moe.double()
    with pytest.raises(ValueError, match="too large for torch"):
        moe.half()
    with pytest.raises(TypeError, match="move or cast the layer"):
        moe.backend.half()
    assert torch.equal(moe(X, LOGITS), before)


def through_a_file(moe):
    file = io.BytesIO()
    torch.save(moe, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@each_unit
@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_file])
def test_a_copy_is_independent(unit, duplicate):
    moe = build(WEIGHTS, unit=unit)
    twin = duplicate(moe)
    moe.load_weights(OTHER)
    assert_close(twin(X, LOGITS), EXPECTED)
    assert_close(twin(X.clone().requires_grad_(), LOGITS), EXPECTED)  # finds the layer by handle


@each_unit
def test_construction_on_meta(unit):
    with torch.device("meta"):
        first, second = empty(unit), empty(unit)
    with pytest.raises(RuntimeError, match="to_empty"):
        first.load_weights(WEIGHTS)
    first.to_empty(device="cpu").load_weights(WEIGHTS)
    second.load_state_dict(first.state_dict(), assign=True)
    assert second.resolution.winner == unit
    assert_close(second(X, LOGITS), EXPECTED)


@each_unit
def test_a_dropped_layer_leaves_the_registry_and_frees_its_weights(unit):
    first, second = build(unit=unit), build(unit=unit)
    assert live_layers()[-2:] == [first, second]
    storage = weakref.ref(next(iter(second.backend.weights.values())))
    del second
    assert live_layers()[-1] is first
    assert storage() is None


def test_sizes_come_from_a_pretrained_config():
    pretrained = {
        "n_routed_experts": E,
        "hidden_size": H,
        "intermediate_size": 99,
        "moe_intermediate_size": I,
        "torch_dtype": "bfloat16",
    }
    routing = RenormalizeMoeRoutingMethod(K)
    problem = create_moe(routing, model_config=ModelConfig(pretrained_config=pretrained)).problem
    assert (problem.num_experts, problem.intermediate_size, problem.dtype) == (E, I, torch.bfloat16)
    with pytest.raises(ValueError, match="hidden_size is neither given"):
        create_moe(routing, E)
    with pytest.raises(ValueError, match="num_experts must be from 1 to 65536"):
        create_moe(routing, 10**12, H, I)


def test_a_custom_format_names_the_keys_that_it_takes():
    @dataclass(frozen=True, kw_only=True)
    class Halves(UnquantizedFormat):
        name = "halves"

        def tensors(self, projection, dtype):
            return {"half": super().tensors(projection, dtype)["weight"]}

    moe = empty(override_quant_config=QuantConfig(weight_format=Halves()))
    with pytest.raises(
        ValueError, match=r"unexpected tensor 0.w1.weight: this layer takes w1.half"
    ):
        moe.load_weights(WEIGHTS)
    with pytest.raises(ValueError, match="halves has no fused form"):
        moe.load_weights(fused(WEIGHTS))
