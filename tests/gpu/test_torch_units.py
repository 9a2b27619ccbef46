"""What the kit does not ask of the two units that are plain torch, and of their shared steps."""

import doctest

import pytest
import torch

from moe_backends.cutlass import CutlassFusedMoE
from moe_backends.shared import sorted_rows
from moe_backends.shared.fp8_rows import quantize_rows
from moe_contracts import MoEEnvironment
from moe_core.testing import check_unit
from tests.gpu.cases import trial_of

CPU = torch.device("cpu")


def test_the_sorts_example():
    assert doctest.testmod(sorted_rows) == (0, 2)


def test_an_aligned_sort_pads_each_slot():
    ids = torch.tensor([[2, 0], [-1, 2]], dtype=torch.int32)
    rows = sorted_rows.sort_by_slot(ids, 3, align=4)
    assert rows.ends.tolist() == [4, 4, 8]
    assert rows.positions.tolist() == [[4, 0], [8, 5]]
    assert rows.slots.tolist() == [0, -1, -1, -1, 2, 2] + [-1] * 10
    assert rows.tokens[[0, 4, 5]].tolist() == [0, 0, 1]


def test_fp8_rows_scale_each_group_and_keep_a_bad_one_bad():
    rows = torch.tensor([[896.0, -2.0, 0.0, 0.0], [1.75, 0.5, torch.nan, 1.0]])
    codes, scales = quantize_rows(rows, 2)
    assert codes.float()[0].tolist() == [448, -1, 0, 0]
    assert codes.float()[1, :2].tolist() == [448, 128]
    assert scales[:, 0].tolist() == [2, 2**-8]
    assert scales[0, 1] > 0
    assert scales[1, 1].isnan()


def test_cutlass_says_that_torch_loops_on_the_cpu():
    layer = trial_of("CutlassFusedMoE", CPU, "hidden=33,width=17").layer
    assert "torch loops over the experts" in layer.resolution.describe()
    assert "pads experts of 33 x 17 to 40 x 24" in layer.resolution.describe()


def test_cutlass_in_fp8_against_a_stand_in_for_torchs_kernel(monkeypatch):
    scaled_grouped_mm = torch._scaled_grouped_mm

    def stand_in(a, b, scale_a, scale_b, *, offs, out_dtype):
        # torch's own checks of layouts, sizes and dtypes run on the meta device.
        *on_meta, meta_offs = (
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")
            for t in (a, b, scale_a, scale_b, offs)
        )
        like = scaled_grouped_mm(*on_meta, offs=meta_offs, out_dtype=out_dtype)
        out = torch.full(like.shape, torch.nan, dtype=like.dtype)
        for group, (first, end) in enumerate(zip([0, *offs[:-1]], offs, strict=True)):
            product = a[first:end].float() @ b[group].float()
            out[first:end] = product * scale_a[first:end, None] * scale_b[group]
        return out

    monkeypatch.setattr(torch, "_scaled_grouped_mm", stand_in)
    report = check_unit(
        CutlassFusedMoE,
        environment=MoEEnvironment(device_type="cuda", sm=90),
        formats=["fp8_tensor+fp8", "fp8_channel+fp8"],
        checks=["values", "shapes", "ids", "bad_rows", "unused_experts", "packing"],
    )
    assert report.passed, report.describe()
    assert report.evidence.formats == ("fp8_tensor+fp8", "fp8_channel+fp8")


@pytest.mark.parametrize("key", ["w2.weight", "w2.bias"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_dense_refuses_weights_that_would_spoil_every_token(key, value):
    trial = trial_of("DenseGEMMFusedMoE", CPU, "bias")
    weights = trial.experts.by_key()
    weights[f"4.{key}"][0] = value
    with pytest.raises(ValueError, match=f"{key} holds NaN or infinity"):
        trial.layer.load_weights(weights)
    trial.verify(trial.run(trial.batch), trial.expected)
