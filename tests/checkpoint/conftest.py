import shutil

import pytest

from tests.checkpoint import tiny


@pytest.fixture(scope="session")
def _saved_qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    # Neither width is a multiple of 128, so FP8 blocks are ragged both ways.
    sizes = {"hidden_size": 160, "moe_intermediate_size": 192, "num_experts": 3, "head_dim": 16}
    widths = {"intermediate_size": 32, "shared_expert_intermediate_size": 32}
    model = tiny.build("qwen2_moe", num_experts_per_tok=2, decoder_sparse_step=1, **sizes, **widths)
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def qwen(_saved_qwen, tmp_path):
    """A folder with a Qwen2-MoE to alter: two layers, three experts and a shared one."""
    return shutil.copytree(_saved_qwen, tmp_path / "model")
