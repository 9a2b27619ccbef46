"""Triton's kernels for ids and exchanges, and their torch twins, against plain Python."""

import pytest
import torch

from moe_core.layer import row_kernels
from moe_core.resolution.discovery import triton_row_ops
from moe_core.row_ops import TORCH_ROW_OPS, TorchRowOps

pytestmark = pytest.mark.kernels


@pytest.fixture(params=["triton", "torch"])
def ops(request, device):
    return triton_row_ops(device) if request.param == "triton" else TORCH_ROW_OPS


@pytest.mark.parametrize(
    ("dtype", "wild"),
    [(torch.int64, 2**32 + 1), (torch.int32, -(2**31)), (torch.int8, -128), (torch.uint8, 255)],
)
@pytest.mark.parametrize("weights_dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_an_id_out_of_range_becomes_none(ops, device, dtype, wild, weights_dtype):
    ids = torch.tensor([[0, wild, 99], [100, 7, 101]], dtype=dtype, device=device)
    weights = torch.tensor([[0.5, -3, 0], [1, 2, 0.25]], dtype=weights_dtype, device=device)
    clean, wide = ops.clean_routing(ids, weights, 100)
    assert (clean.dtype, wide.dtype) == (torch.int32, torch.float32)
    assert clean.tolist() == [[0, -1, 99], [-1, 7, -1]]
    assert wide.tolist() == weights.tolist()


def test_ids_become_local_and_padding_has_none(ops, device):
    ids = torch.arange(-1, 1199, dtype=torch.int32, device=device).view(400, 3) % 9 - 1
    before = ids.tolist()
    expected = [[i - 2 if 2 <= i < 5 and t < 350 else -1 for i in r] for t, r in enumerate(before)]
    assert ops.keep_ids(ids, 2, 5, 350).tolist() == expected
    assert ids.tolist() == before


@pytest.mark.parametrize("tokens", [0, 1, 7, 1500])
@pytest.mark.parametrize("slots_of", [[[2], [0], [1]], [[0, 3, 5], [1], [2, 4]]])
def test_replicas_take_turns_in_the_order_of_a_stable_sort(ops, device, tokens, slots_of):
    groups = [[-1], *slots_of]
    sizes = [len(group) for group in groups]
    table = [slot for group in groups for slot in group], [sum(sizes[:e]) for e in range(4)], sizes
    table = [torch.tensor(values, dtype=torch.int32, device=device) for values in table]
    ids = torch.randint(-1, 3, (tokens, 3), generator=torch.Generator().manual_seed(tokens))
    counts = torch.full((4,), 2**40, device=device)
    dealt = ops.deal_slots(ids.int().to(device), table, counts, 5)

    flat, expected = ids.flatten().tolist(), {}
    for turn, pair in enumerate(sorted(range(len(flat)), key=flat.__getitem__), start=5):
        expected[pair] = groups[flat[pair] + 1][turn % sizes[flat[pair] + 1]]
    assert (dealt.shape, dealt.dtype) == (ids.shape, torch.int32)
    assert dealt.flatten().tolist() == [expected[pair] for pair in range(len(flat))]
    assert counts.tolist() == [2**40 + flat.count(e) for e in range(-1, 3)]
    assert ops.deal_slots(ids.int().to(device), table, None, 5).equal(dealt)


@pytest.mark.parametrize(("rows", "wire_rows"), [(0, 0), (1, 1), (2, 5)])
def test_the_wire_has_each_parts_bytes_side_by_side(ops, device, rows, wire_rows):
    """More parts than one launch takes, of odd widths, one longer than a block, and misaligned."""
    kinds = [(2051, torch.bfloat16), (3, torch.float8_e8m0fnu), (1, torch.int32), (5, torch.int16)]
    generator, parts = torch.Generator().manual_seed(0), []
    for columns, dtype in kinds + kinds[:2]:
        size = (rows * columns + 1) * dtype.itemsize
        noise = torch.randint(128, (size,), generator=generator, dtype=torch.uint8)
        parts.append(noise.to(device).view(dtype)[1:].view(rows, columns))
    wire = ops.pack(parts, wire_rows)
    assert wire.shape == (wire_rows, 2 * 4102 + 2 * 3 + 4 + 10)
    for row, found in enumerate(wire.tolist()):
        assert found == [b for part in parts for b in part[row % rows].view(torch.uint8).tolist()]
    for part, back in zip(parts, ops.unpack(wire, parts), strict=True):
        assert back.dtype == part.dtype
        assert back.tolist() == [part[row % rows].tolist() for row in range(wire_rows)]


def test_a_rank_without_rows_still_fills_its_part_of_a_gather(ops, device):
    assert ops.pack([torch.empty(0, 3, device=device)], 2).shape == (2, 12)


def test_ranks_are_summed_in_fp32_and_in_order(ops, device):
    by_rank = [[256.0, 2.0**30], [1.0, 1.0], [1.0, -(2.0**30)]]
    rows = torch.tensor(by_rank, dtype=torch.bfloat16, device=device).repeat(1, 600)
    assert ops.sum_ranks(rows, 3, torch.bfloat16).tolist() == [[258.0, 0.0] * 600]
    assert ops.sum_ranks(rows[:0], 3, torch.float32).shape == (0, 1200)


def test_kernels_that_fail_their_probe_are_not_used(device, monkeypatch, caplog):
    class Unfair(TorchRowOps):
        def deal_slots(self, ids, table, counts, first_turn):
            return super().deal_slots(ids, table, counts, 0)

    assert row_kernels._probed.__wrapped__(device) is not TORCH_ROW_OPS
    monkeypatch.setattr(row_kernels, "triton_row_ops", lambda device: Unfair())
    assert row_kernels._probed.__wrapped__(device) is TORCH_ROW_OPS
    assert "differ from torch's" in caplog.text
