"""A converted or loaded model among transformers' and PEFT's other features."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref

import accelerate
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch._dynamo.testing import CompileCounter

from moe_core import ConfigurableMoE, Mapping, ModelConfig, QuantConfig
from moe_core.hf import convert, load_model
from tests.checkpoint import tiny
from tests.checkpoint.writers import DIALECTS
from tests.hf import architectures

CLOSE = {"rtol": 1e-4, "atol": 2e-5}
CUDA = torch.cuda.is_available()
EXPERT_ADAPTERS = [
    {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]},
    {"target_modules": ["q_proj", "w1", "w2", "w3"]},
]


def logits(model):
    return model(tiny.token_ids()).logits


def lora(**targets):
    return peft.LoraConfig(r=2, init_lora_weights=False, **targets)


def test_converting_frees_the_original_tensors_and_may_be_repeated():
    model = tiny.build("mixtral")
    original = weakref.ref(model.model.layers[0].mlp.experts.gate_up_proj)
    expected = logits(convert(model))
    gc.collect()
    assert original() is None
    assert torch.equal(logits(convert(model)), expected)


@pytest.mark.parametrize("case", ["mixtral", "llama4_text"])
def test_router_logits_are_still_recorded(case):
    model = tiny.build(case)
    expected = model(tiny.token_ids(), output_router_logits=True).router_logits
    found = convert(model)(tiny.token_ids(), output_router_logits=True).router_logits
    assert len(found) == (2 if case == "mixtral" else 1)
    torch.testing.assert_close(found, expected, **CLOSE)


@pytest.mark.parametrize("case", tiny.CASES)
def test_bfloat16_runs_with_fp32_routing_state(case, tmp_path):
    reference, x = tiny.build(case), tiny.tokens(2, 12, 32).bfloat16()
    reference.save_pretrained(tmp_path)
    model = load_model(tmp_path, "bfloat16")
    assert logits(model).isfinite().all()
    assert tiny.block_output(model, 1, x, tiny.token_ids()).dtype == torch.bfloat16
    state = model.state_dict()
    marks = (".gate.weight", ".wg.", "router.weight", "router.bias", "router.proj", "e_score")
    routing = {k: t for k, t in reference.state_dict().items() if any(m in k for m in marks)}
    assert routing
    torch.testing.assert_close({key: state[key] for key in routing}, routing, rtol=0, atol=0)


def test_it_can_be_copied_cast_reloaded_and_compiled():
    source, model = tiny.build("gpt_oss"), convert(tiny.build("gpt_oss"))
    source.model.layers[1].mlp.experts.gate_up_proj_bias.add_(1)
    twin = copy.deepcopy(model)
    twin.load_state_dict(source.state_dict())
    torch.testing.assert_close(logits(twin), logits(source), **CLOSE)
    assert not torch.allclose(logits(model), logits(source), **CLOSE)
    block, x = twin.model.layers[1].mlp, tiny.tokens(1, 5, 32)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), block(x))
    assert logits(twin.bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize("case", ["granitemoe", "mixtral", "qwen3_vl_moe"])
def test_a_loaded_model_saves_the_files_that_it_came_from(case, tmp_path):
    tiny.build(case).save_pretrained(tmp_path / "before")
    load_model(tmp_path / "before").save_pretrained(tmp_path / "after")
    before, after = (
        load_file(tmp_path / name / "model.safetensors") for name in ("before", "after")
    )
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "format_name", "error"),
    [
        ("int8", "int8", 0.02),
        ("int4", "int4", 0.2),
        ("fp8", "fp8_channel", 0.07),
        ("mxfp4", "mxfp4", 0.3),
        ("nvfp4", "nvfp4", 0.25),
    ],
)
def test_quantizing_on_loading(name, format_name, error, tmp_path):
    """Three rounded matrices lie on each path, so `error` is about twice that of one."""
    reference, x = tiny.build("mixtral", intermediate_size=32), tiny.tokens(2, 12, 32)
    reference.save_pretrained(tmp_path)
    model = load_model(tmp_path, quantize=name)
    layers = [module for module in model.modules() if isinstance(module, ConfigurableMoE)]
    assert [layer.problem.weight_format.name for layer in layers] == [format_name] * 2
    y, expected = (tiny.block_output(m, 1, x) for m in (model, reference))
    assert error / 10 < (y - expected).norm() / expected.norm() < error

    model.load_state_dict(model.state_dict())
    assert torch.equal(tiny.block_output(model, 1, x), y)


def test_experts_that_have_an_adapter_are_not_converted():
    adapted = peft.get_peft_model(tiny.build("mixtral"), lora(**EXPERT_ADAPTERS[0]))
    expected = logits(adapted)
    for model in (adapted, adapted.get_base_model()):
        with pytest.raises(ValueError, match="has a LoRA adapter"):
            convert(model)
    assert torch.equal(logits(adapted), expected)
    torch.testing.assert_close(logits(convert(adapted.merge_and_unload())), expected, **CLOSE)


def test_an_adapter_for_other_layers_works_before_and_after_converting(tmp_path):
    targets = lora(target_modules=["q_proj", "shared_expert_gate"])
    adapted = peft.get_peft_model(tiny.build("qwen2_moe"), targets)
    adapted.save_pretrained(tmp_path)
    expected = logits(adapted)
    late = peft.PeftModel.from_pretrained(convert(tiny.build("qwen2_moe")), tmp_path)
    for model in (late, convert(adapted)):
        torch.testing.assert_close(logits(model), expected, **CLOSE)


def test_kimi_loads_as_deepseek_without_its_remote_code(tmp_path):
    reference = tiny.build("deepseek_v3")
    reference.save_pretrained(tmp_path)
    remote = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    tiny.edit_config(tmp_path, model_type="kimi_k2", auto_map=remote)
    torch.testing.assert_close(logits(load_model(tmp_path)), logits(reference), **CLOSE)


def test_refusals(tmp_path):
    model = tiny.build("mixtral")
    model.save_pretrained(tmp_path)
    dense = transformers.LlamaConfig(hidden_size=32, num_hidden_layers=1, vocab_size=8)
    misread = tiny.build("mixtral", quantization_config=DIALECTS["ct nvfp4"].config)
    int8 = ModelConfig(quant_config=QuantConfig("W8A16"))
    for call, message in (
        (lambda: convert(transformers.LlamaModel(dense)), "has no experts"),
        (lambda: convert(tiny.build("mixtral").to("meta")), "meta device"),
        (lambda: convert(misread), "misreads NVFP4"),
        (lambda: convert(model, ModelConfig(mapping=Mapping(2, pp_size=2))), "pp_size"),
        (lambda: convert(convert(tiny.build("mixtral")), int8), "packed already"),
        (lambda: load_model(tmp_path, torch.float64), "computes in float32"),
        (lambda: load_model(tmp_path, quantize="int3"), "one of int8, int4"),
        (lambda: load_model(tmp_path, quantize="int4", model_config=int8), "give only one"),
        (lambda: load_model(tmp_path, quantize="mxfp4"), "divide by 32"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_without_transformers_the_message_names_the_extra():
    code = "import sys; sys.modules['transformers'] = None; import moe_core.checkpoint, moe_core.hf"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stderr.splitlines()[-1].endswith('pip install "moe-core[hf]"')


def test_a_routers_own_forward_stays_in_use():
    model = tiny.build("mixtral")
    router = model.model.layers[0].mlp.gate
    router.forward = lambda tokens, forward=router.forward: forward(-tokens)  # as accelerate does
    expected = logits(model)
    torch.testing.assert_close(logits(convert(model)), expected, **CLOSE)


@pytest.mark.parametrize("case", ["llama4_text", "mixtral", "gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("edit", ["top_k", "hook"])
def test_the_routers_choice_is_followed(case, edit):
    def choose_others(router, args, output):
        if case == "llama4_text":  # three experts, which is more than top_k
            return output[1].sigmoid() * (torch.arange(8) < 3), output[1]
        return tuple(t if t.is_floating_point() else (t + 1) % 8 for t in output)

    models, unedited = (tiny.build(case), convert(tiny.build(case))), logits(tiny.build(case))
    for model in models:
        router = next(m for name, m in model.named_modules() if name.endswith((".gate", ".router")))
        if edit == "hook":
            router.register_forward_hook(choose_others)
        else:
            router.top_k = 1
    assert not torch.allclose(logits(models[0]), unedited, atol=1e-3)
    torch.testing.assert_close(logits(models[1]), logits(models[0]), **CLOSE)


def test_llama4s_block_compiles_whole():
    block, x = (
        convert(tiny.build("llama4_text")).model.layers[1].feed_forward,
        tiny.tokens(1, 5, 32),
    )
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), block(x))


def test_a_model_is_freed_without_the_garbage_collector_and_its_copies_count_their_own():
    model = convert(tiny.build("mixtral"))
    count, twins = model.num_parameters(), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    gc.collect()
    gc.disable()
    try:
        unit = weakref.ref(model.model.layers[0].mlp.experts.layer.backend)
        del model
        assert unit() is None
    finally:
        gc.enable()
    for twin in twins:
        twin.lm_head = None
        assert twin.num_parameters() == count - 32 * tiny.VOCABULARY
        assert twin.num_parameters(only_trainable=True) == 0


def test_from_pretraineds_arguments(tmp_path):
    reference = tiny.build("mixtral").half()
    reference.save_pretrained(tmp_path / "inner")
    for device_map in ("cpu", "auto", {"": "cpu"}, torch.device("cpu"))[: 1 if CUDA else None]:
        model = load_model(
            tmp_path, "auto", subfolder="inner", attn_implementation="eager", device_map=device_map
        )
        assert (model.dtype, model.config._attn_implementation) == (torch.float16, "eager")
    assert torch.equal(model.lm_head.weight, reference.lm_head.weight)
    assert load_model(tmp_path / "inner").config._attn_implementation == "sdpa"
    for device_map in ({"model": "cpu", "lm_head": "disk"}, {"model": 0, "lm_head": 1}, "disk"):
        with pytest.raises(ValueError, match=r"spread or offload.*device=.*torchrun"):
            load_model(tmp_path / "inner", device_map=device_map)
    with pytest.raises(ValueError, match="give only one"):
        load_model(tmp_path / "inner", device="cpu", device_map=0)


def test_a_revision_is_found_in_a_cache_of_ones_own(tmp_path):
    repository, models = tmp_path / "models--owner--model", {}
    (repository / "refs").mkdir(parents=True)
    for branch, commit in (("main", "a" * 40), ("older", "b" * 40)):
        models[branch] = tiny.build("mixtral", num_experts_per_tok=len(branch) - 2)
        models[branch].save_pretrained(repository / "snapshots" / commit)
        (repository / "refs" / branch).write_text(commit)
    for revision, reference in ((None, models["main"]), ("older", models["older"])):
        options = {"revision": revision, "cache_dir": tmp_path, "local_files_only": True}
        model = load_model("owner/model", token=False, **options)
        torch.testing.assert_close(logits(model), logits(reference), **CLOSE)


def test_a_draft_layer_that_the_config_switches_off_is_passed_over(tmp_path):
    tiny.build("glm4_moe", num_hidden_layers=3).save_pretrained(tmp_path)
    tiny.edit_config(tmp_path, num_hidden_layers=2, num_nextn_predict_layers=0, num_mtp_layers=None)
    with pytest.raises(ValueError, match=r"layers\.2\.mlp\.experts.* is unexpected"):
        load_model(tmp_path)
    tiny.edit_tensors(tmp_path, lambda t: t.update({"model.layers.2.enorm.weight": torch.ones(32)}))
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(logits(load_model(tmp_path)), logits(stock), **CLOSE)


def test_a_layer_without_a_family_does_not_guess_the_routing():
    layer = convert(architectures.build("zaya")).model.layers[0].mlp.experts.layer
    with pytest.raises(RuntimeError, match="own router chooses these experts"):
        layer(tiny.tokens(3, 64), tiny.tokens(3, 4))


def test_one_graph_serves_every_block():
    model, counter = convert(tiny.build("mixtral")), CompileCounter()
    torch._dynamo.reset()
    for layer in model.model.layers:
        torch.compile(layer.mlp, backend=counter, fullgraph=True)(tiny.tokens(1, 5, 32))
    assert counter.frame_count == 1


def test_tools_that_would_replace_packed_experts_are_refused():
    model = convert(tiny.build("mixtral"))
    with pytest.raises(RuntimeError, match="gate_up_proj has been packed"):
        torch.func.functional_call(model, tiny.build("mixtral").state_dict(), tiny.token_ids())
    with pytest.raises(ValueError, match=r"offload.*pack=False"):
        accelerate.cpu_offload(convert(tiny.build("mixtral")), "cpu")
