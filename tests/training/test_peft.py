"""PEFT's LoRA on packed experts, against stock transformers with stock PEFT."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from moe_core import ModelConfig, MoERankError
from moe_core.eplb.layers import layers_of
from moe_core.hf import convert, load_adapter, load_model
from tests.checkpoint import tiny
from tests.checkpoint.writers import DIALECTS, is_routed, quantize_folder
from tests.hf import architectures
from tests.support.ranks import mapping

IDS, EXPERTS = tiny.token_ids(), ["gate_up_proj", "down_proj"]
FAMILIES = [
    "mixtral",
    "granitemoe",
    "qwen2_moe",
    "deepseek_v3",
    "gpt_oss",
    "llama4_text",
    "nemotron_h",
]
CLOSE = {"rtol": 2e-4, "atol": 2e-4}


def lora(family="mixtral", **changes):
    names = ["up_proj", "down_proj"] if family == "nemotron_h" else EXPERTS
    settings = {"target_modules": ["o_proj"], "target_parameters": [f"experts.{n}" for n in names]}
    return peft.LoraConfig(
        **{"r": 3, "lora_alpha": 5, "task_type": "CAUSAL_LM"} | settings | changes
    )


def adapted(model, config=None, name="default", seed=0):
    """Both factors are random, and the same for any model of that shape."""
    if isinstance(model, peft.PeftModel):
        model.add_adapter(name, config or lora())
    else:
        model = peft.get_peft_model(model, config or lora(), name)
    generator = torch.Generator().manual_seed(seed)
    for key, parameter in sorted(model.named_parameters()):
        if f".{name}." in key:
            parameter.data.normal_(0, 0.1, generator=generator)
    return model.eval()


def pair(config=None, family="mixtral"):
    return [
        adapted(m, config or lora(family))
        for m in (convert(tiny.build(family)), tiny.build(family))
    ]


@torch.no_grad()
def logits(model, **options):
    return model(input_ids=IDS, **options).logits


def losses(model, steps=20, learning_rate=0.02):
    optimizer, found = torch.optim.SGD(model.parameters(), learning_rate), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := model(input_ids=IDS, labels=IDS).loss).backward()
        optimizer.step()
        found.append(loss.detach())
    assert found[-1] < found[0]
    return torch.stack(found)


@pytest.fixture
def folder(tmp_path):
    tiny.build("mixtral", intermediate_size=32).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


@pytest.mark.parametrize("family", FAMILIES)
def test_twenty_steps_of_lora_give_stock_losses(family):
    torch.testing.assert_close(*map(losses, pair(family=family)), **CLOSE)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "nemotron_h"])
def test_twenty_steps_of_all_weights_under_the_plug_in(family):
    ours, theirs = (tiny.build(family).requires_grad_() for _ in range(2))
    ours.set_experts_implementation("moe_core")
    torch.testing.assert_close(losses(ours), losses(theirs), **CLOSE)


@pytest.mark.parametrize(
    "changes",
    [
        {"target_modules": "all-linear", "target_parameters": None},
        {"target_parameters": None},
        {"target_parameters": ["1.mlp.experts.down_proj"], "use_rslora": True},
    ],
    ids=["all-linear", "attention only", "one matrix"],
)
def test_other_targets(changes):
    ours, theirs = (
        adapted(convert(tiny.build("mixtral")), lora(**changes)),
        adapted(tiny.build("mixtral"), lora(**changes)),
    )
    assert ours.get_nb_trainable_parameters()[0] == theirs.get_nb_trainable_parameters()[0]
    torch.testing.assert_close(losses(ours, 3), losses(theirs, 3), **CLOSE)


def dequantized(folder, model):
    """Stock transformers, on the values that `model`'s experts stand for."""
    theirs = stock(folder).requires_grad_(False)
    for index, moe in layers_of(model).items():
        state, experts = moe.state_dict(), theirs.model.layers[index].mlp.experts
        for e in range(8):
            w1, w3, w2 = (
                moe.problem.weight_format.dequantize(
                    {k.split(".")[2]: t for k, t in state.items() if k.startswith(f"{e}.{name}.")}
                )
                for name in ("w1", "w3", "w2")
            )
            experts.gate_up_proj[e], experts.down_proj[e] = torch.cat((w1, w3)), w2
    return theirs


