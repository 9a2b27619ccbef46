"""experts_implementation="moe_core", against each experts class's own eager forward."""

import importlib
import inspect
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from torch import nn
from transformers.activations import ACT2FN
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from moe_contracts import (
    MoEInputRequirement,
    MoEStaticCapability,
    SwigluActivation,
    SwigluBiasActivation,
)
from moe_core import Mapping, ModelConfig, MoEResolutionError, QuantConfig
from moe_core.hf import convert
from moe_core.hf.gates import activation_of
from moe_core.resolution.discovery import reference_unit
from tests.checkpoint import tiny
from tests.support.layers import unit_class

E, H, WIDTH = 4, 16, 16
CLASSES = {
    "AriaExperts": "aria",
    "BailingHybridExperts": "bailing_hybrid",
    "BeamExperts": "beam",
    "DeepseekV4Experts": "deepseek_v4",
    "ErgoExperts": "ergo",
    "Gemma4TextExperts": "gemma4",
    "Glm5NextTextExperts": "glm5_next",
    "GptOssExperts": "gpt_oss",
    "HYV4Experts": "hy_v4",
    "HYV4VLExperts": "hy_v4_vl",
    "Inkling2Experts": "inkling2",
    "Inkling2LoopExperts": "inkling2_loop",
    "MiniMaxM3VLExperts": "minimax_m3_vl",
    "MixtralExperts": "mixtral",
    "MuseSparkExperts": "muse_spark",
    "NemotronHExperts": "nemotron_h",
    "OpenAIPrivacyFilterExperts": "openai_privacy_filter",
    "Step3p7Experts": "step3p7",
}


def build(experts_class, activation="silu"):
    """One config that spells its sizes in every family's way."""
    settings = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), E)
    settings |= dict.fromkeys(("intermediate_size", "moe_intermediate_size"), WIDTH)
    settings |= dict.fromkeys(("hidden_act", "hidden_activation", "mlp_hidden_act"), activation)
    settings |= {"hidden_size": H, "swiglu_limit": 0.8, "swiglu_alpha": 1.3}
    settings |= {"moe_num_experts": E, "moe_hidden_size": H, "moe_latent_size": None}
    settings |= {"swiglu_limits": [0.8], "limit_after_act": True}
    settings |= {"mlp_gate_softcap": 0.7, "mlp_up_softcap": 1.2}
    settings |= {"rms_norm_eps": 1e-6, "post_norm_eps": 1e-6, "_experts_implementation": "eager"}
    layer_idx = [0] if "layer_idx" in inspect.signature(experts_class).parameters else []
    experts = experts_class(SimpleNamespace(**settings), *layer_idx).requires_grad_(False)
    for parameter in experts.parameters():
        parameter.normal_(0, 0.3, generator=torch.Generator().manual_seed(parameter.numel()))
    return experts


def routing():
    ids = tiny.tokens(7, E).argsort()[:, :2]
    return tiny.tokens(7, H), ids, tiny.tokens(7, 2).abs()


def run(experts, implementation, *arguments):
    experts.config._experts_implementation = implementation
    return experts(*arguments or routing())


def class_named(name):
    module = f"transformers.models.{CLASSES[name]}.modeling_{CLASSES[name]}"
    return getattr(importlib.import_module(module), name)


@pytest.mark.parametrize("name", CLASSES)
def test_every_flag_and_gate_is_honoured(name):
    experts = build(class_named(name))
    torch.testing.assert_close(run(experts, "moe_core"), run(experts, "eager"))


@pytest.mark.parametrize(
    ("name", "activation"),
    [("MixtralExperts", a) for a in ("swish", "gelu", "gelu_pytorch_tanh", "gelu_new")]
    + [("NemotronHExperts", a) for a in ("relu2", "relu", "gelu", "linear")],
)
def test_activations(name, activation):
    experts = build(class_named(name), activation)
    torch.testing.assert_close(run(experts, "moe_core"), run(experts, "eager"))


