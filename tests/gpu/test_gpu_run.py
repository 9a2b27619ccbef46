"""The GPU script: its workers, its verdicts, and the real jobs that a tiny run leaves out."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from moe_core.bench import BenchSettings
from moe_core.bench.model import open_model, parse_format
from moe_core.resolution.resolve import find_units
from moe_core.testing.case import Case
from moe_core.testing.catalog import FORMATS
from moe_core.testing.checks import CHECKS
from moe_core.testing.records import Record, subject_for
from scripts.gpu_jobs import benchmarks, kit, pool, stress
from scripts.gpu_jobs.checks import in_order
from scripts.gpu_jobs.pool import Job, Outcome
from scripts.gpu_jobs.results import Run, Stage
from scripts.gpu_jobs.targets import targets

ROOT = Path(__file__).parents[2]
DENSE = "DenseGEMMFusedMoE"
PASS, HANG = partial(Outcome, "passed"), partial(time.sleep, 600)


@pytest.fixture
def run(tmp_path):
    return Run(device="cuda", is_tiny=False, workers=1, output=tmp_path)


@pytest.fixture
def on_h100(monkeypatch):
    for module in (kit, stress):
        monkeypatch.setattr(
            module, "subject_of", lambda unit, _: subject_for(*find_units(unit), "sm_90")
        )


def test_a_job_that_raises_dies_or_hangs_loses_only_itself(run):
    jobs = [
        Job("bad", "raises", partial(int, "x")),
        Job("bad", "hangs", HANG, limit=0.5),
        Job("bad", "dies", partial(os._exit, 3)),
        Job("good", "passes", PASS),
    ]
    stage = Stage(run, "stage", jobs)
    stage.work(jobs, 1, time.monotonic() + 600)
    summary = json.loads((run.results / "stage.json").read_text())
    assert summary["verdicts"] == {"bad": "FAILED (3 failed)", "good": "PASSED (1 passed)"}
    assert summary["failed"]["raises"].startswith("ValueError")
    assert summary["failed"]["dies"] == "its process ended with 3 (see stage-2.log)"
    assert summary["failed"]["hangs"].startswith("it did not end")
    assert "in _serve" in (run.logs / "stage-1.log").read_text().partition("start hangs")[2]
    assert not stage.passed


def test_what_the_deadline_cuts_off_is_no_pass(run):
    jobs = [Job("group", "hangs", HANG, is_large=True), Job("group", "waits", PASS, is_large=True)]
    stage = Stage(run, "stage", jobs)
    stage.work(jobs, 2, time.monotonic() + 0.5)
    assert stage.verdict() == "INCOMPLETE (2 unfinished)"
    (log,) = run.logs.iterdir()  # the second large job had to wait
    assert "start hangs" in log.read_text()
    stage.outcomes = dict.fromkeys(jobs, Outcome("skipped"))
    assert not stage.passed


def test_it_gives_up_on_workers_that_keep_dying(run, monkeypatch):
    monkeypatch.setattr(pool, "MOST_LOST_WORKERS", 1)
    jobs = [Job("group", "hangs", HANG, limit=0), Job("group", "passes", PASS)]
    stage = Stage(run, "stage", jobs)
    stage.work(jobs, 1, time.monotonic() + 600)
    assert stage.verdict() == "FAILED (1 failed, 1 unfinished)"


KILLED = """
import os, sys, time
from functools import partial
from pathlib import Path
from scripts.gpu_jobs import results
from scripts.gpu_jobs.pool import Job, Outcome

def kill_after_saving(stage, save=results.Stage.save):
    save(stage)
    if stage.count()["passed"]:
        os.kill(os.getpid(), 9)

