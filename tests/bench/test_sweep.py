import csv
import json
import re
from dataclasses import replace
from pathlib import Path
from statistics import median
from unittest import mock

import pytest
import torch

from moe_core.bench import sweep
from moe_core.bench.model import SHAPES
from moe_core.bench.table import print_report
from moe_core.bench.trace import LayerTrace, RoutingTrace
from moe_core.resolution.discovery import reference_unit
from tests.bench.small import LIMIT, E, H, I, K
from tests.support.layers import unit_class

STORED = Path(__file__).parents[1] / "stored" / "bench_v1.json"


def spy(name, calls, change=lambda y, ctx: y):
    def run_moe(self, ctx):
        calls.append((name, self.binding.layer_idx, ctx))
        return change(reference_unit().run_moe(self, ctx), ctx)

    return unit_class(name, run_moe=run_moe)


def test_the_figures_follow_from_the_time(bench):
    one, many = bench(tokens=(1, 256), balance_method="Balanced", run_times=3).rows
    expert = 3 * H * I
    assert one.limit_ms == pytest.approx(1e3 * K * expert * 2 / 1e9)
    assert many.limit_ms == pytest.approx(1e3 * 256 * K * expert * 2 / 1e10)
    assert len(many.samples_ms) == 3
    assert many.ms == median(many.samples_ms)
    assert many.spread_ms == pytest.approx((max(many.samples_ms) - min(many.samples_ms)) / 4)
    assert many.share_of_limit == pytest.approx(many.limit_ms / many.ms)
    assert many.tflops * many.ms * 1e9 == pytest.approx(256 * K * expert * 2)
    assert many.gbps * many.ms * 1e6 == pytest.approx(E * expert * 2)
    assert list(many.phases) == ["route", "dispatch", "compute", "combine"]


def test_candidates_take_turns_on_the_same_routing_of_each_layer(bench):
    calls = []
    units = spy("First", calls), spy("Second", calls)
    bench(backends=[u.__name__ for u in units], tokens=512, layer_indices=(2, 9), max_seconds=99)
    turn = [("First", 2), ("First", 9), ("Second", 2), ("Second", 9)]
    assert [call[:2] for call in calls[:12]] == 3 * turn  # the check, and two timed passes
    assert torch.equal(calls[0][2].slot_ids, calls[2][2].slot_ids)
    assert not torch.equal(calls[0][2].slot_ids, calls[1][2].slot_ids)


def test_the_balance_and_the_chunk_size_reach_the_unit(bench):
    calls = []
    unit = spy("Spy", calls)
    options = {"balance_method": "ImbalancedExperts", "balance_ratio": 0}
    bench(backends=unit.__name__, moe_max_num_tokens=100, **options)
    assert {len(ctx.x) for _, _, ctx in calls} == {100, 56}
    assert torch.cat([ctx.slot_ids for _, _, ctx in calls]).unique().tolist() == [0, 1]


def spoil_row(value):
    return lambda y, ctx: y.index_fill(0, torch.tensor([100]), value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (spoil_row(torch.nan), "NaN"),
        (spoil_row(torch.inf), "infinity"),
        (spoil_row(0), "1 of its 256 output rows are all zero"),
        (lambda y, ctx: y * 1.05, "off the reference"),
        (lambda y, ctx: torch.cat((y[:-1], y[:1])), "off the reference"),
    ],
)
def test_a_wrong_output_gets_no_time(bench, change, message):
    report = bench(backends=("VANILLA", spy("Wrong", [], change).__name__))
    assert [row.candidate for row in report.rows] == ["VanillaMoE"]
    assert message in report.failed["Wrong, bfloat16, 256 tokens"]


def test_every_kind_of_format_passes_its_check(bench):
    formats = ["int8", "int4", "fp8", "mxfp4", "nvfp4", "FP8_BLOCK_SCALES", "W4A16_AWQ"]
    report = bench(model="E=4,K=2,H=256,I=128", formats=formats, backends="VANILLA", run_times=1)
    assert [row.format for row in report.rows] == formats
    assert max(row.error for row in report.rows) < 2**-8  # only the output is rounded


def test_what_did_not_run_is_reported(bench):
    report = bench(
        backends="VANILLA,MARLIN",
        formats="unquantized,int8,int8:int8",
        peers="vllm,ggml,flashinfer,ggml_repacked",
    )
    assert [row.format for row in report.rows] == ["bfloat16", "int8"]
    assert "refused" in report.skipped["MARLIN, int8"]
    assert "same activations" in report.skipped["VANILLA, int8:int8"]
    assert "--vllm-library" in report.skipped["vllm"]
    assert "--ggml-library" in report.skipped["ggml, int8"]
    assert "cuda only" in report.skipped["flashinfer"]