@pytest.mark.parametrize("memory", [None, "8kB"])
def test_quantized_experts_in_a_cache_or_not(folder, tmp_path, memory):
    config = ModelConfig(expert_cache_dir=tmp_path)
    ours = load_model(folder, quantize="int4", expert_memory=memory, model_config=config)
    theirs = adapted(dequantized(folder, ours))
    torch.testing.assert_close(losses(adapted(ours), 5), losses(theirs, 5), **CLOSE)


def test_trainer_with_checkpointing_and_autocast(folder, tmp_path):
    def train(model, name, **settings):
        arguments = transformers.TrainingArguments(
            tmp_path / name, max_steps=4, learning_rate=0.01, use_cpu=True, save_steps=2, **settings
        )
        data = [{"input_ids": row, "labels": row} for row in IDS]
        trainer = transformers.Trainer(adapted(model), arguments, train_dataset=data)
        return trainer, trainer.train().training_loss

    _, expected = train(stock(folder), "stock")
    trainer, loss = train(load_model(folder), "ours", gradient_checkpointing=True)
    assert loss == pytest.approx(expected, rel=1e-4)
    trained = logits(trainer.model.eval())
    trainer.train(resume_from_checkpoint=str(tmp_path / "ours/checkpoint-2"))
    torch.testing.assert_close(logits(trainer.model.eval()), trained, **CLOSE)
    _, loss = train(load_model(folder), "bf16", gradient_checkpointing=True, bf16=True)
    assert loss == pytest.approx(expected, rel=0.01)


def test_adapters_pass_between_us_and_stock(folder, tmp_path):
    ours, theirs = adapted(load_model(folder)), adapted(stock(folder), seed=1)
    ours.save_pretrained(tmp_path / "ours")
    theirs.save_pretrained(tmp_path / "theirs")
    reopened = peft.PeftModel.from_pretrained(stock(folder), tmp_path / "ours")
    torch.testing.assert_close(logits(reopened), logits(ours), **CLOSE)
    by_peft = peft.PeftModel.from_pretrained(load_model(folder), tmp_path / "theirs")
    (by_transformers := load_model(folder)).load_adapter(str(tmp_path / "theirs"))
    for model in (load_model(tmp_path / "theirs"), by_peft, by_transformers):
        torch.testing.assert_close(logits(model), logits(theirs), **CLOSE)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text"])
def test_merging_is_exact_and_can_be_undone(family):
    (ours, theirs), base = pair(family=family), logits(tiny.build(family))
    ours.merge_adapter()
    torch.testing.assert_close(logits(ours), logits(theirs), **CLOSE)
    with ours.disable_adapter():
        torch.testing.assert_close(logits(ours), base, **CLOSE)
    found, expected = (model.merge_and_unload().state_dict() for model in (ours, theirs))
    torch.testing.assert_close(dict(found), dict(expected))


def test_merging_into_quantized_experts_says_that_it_rounds(folder):
    model = adapted(load_model(folder, quantize="int8"))
    with model.disable_adapter():
        base = logits(model)
    expected = logits(model)
    with pytest.warns(UserWarning, match="rounds the sum to int8"):
        model.merge_adapter()
    assert (logits(model) - expected).norm() < (base - expected).norm() / 5
    with pytest.raises(ValueError, match="cannot be undone"):
        model.unmerge_adapter()


def test_merging_an_untrained_adapter_leaves_int4_experts_nearly_as_they_were(tmp_path):
    tiny.build("mixtral", intermediate_size=32).save_pretrained(tmp_path)
    model = peft.get_peft_model(load_model(tmp_path, quantize="int4"), lora())
    before, exact = logits(model), logits(stock(tmp_path))
    with pytest.warns(UserWarning, match="rounds the sum"):
        model.merge_adapter()
    assert (logits(model) - before).norm() < (exact - before).norm() / 20


def test_adapter_names_and_several_active_adapters():
    ours, theirs = (adapted(model, lora(r=5), "other", seed=1) for model in pair())
    alone = {}
    for name in ("default", "other"):
        theirs.set_adapter(name)
        alone[name] = logits(theirs)
    alone["__base__"] = logits(tiny.build("mixtral"))
    for names in (["other", "default"], ["__base__", "other"], ["__base__"] * 2):
        expected = torch.stack([alone[name][row] for row, name in enumerate(names)])
        torch.testing.assert_close(logits(ours, adapter_names=names), expected, **CLOSE)
    for model in (ours, theirs):
        model.base_model.set_adapter(["default", "other"])
    torch.testing.assert_close(logits(ours), logits(theirs), **CLOSE)


