"""Each unit against a double of its provider."""

import sys
from dataclasses import replace

import pytest
import torch

from moe_backends.shared.rearrange import Permute
from moe_contracts import Int4Format, MoERunContext, SimpleActivation
from moe_contracts.weight_owner import load_slots, unpack_slot
from moe_core.layer.probe import probe
from moe_core.resolution.resolve import find_units
from moe_core.store.cache import DiskCachedStore
from moe_core.testing.records import shipped_records
from tests.providers.conformance import RUNS, record_of, run_kit
from tests.providers.kernels import KERNELS, RIGHT, double_for

pytestmark = pytest.mark.providers


@pytest.mark.parametrize("name", RUNS)
def test_the_kit_passes_and_earns_what_is_recorded(name):
    report = run_kit(name)
    assert report.passed, report.describe()
    earned = record_of(report, hashes={})
    (recorded,) = (
        record
        for record in shipped_records()
        if (record.unit, record.architecture, record.label)
        == (earned.unit, earned.architecture, earned.label)
    )
    if not recorded.is_stale(*find_units(report.unit)):
        assert (recorded.formats, recorded.versions) == (earned.formats, earned.versions)


def test_b12x_never_meets_a_blank_first_slot_however_slow_the_disk(monkeypatch):
    start = DiskCachedStore._start_fetch
    monkeypatch.setattr(DiskCachedStore, "_start_fetch", lambda *args: lambda: start(*args)())
    case = (
        "dtype=bf16,format=nvfp4,activation_format=nvfp4,experts=13,top_k=5,hidden=256,width=256,"
        "tokens=48,routing=sigmoid-biased,output_dtype=bf16,compiled,eplb,backward,cached,seed=9618"
    )
    (result,) = run_kit("flashinfer-b12x-120", checks=["together"], case=case).results
    assert result.status == "passed", result.detail


@pytest.mark.usefixtures("one_rank_group")
@pytest.mark.parametrize("name", KERNELS)
def test_the_probe_admits_the_unit(name):
    with double_for(name).installed(sm=KERNELS[name].sm):
        assert probe(KERNELS[name].sized(256, 128).build()) is None


def error_of(unit, kernel, tokens, *, size=1, edit=lambda expert: expert):
    """Against the reference unit, on random rows, with a repeated id and a -1."""
    reference = replace(kernel, unit="VanillaMoE").build()
    experts = [edit(kernel.expert(seed)) for seed in range(kernel.num_experts)]
    for each in (reference, unit):
        load_slots(each, experts.__getitem__)
    generator = torch.Generator().manual_seed(tokens)
    x = (size * torch.randn(tokens, kernel.hidden_size, generator=generator)).to(kernel.dtype)
    ids = torch.randint(kernel.num_experts, (tokens, 2), generator=generator, dtype=torch.int32)
    weights = torch.rand(tokens, 2, generator=generator) + 0.5
    ids[0], ids[1, 0], weights[1, 0] = 1, -1, torch.nan
    ctx = MoERunContext(x=x, x_sf=None, slot_ids=ids, weights=weights, output_dtype=torch.float32)
    rows, scales = unit.quantize_input(x)
    expected = reference.run_moe(ctx)
    return (unit.run_moe(replace(ctx, x=rows, x_sf=scales)) - expected).norm() / expected.norm()


def faults_in(packing):
    """The packing with gate and up swapped in one tensor, or with one reordering left out."""
    for name, stored in packing.stored.items():
        faulty = [replace(stored, keys=stored.keys[::-1])] if len(stored.keys) == 2 else []
        for index, step in enumerate(stored.steps):
            if isinstance(step, Permute):
                unmoved = Permute(order=(0, 1)) if step.merge is None else _Reshaped(step)
                steps = (*stored.steps[:index], unmoved, *stored.steps[index + 1 :])
                faulty.append(replace(stored, steps=steps))
        for fault in faulty:
            yield fault, replace(packing, stored={**packing.stored, name: fault})


class _Reshaped:
    """Gives a step's shape without its order."""

    def __init__(self, step):
        self._step = step

    def apply(self, tensor):
        return tensor.reshape(self._step.apply(tensor).shape)


@pytest.mark.usefixtures("one_rank_group")
@pytest.mark.parametrize("name", KERNELS)
def test_the_double_agrees_and_notices_each_planted_layout_fault(name):
    kernel = KERNELS[name].sized(1024, 1024) if "mega-mxfp4" in name else KERNELS[name]
    with double_for(name).installed(sm=kernel.sm):
        unit = kernel.build()
        assert error_of(unit, kernel, 130) < RIGHT[kernel.activation_format]
        right = error_of(unit, kernel, 9)
        assert right < RIGHT[kernel.activation_format]
        for fault, packing in faults_in(unit.quant_method._packing):
            unit.quant_method._packing = packing
            assert error_of(unit, kernel, 9) > 1.5 * right, fault


@pytest.mark.usefixtures("one_rank_group")
@pytest.mark.parametrize("sizes", [(512, 1408), (2880, 256)], ids=str)
def test_deepgemm_mega_can_divide_by_the_scales_of_padding(sizes):
    kernel = KERNELS["deepgemm-mega-fp8"].sized(*sizes)
    with double_for("deepgemm").installed(sm=kernel.sm):
        assert error_of(kernel.build(), kernel, 130) < RIGHT["fp8"]


@pytest.mark.usefixtures("one_rank_group")
@pytest.mark.parametrize("scale", [0, 1e-38])
@pytest.mark.parametrize("projection", ["w1", "w3", "w2"])
def test_deepgemm_mega_takes_a_block_whose_scale_is_zero_or_nearly(projection, scale):
    kernel, key = KERNELS["deepgemm-mega-fp8"], f"{projection}.weight_scale_inv"

    def edit(expert):
        expert[key][1, 2] = scale
        return expert

    unit = kernel.build()
    with double_for("deepgemm").installed(sm=kernel.sm):
        assert error_of(unit, kernel, 130, edit=edit) < RIGHT["fp8"]
    assert unpack_slot(unit, 0)[key][1, 2] == scale


@pytest.mark.parametrize("tile_rows", [64, 240])
@pytest.mark.parametrize("name", ["deepgemm-bf16-100", "deepgemm-fp8-100"])
def test_deepgemm_follows_a_tile_that_another_library_has_set(name, tile_rows):
    kernel = KERNELS[name].sized(128, 128)
    with double_for(name).installed(sm=kernel.sm):
        sys.modules["deep_gemm"].set_mk_alignment_for_contiguous_layout(tile_rows)
        assert error_of(kernel.build(), kernel, 9) < RIGHT[kernel.activation_format]


@pytest.mark.parametrize("has_zero_point", [False, True])
@pytest.mark.parametrize(("group_size", "width"), [(0, 192), (0, 64), (128, 128)])
def test_marlin_scales_a_single_group_before_its_sum_can_overflow(
    group_size, width, has_zero_point
):
    """Rows of size 1000 give results of some thousands, and unscaled sums of over 65504."""
    kernel = replace(
        KERNELS["marlin-int4-zeros"].sized(512, width),
        weight_format=Int4Format(group_size=group_size, has_zero_point=has_zero_point),
        activation=SimpleActivation("identity"),
    )
    with double_for("marlin").installed(sm=kernel.sm):
        assert error_of(kernel.build(), kernel, 9, size=1000) < RIGHT[None]
