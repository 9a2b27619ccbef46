"""A run never destroys its inputs, and a failed one leaves earlier results alone."""

import json

import pytest

from moe_core.bench import BenchSettings, sweep, tune
from moe_core.bench.plan import Plan
from moe_core.bench.settings import read_settings
from tests.bench.small import SMALL
from tests.support.layers import unit_class

CONFIG = {"model_type": "mixtral", "num_hidden_layers": 1, "num_local_experts": 4}
CONFIG |= {"num_experts_per_tok": 2, "hidden_size": 32, "intermediate_size": 32}
MODEL_FILES = {
    "config.json": CONFIG,
    "tokenizer.json": {},
    "model.safetensors.index.json": {"weight_map": {"a": "oddly named"}},
    "oddly named": {},
}


@pytest.fixture
def model(tmp_path):
    for name, content in MODEL_FILES.items():
        (tmp_path / name).write_text(json.dumps(content))
    return tmp_path


@pytest.mark.parametrize("name", MODEL_FILES)
def test_no_file_of_the_model_is_overwritten(bench, model, name):
    for key in ("profile", "record_file", *(["output"] if name.endswith(".json") else [])):
        with pytest.raises(ValueError, match="would be overwritten"):
            bench(model=model, load_format="DUMMY", **{key: model / name})
    with pytest.raises(ValueError, match="not a moe-core tuning file"):
        tune(BenchSettings(model=model, tokens=1, device="cpu"), model / name)
    assert json.loads((model / name).read_text()) == MODEL_FILES[name]


def test_results_in_the_models_folder_are_replaced(bench, model):
    (path := model / "results.json").write_text("old")
    bench(model=model, load_format="DUMMY", output=path)
    assert json.loads(path.read_text())["complete"]


def test_neither_the_settings_file_nor_a_library_is_overwritten(tmp_path):
    (path := tmp_path / "run.json").write_text('{"tokens": 1}')
    for config, flags in ((path, {}), (None, {"ggml_library": path})):
        with pytest.raises(ValueError, match="would be overwritten"):
            read_settings(config, flags | {"output": [path]})


@pytest.fixture
def earlier(tmp_path):
    paths = [tmp_path / name for name in ("trace.json", "a.json", "a.csv", "a.png")]
    for path in paths:
        path.write_text("old")
    yield {"profile": paths[0], "output": paths[1:]}
    assert [path.read_bytes() for path in paths] == [b"old"] * 4


def test_a_run_that_raises_keeps_earlier_files(bench, earlier, monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(sweep, "trace_events", fail)
    with pytest.raises(MemoryError):
        bench(**earlier)


def test_a_run_with_only_wrong_outputs_keeps_earlier_files(bench, earlier):
    unit = unit_class("Silent", run_moe=lambda self, ctx: 0 * ctx.x)
    assert bench(backends=unit.__name__, **earlier).failed


def test_slots_are_not_counted_without_eplb():
    settings = SMALL | {"model": "E=60000,K=1,H=1,I=1", "tokens": 1, "backends": "VANILLA"}
    assert Plan(BenchSettings(**settings)).groups[0].recipes
