"""Files that llama.cpp's own tools write. `make test-llama-cpp` builds those, in $LLAMA_CPP."""

import os
import subprocess
import sys
import unicodedata
from pathlib import Path

import gguf
import pytest
import torch
import transformers

from moe_core.checkpoint import load_moe_block
from moe_core.hf import load_model, load_tokenizer
from tests.checkpoint import tiny
from tests.gguf import writing
from tests.gguf.test_types import assert_decodes_as_the_package_does
from tests.gguf.writing import PACKED, assert_same_logits
from tests.serving.servers import transformers_serve

pytestmark = pytest.mark.llama_cpp

FOLDER = Path(os.environ.get("LLAMA_CPP", "build/llama"))
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# A tiny model has no tokenizer that the converter would know.
CONVERT = """
import runpy, sys, conversion
from conversion.base import TextModel
conversion.get_model_class(sys.argv.pop(1)).set_vocab = TextModel._set_vocab_none
runpy.run_module("convert_hf_to_gguf", run_name="__main__")
"""
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
_YARN |= {"original_max_position_embeddings": 32, "beta_fast": 32.0, "beta_slow": 1.0}
_LONG = {"max_position_embeddings": 128, "rope_parameters": _YARN}
_HEADS = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
_WIDE = {**_HEADS, "intermediate_size": 64}
_QWEN = {**_WIDE, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 96}
_MLA = {**_WIDE, "moe_intermediate_size": 32, "num_key_value_heads": 4}
_MLA |= {"kv_lora_rank": 32, "q_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 64}
_MLA |= _LONG | {"rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}}
_GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 1.5, "logits_scaling": 2.0}
_GRANITE |= _WIDE | {"residual_multiplier": 0.7, "tie_word_embeddings": True}
_QWEN3_5 = tiny.CASES["qwen3_5_moe"]["text_config"] | _QWEN
_QWEN3_5 |= {"linear_value_head_dim": 32, "linear_num_value_heads": 6, "head_dim": 64}
_QWEN3_5 |= {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}
_QWEN3_5["rope_parameters"] = tiny.CASES["qwen3_vl_moe"]["text_config"]["rope_parameters"] | {
    "partial_rotary_factor": 0.25
}
# What llama.cpp fixes in its code has the published value.
ARCHITECTURES = {
    "granitemoe": _GRANITE,
    "granitemoeshared": _GRANITE | {"shared_intermediate_size": 96, "hidden_act": "silu"},
    "mixtral": _WIDE,
    "qwen2_moe": _QWEN | {"decoder_sparse_step": 1},
    "qwen3_moe": _QWEN | _LONG | {"mlp_only_layers": [], "head_dim": 64},
    "qwen3_5_moe": {"text_config": _QWEN3_5},
    "olmoe": _WIDE,
    "gpt_oss": _WIDE | {"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "sliding_window": 4},
    "glm4_moe": _QWEN | {"use_qk_norm": True, "attention_bias": True},
    "deepseek_v2": _MLA | {"mlp_bias": False, "q_lora_rank": None},
    "deepseek_v3": _MLA,
}


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-3000:]


def converted(model, folder, kind, *options):
    model.save_pretrained(folder)
    paths = os.pathsep.join(str(FOLDER.resolve() / name) for name in ("source", "converter"))
    arguments = type(model).__name__, folder, "--outtype", kind, "--outfile", folder / "m.gguf"
    arguments += options
    if model.config.model_type == "qwen3_5_moe":  # transformers builds no layer that drafts
        arguments += ("--no-mtp",)
    run(sys.executable, "-c", CONVERT, *arguments, env=os.environ | {"PYTHONPATH": paths})
    return folder / "m.gguf"


def make_exact_in_q8_0(model):
    """Any 32 neighbours, along either axis, get a value of 127 steps, and the rest whole steps."""
    for tensor in model.parameters():
        if tensor.ndim > 1 and tensor.shape[-1] % 32 == 0:
            rows, columns = (torch.arange(size) for size in tensor.shape[-2:])
            is_largest = (rows[:, None] // 2 - columns) % 16 == 0
            steps = (tensor * 128).round().clamp(-126, 126)
            tensor.copy_(torch.where(is_largest, torch.copysign(torch.tensor(127.0), steps), steps))
            tensor /= 512


@pytest.mark.filterwarnings("error:.*ignored")
@pytest.mark.parametrize("kind", ["f32", "q8_0"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_converted_model_gives_transformers_logits(name, kind, tmp_path):
    expected = tiny.build(name, **ARCHITECTURES[name])
    make_exact_in_q8_0(expected)
    path = converted(expected, tmp_path, kind)
    assert_same_logits(load_model(path, torch.float32), expected)

    last, x = len(tiny.decoder_layers(expected)) - 1, tiny.tokens(1, 7, 128)
    block = load_moe_block(path, last, torch.float32)
    torch.testing.assert_close(block(x), tiny.block_output(expected, last, x))
    assert block.experts.problem.weight_format.name == ("unquantized" if kind == "f32" else "int8")


@pytest.mark.parametrize("name", ["mixtral", "qwen2_moe", "qwen3_5_moe"])
def test_fused_queries_keys_and_values(name, tmp_path):
    expected = tiny.build(name, **ARCHITECTURES[name])
    make_exact_in_q8_0(expected)
    path = converted(expected, tmp_path, "q8_0", "--fuse-qkv")
    assert not any(".attn_k." in tensor.name for tensor in gguf.GGUFReader(path).tensors)
    assert_same_logits(load_model(path, torch.float32), expected)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    model = tiny.build("mixtral", hidden_size=256, intermediate_size=256)
    return converted(model, tmp_path_factory.mktemp("mixtral"), "f32")


@pytest.mark.parametrize("name", PACKED)
def test_what_llama_quantize_writes_decodes_exactly(name, mixtral, tmp_path):
    recipe, path = "MXFP4_MOE" if name == "MXFP4" else name, tmp_path / "quantized.gguf"
    run(FOLDER / "build/bin/llama-quantize", mixtral, path, recipe)
    tensors = [t for t in gguf.GGUFReader(path).tensors if t.tensor_type.name == name]
    assert tensors
    for tensor in tensors:
        assert_decodes_as_the_package_does(name, tensor.data.reshape(-1, tensor.data.shape[-1]))


def test_a_set_from_llama_gguf_split(mixtral, tmp_path):
    run(FOLDER / "build/bin/llama-gguf-split", "--split-max-tensors", 7, mixtral, tmp_path / "m")
    assert_same_logits(load_model(min(tmp_path.iterdir())), load_model(mixtral))


@pytest.mark.parametrize(
    "name", ["deepseek-llm", "gpt-2", "llama-bpe", "llama-spm", "qwen2", "qwen35", "refact"]
)
def test_tokenizers_give_llama_cpps_own_test_vectors(name, tmp_path):
    source = FOLDER / "source/models" / f"ggml-vocab-{name}.gguf"
    texts = Path(f"{source}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = dict(zip(texts, Path(f"{source}.out").read_text().splitlines(), strict=True))
    # In these, we follow the models' published tokenizers, and llama.cpp does not.
    if name == "llama-spm":
        texts = [text for text in texts if not text.startswith(" ")]
    elif name == "qwen35":
        texts = [text for text in texts if unicodedata.is_normalized("NFC", text)]
    fields = gguf.GGUFReader(source).fields.items()
    changes = dict.fromkeys(key for key in writing.metadata() if key.startswith("tokenizer."))
    changes |= {key: field.contents() for key, field in fields if key.startswith("tokenizer.")}
    tokenizer = load_tokenizer(writing.write(tmp_path / "t.gguf", writing.qwen3()[0], changes))
    for text in texts:
        ids = tokenizer(text, add_special_tokens=False).input_ids
        assert ids == [*map(int, expected[text].split())], text


def test_granites_tokenizer_and_template_are_the_published_ones():
    ours = load_tokenizer(FOLDER / "granite-Q8_0.gguf")
    theirs = transformers.AutoTokenizer.from_pretrained(GRANITE)
    chat = [{"role": "user", "content": Path(__file__).read_text() + "x 12345 naïve 你好 🙂"}]
    ids = theirs.apply_chat_template(chat, add_generation_prompt=True).input_ids
    assert ours.apply_chat_template(chat, add_generation_prompt=True).input_ids == ids
    assert ours.decode(ids, skip_special_tokens=True) == theirs.decode(
        ids, skip_special_tokens=True
    )


def test_granite_is_served_from_its_file():
    with transformers_serve(model=(FOLDER / "granite-Q4_K_M.gguf").resolve()) as server:
        assert "Paris" in server.answer("What is the capital of France?")
