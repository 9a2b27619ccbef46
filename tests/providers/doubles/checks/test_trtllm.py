import importlib.util

import pytest
import torch

from tests.providers.doubles import ProviderError, trtllm
from tests.providers.doubles.checks import oracle
from tests.providers.doubles.checks.oracle import EXPERTS

pytestmark = pytest.mark.providers

H, INNER = 64, 48


def fused_moe(inputs, w1, w2, biases=(None, None), scales=(), **options):
    with trtllm.installed(90):
        (out,) = torch.ops.trtllm.fused_moe(
            *inputs, w1, biases[0], w2, biases[1], torch.bfloat16, list(scales), **options
        )
    return out


@pytest.mark.parametrize("fault", [None, "gate before up", "bias halves swapped"])
def test_bf16_with_biases_and_clamp(fault):
    inputs, w1, w2 = oracle.batch(H), oracle.dense(2 * INNER, H), oracle.dense(H, INNER)
    b1, b2 = (0.3 * torch.randn(EXPERTS, size).bfloat16() for size in (2 * INNER, H))
    expected = oracle.layer(*inputs, w1, w2, oracle.clamped, (b1, b2))
    w1 = oracle.swap_halves(w1) if fault == "gate before up" else w1
    b1 = oracle.swap_halves(b1) if fault == "bias halves swapped" else b1
    alpha, beta, limit = oracle.clamp_parameters()
    out = fused_moe(
        inputs, w1, w2, (b1, b2), swiglu_alpha=alpha, swiglu_beta=beta, swiglu_limit=limit
    )
    oracle.judge(out, expected, oracle.BF16, fault)


@pytest.mark.parametrize("fault", [None, "activation scale not inverted"])
def test_per_tensor_fp8(fault):
    x, ids, weights = oracle.batch(H)
    x_scale, inner_scale = torch.tensor(0.02), torch.tensor(0.05)
    s1, s2 = (1 + torch.rand(2, EXPERTS)) / 256
    x, w1, w2 = (
        (values / scale).to(torch.float8_e4m3fn)
        for values, scale in (
            (x, x_scale),
            (oracle.dense(2 * INNER, H), s1[:, None, None]),
            (oracle.dense(H, INNER), s2[:, None, None]),
        )
    )
    scales = (s1 * x_scale, inner_scale if fault else 1 / inner_scale, s2 * inner_scale, x_scale)
    values = (w.float() * s[:, None, None] for w, s in ((w1, s1), (w2, s2)))
    expected = oracle.layer(x.float() * x_scale, ids, weights, *values)
    oracle.judge(fused_moe((x, ids, weights), w1, w2, scales=scales), expected, oracle.E4M3, fault)


def test_what_the_op_cannot_take_is_refused():
    (x, ids, weights), w1, w2 = oracle.batch(H), oracle.dense(2 * INNER, H), oracle.dense(H, INNER)
    with pytest.raises(ProviderError, match="int32"):
        fused_moe((x, ids.long(), weights), w1, w2)
    with pytest.raises(ProviderError, match="contiguous"):
        fused_moe((x, ids, weights), w1, w2.mT.contiguous().mT)
    with pytest.raises(ProviderError, match="twice"):
        fused_moe((x, torch.zeros_like(ids), weights), w1, w2)
    with pytest.raises(NotImplementedError, match="parallelism"):
        fused_moe((x, ids, weights), w1, w2, ep_size=2, ep_rank=1)


def test_the_double_leaves_nothing_behind():
    with trtllm.installed(90):
        assert importlib.util.find_spec("tensorrt_llm")
    assert importlib.util.find_spec("tensorrt_llm") is None
    assert not hasattr(torch.ops.trtllm, "fused_moe")
