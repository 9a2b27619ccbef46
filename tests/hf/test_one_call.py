"""A block runs in one native call, and takes its own steps whenever that could differ."""

import copy
import functools
import gc
import operator
import weakref
from contextlib import nullcontext
from unittest import mock

import peft
import pytest
import torch
from torch import nn
from transformers.models.qwen2_moe import modeling_qwen2_moe

from moe_backends.cpu import CpuFusedMoE
from moe_core import ModelConfig, MoERankError
from moe_core.checkpoint import load_moe_block
from moe_core.config import MoeLoadBalancerConfig
from moe_core.eplb import MoeLoadBalancer
from moe_core.hf import convert, load_model
from moe_core.layer.module import store_of
from tests.checkpoint import tiny
from tests.support.ranks import mapping

CLOSE = {"rtol": 1e-4, "atol": 2e-5}
X = tiny.tokens(2, 3, 32)
# Their blocks return more than rows, route in a way of their own, or have further steps.
BY_STEPS = {
    "phimoe",
    "laguna",
    "nemotron_h+latent",
    "llama4_text",
    "llama4",
    "gemma4_text",
    "gemma4",
}
LOADED_BY_STEPS = BY_STEPS | {"gpt_oss", "deepseek_v4"}


@pytest.fixture
def pipeline_calls(monkeypatch):
    calls, run_moe = [], CpuFusedMoE.run_moe
    monkeypatch.setattr(CpuFusedMoE, "run_moe", lambda *args: calls.append(1) or run_moe(*args))
    return calls


def test_a_limit_of_the_shared_expert_alone_is_kept():
    text = tiny.BLOCK_CASES["step3p7"]["text_config"]
    limits = {"swiglu_limits": [0, 0, 0], "swiglu_limits_shared": [0, 20, 20]}
    reference = tiny.build("step3p7", text_config=text | limits)
    expected = tiny.block_output(reference, 1, 30 * X)
    with torch.no_grad():
        found = tiny.block_output(convert(reference), 1, 30 * X)
    assert (found - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("case", tiny.CASES)
def test_which_families_take_one_call(case, pipeline_calls, tmp_path):
    reference, ids = tiny.build(case), tiny.token_ids(3)
    reference.save_pretrained(tmp_path)
    expected = tiny.block_output(reference, 1, X, ids)
    model, block = load_model(tmp_path), load_moe_block(tmp_path, 1)
    for run, by_steps in (
        (lambda: tiny.block_output(model, 1, X, ids), LOADED_BY_STEPS),
        (lambda: block(X, ids), BY_STEPS),
    ):
        pipeline_calls.clear()
        with torch.no_grad():
            torch.testing.assert_close(run(), expected, **CLOSE)
        assert len(pipeline_calls) == (case in by_steps)


def outputs_on_a_rank(folder, ep):
    """In one call; with a hook on rank 1 alone; and with a hook from before the conversion."""
    config, rank = ModelConfig(mapping=mapping(ep, dp=False)), torch.distributed.get_rank()
    model, early = load_model(folder, model_config=config), tiny.build("mixtral")
    with torch.no_grad(), mock.patch.object(CpuFusedMoE, "run_moe", side_effect=AssertionError):
        outputs = [tiny.block_output(model, 1, X)]
    for one in (model, early) if rank else ():
        one.model.layers[1].mlp.gate.register_forward_hook(lambda *_: None)
    with torch.no_grad():
        outputs += [tiny.block_output(one, 1, X) for one in (model, convert(early, config))]
        failing = mock.patch.object(CpuFusedMoE, "run_moe", side_effect=KeyError("by steps"))
        with (
            nullcontext() if rank else failing,
            pytest.raises(MoERankError, match=r"rank 0.*steps"),
        ):
            tiny.block_output(model, 1, X)
        with pytest.raises(MoERankError, match="different tokens"):
            tiny.block_output(model, 0, X * (1 - 2 * rank))
    return outputs


@pytest.mark.parametrize("ep", [1, 2])
def test_ranks_add_up_their_one_calls_unless_one_takes_the_steps(ranks, ep, tmp_path):
    (reference := tiny.build("mixtral")).save_pretrained(tmp_path)
    for outputs in ranks(2).run(outputs_on_a_rank, tmp_path, ep):
        for output in outputs:
            torch.testing.assert_close(output, tiny.block_output(reference, 1, X), **CLOSE)


def counts_on_a_rank(folder):
    model = load_model(folder, model_config=ModelConfig(mapping=mapping(2, dp=False)))
    with MoeLoadBalancer(model) as balancer, torch.no_grad():
        with mock.patch.object(CpuFusedMoE, "run_moe", side_effect=AssertionError):
            tiny.block_output(model, 0, X)
        balancer.step()
        return [*balancer.report().layers[0].expert_loads]


def test_a_balancer_counts_the_ranks_one_calls(ranks, tmp_path):
    (stock := tiny.build("mixtral")).save_pretrained(tmp_path)
    counts = stock.model.layers[0].mlp.gate(X)[2].flatten().bincount(minlength=8).tolist()
    assert ranks(2).run(counts_on_a_rank, tmp_path) == [counts] * 2


def replace_parameter(module):
    module.weight = nn.Parameter(module.weight.flip(0), requires_grad=False)


def add_adapter(block):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["up_proj"])
    peft.inject_adapter_in_model(config, block).requires_grad_(False).eval()