def test_a_peer_that_breaks_does_not_end_the_run(bench):
    report = bench(peers="ggml", ggml_library=__file__)
    assert len(report.rows) == 1
    assert "OSError" in report.skipped["ggml"]


def test_an_interrupted_sweep_keeps_its_finished_cases(bench, tmp_path):
    paths = [tmp_path / name for name in ("a.json", "a.csv", "a.png")]

    def interrupt(report, step):
        if "300 tokens" in step:
            assert len(json.loads(paths[0].read_text())["rows"]) == 1  # so a kill loses nothing
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bench(interrupt, tokens=(256, 300), output=paths)
    saved = json.loads(paths[0].read_text())
    assert not saved["complete"]
    (line,) = csv.DictReader(paths[1].read_text().splitlines())
    assert float(line["phases.compute.ms"]) == saved["rows"][0]["phases"]["compute"]["ms"]
    assert paths[2].read_bytes().startswith(b"\x89PNG")


def test_the_profile_has_each_case(bench, tmp_path):
    bench(backends="VANILLA", tokens=(256, 300), profile=tmp_path / "trace.json")
    names = {
        e.get("name") for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    }
    assert {f"VanillaMoE, bfloat16, {n} tokens" for n in (256, 300)} | {"aten::linear"} <= names


def test_a_report_still_has_every_key_of_the_stored_version_1(bench, capsys):
    report, stored = bench(), json.loads(STORED.read_text())
    current = report.to_dict()
    assert current["version"] == stored["version"]
    assert current.keys() >= stored.keys()
    assert current["rows"][0].keys() >= stored["rows"][0].keys()
    report.skipped["[red]x"] = "[/red]"
    print_report(report)
    assert "Not run: [red]x: [/red]" in capsys.readouterr().out


def test_a_built_in_shape_has_its_models_routing(bench, monkeypatch):
    monkeypatch.setitem(SHAPES, "deepseek-v3", (32, 8, H, I))
    calls = []
    bench(model="deepseek-v3", backends=spy("Spy", calls).__name__)
    torch.testing.assert_close(calls[0][2].weights.sum(dim=1), torch.full((256,), 2.5))


def test_cases_with_equal_tokens_are_told_apart(bench, capsys):
    print_report(bench(tokens=None, batch_size=(1, 64), seq_len=(1, 64)))
    assert {"1 x 64", "64 x 1"} <= set(re.findall(r"\d+ x \d+", capsys.readouterr().out))


def test_padding_in_a_recording_is_left_out(bench, tmp_path):
    def replay(ids):
        ids = torch.tensor(ids, dtype=torch.int32)
        layer = LayerTrace(num_experts=E, ids=ids, weights=torch.ones(2, K), call_sizes=(2,))
        RoutingTrace({0: layer}).save(tmp_path / "routing")
        bench(backends=unit.__name__, replay_file=tmp_path / "routing")

    calls = []
    unit = spy("Spy", calls)
    replay([[3, 5], [-1, -1]])
    assert calls[0][2].slot_ids.unique().tolist() == [3, 5]
    with pytest.raises(ValueError, match="no token"):
        replay([[-1, -1], [-1, -1]])


def test_the_thread_count_is_used_and_restored(bench):
    before = torch.get_num_threads()
    assert f"{before + 1} threads" in bench(threads=before + 1).conditions["hardware"]
    assert torch.get_num_threads() == before


@pytest.mark.slow
def test_compiled_layers_pass_the_check(bench):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    report = bench(compile=True, tokens=(256, 300), layer_indices=(0, 1))
    assert len(report.rows) == 2
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 1


def test_each_case_is_held_to_the_median_of_its_own_readings(bench, monkeypatch):
    # One reading at the start; then, for each case, one before its rounds and one after each.
    rates = iter([99e9, 1e9, 9e9, 2e9, 4e9, 5e9, 3e9])
    monkeypatch.setattr(
        sweep, "limit_meter", lambda *_: lambda: replace(LIMIT, bytes_per_s=next(rates), flops=1e18)
    )
    first, second = bench(tokens=(256, 512), balance_method="Balanced").rows
    assert first.limit_ms == pytest.approx(1e3 * E * 3 * H * I * 2 / 2e9)
    assert second.limit_ms == pytest.approx(1e3 * E * 3 * H * I * 2 / 4e9)


def test_backward_is_timed_for_us_and_for_transformers(bench):
    with mock.patch("torch.autograd.grad", wraps=torch.autograd.grad) as grad:
        report = bench(backward=True, peers=["eager"], tokens=[4])
    assert not report.failed and [row.candidate for row in report.rows] == ["CpuFusedMoE", "eager"]
    assert grad.called and "backward" in report.conditions["method"]
