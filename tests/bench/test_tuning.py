import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from moe_core import ModelConfig, create_moe
from moe_core.bench import BenchSettings, timing, tune
from moe_core.bench.tuning import Trial, decide
from moe_core.config.hardware import describe_hardware
from moe_core.config.tuning import TuningFile
from moe_core.resolution.discovery import reference_unit
from moe_core.routing import RenormalizeMoeRoutingMethod
from tests.bench.small import SHAPE, E, H, I, K
from tests.support.layers import unit_class

STORED = Path(__file__).parents[1] / "stored" / "tuning_v1.json"
HERE = describe_hardware(torch.device("cpu"))


def layer(path, hidden=H):
    config = ModelConfig(tuning_file=path)
    routing = RenormalizeMoeRoutingMethod(K)
    return create_moe(routing, E, hidden, I, torch.bfloat16, model_config=config)


def settings(**changes):
    given = {"model": SHAPE, "layer_indices": 0, "tokens": (256, 1024), "device": "cpu"}
    return BenchSettings(**given | changes)


@pytest.fixture
def costing(monkeypatch):
    """`costing(name, {choice: seconds(tokens)})` makes a unit that alone moves the clock."""
    clock = [0.0]
    monkeypatch.setattr(timing, "now", lambda device: clock[0])

    def make(name, costs, scale=1.0):
        def run_moe(self, ctx):
            clock[0] += costs[self.setup.tuned_choice(len(ctx.x))](len(ctx.x))
            return scale * reference_unit().run_moe(self, ctx)

        choices = classmethod(lambda cls, problem, deployment: tuple(filter(None, costs)))
        return unit_class(name, run_moe=run_moe, tuning_choices=choices)

    return make


def test_auto_follows_what_was_measured(costing, tmp_path):
    path = tmp_path / "tuning.json"
    units = [
        costing("Steady", {None: lambda t: 1.0}),
        costing("Tiled", {None: lambda t: 1.0, "small": lambda t: t / 512, "large": lambda t: 0.8}),
        costing("Slow", {None: lambda t: 9.0, "unseen": lambda t: 0.1}),
        costing("Wrong", {None: lambda t: 0.1}, scale=2.0),
    ]
    report = tune(settings(backends=[unit.__name__ for unit in units]), path)
    assert report.entry.unit == "Tiled"
    assert report.entry.choices == ((255, ""), (512, "small"), (1024, "large"))
    assert list(report.failed) == ["Wrong"]
    assert "9 times slower" in report.skipped["Slow, over 256 tokens"]

    moe = layer(path)
    assert (moe.resolution.winner, moe.resolution.selected_by) == ("Tiled", "tuned")
    assert "followed" in moe.resolution.describe()
    assert [moe.backend.setup.tuned_choice(n) for n in (9, 300, 513, 1025)] == [
        None,
        "small",
        "large",
        None,
    ]
    assert "no entry for" in layer(path, hidden=2 * H).resolution.describe()


def test_a_near_tie_changes_nothing():
    def trials(unit, choice, *relative):
        pairs = zip((1, 16), relative, strict=False)
        return [Trial(unit=unit, choice=choice, tokens=n, ms=r, relative=r) for n, r in pairs]

    tie = trials("A", "", 1, 1) + trials("A", "x", 0.98, 0.98) + trials("B", "", 0.98, 0.98)
    assert (decide("", tie).unit, decide("", tie).choices) == ("A", ())
    assert decide("", tie + trials("C", "", 0.1)).unit == "A"  # C was not timed throughout
    assert decide("", tie + trials("A", "y", 0.9, 2)).choices == ((4, "y"),)


def test_a_file_gathers_layers(tmp_path):
    path = tmp_path / "tuning.json"
    for dtype in ("float32", "bfloat16", "float32"):
        tune(settings(dtype=dtype, tokens=512, backends="VANILLA"), path)
    assert len(TuningFile.load(path).entries) == 2


def test_no_time_no_file(tmp_path):
    with pytest.raises(ValueError, match="time allowed"):
        tune(settings(), tmp_path / "tuning.json", seconds=0)
    assert not list(tmp_path.iterdir())


def test_a_setting_that_tuning_would_ignore_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no use for compile"):
        tune(settings(compile=True), tmp_path / "tuning.json")


@pytest.mark.parametrize(
    ("text", "message"), [("{}", "not a moe-core tuning"), (STORED.read_text(), "holds")]
)
def test_another_file_is_never_overwritten(tmp_path, text, message):
    (path := tmp_path / "tuning.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        tune(settings(), path)
    assert path.read_text() == text


def test_the_stored_version_1_is_followed_on_its_hardware_only(bench, tmp_path):
    elsewhere = layer(STORED).resolution
    assert elsewhere.selected_by == "auto"
    assert f"measured on Another CPU, and this is {HERE}" in elsewhere.describe()
    assert "not followed" in bench(tuning_file=STORED).conditions["notes"]
    replace(TuningFile.load(STORED), hardware=HERE).save(tmp_path / "here.json")
    here = layer(tmp_path / "here.json").resolution
    assert (here.winner, here.selected_by) == ("VanillaMoE", "tuned")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"entries": [{"layer": "a"}]}, "entries.0.unit"),
        ({"entries": [{"layer": "a", "unit": "b", "choices": [[8, "x"], [4, "y"]]}]}, "ascend"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, change, message):
    (tmp_path / "edited.json").write_text(json.dumps(json.loads(STORED.read_text()) | change))
    with pytest.raises(ValueError, match=f"edited.json.*{message}"):
        layer(tmp_path / "edited.json")
