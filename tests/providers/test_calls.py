"""The calls that the units make to the doubles, bound to the installed providers' signatures."""

import inspect
import pkgutil
import re
import sys
from importlib import import_module, metadata

import pytest
import torch
from packaging.specifiers import SpecifierSet

from moe_backends.marlin.gemm import load_ops
from tests.providers.installed import functions_of, installed_file
from tests.providers.kernels import KERNELS, double_for, run

pytestmark = [pytest.mark.providers, pytest.mark.usefixtures("one_rank_group")]


def calls_of(provider):
    """Every call to `provider`, by each of its kernels, for few tokens and for many."""
    made = []
    for name, kernel in KERNELS.items():
        if name.startswith(provider):
            with double_for(name).installed(sm=kernel.sm) as calls:
                unit, _ = kernel.load()
                run(unit, 3)
                run(unit, 130)
            made += calls
    return made


def last_names(calls):
    return {call.name.rpartition(".")[2] for call in calls}


@pytest.mark.parametrize("name", ["deepgemm-bf16-90", "flashinfer-b12x", "marlin-int4"])
def test_the_installed_version_is_in_the_declared_range(name):
    (provider,) = KERNELS[name].resolve().unit_class.providers
    assert metadata.version(provider.distributions[0]) in SpecifierSet(provider.versions)


def test_deepgemm():
    # The package's own definitions come last: they replace those that it imports.
    files = ("utils/layout.py", "mega/__init__.py", "__init__.py")
    theirs = functions_of("sgl-deep-gemm", *(f"deep_gemm/{file}" for file in files))
    calls = calls_of("deepgemm")
    for call in calls:
        function = getattr(theirs, call.name.removeprefix("deep_gemm."))
        inspect.signature(function).bind(*call.args, **call.kwargs)
    assert last_names(calls) >= {
        "m_grouped_bf16_gemm_nt_contiguous",
        "m_grouped_bf16_gemm_nt_masked",
        "m_grouped_fp8_fp4_gemm_nt_contiguous",
        "m_grouped_fp8_fp4_gemm_nt_masked",
        "get_symm_buffer_for_sm90_mega_moe",
        "mega_moe_pre_dispatch_sm90",
        "fp8_mega_moe",
        "get_symm_buffer_for_mega_moe",
        "mega_moe_pre_dispatch",
        "fp8_fp4_mega_moe",
    }


def test_marlin():
    """The library needs a CUDA driver, so its schemas are read out of it and given to torch."""
    binary = installed_file("vllm", "vllm/_moe_C_stable_libtorch.abi3.so").read_bytes()
    calls = calls_of("marlin")
    assert last_names(calls) == {"moe_align_block_size", "moe_wna16_marlin_gemm"}
    schemas = {
        name: re.search(rf"{name}\(Tensor[^\0]*".encode(), binary)[0].decode()
        for name in last_names(calls)
    }
    for call in calls:
        schema = torch._C.parse_schema(schemas[call.name.rpartition(".")[2]])
        assert torch._C._check_schema_allow_fake_script_object(schema, *call.args, **call.kwargs)


def test_marlin_loads_the_library_without_importing_its_package(monkeypatch):
    loaded = []
    monkeypatch.setattr(torch.ops, "load_library", loaded.append)
    load_ops.__wrapped__()
    assert loaded == [installed_file("vllm", "vllm/_moe_C_stable_libtorch.abi3.so")]
    assert "vllm" not in sys.modules


def test_flashinfer():
    calls = calls_of("flashinfer")
    for call in calls:
        function = pkgutil.resolve_name(call.name)
        inspect.signature(function).bind(*call.args, **call.kwargs)
    assert last_names(calls) >= {
        "trtllm_bf16_routed_moe",
        "trtllm_fp8_block_scale_routed_moe",
        "trtllm_fp4_block_scale_routed_moe",
        "nvfp4_quantize",
        "cute_dsl_fused_moe_bf16",
        "cute_dsl_fused_moe",
        "b12x_fused_moe",
        "cutlass_fused_moe",
        "autotune",
        "warmup",
        "get_tuned_knobs",
        "destroy",
    }


def test_flashinfer_builds_its_own_mega_layer_from_our_arguments(monkeypatch):
    """All of the real constructor runs, with its checks, but for the start of CUDA and NVSHMEM."""
    mega_layer = import_module("flashinfer.moe_ep.modes.mega_layer")
    for name in ("ensure_moe_ep_cuda_device", "bootstrap_moe_ep_runtime"):
        monkeypatch.setattr(mega_layer, name, lambda *args: None)
    seen = []

    def forward(layer, t):
        seen.append((layer, t))
        return t.hidden_states

    monkeypatch.setattr(mega_layer.MoEEpMegaLayer, "forward", forward)
    monkeypatch.setattr(mega_layer.MoEEpMegaLayer, "warmup", lambda layer: None)
    monkeypatch.setattr(mega_layer.MoEEpMegaLayer, "get_tuned_knobs", lambda layer: {})
    unit, _ = KERNELS["flashinfer-mega"].sized(512, 256).load()
    run(unit, 3)
    ((layer, tensors),) = seen
    assert tensors.num_tokens == 3
    # A copy would miss a reload or a move of experts.
    assert layer._transformed[0][0].data_ptr() == unit.weights["weight1"].data_ptr()
    assert layer._transformed[1][1].data_ptr() == unit.weights["scale2"].data_ptr()
