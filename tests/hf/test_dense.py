"""The layers beside the experts, in a loaded model."""

import copy
import io
import shutil

import peft
import pytest
import torch
import transformers
from transformers.models.qwen4_moe.modeling_qwen4_moe import Qwen4MoeTextRMSNorm

from moe_core import ModelConfig, QuantConfig
from moe_core.dense.packed_weight import PackedWeight
from moe_core.hf import convert, load_model
from moe_core.hf.crowding import Throttle
from moe_core.hf.norms import KernelNorm, use_kernel_for_norms
from moe_core.hf.rotary import KernelRotary
from moe_core.resolution.discovery import dense_kernels
from tests.checkpoint import tiny
from tests.checkpoint.writers import DIALECTS, quantize_folder
from tests.dense.test_packed_weight import is_packed

CLOSE = {"rtol": 1e-4, "atol": 5e-5}
WIDTHS = {
    "intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "moe_intermediate_size": 32,
}


def logits(model):
    return model(tiny.token_ids()).logits


def packed_modules(model):
    owners = ((name, m) for name, m in model.named_modules() if "weight" in m._parameters)
    return {name for name, module in owners if is_packed(module)}


def stock_twin(model, folder):
    """transformers' own model, with the values that the packed weights stand for."""
    type(model).save_pretrained(model, folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    tiny.build("qwen2_moe", tie_word_embeddings=True, **WIDTHS).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("name", "error"),
    [("int8", 0.01), ("int4", 0.1), ("fp8", 0.04), ("mxfp4", 0.15), ("nvfp4", 0.12)],
)
def test_quantize_dense_runs_and_saves_the_rounded_weights(tied, name, error, tmp_path):
    model, original = load_model(tied, quantize_dense=name), load_model(tied).state_dict()
    linears = {n for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    expected = linears - {"model.layers.1.mlp.shared_expert_gate"} | {"model.embed_tokens"}
    state = model.state_dict()
    for module in expected:
        found, exact = state[f"{module}.weight"], original[f"{module}.weight"]
        has_8_bits = module.endswith(("q_proj", "k_proj", "v_proj", "lm_head", "embed_tokens"))
        most = 0.01 if has_8_bits else error
        assert most / 4 < (found - exact).norm() / exact.norm() < most, module
    twin = stock_twin(model, tmp_path)
    with torch.no_grad():
        torch.testing.assert_close(logits(model), logits(twin), **CLOSE)
    torch.save(state, tmp_path / "state.pt")
    model.load_state_dict(torch.load(tmp_path / "state.pt"))
    assert packed_modules(model) == expected


def test_int8_activations_reach_the_dense_layers(tied):
    config = ModelConfig(quant_config=QuantConfig(activation_format="int8"))
    exact = logits(load_model(tied, quantize_dense="int8"))
    rounded = logits(load_model(tied, model_config=config, quantize_dense="int8"))
    assert 1e-3 < (rounded - exact).norm() / exact.norm() < 0.1


def test_a_packed_embedding_stays_tied(tied, tmp_path):
    model = load_model(tied, quantize_dense="int8")
    twin = stock_twin(model, tmp_path)
    for edit in (
        lambda m: m.get_input_embeddings().weight.data[5:9].neg_(),
        lambda m: m.resize_token_embeddings(64 + 16, mean_resizing=False).weight.data[64:].fill_(1),
        lambda m: m.half().float(),
    ):
        edited, expected = copy.deepcopy(model), copy.deepcopy(twin)
        edit(edited), edit(expected)
        assert edited.lm_head.weight is edited.get_input_embeddings().weight
        torch.testing.assert_close(logits(edited), logits(expected), **CLOSE)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=["lora", "dora"])
def test_an_adapter_trains_on_packed_layers_and_merges(tied, options, tmp_path):
    model = load_model(tied, model_config=ModelConfig(moe_backend="VANILLA"), quantize_dense="int4")
    twin, before, results = stock_twin(model, tmp_path), packed_modules(model), []
    for base in (model, twin):
        torch.manual_seed(0)
        targets = ["q_proj", "o_proj", "shared_expert.up_proj"]
        config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=targets, **options)
        adapted = peft.get_peft_model(base, config)
        adapted(tiny.token_ids(), labels=tiny.token_ids()).loss.backward()
        found = [p.grad for p in adapted.parameters() if p.requires_grad]
        assert base is twin or len(packed_modules(model)) == len(before)
        with torch.no_grad():
            results.append((found, logits(adapted), logits(adapted.merge_and_unload())))
    torch.testing.assert_close(*results, **CLOSE)


@torch.no_grad()
def test_a_model_with_packed_layers_compiles_whole_and_can_be_pickled(tied):
    model, file = load_model(tied, quantize="int4", quantize_dense="int4"), io.BytesIO()
    expected, before = logits(model), packed_modules(model)
    torch._dynamo.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(logits(compiled), expected, **CLOSE)
    torch.save(model, file)
    file.seek(0)
    again = torch.load(file, weights_only=False)
    assert torch.equal(logits(again), expected)
    assert packed_modules(again) == packed_modules(model) == before


