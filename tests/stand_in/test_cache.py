"""`expert_memory` on a GPU: few rows go to the CPU unit, and many bring their expert over."""

from unittest import mock

import pytest
import torch

from moe_backends.cpu import CpuFusedMoE
from moe_core.testing import check_unit
from tests.cache.test_layer import EXPERT, WEIGHTS, E, H, build
from tests.support.layers import assert_close, loop, randn

pytestmark = pytest.mark.stand_in
GPU = "cuda:1"


def rows_on_the_host(moe, *experts):
    ids = torch.tensor(experts)
    inputs = randn(len(ids), H), ids, randn(*ids.shape)
    with mock.patch.object(
        CpuFusedMoE, "run_moe", autospec=True, side_effect=CpuFusedMoE.run_moe
    ) as run:
        y = moe.forward_routed(*(tensor.to(GPU) for tensor in inputs))
    assert_close(y.cpu(), loop(WEIGHTS, *inputs))
    return sum(int((call.args[1].slot_ids >= 0).sum()) for call in run.call_args_list)


def test_where_a_miss_is_computed():
    moe = build(4, "TritonFusedMoE", config={"probe_backends": False}, device=GPU)
    assert sum(tensor.nbytes for tensor in moe.backend.weights.values()) == 4 * EXPERT
    assert rows_on_the_host(moe, (0, 1), (2, 3)) == 0  # there were empty slots
    assert rows_on_the_host(moe, (0, 9), (10, 11)) == 3
    assert rows_on_the_host(moe, (12, 13)) == 2
    assert moe.cache_stats.bytes_read == 4 * EXPERT
    # An expert that keeps coming is uploaded in the end.
    counts = [rows_on_the_host(moe, (14,)) for _ in range(6)]
    assert counts[0] == 1 and counts[-1] == 0
    assert rows_on_the_host(moe, *[(4, 5, 6), (7, 8, 9)] * 32, (15, -1, -1)) == 1
    state = moe.state_dict()
    assert all(torch.equal(state[f"{e}.w2.weight"], WEIGHTS[f"{e}.w2.weight"]) for e in range(E))


def test_a_layer_moves_between_the_two_kinds_of_cache(tmp_path):
    moe = build(4, config={"expert_cache_dir": tmp_path}).to(GPU)
    assert rows_on_the_host(moe, *[(e,) for e in range(E)]) == E - 4


@pytest.mark.parametrize("unit", ["TritonFusedMoE", "CutlassFusedMoE"])
def test_the_kit_passes(unit):
    formats = ["unquantized"] if unit == "CutlassFusedMoE" else ["fp8_channel+fp8"]
    report = check_unit(unit, device=GPU, size="small", checks=["cache"], formats=formats)
    assert report.passed, report.describe()
