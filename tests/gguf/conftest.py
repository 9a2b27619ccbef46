import pytest

from tests.gguf import writing


@pytest.fixture(scope="session")
def qwen3():
    """Its tensors, and transformers' model."""
    return writing.qwen3()


@pytest.fixture
def file(qwen3, tmp_path):
    (tmp_path / "model").mkdir()
    return writing.write(tmp_path / "model" / "tiny.gguf", qwen3[0])
