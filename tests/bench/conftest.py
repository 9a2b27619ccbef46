import pytest
from huggingface_hub import constants

from moe_core.bench import BenchSettings, run_benchmark, sweep
from tests.bench.small import LIMIT, SMALL


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """`bench(**settings)` on a small shape, against a stated limit and with a cache of its own."""
    monkeypatch.setattr(sweep, "limit_meter", lambda *_: lambda: LIMIT)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))

    def run(on_progress=None, **settings):
        return run_benchmark(BenchSettings(**SMALL | settings), on_progress=on_progress)

    return run
