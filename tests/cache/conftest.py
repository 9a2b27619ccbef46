import pytest
from huggingface_hub import constants


@pytest.fixture(autouse=True)
def copies(monkeypatch, tmp_path):
    """Lists the packed copies in the default place."""
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return lambda: sorted((tmp_path / "assets").rglob("*.experts"))
