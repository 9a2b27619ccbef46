import functools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from tests.providers.doubles import ProviderError, flashinfer
from tests.providers.doubles.checks import oracle
from tests.providers.doubles.checks.oracle import EXPERTS, TOKENS, TOP_K
from tests.providers.installed import functions_of

pytestmark = pytest.mark.providers

H, INNER = 256, 384
FP8 = torch.float8_e4m3fn
SIZES = (EXPERTS, TOP_K, None, None, INNER, 0, EXPERTS, None)


@pytest.fixture(scope="module")
def real():
    from flashinfer.cute_dsl.utils import convert_sf_to_mma_layout
    from flashinfer.fused_moe import core, prepare
    from flashinfer.fused_moe.cute_dsl.blackwell_sm12x.moe_dispatch import swizzle_block_scale

    helpers = functions_of(
        "flashinfer-python",
        "flashinfer/fused_moe/cute_dsl/sm90_contiguous_gather_grouped_gemm_act_fusion.py",
        "flashinfer/moe_ep/backends/mega/kernel/sm100/nvfp4_nvfp4_bf16_cutedsl/weights.py",
    )

    def tiles(scales):
        return torch.stack([swizzle_block_scale(matrix) for matrix in scales]).view(FP8)

    def mma_view(tiled):
        return convert_sf_to_mma_layout(tiled, tiled.shape[1], 16 * tiled.shape[2], EXPERTS)

    return SimpleNamespace(
        tiles=tiles,
        mma_view=mma_view,
        bf16_weights=prepare.prepare_trtllm_bf16_weights,
        first_rows=functools.partial(core._maybe_get_cached_w3_w1_permute_indices, {}),
        second_rows=functools.partial(core.get_w2_permute_indices_with_cache, {}),
        runs_of_64=functools.partial(prepare._interleave_linear_and_gate, dim=1),
        runs_of_32=helpers.interleave_up_gate_sm90,
        runs_of_16=functools.partial(helpers._interleave_gate_up_16, intermediate_size=INNER),
    )


def call(sm, name, *args, **kwargs):
    with flashinfer.installed(sm):
        from flashinfer import fused_moe

        return getattr(fused_moe, name)(*args, **kwargs)


def fp4_pair(group, inner=INNER):
    return oracle.fp4(2 * inner, H, group), oracle.fp4(H, inner, group)


def tiled(real, scales, fault):
    return scales.view(FP8) if fault == "scales not tiled" else real.tiles(scales)


@pytest.mark.parametrize("fault", [None, "gate before up", "rows not shuffled"])
def test_trtllm_bf16(real, fault):
    (x, *routing), w1, w2 = oracle.batch(H), oracle.dense(2 * INNER, H), oracle.dense(H, INNER)
    expected = oracle.layer(x, *routing, w1, w2)
    packed = real.bf16_weights(
        oracle.swap_halves(w1) if fault == "gate before up" else w1,
        w2,
        num_local_experts=EXPERTS,
        hidden_size=H,
        intermediate_size=INNER,
    )
    if fault == "rows not shuffled":
        packed["gemm2_weights"] = w2.unflatten(-1, (-1, 64)).transpose(1, 2).contiguous()
    args = (tuple(routing), x, packed["gemm1_weights"], packed["gemm2_weights"], *SIZES)
    oracle.judge(call(100, "trtllm_bf16_routed_moe", *args), expected, oracle.BF16, fault)

    rows, weights, row_of = call(100, "trtllm_bf16_routed_moe", *args, do_finalize=False)
    row_of = row_of.view(TOKENS, TOP_K, 1)
    by_choice = torch.where(row_of >= 0, rows[row_of[..., 0]] * weights[..., None], 0)
    oracle.judge(by_choice.sum(1), expected, oracle.BF16, fault)