@pytest.mark.parametrize("name", ["MixtralExperts", "MuseSparkExperts"])
def test_a_route_to_another_rank_adds_nothing(name):
    experts, (x, ids, weights) = build(class_named(name)), routing()
    remote = ids < 2
    expected = run(experts, "eager", x, ids, weights.masked_fill(remote, 0))
    experts._is_expert_parallel = True
    y = run(experts, "moe_core", x, ids.masked_fill(remote, E), weights.masked_fill(remote, 0))
    torch.testing.assert_close(y, expected)


def test_a_change_to_the_weights_is_seen_by_the_next_call():
    experts = build(MixtralExperts)
    before = run(experts, "moe_core")
    experts.down_proj.data.mul_(2)
    torch.testing.assert_close(run(experts, "moe_core"), 2 * before)


def test_what_it_cannot_compute_is_refused_by_name():
    class OwnGate(MixtralExperts):
        def _apply_gate(self, gate_up):
            return gate_up.chunk(2, dim=-1)[0]

    mish, interleaved, fp8 = (build(MixtralExperts) for _ in range(3))
    mish.act_fn, interleaved.is_concatenated = ACT2FN["mish"], False
    fp8.gate_up_proj = nn.Parameter(fp8.gate_up_proj.to(torch.float8_e4m3fn), requires_grad=False)
    for experts, message in (
        (build(OwnGate), "OwnGate.*_apply_gate"),
        (mish, "MishActivation"),
        (interleaved, "is_concatenated=False"),
        (fp8, "float8_e4m3fn"),
    ):
        with pytest.raises(NotImplementedError, match=message):
            run(experts, "moe_core")
    with pytest.raises(NotImplementedError, match=r"FP8.*load_model"):
        ALL_FP8_EXPERTS_FUNCTIONS["moe_core"](fp8, *routing())


def test_a_gate_is_known_by_what_it_computes_and_not_by_its_name(monkeypatch):
    class Novel(MixtralExperts):
        def _apply_gate(self, gate_up):
            gate, up = gate_up.chunk(2, dim=-1)
            gate = gate.clamp(max=0.6)
            return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-0.6, 0.6) + 0.5)

    assert activation_of(build(Novel)) == SwigluBiasActivation(1.702, 0.5, 0.6)
    function = build(MixtralExperts)
    del function.act_fn
    function.act_fn = nn.functional.silu  # as LFM2 has it
    torch.testing.assert_close(run(function, "moe_core"), run(function, "eager"))

    experts = build(class_named("DeepseekV4Experts"))
    assert activation_of(experts) == SwigluActivation(0.8)
    experts.limit = 0.3
    torch.testing.assert_close(run(experts, "moe_core"), run(experts, "eager"))
    original = type(experts)._apply_gate
    for changed in (lambda e, x: original(e, x) * 1.001, lambda e, x: original(e, x.clamp(-50))):
        monkeypatch.setattr(type(experts), "_apply_gate", changed)
        experts.limit = 100.0
        with pytest.raises(NotImplementedError, match="what its _apply_gate"):
            run(experts, "moe_core")


def test_a_later_hook_or_edit_that_changes_the_gate_is_seen():
    class Scaled(MixtralExperts):
        def _apply_gate(self, gate_up):
            return super()._apply_gate(gate_up) * self.gain

    for change in (
        lambda experts: experts.gain.mul_(2),
        lambda experts: setattr(experts, "gain", torch.ones(7)),
        lambda experts: experts.act_fn.register_forward_hook(lambda _, x, y: 2 * y),
    ):
        experts = build(Scaled)
        experts.gain = torch.tensor(1.0)
        assert activation_of(experts) == SwigluActivation()
        change(experts)
        with pytest.raises(NotImplementedError, match="what its _apply_gate"):
            activation_of(experts)


def test_llama4_is_refused_with_an_activation_that_its_config_does_not_name():
    model = tiny.build("llama4_text")
    model.model.layers[-1].feed_forward.experts.act_fn = nn.GELU()
    with pytest.raises(NotImplementedError, match="differs from the config's"):
        convert(model)


def test_compiled_layers_keep_their_own_limits():
    torch._dynamo.reset()
    for limit in (0.8, 0.2, 0.5):
        experts = build(class_named("DeepseekV4Experts"))
        experts.limit = limit
        expected, experts.config._experts_implementation = run(experts, "eager"), "moe_core"
        compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(*routing()), expected)


