import pytest
import torch

from tests.providers.doubles import ProviderError, deep_gemm
from tests.providers.doubles.checks import oracle
from tests.providers.doubles.checks.oracle import EXPERTS, TOKENS, TOP_K
from tests.providers.installed import functions_of

pytestmark = pytest.mark.providers


@pytest.fixture(scope="module")
def real():
    paths = ("utils/math.py", "mega/__init__.py", "__init__.py")
    return functions_of("sgl-deep-gemm", *(f"deep_gemm/{path}" for path in paths))


def block_fp8(real, weights, ue8m0=False):
    pairs = [real.per_block_cast_to_fp8(weight, ue8m0) for weight in weights]
    codes, scales = (torch.stack(column) for column in zip(*pairs, strict=True))
    return codes, scales, codes.float() * torch.kron(scales, torch.ones(1, 128, 128))


def mn_major(words):
    _, rows, columns = words.shape
    return words.new_empty_strided(words.shape, (rows * columns, 1, rows)).copy_(words)


@pytest.mark.parametrize("sm", [90, 100])
@pytest.mark.parametrize("fault", [None, "scales transposed", "group starts inside a tile"])
def test_contiguous_fp8(real, sm, fault):
    torch.manual_seed(0)
    x = torch.randn(256, 512)
    b, b_scales, values = block_fp8(real, oracle.dense(512, 512), ue8m0=sm == 100)
    if fault == "scales transposed":
        b_scales = b_scales.mT.contiguous()
    if sm == 100:
        b_scales = mn_major(real.pack_ue8m0_to_int(b_scales.repeat_interleave(128, 1)))
    layout = torch.full((256,), -1, dtype=torch.int32)
    start = 100 if fault == "group starts inside a tile" else 128
    layout[:70], layout[start : start + 9] = 3, 1
    d = torch.zeros(256, 512, dtype=torch.bfloat16)
    with deep_gemm.installed(sm):
        from deep_gemm import m_grouped_fp8_fp4_gemm_nt_contiguous as gemm

        gemm(real.per_token_cast_to_fp8(x, sm == 100), (b, b_scales), d, layout)
    (rows,) = torch.where(layout >= 0)
    expected = torch.stack([values[layout[row]] @ x[row] for row in rows])
    oracle.judge(d[rows], expected, oracle.E4M3, fault)
    assert d[layout < 0].isnan().all()


def test_masked_rows_hold_nothing():
    torch.manual_seed(0)
    a, b = torch.randn(EXPERTS, 128, 64).bfloat16(), oracle.dense(32, 64)
    counts = torch.tensor([0, 4, 1, 2], dtype=torch.int32)
    d = torch.zeros(EXPERTS, 128, 32, dtype=torch.bfloat16)
    with deep_gemm.installed(90):
        from deep_gemm import m_grouped_bf16_gemm_nt_masked as gemm

        gemm(a, b, d, counts, 2)
    used = torch.arange(128) < counts[:, None]
    oracle.judge(d[used], (a.double() @ b.double().mT)[used], oracle.BF16)
    assert d[~used].isnan().all()


def test_sm100_refuses_scales_that_it_cannot_read(real):
    b, scales, _ = block_fp8(real, oracle.dense(128, 1024), ue8m0=True)
    words = real.pack_ue8m0_to_int(scales.repeat_interleave(128, 1))
    x = torch.ones(128, 1024)
    rest = (torch.empty(128, 128, dtype=torch.bfloat16), torch.zeros(128, dtype=torch.int32))
    with deep_gemm.installed(100):
        from deep_gemm import m_grouped_fp8_fp4_gemm_nt_contiguous as gemm

        with pytest.raises(ProviderError, match="MN-major"):
            gemm(real.per_token_cast_to_fp8(x, True), (b, words), *rest)
        with pytest.raises(ProviderError, match="powers of two"):
            gemm(real.per_token_cast_to_fp8(x, False), (b, mn_major(words)), *rest)


def run_mega(make_buffer, stage, kernel, x, ids, weights, l1, l2):
    buffer = make_buffer(oracle.ONE_RANK, EXPERTS, TOKENS, TOP_K, 512, 512)
    stage(x, ids, weights, buffer.x, buffer.x_sf, buffer.topk_idx, buffer.topk_weights, TOKENS)
    y = torch.empty_like(x)
    kernel(y, l1, l2, buffer)
    return y


@pytest.mark.parametrize("fault", [None, "not interleaved", "scales interleaved"])
def test_sm90_mega(real, fault):
    inputs = oracle.batch(512)
    *l1, w1 = block_fp8(real, oracle.dense(1024, 512))
    *l2, w2 = block_fp8(real, oracle.dense(512, 512))
    if fault != "not interleaved":
        l1, l2 = real.transform_weights_for_mega_moe_sm90(l1, l2)
    if fault == "scales interleaved":
        l1 = (l1[0], real._interleave_weights(l1[1], gran=1))
    with deep_gemm.installed(90):
        import deep_gemm as double

        calls = (double.get_symm_buffer_for_sm90_mega_moe, double.mega_moe_pre_dispatch_sm90)
        y = run_mega(*calls, double.fp8_mega_moe, *inputs, l1, l2)
    oracle.judge(y, oracle.layer(*inputs, w1, w2, oracle.gate_then_up), oracle.E4M3, fault)


@pytest.mark.parametrize("fault", [None, "scales not transposed", "runs of 16"])
def test_sm100_mega(real, fault):
    inputs = oracle.batch(512)
    w1, w2 = oracle.fp4(1024, 512, 32), oracle.fp4(512, 512, 32)
    plain = [(w.packed.view(torch.int8), mn_major(w.scales.view(torch.int32))) for w in (w1, w2)]
    l1, l2 = real.transform_weights_for_mega_moe(*plain)
    if fault == "scales not transposed":
        l2 = plain[1]
    if fault == "runs of 16":
        l1 = (real._interleave_weights(plain[0][0], gran=16), l1[1])
    with deep_gemm.installed(100):
        import deep_gemm as double

        calls = (double.get_symm_buffer_for_mega_moe, double.mega_moe_pre_dispatch)
        y = run_mega(*calls, double.fp8_fp4_mega_moe, *inputs, l1, l2)
    expected = oracle.layer(*inputs, w1.values, w2.values, oracle.gate_then_up)
    oracle.judge(y, expected, oracle.E4M3, fault)
