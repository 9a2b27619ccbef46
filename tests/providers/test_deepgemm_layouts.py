"""Our packing against DeepGEMM's own helpers."""

import pytest
import torch

from moe_backends.deepgemm.scales import quantize_rows_ue8m0
from moe_backends.shared.fp8_rows import quantize_rows
from tests.providers.installed import functions_of
from tests.providers.kernels import KERNELS, same_bits, stacked

pytestmark = pytest.mark.providers


@pytest.fixture(scope="module")
def deep_gemm():
    files = ("__init__.py", "utils/math.py", "mega/__init__.py")
    return functions_of("sgl-deep-gemm", *(f"deep_gemm/{file}" for file in files))


def n_major(words):
    return words.mT.contiguous().mT


def test_hopper_mega_weights(deep_gemm):
    unit, experts = KERNELS["deepgemm-mega-fp8"].load()
    theirs = deep_gemm.transform_weights_for_mega_moe_sm90(
        (
            stacked(experts, "w1.weight", "w3.weight"),
            stacked(experts, "w1.weight_scale_inv", "w3.weight_scale_inv"),
        ),
        (stacked(experts, "w2.weight"), stacked(experts, "w2.weight_scale_inv")),
    )
    for gemm, (weight, scale) in enumerate(theirs, 1):
        assert same_bits(unit.weights[f"weight{gemm}"], weight)
        assert same_bits(unit.weights[f"scale{gemm}"], scale)


def test_blackwell_mega_weights(deep_gemm):
    unit, experts = KERNELS["deepgemm-mega-mxfp4"].sized(1024, 512).load()

    def operand(*projections):
        exponents = stacked(experts, *(f"{p}.weight_scale" for p in projections))
        words = deep_gemm.pack_ue8m0_to_int((exponents.float() - 127).exp2())
        return stacked(experts, *(f"{p}.weight" for p in projections)), n_major(words)

    theirs = deep_gemm.transform_weights_for_mega_moe(operand("w1", "w3"), operand("w2"))
    for gemm, (weight, scale) in enumerate(theirs, 1):
        assert same_bits(unit.weights[f"weight{gemm}"], weight)
        assert same_bits(unit.weights[f"scale{gemm}"].mT, scale)
        assert unit.weights[f"scale{gemm}"].mT.stride() == scale.stride()


def test_blackwell_grouped_gemm_scales(deep_gemm):
    unit, experts = KERNELS["deepgemm-fp8-100"].sized(1024, 512).load()
    scales = stacked(experts, "w1.weight_scale_inv", "w3.weight_scale_inv")
    theirs = n_major(deep_gemm.pack_ue8m0_to_int(scales.repeat_interleave(128, dim=1)))
    assert same_bits(unit.weights["exponents1"].mT, theirs)
    assert unit.weights["exponents1"].mT.stride() == theirs.stride()


def test_rows_are_rounded_as_deepgemm_rounds_them(deep_gemm):
    x = torch.randn(7, 384, generator=torch.Generator().manual_seed(0))
    x *= torch.logspace(-3, 3, 7)[:, None]
    theirs = deep_gemm.per_token_cast_to_fp8(x, use_ue8m0=True)
    assert all(map(same_bits, quantize_rows_ue8m0(x), theirs))
    theirs = deep_gemm.per_token_cast_to_fp8(x, use_ue8m0=False)
    assert all(map(same_bits, quantize_rows(x, 128), theirs))
