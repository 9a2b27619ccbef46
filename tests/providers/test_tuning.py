"""The units run their providers' autotuners, and tell them how many rows are not here."""

import sys
from dataclasses import replace

import pytest
import torch

from tests.providers.kernels import KERNELS, calls_to, double_for, run

pytestmark = [pytest.mark.providers, pytest.mark.usefixtures("one_rank_group")]

TUNED = [name for name in KERNELS if name.startswith(("flashinfer", "trtllm"))]


def small(name, **changes):
    return replace(KERNELS[name].sized(256, 256), **changes)


def fallbacks(name):
    return sys.modules["tensorrt_llm" if name.startswith("trtllm") else "flashinfer"].fallbacks


@pytest.mark.parametrize("name", TUNED)
def test_one_tuning_covers_every_token_count_and_leaves_the_generator(name):
    unit, _ = small(name).load()
    state = torch.get_rng_state()
    with double_for(name).installed(sm=KERNELS[name].sm) as calls:
        for tokens in (3, 70, 256, 1):
            run(unit, tokens)
        assert fallbacks(name) == []
    assert len(calls_to(calls, "autotune")) == 1
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", [name for name in TUNED if "mega" not in name])
def test_a_narrower_top_k_is_tuned_too(name):
    unit, _ = small(name).load()
    with double_for(name).installed(sm=KERNELS[name].sm):
        run(unit, 70)
        run(unit, 70, ids=[1])
        assert fallbacks(name) == []


@pytest.mark.parametrize("name", ["flashinfer-gen-bf16", "flashinfer-cutedsl-bf16", "trtllm-fp16"])
def test_tuning_waits_until_the_capture_is_over(name, monkeypatch):
    unit, _ = small(name).load()
    with double_for(name).installed(sm=KERNELS[name].sm):
        with monkeypatch.context() as capture:
            capture.setattr(torch.cuda, "is_initialized", lambda: True)
            capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            run(unit, 3)
        run(unit, 5)
        assert [tokens for _, tokens, _ in fallbacks(name)] == [3]


def test_flashinfer_mega_layers_share_one_tuning_and_free_its_buffers():
    with double_for("flashinfer").installed(sm=100) as calls:
        for _ in range(2):
            run(small("flashinfer-mega").load()[0], 3)
        assert fallbacks("flashinfer") == []
    ((tuner,),) = (call.args for call in calls_to(calls, "warmup"))
    assert [call.args for call in calls_to(calls, "destroy")] == [(tuner,)]


def calls_on_one_rank_of_eight(name, tokens, *, use_dp=False):
    """Four slots of 32, and two choices for each token, spread evenly over the 32."""
    unit, _ = small(name, num_experts=4, ep_size=8, use_dp=use_dp).load()
    ids = torch.arange(2 * tokens).view(tokens, 2) % 32
    with double_for(name).installed(sm=KERNELS[name].sm) as calls:
        run(unit, tokens, ids.masked_fill(ids >= 4, -1))
    return calls


@pytest.mark.parametrize("name", ["deepgemm-bf16-90", "deepgemm-fp8-90", "deepgemm-fp8-100"])
def test_deepgemm_is_given_only_the_rows_that_are_here(name):
    first, second = calls_to(calls_on_one_rank_of_eight(name, 256), "gemm_nt_contiguous")
    for call in (first, second):
        assert call.args[3].tolist() == [16, 128 + 16, 256 + 16, 384 + 16]
        assert call.kwargs == {"use_psum_layout": True, "expected_m_for_psum_layout": 16}
    first, second = calls_to(calls_on_one_rank_of_eight(name, 128), "gemm_nt_masked")
    for call in (first, second):
        assert (call.args[3].tolist(), call.args[4]) == ([8] * 4, 8)


@pytest.mark.parametrize(
    ("tokens", "use_dp", "block"),
    # A slot gets tokens / 16 rows, or tokens / 4 if each row was sent for an expert that is here.
    [(96, False, 8), (192, False, 16), (96, True, 32), (256, True, 64)],
)
def test_marlin_fits_its_block_to_the_rows_that_are_here(tokens, use_dp, block):
    calls = calls_on_one_rank_of_eight("marlin-int4", tokens, use_dp=use_dp)
    (call,) = calls_to(calls, "moe_align_block_size")
    assert call.args[2] == block


@pytest.mark.parametrize(
    "name", ["flashinfer-gen-bf16", "flashinfer-cutedsl-bf16", "flashinfer-cutedsl-nvfp4"]
)
def test_the_tuner_draws_from_the_experts_of_all_ranks(name):
    calls = calls_to(calls_on_one_rank_of_eight(name, 64), "_moe")
    assert {call.kwargs["num_experts"] for call in calls} == {32}


def test_flashinfer_cutlass_knows_that_other_ranks_have_experts():
    calls = calls_to(calls_on_one_rank_of_eight("flashinfer-b12x", 64), "cutlass_fused_moe")
    assert {call.kwargs["ep_size"] for call in calls} == {8}


@pytest.mark.parametrize("name", ["trtllm-fp16", "trtllm-fp8"])
def test_trtllm_knows_that_other_ranks_have_experts(name):
    calls = calls_to(calls_on_one_rank_of_eight(name, 64), "fused_moe")
    assert {call.args[16:18] for call in calls} == {(8, 0)}  # ep_size and ep_rank
