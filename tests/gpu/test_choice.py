"""Which GPU unit takes which problem, and what the Triton unit stores. Nothing is launched."""

from dataclasses import replace

import pytest
import torch

from moe_backends.cutlass import CutlassFusedMoE
from moe_backends.triton_fused import TritonFusedMoE
from moe_backends.triton_fused.experts import borrowed_experts
from moe_backends.triton_fused.packing import pack_words
from moe_contracts import (
    BlockIntFormat,
    MoEBorrowedWeights,
    MoEDeployment,
    MoEEnvironment,
    MoERejectReason,
)
from moe_core.resolution.eligibility import judge
from moe_core.testing.case import Case
from moe_core.testing.catalog import FORMATS
from tests.gpu.cases import trial_of

# Block integers of 3 bits are held in 4, and those of 5 and 6 in 8.
SPARE_BITS = {2: 0, 3: 1, 4: 0, 5: 3, 6: 2}


def verdict(unit, case, sm=None, **environment):
    problem = Case.parse(case).problem
    env = MoEEnvironment(device_type="cuda" if sm else "cpu", sm=sm, **environment)
    deployment = MoEDeployment(
        env=env,
        num_local_slots=problem.num_experts,
        local_intermediate_size=problem.intermediate_size,
    )
    return judge(unit, problem, deployment)


@pytest.mark.parametrize(
    ("unit", "case", "sm", "reason"),
    [
        (TritonFusedMoE, "experts=1024,top_k=32,hidden=33,width=17", 80, None),
        (TritonFusedMoE, "dtype=bf16", 75, MoERejectReason.SM_UNSUPPORTED),
        (TritonFusedMoE, "dtype=bf16", None, MoERejectReason.DEVICE_UNSUPPORTED),
        (TritonFusedMoE, "experts=1025", 90, MoERejectReason.SHAPE_UNSUPPORTED),
        (CutlassFusedMoE, "hidden=1025", 100, None),
        (CutlassFusedMoE, "dtype=bf16", 80, MoERejectReason.SM_UNSUPPORTED),
        (CutlassFusedMoE, "dtype=fp16", 90, MoERejectReason.DTYPE_UNSUPPORTED),
        (CutlassFusedMoE, "experts=1024", 90, MoERejectReason.SHAPE_UNSUPPORTED),
        (CutlassFusedMoE, "format=fp8_channel", 90, MoERejectReason.QUANT_UNSUPPORTED),
    ],
)
def test_refusals(unit, case, sm, reason):
    assert verdict(unit, case, sm).reason is reason


def test_the_interpreter_is_never_chosen_unasked():
    assert verdict(TritonFusedMoE, "dtype=bf16", triton_interpreter=True).by_name_only
    assert not verdict(TritonFusedMoE, "dtype=bf16", 90).by_name_only


@pytest.mark.parametrize(
    ("case", "sm", "rounds_to"),
    [
        ("format=fp8_block,activation_format=fp8", 90, "fp8"),
        ("format=fp8_tensor,activation_format=fp8", 120, "fp8"),
        ("format=fp8_block,activation_format=fp8", 80, None),
        ("format=fp8_block-32x64,activation_format=fp8", 90, None),
        ("format=fp8_block", 90, None),
        ("format=int4,activation_format=fp8", 90, None),
        ("format=mixed,activation_format=fp8", 90, None),
    ],
)
def test_triton_rounds_activations_only_where_allowed_and_able(case, sm, rounds_to):
    accepted = verdict(TritonFusedMoE, case, sm)
    assert accepted
    assert accepted.activation_format == rounds_to


def test_a_word_holds_inputs_eight_apart():
    assert pack_words(torch.arange(64, dtype=torch.uint8)[None], 2)[0, :4].tolist() == [0, 8, 1, 9]


@pytest.mark.parametrize("weight_format", FORMATS)
def test_triton_stores_at_most_a_twentieth_more_than_the_checkpoint_and_spare_bits(weight_format):
    trial = trial_of("TritonFusedMoE", torch.device("cpu"), "hidden=2048,width=768")
    trial.subject = replace(trial.subject, environment=MoEEnvironment(device_type="cuda", sm=90))
    trial = type(trial)(trial.subject, trial.case.but(format=weight_format, experts=1, top_k=1))
    unit = trial.build().backend
    canonical = sum(
        torch.Size(spec.shape).numel() * spec.dtype.itemsize
        for spec in unit.setup.canonical_specs.values()
    )
    formats = map(FORMATS[weight_format].of, ("w1", "w3", "w2"))
    spare_bits = sum(SPARE_BITS[f.bits] for f in formats if isinstance(f, BlockIntFormat))
    stored = sum(tensor.nbytes for tensor in unit.weights.values())
    assert stored - spare_bits * 2048 * 768 // 8 <= 1.05 * canonical


@pytest.mark.parametrize(
    ("halves", "is_one_launch"),
    [
        (lambda both: both.chunk(2, dim=1), True),
        (lambda both: (both.mT.contiguous().mT[:, 0::2], both.mT.contiguous().mT[:, 1::2]), False),
        (lambda both: both.mT.contiguous().mT.unflatten(1, (-1, 2)).unbind(2), True),
        (lambda both: both.chunk(2, dim=1)[::-1], False),
    ],
)
def test_borrowed_gate_and_up_are_read_as_one_matrix_where_they_can_be(halves, is_one_launch):
    problem = Case.parse("dtype=fp32,experts=3,hidden=4,width=5").problem
    gate, up = halves(torch.arange(120.0).view(3, 10, 4))
    weights = MoEBorrowedWeights(w1=gate, w3=up, w2=torch.zeros(3, 4, 5))
    experts = borrowed_experts(problem, weights)
    assert (experts.gate is None) == is_one_launch
    if is_one_launch:
        assert experts.first.codes.data_ptr() == gate.data_ptr()
        assert torch.equal(experts.first.codes.reshape(3, 5, 2, 4), torch.stack((gate, up), dim=2))
