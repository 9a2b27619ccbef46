"""Our packing against vLLM's own helpers."""

import runpy

import pytest
import torch

from moe_backends.marlin.gemm import weight_type_id
from moe_contracts import Int4Format, Mxfp4Format, Nvfp4Format
from moe_contracts.weight_owner import pack_expert
from tests.providers.installed import functions_of, installed_file
from tests.providers.kernels import KERNELS, same_bits, stacked

pytestmark = pytest.mark.providers

GEMMS = {1: ("w1", "w3"), 2: ("w2",)}


@pytest.fixture(scope="module")
def vllm():
    folder = "vllm/model_executor/layers/quantization/utils"
    files = ("quant_utils", "marlin_utils", "marlin_utils_fp4", "marlin_utils_test")
    return functions_of("vllm", *(f"{folder}/{file}.py" for file in files), GPTQ_MARLIN_TILE=16)


def gemms(name, suffix):
    """(the number of the GEMM, expert 1 as we store it, its canonical tensor as [K, N])"""
    unit, experts = KERNELS[name].sized(256, 384).load()
    stored = {key: tensor[1] for key, tensor in unit.weights.items()}
    for gemm, projections in GEMMS.items():
        keys = [key for p in projections if (key := f"{p}.{suffix}") in experts[1]]
        yield gemm, stored, stacked(experts, *keys)[1].T.contiguous()


@pytest.mark.parametrize(
    ("name", "suffix"),
    [("marlin-int4", "weight_codes"), ("marlin-nvfp4", "weight"), ("marlin-mxfp4", "weight")],
)
def test_codes(vllm, name, suffix):
    for gemm, stored, pairs in gemms(name, suffix):
        codes = torch.stack((pairs % 16, pairs // 16), dim=1).flatten(0, 1).int()
        theirs = vllm.marlin_weights(codes, *codes.shape, 4, vllm.get_weight_perm(4))
        assert same_bits(stored[f"weight{gemm}"], theirs)


@pytest.mark.parametrize(
    ("name", "groups"),
    [("marlin-int4", (2, 3)), ("marlin-int4-row", (2, 6)), ("marlin-int4-zeros", (8, 12))],
)
def test_int4_scales(vllm, name, groups):
    for gemm, stored, scales in gemms(name, "weight_scale"):
        size_k, count = {1: 256, 2: 384}[gemm], groups[gemm - 1]
        scales = scales.to(KERNELS[name].dtype).expand(count, -1)
        theirs = vllm.marlin_permute_scales(scales, size_k, scales.shape[1], size_k // count)
        assert same_bits(stored[f"scale{gemm}"], theirs)


def test_zero_points(vllm):
    for gemm, stored, zeros in gemms("marlin-int4-zeros", "weight_zero"):
        theirs = vllm.marlin_zero_points(zeros.int(), *zeros.shape, 4)
        assert same_bits(stored[f"zeros{gemm}"], theirs)


def test_mxfp4_scales(vllm):
    for gemm, stored, exponents in gemms("marlin-mxfp4", "weight_scale"):
        scales = exponents.view(torch.float8_e8m0fnu).bfloat16()
        permuted = vllm.marlin_permute_scales(scales, 32 * len(scales), scales.shape[1], 32)
        assert same_bits(stored[f"scale{gemm}"], vllm.mxfp4_marlin_process_scales(permuted))


@pytest.mark.parametrize("name", ["marlin-nvfp4", "marlin-nvfp4-fp16"])
@pytest.mark.parametrize("shrink", [1, 2**-7], ids=["full-range", "small"])
def test_nvfp4_scales(vllm, name, shrink):
    kernel = KERNELS[name].sized(256, 384)
    expert = kernel.expert()
    expert["w2.weight_scale"] = (expert["w2.weight_scale"].float() * shrink).to(torch.float8_e4m3fn)
    expert["w2.weight_scale"][0, :2] = torch.tensor([0, 2**-9])
    stored = pack_expert(kernel.build(), expert)

    permuted = vllm.marlin_permute_scales(expert["w2.weight_scale"].T.bfloat16(), 384, 256, 16)
    scales, factor = vllm.nvfp4_marlin_process_scales(permuted)
    global_scale = vllm.nvfp4_marlin_process_global_scale(expert["w2.weight_scale_2"], kernel.dtype)
    assert factor == 1 / shrink
    assert same_bits(stored["scale2"], scales)
    assert same_bits(stored["global2"], global_scale / factor)


def test_type_ids():
    types = runpy.run_path(installed_file("vllm", "vllm/scalar_type.py"))["scalar_types"]
    assert weight_type_id(Int4Format()) == types.uint4b8.id
    assert weight_type_id(Int4Format(has_zero_point=True)) == types.uint4.id
    assert weight_type_id(Nvfp4Format()) == weight_type_id(Mxfp4Format()) == types.float4_e2m1f.id
