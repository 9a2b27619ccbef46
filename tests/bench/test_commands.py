import dataclasses
import json
import signal
import subprocess
import sys

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from moe_core.bench import BenchSettings
from moe_core.cli import bench as bench_command
from moe_core.cli import tune as tune_command
from moe_core.resolution.discovery import reference_unit
from tests.bench.small import SHAPE
from tests.support.layers import unit_class

QUICK = [SHAPE, "--peers", "none", "--layer-indices", "0", "--run-times", "1", "--device", "cpu"]


def test_each_setting_is_a_flag():
    flags = {parameter.name for parameter in get_command(bench_command.app).params}
    others = {"config", "as_json", "install_completion", "show_completion"}
    assert flags - others == {field.name for field in dataclasses.fields(BenchSettings)}


@pytest.mark.usefixtures("bench")
def test_a_wrong_output_fails_the_command():
    unit = unit_class("Silent", run_moe=lambda self, ctx: 0 * ctx.x)
    result = CliRunner().invoke(bench_command.app, [*QUICK, "--backends", unit.__name__])
    assert result.exit_code == 1
    assert "WRONG OUTPUT: Silent" in result.stdout


@pytest.mark.usefixtures("bench")
def test_a_unit_that_raises_does_not_lose_the_finished_cases():
    def run_moe(self, ctx):
        if len(ctx.x) == 300:
            raise MemoryError
        return reference_unit().run_moe(self, ctx)

    unit = unit_class("Greedy", run_moe=run_moe)
    arguments = [*QUICK, "--backends", unit.__name__, "--tokens", "256,300", "--json"]
    result = CliRunner().invoke(bench_command.app, arguments)
    assert isinstance(result.exception, MemoryError)
    assert [row["tokens"] for row in json.loads(result.stdout)["rows"]] == [256]


def test_control_c_prints_what_was_measured():
    tokens = ",".join(map(str, range(1, 200)))
    command = [sys.executable, "-m", "moe_core", "bench", *QUICK, "--tokens", tokens, "--json"]
    with subprocess.Popen(
        [*command, "--run-times", "1000000", "--max-seconds", "0.2"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stderr if line.startswith("[1/199]"))
        process.send_signal(signal.SIGINT)
        report = json.loads(process.communicate()[0])
    assert process.returncode == 130
    assert not report["complete"]
    assert report["rows"][0]["tokens"] == 1
    assert report["limit"]["bytes_per_s"] > 0


def test_tune_says_what_it_wrote(tmp_path):
    path = tmp_path / "tuning.json"
    arguments = [SHAPE, "--tokens", "1024", "--backends", "VANILLA", "--output", str(path)]
    result = CliRunner().invoke(tune_command.app, [*arguments, "--device", "cpu"])
    assert f"Wrote {path}: VanillaMoE" in result.stdout
    assert json.loads(path.read_text())["entries"][0]["unit"] == "VanillaMoE"


def test_a_wrong_output_fails_tune_which_keeps_the_right_unit(tmp_path):
    path, unit = tmp_path / "tuning.json", unit_class("Silent", run_moe=lambda self, ctx: 0 * ctx.x)
    arguments = [SHAPE, "--tokens", "1024", "--backends", f"VANILLA,{unit.__name__}", "-o", path]
    result = CliRunner().invoke(tune_command.app, [*map(str, arguments), "--device", "cpu"])
    assert result.exit_code == 1
    assert "WRONG OUTPUT: Silent" in result.stdout
    assert json.loads(path.read_text())["entries"][0]["unit"] == "VanillaMoE"


@pytest.mark.parametrize("command", [bench_command, tune_command])
def test_a_revision_reaches_the_model_and_a_shape_has_none(command, tmp_path):
    arguments = [SHAPE, "--revision", "v2", "--output", str(tmp_path / "out.json")]
    with pytest.raises(ValueError, match="is a shape, and has no revision"):
        CliRunner().invoke(command.app, arguments, catch_exceptions=False)