def test_from_pretrained_takes_the_name_and_generates_the_same_tokens(tmp_path):
    reference, ids = tiny.build("granitemoe"), tiny.token_ids()
    reference.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, experts_implementation="moe_core"
    )
    assert torch.equal(
        model.generate(ids, max_new_tokens=6), reference.generate(ids, max_new_tokens=6)
    )


def test_it_compiles_whole():
    experts = build(class_named("GptOssExperts"))
    expected = run(experts, "moe_core")
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*routing()), expected)


@pytest.mark.parametrize("case", ["mixtral", "gpt_oss"])
def test_an_active_adapter_gives_pefts_result(case):
    model, ids = tiny.build(case), tiny.token_ids()
    plain = model(ids).logits
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(
        r=2, target_modules=[], target_parameters=targets, init_lora_weights=False
    )
    adapted = peft.get_peft_model(model, config)
    expected = adapted(ids).logits
    assert not torch.allclose(expected, plain, atol=0.01)

    model.set_experts_implementation("moe_core")
    torch.testing.assert_close(adapted(ids).logits, expected, rtol=1e-4, atol=1e-4)
    with adapted.disable_adapter():
        torch.testing.assert_close(adapted(ids).logits, plain, rtol=1e-4, atol=1e-4)


def borrowing_unit(name, change=lambda y: y, **members):
    """The unit's class, and the number of rows in each of its calls."""
    calls = []

    def run_borrowed(cls, problem, weights, ctx):
        calls.append(len(ctx.x))
        return change(reference_unit().run_borrowed(problem, weights, ctx))

    capabilities = MoEStaticCapability(supports_borrowed_weights=True)
    unit_class(name, capabilities=capabilities, run_borrowed=classmethod(run_borrowed), **members)
    return calls


@pytest.mark.parametrize("compiled", [False, True])
def test_it_takes_a_model_config(compiled):
    model, name = tiny.build("mixtral"), f"Borrower{compiled}"
    experts, x = model.model.layers[0].mlp.experts, tiny.tokens(7, 32)
    arguments = (x, *routing()[1:])
    expected, calls, tensor = experts(*arguments), borrowing_unit(name), experts.down_proj
    convert(model, ModelConfig(moe_backend=name, moe_max_num_tokens=3), pack=False)
    call = torch.compile(experts, fullgraph=True, backend="aot_eager") if compiled else experts
    torch.testing.assert_close(call(*arguments), expected)
    assert calls == [3, 3, 1]
    assert experts.down_proj is tensor


def test_a_borrowing_unit_is_held_to_its_contract():
    model, ids = tiny.build("mixtral"), tiny.token_ids(5)
    expected = model(ids).logits
    calls = borrowing_unit("Small", input_requirement=MoEInputRequirement(max_num_tokens=4))
    convert(model, ModelConfig(moe_backend="Small"), pack=False)
    torch.testing.assert_close(model(ids).logits, expected, rtol=1e-4, atol=2e-5)
    assert calls == [4, 4, 2] * 2
    borrowing_unit("Double", torch.Tensor.double)
    with pytest.raises(RuntimeError, match=r"Double returned torch\.float64"):
        convert(model, ModelConfig(moe_backend="Double"), pack=False)(ids)


@pytest.mark.parametrize(
    "setting",
    [
        {"mapping": Mapping(2, tp_size=2)},
        {"quant_config": QuantConfig("FP8")},
        {"moe_load_balancer": {"num_slots": 8}},
        {"tuning_file": "tuning.json"},
    ],
)
def test_a_setting_that_it_would_ignore_is_refused(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} needs packed experts"):
        convert(tiny.build("mixtral"), ModelConfig(**setting), pack=False)


def test_a_model_or_a_unit_that_it_cannot_serve_is_refused():
    with pytest.raises(MoEResolutionError, match="unknown moe_backend"):
        convert(tiny.build("mixtral"), ModelConfig(moe_backend="nothing"), pack=False)
    for model in (tiny.build("llama4_text"), convert(tiny.build("mixtral"))):
        with pytest.raises(ValueError, match="never calls the experts interface"):
            convert(model, pack=False)