def add_noise(block):
    block.jitter_noise = 0.5
    block.train()


def clamp_far_out(block):
    block.shared_expert.act_fn = nn.Sequential(nn.Hardtanh(-20, 20), nn.SiLU()).eval()


def keep_arrays(block):
    def hook(module, args):
        module.last = args[0].numpy()
        return (-args[0],)

    block.gate.register_forward_pre_hook(hook)


def negate_input(module, args):
    return (-args[0],)


# (the model, an edit of its block, whether one call can still stand for it)
EDITS = {
    "router's values": ("mixtral", lambda b: b.gate.weight.data.neg_(), True),
    "router's data": ("mixtral", lambda b: setattr(b.gate.weight, "data", -b.gate.weight), True),
    "router's parameter": ("mixtral", lambda b: replace_parameter(b.gate), True),
    "selection bias": ("deepseek_v3", lambda b: b.gate.e_score_correction_bias.neg_(), True),
    "shared parameter": ("qwen2_moe", lambda b: replace_parameter(b.shared_expert.up_proj), True),
    "block's hook": ("mixtral", lambda b: b.register_forward_pre_hook(negate_input), True),
    "top_k": ("mixtral", lambda b: setattr(b.gate, "top_k", 3), False),
    "renormalizing": ("qwen2_moe", lambda b: setattr(b.gate, "norm_topk_prob", True), False),
    "router's hook": ("mixtral", lambda b: b.gate.register_forward_pre_hook(negate_input), False),
    "experts' hook": (
        "mixtral",
        lambda b: b.experts.register_forward_hook(lambda *a: -a[2]),
        False,
    ),
    "router's forward": (
        "mixtral",
        lambda b: setattr(b.gate, "forward", lambda x, forward=b.gate.forward: forward(-x)),
        False,
    ),
    "activation": (
        "qwen2_moe",
        lambda b: setattr(b.shared_expert, "act_fn", nn.ReLU().eval()),
        False,
    ),
    "clamp": ("qwen2_moe", clamp_far_out, False),
    "arrays": ("mixtral", keep_arrays, False),
    "transposed": (
        "qwen2_moe",
        lambda b: setattr(w := b.shared_expert.up_proj.weight, "data", w.data.view(32, -1).T),
        False,
    ),
    "adapter": ("qwen2_moe", add_adapter, False),
    "training": ("mixtral", add_noise, False),
}


@pytest.mark.parametrize("is_before_converting", [False, True], ids=["after", "before"])
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_takes_effect(name, is_before_converting, pipeline_calls):
    case, edit, is_one_call = EDITS[name]
    if is_before_converting and name == "experts' hook":
        return  # converting replaces that module
    stock, model = tiny.build(case), tiny.build(case)
    x = X * (30 if name == "clamp" else 1)
    before = stock.model.layers[1].mlp(x)
    edit(stock.model.layers[1].mlp)
    if not is_before_converting:
        convert(model).model.layers[1].mlp(X)
    edit(model.model.layers[1].mlp)
    convert(model) if is_before_converting else None
    pipeline_calls.clear()
    outputs = []
    for one in (model, stock, model):
        torch.manual_seed(0)
        outputs.append(one.model.layers[1].mlp(x.clone()))
    assert not torch.allclose(outputs[1], before, **CLOSE)
    for found in outputs[::2]:
        torch.testing.assert_close(found / x.std() ** 2, outputs[1] / x.std() ** 2, **CLOSE)
    assert len(pipeline_calls) == 2 * (not is_one_call)


@pytest.mark.parametrize(
    "target",
    [
        "Qwen2MoeTopKRouter.forward",
        "Qwen2MoeSparseMoeBlock.forward",
        "Qwen2MoeRMSNorm.forward",
        "rotate_half",
    ],
)
def test_a_patch_of_transformers_takes_effect(target, monkeypatch):
    stock, model, ids = tiny.build("qwen2_moe"), convert(tiny.build("qwen2_moe")), tiny.token_ids()
    before, original = model(ids).logits, operator.attrgetter(target)(modeling_qwen2_moe)
    patched = functools.wraps(original)(lambda *args: original(*args[:-1], -args[-1]))
    monkeypatch.setattr(f"{modeling_qwen2_moe.__name__}.{target}", patched)
    assert not torch.allclose(stock(ids).logits, before, **CLOSE)
    for converted in (model, convert(tiny.build("qwen2_moe"))):
        torch.testing.assert_close(converted(ids).logits, stock(ids).logits, **CLOSE)


