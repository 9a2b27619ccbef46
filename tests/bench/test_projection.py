import pytest
import torch

from moe_core.bench.plan import count_slots
from moe_core.bench.projection import busiest_link_rows
from tests.bench.small import H, I


def test_slots_of_deepseek_v3():
    assert [count_slots(256, n, eplb=True) for n in (8, 32, 144, 320)] == [288, 288, 288, 320]
    assert [count_slots(256, n, eplb=False) for n in (8, 144, 320)] == [256, 288, 320]


def test_a_token_crosses_once_to_each_other_rank():
    # Two tokens on each of three ranks. Rank 0 receives four rows, and none sends more than three.
    targets = torch.tensor([[0, 0], [1, 1], [0, 0], [2, 0], [0, 2], [0, 0]])
    assert busiest_link_rows(targets, 3) == 4


@pytest.mark.parametrize(("low_precision", "combine_itemsize"), [(False, 2), (True, 1)])
def test_a_skewed_job_with_and_without_eplb(bench, low_precision, combine_itemsize):
    off, on = bench(
        scaled_from=4,
        tokens=100,
        link_speed=0.5,
        num_slots=8,
        balance_method="ImbalancedRanks",
        balance_ratio=0,
        use_low_precision_moe_combine=low_precision,
    ).rows
    # Without EPLB all 400 tokens go to rank 0's two experts, and 300 of them travel.
    job = off.projection
    assert (job.eplb, job.slots, job.balance) == (False, 8, 0.25)
    assert (job.dispatch_bytes, job.combine_bytes) == (300 * H * 2, 300 * H * combine_itemsize)
    assert off.tflops * off.ms * 1e9 == pytest.approx(800 * 6 * H * I)
    assert job.ms == pytest.approx(off.ms + 300 * H * (2 + combine_itemsize) / 0.5e6)
    assert job.tokens_per_s == pytest.approx(400 / job.ms * 1e3)
    # With it, and no spare slot, the two experts are on two ranks.
    assert (on.projection.eplb, on.projection.balance) == (True, 0.5)
    assert on.tflops * on.ms * 1e9 == pytest.approx(400 * 6 * H * I)


def test_more_ranks_than_experts(bench):
    report = bench(scaled_from=20, tokens=4, eplb="off")
    assert report.rows[0].projection.slots == 20
    assert report.rows[0].projection.ms is None  # no link speed was stated
