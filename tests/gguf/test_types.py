"""Each block type, against the gguf package's values."""

import gguf
import pytest
import torch

from moe_core import ModelConfig, QuantConfig
from moe_core.checkpoint import load_moe_block
from moe_core.dialects.ggml import GGML_FORMATS, GgmlBlocks
from moe_core.hf import load_model
from tests.checkpoint import tiny
from tests.gguf import writing
from tests.gguf.writing import PACKED, SIZE, Type, assert_same_logits


def assert_decodes_as_the_package_does(name, data):
    expected = torch.tensor(gguf.dequantize(data, Type[name]))
    tensors = GgmlBlocks.of(name).decode({"codes": torch.tensor(data)}, *expected.shape)
    assert torch.equal(GGML_FORMATS[name].dequantize(tensors), expected)


@pytest.mark.parametrize("name", PACKED)
def test_random_blocks_decode_exactly(name):
    assert_decodes_as_the_package_does(name, writing.random_blocks(name, (37, 768)))


@pytest.mark.parametrize("name", PACKED)
def test_a_model_of_one_type_stays_packed_and_gives_transformers_logits(name, tmp_path):
    tensors, expected = writing.qwen3({"": name})
    path = writing.write(tmp_path / "tiny.gguf", tensors)
    assert_same_logits(load_model(path, torch.float32), expected)

    x = tiny.tokens(1, 9, SIZE)
    y = tiny.block_output(expected, 1, x)
    for backend in ("CPU", "VANILLA"):
        block = load_moe_block(path, 1, torch.float32, None, ModelConfig(moe_backend=backend))
        assert block.experts.problem.weight_format == GGML_FORMATS[name]
        torch.testing.assert_close(block(x), y)
    config = ModelConfig(quant_config=QuantConfig(activation_format="int8"))
    block = load_moe_block(path, 1, torch.float32, None, config)
    # Each of the two inputs is rounded to 1/254 of its group's largest value.
    assert 0 < (block(x) - y).norm() / y.norm() < 0.03


@pytest.mark.parametrize("name", ["IQ2_S", "IQ3_XXS"])
def test_other_types_are_expanded_with_their_cost(name, tmp_path):
    tensors, expected = writing.qwen3({"": "Q4_K", "ffn_down": name})
    path = writing.write(tmp_path / "tiny.gguf", tensors)
    # Two layers of four experts, each of 256 x 256 weights.
    with pytest.warns(UserWarning, match=rf"{name} are expanded. Their 0.2 MiB become 1.0 MiB"):
        assert_same_logits(load_model(path, torch.float32), expected)


def test_a_type_that_nothing_decodes_is_refused_by_name(qwen3, tmp_path):
    blocks = writing.random_blocks("Q8_0", (SIZE * 292 * 32,))[: SIZE * 292].reshape(SIZE, -1)
    path = writing.write(tmp_path / "t.gguf", qwen3[0] | {"blk.0.attn_q.weight": (blocks, "Q8_K")})
    with pytest.raises(ValueError, match=r"blk.0.attn_q.weight is Q8_K, which cannot be read"):
        load_model(path)
