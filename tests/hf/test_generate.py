"""`moe-core generate` on a tiny model with a tokenizer of its own."""

import json
import subprocess
import sys

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
from typer.testing import CliRunner

from moe_core.cli.generate import app, read_model_config
from tests.checkpoint import tiny
from tests.training.test_peft import adapted

WORDS = [f"[w{index}]" for index in range(tiny.VOCABULARY)]  # they look like rich markup
PROMPT = "[w5] [w9] [w30]"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("tiny"), tiny.build("mixtral", intermediate_size=32)
    model.generation_config.eos_token_id = None
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, WORDS[0]))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "[w7] {{ messages[0].content }} [w8]"
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    return folder, lambda ids: model.generate(torch.tensor([ids]), max_new_tokens=8)[
        0, -8:
    ].tolist()


def generate(folder, *options, prompt=PROMPT):
    arguments = [
        str(folder),
        prompt,
        "--max-new-tokens",
        "8",
        "--device",
        "cpu",
        *map(str, options),
    ]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_it_streams_transformers_tokens_and_ends_with_unit_and_speed(saved):
    folder, expected = saved
    result = generate(folder, "--backend", "vanilla")
    text, *_, unit, speed = result.stdout.splitlines()
    assert text.split() == [WORDS[i] for i in expected([7, 5, 9, 30, 8])]
    assert unit.startswith("Unit: VanillaMoE (float32 weights")
    assert speed.startswith("Prompt: 5 tokens")
    assert speed.endswith("tokens/s.")
    assert "Packing experts" in result.stderr


def test_an_adapter_runs_on_its_base_with_its_own_tokenizer_if_it_has_one(saved, tmp_path):
    stock = adapted(AutoModelForCausalLM.from_pretrained(saved[0]))
    stock.save_pretrained(tmp_path)
    for ids in ([7, 5, 9, 30, 8], [11, 5, 9, 30]):
        expected = stock.generate(input_ids=torch.tensor([ids]), max_new_tokens=8)[0, -8:].tolist()
        assert json.loads(generate(tmp_path, "--json").stdout)["token_ids"] == expected
        assert expected != saved[1](ids)
        tokenizer = AutoTokenizer.from_pretrained(saved[0])
        tokenizer.chat_template = "[w11] {{ messages[0].content }}"
        tokenizer.save_pretrained(tmp_path)


def test_raw_skips_the_chat_template(saved):
    folder, expected = saved
    assert json.loads(generate(folder, "--raw", "--json").stdout)["token_ids"] == expected(
        [5, 9, 30]
    )


def test_options_reach_the_layers_and_flags_win_over_the_file(saved, tmp_path):
    (tmp_path / "moe.yaml").write_text("moe_backend: TRITON\nmoe_load_balancer: {num_slots: 10}")
    options = ["--config", tmp_path / "moe.yaml", "--backend", "VANILLA", "--dtype", "bfloat16"]
    report = json.loads(generate(saved[0], *options, "--quantize", "int8", "--json").stdout)
    assert report["units"] == ["VanillaMoE (int8 weights, bfloat16 activations)"]
    codes_and_scales = 32 * 32 + 4 * 32 + 4
    assert report["expert_bytes"] == [2 * 10 * 3 * codes_and_scales]


def test_a_mapping_without_sizes_keeps_its_other_settings(tmp_path):
    (tmp_path / "moe.yaml").write_text("mapping: {enable_attention_dp: true}")
    mapping = read_model_config(tmp_path / "moe.yaml", None, False, rank=1, world_size=2).mapping
    assert (mapping.moe_ep_size, mapping.dp_size) == (2, 2)


def test_int8_activations_are_used_only_on_request(saved):
    for flag, activations in (([], "float32"), (["--int8-activations"], "int8")):
        report = json.loads(generate(saved[0], "--quantize", "int4", "--json", *flag).stdout)
        assert report["units"] == [f"CpuFusedMoE (int4 weights, {activations} activations)"]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", [], "prompt is empty"),
        (" ", ["--raw"], "prompt is empty"),
        ("\udcff", [], "not valid UTF-8"),
        ("[w5] " * 140_000, [], "the model takes 131072"),
        (PROMPT, ["--device", "abacus"], "--device takes"),
        (PROMPT, ["--device", "cuda:99"], "cuda:99: torch finds"),
        (PROMPT, ["--dtype", "int3"], "not int3"),
        (PROMPT, ["--int8-activations"], "--quantize"),
    ],
    ids=range(8),
)
def test_bad_input_gets_a_message(saved, prompt, options, message):
    with pytest.raises(ValueError, match=message):
        generate(saved[0], *options, prompt=prompt)


def test_a_model_without_a_tokenizer_gets_a_message(tmp_path):
    tiny.build("mixtral").save_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="tokenizer"):
        generate(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "slots"),
    [
        (None, 4),
        ("mapping: {enable_attention_dp: true}", 4),
        ("{num_slots: 10, layer_updates_per_iter: 1}", 5),
    ],
)
def test_two_ranks_give_one_ranks_tokens_once(saved, config, slots, tmp_path):
    folder, expected = saved
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node",
        "2",
    ]
    command += ["-m", "moe_core", "generate", folder, PROMPT, "--max-new-tokens", "8", "--json"]
    command += ["--device", "cpu", "--backend", "VANILLA"]
    if config:
        (tmp_path / "moe.yaml").write_text(config)
        command += ["--config", tmp_path / "moe.yaml"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert report["token_ids"] == expected([7, 5, 9, 30, 8])
    assert report["expert_bytes"] == [2 * slots * 3 * 32 * 32 * 4] * 2
