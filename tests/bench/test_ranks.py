from unittest import mock

import pytest

from moe_contracts import MoEStaticCapability
from moe_contracts.unit import UNIT_REGISTRY
from moe_core.bench import BenchSettings, run_benchmark, sweep, tune
from moe_core.config.tuning import TuningFile
from moe_core.resolution.discovery import reference_unit
from tests.bench.small import LIMIT, SHAPE, SMALL, H, K
from tests.support.layers import unit_class


def bench_on_rank(settings):
    with mock.patch.object(sweep, "limit_meter", lambda *_: lambda: LIMIT):
        return run_benchmark(BenchSettings(**SMALL | settings))


def pairs_on_rank(eplb):
    """How many pairs this rank computed in its last call, with all tokens sent to rank 0."""
    pairs = []

    def run_moe(self, ctx):
        pairs.append(int((ctx.slot_ids >= 0).sum()))
        return reference_unit().run_moe(self, ctx)

    unit = unit_class("Spy", run_moe=run_moe, capabilities=MoEStaticCapability(supports_eplb=True))
    skew = {"balance_method": "ImbalancedRanks", "balance_ratio": 0, "eplb": eplb}
    layout = {"enable_attention_dp": True, "communication_method": "ALLGATHER"}
    try:
        assert bench_on_rank({"backends": "Spy"} | skew | layout).rows
    finally:
        UNIT_REGISTRY.remove(unit)
    return pairs[-1]


def tune_on_rank(path):
    return tune(BenchSettings(model=SHAPE, layer_indices=0, tokens=256, device="cpu"), path).entry


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"moe_tp_size": 2},
        {"moe_tp_size": 2, "enable_attention_dp": True},
        {"enable_attention_dp": True, "use_low_precision_moe_combine": True},
    ],
)
def test_every_rank_reports_the_same_times(ranks, layout):
    first, second = ranks(2).run(bench_on_rank, layout)
    assert len(first.rows) == 1
    assert first.rows[0].samples_ms == second.rows[0].samples_ms
    assert first.rows[0].phases["combine"].bytes > 0
    assert first.conditions["exchange"] == "SHARED_MEMORY"


def test_all_to_all_bytes_are_those_of_the_tokens_that_cross(ranks):
    settings = {
        "enable_attention_dp": True,
        "communication_method": "ALLTOALL",
        "balance_method": "ImbalancedRanks",
        "balance_ratio": (1, 0),
        "eplb": "off,count",
    }
    rows = ranks(2).run(bench_on_rank, settings)[0].rows
    sent = {(row.balance_ratio, row.candidate.split()[-1]): row.phases for row in rows}
    plain = rows[0].candidate
    # Balanced, every token needs the other rank. Skewed, only those of rank 1 do.
    assert sent[1, plain]["dispatch"].bytes == 256 * (2 * H + 8 * K)
    assert sent[1, plain]["combine"].bytes == 256 * 2 * H
    assert sent[0, plain]["combine"].bytes == sent[0, "count"]["combine"].bytes == 128 * 2 * H


@pytest.mark.parametrize(("eplb", "least", "most"), [("count", 0, 0), ("on", 450, 574)])
def test_eplb_gives_the_idle_rank_half_of_the_1024_pairs(ranks, eplb, least, most):
    assert least <= ranks(2).run(pairs_on_rank, eplb)[1] <= most


def test_ranks_tune_to_one_choice(ranks, tmp_path):
    first, second = ranks(2).run(tune_on_rank, tmp_path / "tuning.json")
    assert first == second == TuningFile.load(tmp_path / "tuning.json").entries[0]
    assert first.layer.endswith("ep=2 tp=1")