@pytest.mark.parametrize("fault", [None, "row scales not transposed"])
def test_trtllm_fp8(fault):
    _, *routing = oracle.batch(H)
    x, w1, w2 = (
        torch.randn(shape).to(FP8)
        for shape in ((TOKENS, H), (EXPERTS, 2 * INNER, H), (EXPERTS, H, INNER))
    )
    sx = 2 ** (3 * torch.rand(TOKENS, H // 128) - 2)
    s1, s2 = (torch.rand(w[:, ::128, ::128].shape) / 8 for w in (w1, w2))
    values = (w.float() * torch.kron(s, torch.ones(1, 128, 128)) for w, s in ((w1, s1), (w2, s2)))
    expected = oracle.layer(x.float() * sx.repeat_interleave(128, 1), *routing, *values)
    sx = sx.view(-1, TOKENS) if fault else sx.T.contiguous()
    args = (tuple(routing), None, x, sx, w1, s1, w2, s2, *SIZES)
    out = call(100, "trtllm_fp8_block_scale_routed_moe", *args)
    oracle.judge(out, expected, oracle.E4M3, fault)


def shuffled_fp4(real, w, rows, fault):
    return w.packed[:, rows(w.packed[0], 128)], tiled(
        real, w.scales[:, rows(w.scales[0], 128, num_elts_per_sf=16)], fault
    )


@pytest.mark.parametrize("fault", [None, "scales not tiled", "biases not shuffled"])
def test_trtllm_mxfp4(real, fault):
    (x, *routing), (w1, w2) = oracle.batch(H), fp4_pair(32)
    b1, b2 = (0.3 * torch.randn(EXPERTS, size) for size in (2 * INNER, H))
    expected = oracle.layer(x, *routing, w1.values, w2.values, oracle.clamped, (b1, b2))
    if fault != "biases not shuffled":
        b1 = b1[:, real.first_rows(b1[0, :, None], 128)]
        b2 = b2[:, real.second_rows(b2[0, :, None], 128)]
    (out,) = call(
        100, "trtllm_fp4_block_scale_routed_moe", tuple(routing), None, x, None,
        *shuffled_fp4(real, w1, real.first_rows, fault), b1, *oracle.clamp_parameters(),
        *shuffled_fp4(real, w2, real.second_rows, fault), b2, None, None, None, *SIZES,
    )  # fmt: skip
    oracle.judge(out, expected, oracle.BF16, fault)


@pytest.mark.parametrize("fault", [None, "scales not tiled"])
def test_trtllm_nvfp4(real, fault):
    (x, *routing), (w1, w2) = oracle.batch(H), fp4_pair(16)
    with flashinfer.installed(100):
        from flashinfer import SfLayout, nvfp4_quantize

        codes, scales, token_scales = nvfp4_quantize(
            x, 1 / (448 * 6), sfLayout=SfLayout.layout_linear, per_token_activation=True
        )
    (out,) = call(
        100, "trtllm_fp4_block_scale_routed_moe", tuple(routing), None, codes, scales.view(FP8),
        *shuffled_fp4(real, w1, real.first_rows, fault), None, None, None, None,
        *shuffled_fp4(real, w2, real.second_rows, fault), None, w1.alpha, w1.alpha, w2.alpha,
        *SIZES, per_token_scale=token_scales,
    )  # fmt: skip
    oracle.judge(out, oracle.layer(x, *routing, w1.values, w2.values), oracle.NVFP4, fault)


def gelu_gated(both):
    gate, up = both.chunk(2)
    return F.gelu(gate, approximate="tanh") * up


@pytest.mark.parametrize(("kind", "activation"), [(3, oracle.gate_then_up), (8, gelu_gated)])
@pytest.mark.parametrize("fault", [None, "runs of 64"])
def test_cute_bf16(real, kind, activation, fault):
    inputs, w1, w2 = oracle.batch(H), oracle.dense(2 * INNER, H), oracle.dense(H, INNER)
    packed = real.runs_of_64(oracle.swap_halves(w1)) if fault else real.runs_of_32(w1)
    args = (*inputs, packed, w2, EXPERTS, TOP_K)
    out = call(90, "cute_dsl_fused_moe_bf16", *args, activation_type=kind)
    oracle.judge(out, oracle.layer(*inputs, w1, w2, activation), oracle.BF16, fault)


@pytest.mark.parametrize("fault", [None, "scales not tiled", "view made contiguous"])
def test_cute_w4a16(real, fault):
    (x, *routing), (w1, w2) = oracle.batch(H), fp4_pair(16)
    s1, s2 = (real.mma_view(tiled(real, s, fault)) for s in (real.runs_of_64(w1.scales), w2.scales))
    s2 = s2.contiguous() if fault == "view made contiguous" else s2
    out = call(
        100, "cute_dsl_fused_moe", x, None, *routing, real.runs_of_64(w1.packed), s1, w1.alpha,
        None, w2.packed, s2, w2.alpha, EXPERTS, TOP_K, quant_mode="w4a16",
    )  # fmt: skip
    oracle.judge(out, oracle.layer(x, *routing, w1.values, w2.values), oracle.BF16, fault)


def b12x_call(real, inputs, w1, w2, fault=None):
    x, *routing = inputs
    x_scale, inner_scale = (1 + torch.rand(2, EXPERTS)) / 256
    s1, s2 = (real.mma_view(tiled(real, w.scales, fault)) for w in (w1, w2))
    return lambda b12x: b12x(
        x, w1.packed, s1, w2.packed, s2, *routing, EXPERTS, TOP_K, w1_alpha=w1.alpha,
        w2_alpha=w2.alpha * (1 if fault == "input scale left out of alpha" else inner_scale),
        input_global_scale=x_scale, fc2_input_scale=inner_scale, quant_mode="nvfp4",
    )  # fmt: skip


@pytest.mark.parametrize("fault", [None, "scales not tiled", "input scale left out of alpha"])
def test_b12x(real, fault):
    inputs, (w1, w2) = oracle.batch(H), fp4_pair(16)
    out = b12x_call(real, inputs, w1, w2, fault)(functools.partial(call, 120, "b12x_fused_moe"))
    oracle.judge(out, oracle.layer(*inputs, w1.values, w2.values), oracle.NVFP4, fault)


def test_b12x_would_miss_an_update_of_narrow_experts(real):
    inputs, (w1, w2) = oracle.batch(H), fp4_pair(16, inner=128)
    run = b12x_call(real, inputs, w1, w2)
    with flashinfer.installed(120):
        from flashinfer.fused_moe import b12x_fused_moe

        run(b12x_fused_moe)
        w2.packed[0] = w2.packed[1]
        with pytest.raises(ProviderError, match="caches a copy"):
            run(b12x_fused_moe)


@pytest.mark.parametrize("fault", [None, "scales not tiled"])
def test_cutlass_nvfp4(real, fault):
    inputs, pair = oracle.batch(H), fp4_pair(16)
    scales = []
    for w in pair:
        multiplier = 128 * (1 + torch.rand(EXPERTS))
        scales += [multiplier, tiled(real, w.scales, fault).view(torch.int32), w.alpha / multiplier]
    words = (w.packed.view(torch.int64) for w in pair)
    out, *_ = call(120, "cutlass_fused_moe", *inputs, *words, torch.bfloat16, scales)
    oracle.judge(out, oracle.layer(*inputs, *(w.values for w in pair)), oracle.NVFP4, fault)


@pytest.mark.parametrize("fault", [None, "scales not tiled", "up before gate"])
def test_mega(real, fault):
    inputs, (w1, w2) = oracle.batch(H), fp4_pair(16)
    first = (w1.packed, w1.scales)
    first = map(oracle.swap_halves, first) if fault == "up before gate" else first
    weights = [
        (codes.mT, tiled(real, scales, fault).flatten(1))
        for codes, scales in (map(real.runs_of_16, first), (w2.packed, w2.scales))
    ]
    with flashinfer.installed(100):
        from flashinfer import moe_ep

        kernel = moe_ep.Sm100_Bf16_Nvfp4_Bf16_Cutedsl_MegaMoeConfig(INNER, TOP_K)
        layer = moe_ep.MoEEpMegaLayer(
            moe_ep.BootstrapConfig(1, 0, process_group=oracle.ONE_RANK),
            moe_ep.FleetParams(EXPERTS, TOKENS, H),
            None,
            moe_ep.MegaConfig(kernel, transformed_weights=weights),
        )
        out = layer(moe_ep.MoEEpTensors(*inputs, fc1_alpha=w1.alpha, fc2_alpha=w2.alpha))
    expected = oracle.layer(*inputs, w1.values, w2.values, oracle.gate_then_up)
    oracle.judge(out, expected, oracle.BF16, fault)