def test_recording_outputs_takes_the_steps_only_while_it_lasts(pipeline_calls):
    model = convert(tiny.build("mixtral"))
    for is_recorded in (False, True, False):
        pipeline_calls.clear()
        found = model(tiny.token_ids(), output_router_logits=is_recorded).router_logits
        assert len(found or ()) == len(pipeline_calls) == 2 * is_recorded


def test_a_balancer_that_only_records_sees_the_one_call(pipeline_calls):
    stock, model = tiny.build("mixtral"), convert(tiny.build("mixtral"))
    block, ids = model.model.layers[0].mlp, stock.model.layers[0].mlp.gate(X)[2]
    block(X), pipeline_calls.clear()
    with MoeLoadBalancer(model):
        block(X)
        counts = store_of(block.experts.layer).slots.take_counts()
    assert torch.equal(counts, ids.flatten().bincount(minlength=8)) and not pipeline_calls


def test_a_removed_hook_gives_the_one_call_back(qwen_block, pipeline_calls):
    layer, seen = qwen_block.experts, []
    for register in (
        layer.register_routing_hook,
        layer.register_phase_hook,
        layer.register_forward_hook,
        qwen_block.router.register_forward_hook,
        torch.nn.modules.module.register_module_forward_hook,
    ):
        expected = qwen_block(X)
        assert not pipeline_calls
        with register(lambda *_: seen.append(1)):
            torch.testing.assert_close(qwen_block(X), expected, **CLOSE)
        assert len(seen) > 0 and pipeline_calls == [1]
        seen.clear(), pipeline_calls.clear()


@pytest.fixture
def qwen_block(tmp_path):
    tiny.build("qwen2_moe").save_pretrained(tmp_path)
    return load_moe_block(tmp_path, 1)


def test_edits_of_a_block_take_effect(qwen_block):
    block = qwen_block
    for edit in (
        lambda: setattr(block.experts.routing_method, "renormalize", True),
        lambda: setattr(block.router, "weight", block.router.weight.flip(0)),
        lambda: block.load_state_dict(
            {k: t.flip(-1) if "weight" in k else t for k, t in block.state_dict().items()}
        ),
        lambda: setattr(block.shared_expert, "gate", None),
        lambda: setattr(block, "shared_expert", None),
        lambda: setattr(block.router, "softcap", 0.5),
    ):
        before = block(X)
        edit()
        shared = 0 if block.shared_expert is None else block.shared_expert(X)
        expected = block.experts(X, block.router(X)) + shared
        assert not torch.allclose(before, expected, **CLOSE)
        torch.testing.assert_close(block(X), expected, **CLOSE)


def test_loads_are_counted_and_gradients_are_not_dropped(tmp_path):
    tiny.build("mixtral").save_pretrained(tmp_path)
    config = ModelConfig(moe_load_balancer=MoeLoadBalancerConfig(num_slots=10))
    block = load_model(tmp_path, model_config=config).model.layers[0].mlp
    with torch.no_grad():
        block(X)
    assert store_of(block.experts.layer).slots.take_counts().sum() == 2 * 3 * 2
    blocks = [m.model.layers[0].mlp for m in (load_model(tmp_path), tiny.build("mixtral"))]
    for block in blocks:
        block.gate.requires_grad_()
        block(X).sum().backward()
    torch.testing.assert_close(*(block.gate.weight.grad for block in blocks), **CLOSE)


@torch.no_grad()
def test_a_packed_shared_expert_joins_the_call(pipeline_calls, tmp_path):
    tiny.build("qwen2_moe", shared_expert_intermediate_size=32).save_pretrained(tmp_path)
    block = load_model(tmp_path, quantize_dense="int4").model.layers[1].mlp
    pipeline_calls.clear()
    found = block(X)
    assert not pipeline_calls
    torch.testing.assert_close(found, type(block).__bases__[1].forward(block, X), **CLOSE)
    block.shared_expert.up_proj.weight.data.mul_(2)
    torch.testing.assert_close(block(X), type(block).__bases__[1].forward(block, X), **CLOSE)
    assert not torch.allclose(block(X), found, **CLOSE)


def test_a_binding_keeps_no_weights_alive(qwen_block):
    twin = copy.deepcopy(qwen_block)
    gc.disable()
    try:
        for block in (qwen_block, twin):
            block(X)
        units = [weakref.ref(b.experts.backend) for b in (qwen_block, twin)]
        qwen_block.bfloat16()
        del twin, block
        assert [unit() for unit in units] == [None, None]
    finally:
        gc.enable()
