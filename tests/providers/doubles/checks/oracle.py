"""A small routed problem and its float64 answer. It uses nothing from the doubles."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F

EXPERTS, TOP_K, TOKENS = 4, 2, 7

# Limits on a row's relative error. One rounding costs about 0.2% in bf16, 3% in E4M3 and 10% in
# NVFP4, and a layer has up to five such errors, which add in quadrature.
BF16, E4M3, NVFP4 = 0.01, 0.1, 0.25

ONE_RANK = SimpleNamespace(size=lambda: 1, rank=lambda: 0, barrier=lambda: None)


def batch(hidden, dtype=torch.bfloat16):
    """Rows, ids and weights. The first token has one choice, and the last has none."""
    torch.manual_seed(0)
    ids = torch.rand(TOKENS, EXPERTS).argsort()[:, :TOP_K].int()
    ids[0, 1] = ids[-1] = -1
    return torch.randn(TOKENS, hidden).to(dtype), ids, torch.rand(TOKENS, TOP_K) + 0.25


def dense(outputs, inputs):
    """Weights whose 128 x 128 blocks differ in size, so that a misplaced scale shows."""
    sizes = 2 ** (3 * torch.rand(EXPERTS, -(-outputs // 128), -(-inputs // 128)) - 2)
    sizes = sizes.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :outputs, :inputs]
    return (torch.randn(EXPERTS, outputs, inputs) * sizes / inputs**0.5).bfloat16()


def e2m1(codes):
    exponent, mantissa = codes >> 1 & 3, (codes & 1) / 2
    size = torch.where(exponent > 0, (1 + mantissa) * 2.0 ** (exponent - 1), mantissa)
    return torch.where(codes > 7, -size, size)


def fp4(outputs, inputs, group):
    """Random NVFP4 (groups of 16) or MXFP4 (32) weights in row-major order, and their values."""
    codes = torch.randint(16, (EXPERTS, outputs, inputs))
    shape = (EXPERTS, outputs, inputs // group)
    if group == 16:
        scales = (2 ** (4 * torch.rand(shape) + 4)).to(torch.float8_e4m3fn)
        alpha = (1 + torch.rand(EXPERTS)) / (512 * inputs**0.5)
    else:
        scales = (2.0 ** torch.randint(-9, -5, shape)).to(torch.float8_e8m0fnu)
        alpha = torch.ones(EXPERTS)
    return SimpleNamespace(
        codes=codes,
        packed=(codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8),
        scales=scales.view(torch.uint8),
        alpha=alpha,
        values=e2m1(codes) * scales.float().repeat_interleave(group, -1) * alpha[:, None, None],
    )


def swap_halves(tensor):
    return tensor.roll(tensor.shape[1] // 2, 1)


def up_then_gate(both):
    up, gate = both.chunk(2)
    return F.silu(gate) * up


def gate_then_up(both):
    gate, up = both.chunk(2)
    return F.silu(gate) * up


def clamped(both):
    """Up then gate, with alpha 1.702, beta 1 and a limit of 0.5."""
    up, gate = both.chunk(2)
    gate = gate.clamp(max=0.5)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-0.5, 0.5) + 1)


def clamp_parameters():
    return [torch.full((EXPERTS,), value) for value in (1.702, 1.0, 0.5)]


def layer(x, ids, weights, w1, w2, activation=up_then_gate, biases=None):
    out = torch.zeros(x.shape, dtype=torch.float64)
    for token, choice in (ids >= 0).nonzero().tolist():
        expert = ids[token, choice]
        b1, b2 = (bias[expert] for bias in biases) if biases else (0, 0)
        inner = activation(w1[expert].double() @ x[token].double() + b1)
        out[token] += weights[token, choice] * (w2[expert].double() @ inner + b2)
    return out


def judge(actual, expected, limit, fault=None):
    """Without a fault every row is within the limit. With one, some row is far outside it."""
    errors = (actual.double() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-30)
    if fault is None:
        assert errors.max() < limit
    else:
        assert not errors.max() < 2 * limit, f"the double did not notice: {fault}"
