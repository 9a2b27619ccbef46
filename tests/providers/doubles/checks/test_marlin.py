import runpy

import pytest
import torch

from tests.providers.doubles import ProviderError, marlin
from tests.providers.doubles.checks import oracle
from tests.providers.doubles.checks.oracle import EXPERTS, TOKENS, TOP_K
from tests.providers.installed import functions_of, installed_file

pytestmark = pytest.mark.providers

N, C, BLOCK = 192, 256, 8


@pytest.fixture(scope="module")
def real():
    names = ("quant_utils", "marlin_utils", "marlin_utils_test", "marlin_utils_fp4")
    paths = (f"vllm/model_executor/layers/quantization/utils/{name}.py" for name in names)
    return functions_of("vllm", *paths, GPTQ_MARLIN_TILE=16)


@pytest.fixture(scope="module")
def types():
    return runpy.run_path(installed_file("vllm", "vllm/scalar_type.py"))["scalar_types"]


def each(pack, tensor):
    """vLLM's helpers take one expert, with the inputs along the rows."""
    return torch.stack([pack(matrix.T.contiguous()) for matrix in tensor])


def pack_codes(real, codes, fault=None):
    order = torch.arange(1024) if fault == "tiles in row order" else real.get_weight_perm(4)
    return each(lambda q: real.marlin_weights(q, C, N, 4, order), codes)


def check(inputs, values, type_id, words, scales, fault, zeros=None, global_scale=None, locks=64):
    x, ids, weights = inputs
    capacity = ids.numel() + EXPERTS * (BLOCK - 1)
    sizes = (capacity, -(-capacity // BLOCK), 1)
    blocks = [torch.empty(size, dtype=torch.int32) for size in sizes]
    workspace = torch.zeros(locks, dtype=torch.int32)
    token, choice = torch.where(ids >= 0)
    products = (values[ids[token, choice]].double() @ x[token, :, None].double())[..., 0]
    with marlin.installed(90):
        torch.ops._moe_C.moe_align_block_size(ids, EXPERTS, BLOCK, *blocks, None)
        for weighted in (False, True):
            c = torch.ops._moe_C.moe_wna16_marlin_gemm(
                x, None, words, None, scales, global_scale, zeros, workspace, *blocks, weights,
                BLOCK, TOP_K, weighted, type_id, TOKENS, N, C, False, True, False, -1, -1, -1,
            ).view(TOKENS, TOP_K, N)  # fmt: skip
            expected = products * weights[token, choice, None] if weighted else products
            oracle.judge(c[token, choice], expected, oracle.BF16, fault)
            assert c[ids < 0].isnan().all()


def test_schemas_are_those_of_the_library():
    (library,) = installed_file("vllm", "vllm").glob("_moe_C_stable_libtorch*.so")
    text = library.read_bytes()
    for schema in (marlin.ALIGN_SCHEMA, marlin.GEMM_SCHEMA):
        start = text.index(schema.split()[0].encode())
        theirs = text[start : text.index(b"\0", start)].decode()
        assert torch._C.parse_schema(theirs) == torch._C.parse_schema(schema)


@pytest.mark.parametrize("group", [32, C])
@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("fault", [None, "tiles in row order", "the other scale order"])
def test_int4(real, types, group, zero_points, fault):
    inputs = oracle.batch(C, torch.float16)
    codes = torch.randint(16, (EXPERTS, N, C))
    scales = (2 ** (3 * torch.rand(EXPERTS, N, C // group) - 8)).half()
    zeros = torch.randint(16, scales.shape) if zero_points else torch.full(scales.shape, 8)
    values = (codes - zeros.repeat_interleave(group, -1)) * scales.repeat_interleave(group, -1)
    order = 32 + C - group if fault == "the other scale order" else group
    scales = each(lambda s: real.marlin_permute_scales(s, C, N, order), scales)
    zeros = each(lambda z: real.marlin_zero_points(z, C // group, N, 4), zeros)
    kind, zeros = (types.uint4, zeros) if zero_points else (types.uint4b8, None)
    check(inputs, values, kind.id, pack_codes(real, codes, fault), scales, fault, zeros)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("fault", [None, "scales left as E4M3", "global scale left unbiased"])
def test_nvfp4(real, types, dtype, fault):
    inputs, w = oracle.batch(C, dtype), oracle.fp4(N, C, 16)

    def pack_scales(scales):
        scales = real.marlin_permute_scales(scales, C, N, 16)
        if fault == "scales left as E4M3":
            return scales.to(torch.float8_e4m3fn)
        return real.nvfp4_marlin_process_scales(scales, 1.0, dtype)[0]

    scales = each(pack_scales, w.scales.view(torch.float8_e4m3fn).to(dtype))
    alpha = real.nvfp4_marlin_process_global_scale(w.alpha, dtype)
    if fault == "global scale left unbiased":
        alpha = w.alpha
    words = pack_codes(real, w.codes)
    check(inputs, w.values, types.float4_e2m1f.id, words, scales, fault, global_scale=alpha)


@pytest.mark.parametrize("fault", [None, "pairs of scales not swapped"])
def test_mxfp4(real, types, fault):
    inputs, w = oracle.batch(C), oracle.fp4(N, C, 32)
    scales = w.scales.view(torch.float8_e8m0fnu).bfloat16()
    scales = each(lambda s: real.marlin_permute_scales(s, C, N, 32), scales)
    if fault:
        scales = scales.to(torch.float8_e8m0fnu)
    else:
        scales = torch.stack([real.mxfp4_marlin_process_scales(s) for s in scales])
    check(inputs, w.values, types.float4_e2m1f.id, pack_codes(real, w.codes), scales, fault)


def test_a_short_workspace_is_refused(real, types):
    codes, scales = torch.full((EXPERTS, N, C), 8), torch.ones(EXPERTS, 1, N).bfloat16()
    with pytest.raises(ProviderError, match="locks"):
        check(
            oracle.batch(C), codes, types.uint4b8.id, pack_codes(real, codes), scales, None, locks=2
        )