def write_adapter(path, base, tensors, **settings):
    path.mkdir()
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "base_model_name_or_path": str(base)}
    config |= {"target_modules": ["w1", "w2", "w3"], "task_type": "CAUSAL_LM"}
    (path / "adapter_config.json").write_text(json.dumps(config | settings))
    named = {f"base_model.model.model.layers.{key}.weight": t.clone() for key, t in tensors.items()}
    save_file(named, path / "adapter_model.safetensors")
    return path


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "gpt_oss"])
@pytest.mark.parametrize("layout", ["for each expert", "shared outer"])
def test_the_other_layouts_on_disk(family, layout, tmp_path):
    theirs, generator, tensors = tiny.build(family), torch.Generator().manual_seed(0), {}
    theirs.save_pretrained(tmp_path / "base")
    experts = next(
        m for path, m in theirs.model.layers[1].named_modules() if path.endswith("experts")
    )
    both, down = experts.gate_up_proj, experts.down_proj
    views = (
        (both.mT[:, 0::2], both.mT[:, 1::2], down.mT)
        if family == "gpt_oss"
        else (*both.chunk(2, 1), down)
    )
    for name, stack in zip(("w1", "w3", "w2"), views, strict=True):
        counts = (8, 8) if layout == "for each expert" else (8, 1) if name == "w2" else (1, 8)
        a = torch.randn(counts[0], 2, stack.shape[2], generator=generator) / 5
        b = torch.randn(counts[1], stack.shape[1], 2, generator=generator) / 5
        stack += 1.5 * b @ a
        for side, factor in (("A", a), ("B", b)):
            each = {f"{e}.": t for e, t in enumerate(factor)} if counts == (8, 8) else {"": factor}
            tensors |= {
                f"1.block_sparse_moe.experts.{e}{name}.lora_{side}": t for e, t in each.items()
            }
    model = load_model(write_adapter(tmp_path / "adapter", tmp_path / "base", tensors))
    torch.testing.assert_close(logits(model), logits(theirs), **CLOSE)


def test_an_adapter_from_before_peft_exchanged_the_axes(folder, tmp_path):
    """It took [E, 32, 32] for [experts, inputs, outputs], which no shape shows."""
    a, b, theirs = tiny.tokens(8 * 2, 32) / 5, tiny.tokens(32, 2 * 8).flip(0) / 5, stock(folder)
    update = torch.einsum("ore,eri->eio", b.view(32, 2, 8), a.view(8, 2, 32))
    theirs.model.layers[0].mlp.experts.down_proj.data += 1.5 * update
    tensors = {"0.mlp.experts.lora_A": a, "0.mlp.experts.lora_B": b}
    settings = {"target_modules": [], "target_parameters": ["0.mlp.experts.down_proj"]}
    path = write_adapter(tmp_path / "old", folder, tensors, peft_version="0.18.1", **settings)
    (ours := load_model(path)).save_pretrained(tmp_path / "new")
    for model in (ours, load_model(tmp_path / "new")):
        torch.testing.assert_close(logits(model), logits(theirs), **CLOSE)
    with pytest.raises(TypeError, match="trainable"):
        load_adapter(ours, path, "other", trainable=True)


def test_act_order_experts_are_refused_since_their_units_are_renumbered(tmp_path):
    tiny.build("mixtral", hidden_size=64, intermediate_size=64).save_pretrained(tmp_path)
    dialect = DIALECTS["gptq act-order"]
    quantize_folder(tmp_path, dialect.config, lambda module: is_routed(module) and dialect.write)
    with pytest.raises(ValueError, match="act-order"):
        adapted(load_model(tmp_path))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("0.self_attn.q_proj.lora_A", "q_proj.lora_A.weight is unexpected"),
        ("0.mlp.experts.8.w1.lora_A", "unexpected tensor 8.w1.lora_A"),
        ("2.mlp.experts.0.w1.lora_A", "model.layers.2 has 0 packed experts"),
        (None, "missing .*lora_B"),
    ],
)
def test_a_tensor_that_nothing_uses_is_an_error(folder, tmp_path, extra, message):
    adapted(stock(folder)).save_pretrained(tmp_path / "adapter")
    tensors = load_file(path := tmp_path / "adapter/adapter_model.safetensors")
    if extra:
        tensors[f"base_model.model.model.layers.{extra}.weight"] = torch.ones(3, 32)
    else:
        del tensors["base_model.model.model.layers.0.mlp.experts.lora_B.weight"]
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, path)
    model = load_model(folder)
    with pytest.raises(ValueError, match=message):
        load_adapter(model, tmp_path / "adapter")
    torch.testing.assert_close(logits(model), logits(stock(folder)), **CLOSE)