results.Stage.save = kill_after_saving
out = Path(sys.argv[1])
run = results.Run(device="cpu", is_tiny=True, workers=1, output=out, archive=out / "run.tgz")
jobs = [Job("a", "passes", partial(Outcome, "passed")), Job("b", "hangs", partial(time.sleep, 600))]
results.Stage(run, "stage", jobs).work(jobs, 1, time.monotonic() + 600)
"""


def test_a_killed_run_keeps_its_results_and_leaves_no_worker(run):
    command = [sys.executable, "-c", KILLED, run.output]
    # The pipe closes only once every process of the run has ended.
    ended = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, timeout=300)
    assert ended.returncode == -9
    summary = json.loads((run.results / "stage.json").read_text())
    assert summary["verdicts"]["a"] == "PASSED (1 passed)" and summary["unfinished"] == ["hangs"]
    assert (run.output / "run.tgz").exists()


def test_a_record_needs_every_case_to_pass(tmp_path, monkeypatch):
    small = replace(kit.subject_of(DENSE, "cpu"), size="small")
    monkeypatch.setattr(kit, "subject_of", lambda *_: small)
    unit = kit.UnitKit(DENSE, "cpu")
    outcomes = {job: job.run() for job in unit.jobs}
    for status in ("unfinished", "failed"):
        assert unit.save_record(outcomes | {unit.jobs[-1]: Outcome(status)}, tmp_path) is None
    doubled = {
        j: replace(o, value=replace(o.value, label="interface checked"))
        for j, o in outcomes.items()
    }
    assert unit.save_record(doubled, tmp_path) is None
    assert not list(tmp_path.iterdir())
    record = Record.load(unit.save_record(outcomes, tmp_path))
    assert record.formats == ("unquantized",) and not record.is_stale(small.unit)


def test_a_failing_case_runs_once(monkeypatch):
    (unit,), calls = find_units(DENSE), []
    monkeypatch.setattr(unit, "run_moe", lambda _, ctx: calls.append(ctx) or ctx.x.clone())
    outcome = kit.run_case(DENSE, "cpu", "values", Case())
    assert outcome.status == "failed" and "replay: moe-core check" in outcome.detail
    assert len(calls) == 1


def test_tritons_core_cases_have_every_format_and_come_before_the_rest(on_h100):
    assert {*kit.CORE_CHECKS, *stress.SANITIZED_CHECKS} <= CHECKS.keys()
    jobs = in_order(job for unit in kit.OURS for job in kit.UnitKit(unit, "cuda").jobs)
    core = [job for job in jobs if job.group == "TritonFusedMoE, core cases"]
    assert " compile " in jobs[0].name and jobs[1 : len(core) + 1] == core
    formats = [{job.run.args[-1].format for job in some} for some in (core, jobs)]
    assert formats[0] == formats[1] == set(FORMATS)


def test_the_sanitizers_shards_have_each_case_once(on_h100):
    shards = [stress.sanitized_cases("cuda", shard, 4) for shard in range(4)]
    cases = [case for shard in shards for case in shard]
    assert all(shards) and sorted(cases, key=str) == sorted(
        stress.sanitized_cases("cuda", 0, 1), key=str
    )
    assert {"block_int", "mixed"} <= {case.format_label for _, case in cases}


@pytest.mark.parametrize(("status", "detail"), [(86, "reported errors"), (1, "exited with 1")])
def test_the_sanitizers_errors_and_its_absence_fail(tmp_path, monkeypatch, status, detail):
    for name in ("PATH", "CUDA_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    assert stress.sanitize("memcheck").status == "failed"
    (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\nexit {status}\n")
    (tmp_path / "compute-sanitizer").chmod(0o755)
    outcome = stress.sanitize("memcheck")
    assert outcome.status == "failed" and detail in outcome.detail


def test_one_bit_in_one_repeated_call_is_noticed(monkeypatch):
    (unit,), calls = find_units(DENSE), []
    run_moe = unit.run_moe

    def flaky(self, ctx):
        calls.append(y := run_moe(self, ctx))
        y.view(torch.uint8)[-1, 0] ^= len(calls) == 4
        return y

    monkeypatch.setattr(stress, "TRITON", DENSE)
    monkeypatch.setattr(unit, "run_moe", flaky)
    assert stress.repeat_calls("cpu", Case(), (70,), 5).detail.endswith("1 of 5 calls differed")
    assert stress.repeat_calls("cpu", Case(), (70,), 5).status == "passed"


def test_a_test_is_a_job_with_its_outcome(tmp_path):
    folder = tmp_path / "tests/gpu"
    folder.mkdir(parents=True)
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = kernels\n")
    (folder / "test_broken.py").write_text("import no_such_module\n")
    (folder / "test_three.py").write_text(
        "import pytest\npytestmark = pytest.mark.kernels\n"
        "def test_a(): pass\ndef test_b(): assert False\ndef test_c(): pytest.skip()\n"
    )
    code = (
        "from scripts.gpu_jobs import pytests\n"
        f"pytests.ROOT = pytests.Path({str(tmp_path)!r})\n"
        "print([job.run().status for job in pytests.pytest_jobs()])"
    )
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=environment)
    assert output.splitlines()[-1] == b"['failed', 'passed', 'failed', 'skipped']"


def test_every_benchmark_has_valid_settings(run):
    run.results.mkdir(parents=True)
    for job in benchmarks.benchmark_jobs(run):
        settings = BenchSettings(**job.run.keywords)
        open_model(settings.model, None, torch.bfloat16, torch.device("cpu"), dummy=True)
        for name in settings.formats or ():
            parse_format(name)


def test_every_target_is_read_from_a_headline_benchmark(tmp_path):
    assert {target["met"] for target in targets(tmp_path)} == {None}
    figures = {"tflops": 599, "share_of_limit": 0.9, "ratios": {"grouped_mm": 2, "batched_mm": 1}}
    for name, own in benchmarks.HEADLINE.items():
        rows = [
            {"candidate": kit.TRITON, "tokens": tokens, "format": weights, "ms": ms} | figures
            for tokens in own["tokens"]
            for weights in own.get("formats", ("bfloat16",))
            for ms in [2 if weights == "bfloat16" else 1]
        ]
        (tmp_path / f"{name}.json").write_text(json.dumps({"rows": rows}))
    found = {(target["target"], target["measured"], target["met"]) for target in targets(tmp_path)}
    missed = {(600, 599, False), (1.5, 1, False), (2.5, 2, False)}
    assert found == missed | {(0.9, 0.9, True), (1.5, 2, True)}


def test_it_starts_without_pydantic_or_the_cpp_extension():
    absent = dict.fromkeys(["pydantic", "moe_backends.cpu._kernels"])
    script = str(ROOT / "scripts/gpu_run.py")
    code = f"import runpy, sys; sys.modules |= {absent}; runpy.run_path({script!r})"
    subprocess.run([sys.executable, "-c", code], check=True)
