import pytest


@pytest.fixture(autouse=True)
def copies(monkeypatch, tmp_path):
    """Lists the packed copies in the default place."""
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets")
    return lambda: sorted((tmp_path / "assets").rglob("*.experts"))