def test_experts_factors_that_the_config_does_not_target_or_that_are_absent(folder, tmp_path):
    adapted(stock(folder)).save_pretrained(path := tmp_path / "adapter")
    settings = (config := path / "adapter_config.json").read_text()
    config.write_text(json.dumps(json.loads(settings) | {"target_parameters": None}))
    with pytest.raises(ValueError, match=r"experts.*lora_. *\.weight is unexpected"):
        load_model(path)
    config.write_text(settings)
    tensors = load_file(file := path / "adapter_model.safetensors")
    save_file({key: t.clone() for key, t in tensors.items() if ".experts." not in key}, file)
    with pytest.warns(UserWarning, match="no factors for .*experts"):
        load_model(path)


def test_adapters_in_two_layouts_share_a_model(folder, tmp_path):
    sides = [
        (f"{i}.mlp.experts.{w}.lora_", tiny.tokens(8, 2, 32) / 5)
        for i in (0, 1)
        for w in ("w1", "w2")
    ]
    tensors = {f"{key}A": a for key, a in sides} | {
        f"{key}B": a.mT.contiguous() for key, a in sides
    }
    path = write_adapter(tmp_path / "stacks", folder, tensors, target_modules=["w1", "w2"])
    model = load_adapter(adapted(load_model(folder)), path, "other", is_trainable=True)
    assert all(p.requires_grad for key, p in model.named_parameters() if ".other." in key)
    model.set_adapter("other")
    torch.testing.assert_close(logits(model), logits(load_model(path)), **CLOSE)


def test_what_would_be_lost_is_refused(tmp_path):
    model = adapted(
        convert(tiny.build("mixtral")), lora(target_parameters=None, modules_to_save=["mlp"])
    )
    with pytest.raises(RuntimeError, match="packed experts cannot be trained"):
        losses(model, 1)
    with pytest.raises(ValueError, match="merge_and_unload"):
        pair()[0].get_base_model().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="are tied"):
        adapted(convert(architectures.build("diffusion_gemma")), lora(task_type=None))


def test_preparing_for_kbit_training_leaves_the_experts_in_bf16(folder):
    ours = peft.prepare_model_for_kbit_training(load_model(folder, torch.bfloat16))
    theirs = stock(folder).bfloat16().float()
    torch.testing.assert_close(
        losses(adapted(ours), 2), losses(adapted(theirs), 2), rtol=0.01, atol=0
    )


def choose_on_each_rank(folder):
    ours = load_model(folder, model_config=ModelConfig(mapping=mapping()))
    ours, theirs = (adapted(adapted(m), lora(), "other", seed=1) for m in (ours, stock(folder)))
    name = ["default", "other"][torch.distributed.get_rank()]
    theirs.set_adapter(name)
    torch.testing.assert_close(logits(ours, adapter_names=[name] * 2), logits(theirs), **CLOSE)
    ours.set_adapter(name)
    with pytest.raises(MoERankError, match="differ in the adapters"):
        logits(ours)


def test_ranks_with_their_own_tokens_name_their_own_adapters(ranks, folder):
    ranks(2).run(choose_on_each_rank, folder)


def train_on_ranks(folder, ep):
    model = adapted(load_model(folder, model_config=ModelConfig(mapping=mapping(ep, dp=False))))
    found = losses(model, 3)
    return found, logits(model.merge_and_unload())


@pytest.mark.parametrize("ep", [1, 2])
def test_on_two_ranks(ranks, folder, ep):
    expected = losses(theirs := adapted(stock(folder)), 3), logits(theirs)
    for found in ranks(2).run(train_on_ranks, folder, ep):
        torch.testing.assert_close(found, expected, **CLOSE)