@pytest.mark.parametrize("name", ["gptq act-order", "fp8 block", "ct nvfp4"])
def test_a_checkpoints_quantized_layers_stay_packed(tied, name, tmp_path):
    folder, dialect = shutil.copytree(tied, tmp_path / "model"), DIALECTS[name]
    decoded = quantize_folder(
        folder, dialect.config, lambda m: m.endswith("_proj") and dialect.write
    )
    dense = {key: weight for key, weight in decoded.items() if ".experts." not in key}
    for options in ({}, {"quantize_dense": "int8"}):  # they are never rounded again
        model = load_model(folder, **options)
        state = model.state_dict()
        assert {key.removesuffix(".weight") for key in dense} <= packed_modules(model)
        torch.testing.assert_close({key: state[key] for key in dense}, dense, check_dtype=False)


def test_refusals(tied, tmp_path):
    folder = shutil.copytree(tied, tmp_path / "model")
    tiny.edit_tensors(folder, lambda t: t["model.layers.0.mlp.up_proj.weight"][0].fill_(torch.nan))
    for options, message in (
        ({"quantize_dense": "int3"}, "quantize_dense must be one of int8"),
        ({"quantize_dense": "int8", "device": "meta"}, "needs the CPU kernel"),
        ({"quantize_dense": "int4"}, r"layers\.0\.mlp\.up_proj: NaN and infinity"),
    ):
        with pytest.raises(ValueError, match=message):
            load_model(folder, **options)
    assert isinstance(load_model(tied, quantize_dense="int8").lm_head.weight, PackedWeight)


@pytest.mark.parametrize("case", ["mixtral", "gpt_oss", "qwen3_next", "llama4_text", "gemma4_text"])
def test_norms_round_as_the_models_own_do(case):
    stock, x = tiny.build(case).bfloat16(), tiny.tokens(50, 32).bfloat16()
    theirs, ours = stock.model.norm, convert(copy.deepcopy(stock)).model.norm
    assert isinstance(ours, KernelNorm) and isinstance(ours, type(theirs))
    for norm in (theirs, ours):
        norm.variance_epsilon = norm.eps = 0.3
        norm.weight.data.add_(0.5)
    assert (ours(x) != theirs(x)).float().mean() < 0.01
    assert ours(x.requires_grad_()).requires_grad


@pytest.mark.parametrize(("case", "is_ours"), [("mixtral", True), ("gpt_oss", False)])
def test_only_the_common_rotation_is_replaced(case, is_ours):
    functions = convert(tiny.build(case)).model.layers[0].self_attn._kernel_funcs
    assert [isinstance(function, KernelRotary) for function in functions.values()] == [is_ours]


def test_parts_can_still_be_scripted(tied):
    model, x = load_model(tied, quantize_dense="int8").model, tiny.tokens(3, 32)
    for part in (model.norm, model.layers[0].mlp):
        expected = part(x)
        torch.jit.save(scripted := torch.jit.script(part), io.BytesIO())
        torch.testing.assert_close(scripted(x), expected, **CLOSE)


def limits(machine, seconds):
    """The limit at each step. `machine(now, threads)` gives a step's seconds, and cores in use."""
    throttle, now, found = Throttle(), 0.0, []
    while now < seconds:
        found.append((now, throttle.limit))
        step, cores = machine(now, throttle.limit or 8)
        throttle.record(step, step * cores, 8, now := now + step)
    return found


def test_threads_are_given_up_while_a_core_is_taken_and_come_back():
    def machine(now, threads):
        return (0.12, 7.1) if threads == 8 and 5 < now < 20 else (0.24 / threads, threads)

    found = limits(machine, 30)
    crowded = [limit for now, limit in found if 5 < now < 20]
    assert crowded.count(7) > 0.95 * len(crowded)
    assert {limit for now, limit in found if not 5 < now < 24} == {None}


def test_one_slow_step_changes_nothing():
    found = limits(lambda now, threads: (0.03, 8) if now else (5, 1), 10)
    assert {limit for _, limit in found} == {None}


def test_threads_that_only_sleep_are_kept():
    found = limits(lambda now, threads: (0.24 / threads, threads / 2), 60)
    assert sum(limit is not None for _, limit in found) < 0.01 * len(found)


def test_a_step_on_fewer_threads_gives_them_back(monkeypatch):
    model, seen, before = convert(tiny.build("mixtral")), [], torch.get_num_threads()
    model.lm_head.register_forward_hook(lambda *_: seen.append(torch.get_num_threads()))
    monkeypatch.setattr("moe_core.hf.crowding._caller.throttle", throttle := Throttle())
    throttle.limit, throttle.record = 1, lambda *_: None
    torch.set_num_threads(3)
    try:
        model.generate(tiny.token_ids(), max_new_tokens=3, eos_token_id=None)
        with pytest.raises(IndexError):
            model(input_ids=torch.tensor([[1000]]))
        assert (seen, torch.get_num_threads()) == ([3, 1, 1], 3)
    finally:
        torch.set_num_threads(before)


def test_norms_of_one_class_may_differ_in_their_formula():
    norms = torch.nn.ModuleList(Qwen4MoeTextRMSNorm(32, group_size=size) for size in (None, 8))
    expected = [norm(x := tiny.tokens(3, 32)) for norm in norms]
    use_kernel_for_norms(norms, dense_kernels())
    with torch.no_grad():
        torch.testing.assert_close([norm(x) for norm in norms], expected)
    assert [isinstance(norm, KernelNorm) for norm in norms] == [True, False]
