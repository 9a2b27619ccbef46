"""Special tokens and templates of GGUF files."""

import pytest

from moe_core.hf import load_model, load_tokenizer
from tests.gguf import writing
from tests.gguf.writing import TEMPLATE, TOKENS

BOS = {"bos_token_id": 1, "add_bos_token": True}
SENTENCEPIECE = {"model": "llama", "pre": None, "merges": None, "scores": [0.0] * 6}
SENTENCEPIECE |= {"tokens": ["</s>", "<s>", "<unk>", "▁", "a", "▁a"], "bos_token_id": 1}
SENTENCEPIECE |= {"token_type": [3, 3, 2, 1, 1, 1]}


@pytest.fixture
def write(qwen3, tmp_path):
    def write(keys):
        changes = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        return writing.write(tmp_path / "t.gguf", qwen3[0], changes)

    return write


@pytest.mark.parametrize(
    ("config", "ids"), [(None, [1, 2]), ("{}", [1, 2]), ('{"add_bos_token": false}', [2])]
)
def test_the_file_has_what_tokenizer_json_lacks(write, tmp_path, config, ids):
    load_tokenizer(write({})).backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    if config:
        (tmp_path / "tokenizer_config.json").write_text(config)
    tokenizer = load_tokenizer(tmp_path, gguf_file=write(BOS | {"pre": "novel"}).name)
    assert tokenizer("ab").input_ids == ids
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id) == (1, 0)
    assert tokenizer.chat_template == TEMPLATE


@pytest.mark.parametrize(
    ("keys", "ids"),
    [
        ({"pre": "llama-bpe"}, [1, 2]),
        ({"pre": "tekken"}, [1, 2]),
        ({"pre": "tekken", "add_bos_token": False}, [2]),
        ({"pre": "qwen2"}, [2]),
    ],
)
def test_bos_by_default(write, keys, ids):
    assert load_tokenizer(write({"bos_token_id": 1} | keys))("ab").input_ids == ids


def test_a_space_prefix(write):
    assert load_tokenizer(write(SENTENCEPIECE))("a a").input_ids == [1, 5, 5]
    tokenizer = load_tokenizer(write(SENTENCEPIECE | {"add_space_prefix": False}))
    assert tokenizer("a a").input_ids == [1, 4, 5]
    assert tokenizer.decode([5, 5]) == " a a"


@pytest.mark.parametrize(
    ("first", "ids"),
    [
        (["<|im_end|>", "</s>", "<|end|>", "<|endoftext|>"], [0, 2, 3]),
        (["<|return|>", "<|end|>", "<|call|>", "<|endoftext|>"], [0, 2, 3]),
    ],
)
def test_generation_stops_at_tokens_known_by_their_text(write, first, ids):
    model = load_model(write({"tokens": first + TOKENS[len(first) :]}))
    assert model.generation_config.eos_token_id == ids


@pytest.mark.parametrize(
    ("keys", "name"), [({"merges": None}, "merges"), (SENTENCEPIECE | {"scores": None}, "scores")]
)
def test_a_missing_list_is_named(write, keys, name):
    with pytest.raises(ValueError, match=f"tokenizer.ggml.{name} is missing"):
        load_tokenizer(write(keys))


def test_an_id_outside_the_vocabulary(write):
    with pytest.warns(UserWarning, match="eos_token_id is ignored: it is 259, of 259 tokens"):
        assert load_tokenizer(write({"eos_token_id": 259})).eos_token is None
