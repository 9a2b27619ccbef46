"""GGUF files as people have them: split, renamed, on a hub, or damaged."""

import json
import struct

import numpy as np
import pytest
import torch

from moe_core.checkpoint import load_moe_block
from moe_core.hf import load_model, load_tokenizer
from tests.checkpoint.test_hub import NAME, hub  # noqa: F401
from tests.gguf import writing
from tests.gguf.writing import SIZE, assert_same_logits


@pytest.fixture
def qwen(file):
    """The folder that the hub serves."""
    return file.parent


@pytest.fixture
def parts(qwen3, qwen):
    (qwen / "Q4").mkdir()
    writing.write(qwen / "Q4" / "m.gguf", qwen3[0], split_max_tensors=8, small_first_shard=True)
    return sorted((qwen / "Q4").iterdir())


def test_any_part_opens_a_split_set(qwen3, parts):
    assert len(parts) == 5
    for part in (parts[0], parts[2]):
        assert_same_logits(load_model(part, torch.float32), qwen3[1])


def test_a_missing_part_is_named(parts):
    parts[3].unlink()
    with pytest.raises(FileNotFoundError, match=r"m-00004-of-00005.gguf is missing: .* 5 files"):
        load_model(parts[0])


def test_a_part_under_another_name_is_not_taken_for_the_model(parts):
    with pytest.raises(ValueError, match="part 1 of 5, but its name does not say so"):
        load_model(parts[0].rename(parts[0].with_name("m.gguf")))


def test_a_file_needs_no_suffix_and_its_neighbours_play_no_part(qwen3, file):
    (file.parent / "config.json").write_text('{"num_experts_per_tok": 1}')
    (file.parent / "tokenizer.json").write_text("{}")
    blob = file.rename(file.with_name("sha256-0123"))
    assert_same_logits(load_model(blob, torch.float32), qwen3[1])
    assert load_tokenizer(blob)("ab").input_ids == [2]


@pytest.mark.usefixtures("hub")
def test_gguf_file_names_a_split_set_in_a_repository(qwen3, qwen, parts):
    name = str(parts[0].relative_to(qwen))
    assert_same_logits(load_model(NAME, torch.float32, gguf_file=name), qwen3[1])
    assert load_moe_block(NAME, 0, gguf_file=name).experts.problem.weight_format.name == "mixed"
    assert load_tokenizer(NAME, gguf_file=name).chat_template == writing.TEMPLATE
    for options in ({}, {"gguf_file": "other.gguf"}):
        with pytest.raises(FileNotFoundError, match=r"gguf_file can name one of .*'tiny.gguf'"):
            load_model(NAME, **options)


def test_with_gguf_file_the_folder_has_the_last_word(qwen3, file):
    (file.parent / "config.json").write_text('{"model_type": "qwen3_moe"}')
    assert_same_logits(load_model(file.parent, torch.float32, gguf_file=file.name), qwen3[1])
    (file.parent / "config.json").write_text(json.dumps({"num_experts_per_tok": 1}))
    assert load_model(file.parent, gguf_file=file.name).config.num_experts_per_tok == 1
    tokenizer = load_tokenizer(file)
    tokenizer.chat_template = "theirs"
    tokenizer.save_pretrained(file.parent)
    assert load_tokenizer(file.parent, gguf_file=file.name).chat_template == "theirs"


@pytest.mark.parametrize("length", [6, 20, 300, 5000, 100_000, -1])
def test_a_truncated_file(file, length):
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"tiny.gguf is truncated"):
        load_model(file)


def overwrite(file, after, skip, number):
    data = bytearray(file.read_bytes())
    struct.pack_into("<Q", data, data.index(after) + len(after) + skip, number)
    file.write_bytes(data)


@pytest.mark.parametrize(
    ("after", "skip", "message"),
    [
        (b"GGUF", 4, "claims .* tensors"),
        (b"GGUF", 12, "claims .* metadata keys"),
        (b"GGUF", 20, "claims a value of"),
        (b"ggml.tokens", 8, "claims .* items"),
        (b"token_embd.weight", 12, "overlaps another"),
        (b"token_embd.weight", 24, "is truncated"),
    ],
)
def test_a_header_that_claims_absurd_sizes(file, after, skip, message):
    overwrite(file, after, skip, 2**62)
    with pytest.raises(ValueError, match=message):
        load_model(file)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"expert_count": None}, "this qwen3moe model has no experts"),
        ({"expert_count": 2**31}, "num_experts|expert_count"),
        ({"block_count": 2**31}, "num_hidden_layers"),
        ({"embedding_length": 2**30}, "hidden_size|shape"),
        ({"attention.head_count": None}, "head_count"),
        ({"expert_used_count": "two"}, "expert_used_count"),
        ({"block_count": 3}, "layer 2|layers.2"),
        ({"rope.scaling.type": "longrope", "rope.scaling.factor": 2.0}, "'longrope' is not supp"),
    ],
)
def test_metadata_that_cannot_be_right(qwen3, tmp_path, changes, message):
    changes = {f"qwen3moe.{key}": value for key, value in changes.items()}
    with pytest.raises(ValueError, match=message):
        load_model(writing.write(tmp_path / "t.gguf", qwen3[0], changes))


def test_nothing_in_a_file_is_dropped_silently(qwen3, tmp_path):
    path, ones = tmp_path / "t.gguf", (np.ones(SIZE, np.float32), "F32")
    with pytest.warns(UserWarning, match="ignored: qwen3moe.attn_logit_softcapping"):
        load_model(writing.write(path, qwen3[0], {"qwen3moe.attn_logit_softcapping": 1.0}))
    for name in ("blk.0.ffn_down_exps.scale", "blk.0.attn_output.bias", "blk.0.ssm_norm.weight"):
        with pytest.raises(ValueError, match="is unexpected"):
            load_model(writing.write(path, qwen3[0] | {name: ones}))
    with pytest.raises(ValueError, match="is unexpected"):
        load_model(writing.write(path, qwen3[0], {"qwen3moe.block_count": 1}))
    with pytest.raises(ValueError, match=r"'grok' is not supported; these are: deepseek2"):
        load_model(writing.write(path, qwen3[0], {"grok.expert_count": 4}, "grok"))


def test_an_unknown_way_to_cut_text_is_not_guessed(qwen3, tmp_path):
    path = writing.write(tmp_path / "t.gguf", qwen3[0], {"tokenizer.ggml.pre": "novel"})
    with pytest.raises(ValueError, match="pre-tokenizer 'novel' is unknown"):
        load_tokenizer(path)
