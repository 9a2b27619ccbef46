"""Which provider units accept real models, in each format and on each architecture."""

from dataclasses import replace

import pytest
import torch
from packaging.specifiers import SpecifierSet

from moe_contracts import (
    Fp8BlockFormat,
    Fp8TensorFormat,
    Int4Format,
    MoEDeployment,
    MoEEnvironment,
    MoEProblem,
    MoERejectReason,
    Mxfp4Format,
    Nvfp4Format,
    SimpleActivation,
    SwigluActivation,
    UnquantizedFormat,
)
from moe_core.resolution import resolve
from moe_core.resolution.resolve import find_units
from tests.providers.extras import requirement_of
from tests.providers.kernels import GPT_OSS, KERNELS

SMS = (80, 89, 90, 100, 120)
UNITS = {
    "deepgemm": "DeepGemmFusedMoE",
    "gen": "TRTLLMGenFusedMoE",
    "cute": "CuteDslFusedMoE",
    "b12x": "CuteDslB12xFusedMoE",
    "marlin": "MarlinFusedMoE",
    "mega-dg": "MegaMoEDeepGemm",
    "mega-cute": "MegaMoECuteDsl",
    "trtllm": "TrtllmCutlassFusedMoE",
}
# name: (the kind of expert, E, K, H, I)
MODELS = {
    "Mixtral-8x7B": ("swiglu", 8, 2, 4096, 14336),
    "Qwen3-30B-A3B": ("swiglu", 128, 8, 2048, 768),
    "Qwen3-Next-80B": ("swiglu", 512, 10, 2048, 512),
    "DeepSeek-V2-Lite": ("swiglu", 64, 6, 2048, 1408),
    "DeepSeek-V3": ("swiglu", 256, 8, 7168, 2048),
    "Granite-3.1-1B": ("swiglu", 32, 8, 1024, 512),
    "gpt-oss-120b": ("gpt-oss", 128, 4, 2880, 2880),
    "Nemotron-3-Nano": ("relu2", 128, 6, 2688, 1856),
}
ACTIVATIONS = {"swiglu": SwigluActivation(), "gpt-oss": GPT_OSS, "relu2": SimpleActivation("relu2")}
FORMATS = {
    "bf16": (UnquantizedFormat(), None),
    "fp8-tensor": (Fp8TensorFormat(), "fp8"),
    "fp8-block": (Fp8BlockFormat(), "fp8"),
    "w4a16-int4": (Int4Format(group_size=32), None),
    "w4a16-nvfp4": (Nvfp4Format(), None),
    "w4a4-nvfp4": (Nvfp4Format(), "nvfp4"),
    "w4a16-mxfp4": (Mxfp4Format(), None),
    "w4a8-mxfp4": (Mxfp4Format(), "mxfp8"),
}
# The units that accept, in one column for each of SMS.
TABLE = """
swiglu  bf16        | trtllm | trtllm | trtllm deepgemm cute | trtllm deepgemm gen | trtllm
swiglu  fp8-tensor  |        | trtllm | trtllm | trtllm | trtllm
swiglu  fp8-block   |        |        | deepgemm mega-dg | deepgemm gen |
swiglu  w4a16-int4  | marlin | marlin | marlin | marlin | marlin
swiglu  w4a16-nvfp4 | marlin | marlin | marlin | marlin cute mega-cute | marlin
swiglu  w4a4-nvfp4  | marlin | marlin | marlin | marlin cute mega-cute gen | marlin b12x
swiglu  w4a16-mxfp4 | marlin | marlin | marlin | marlin gen | marlin
swiglu  w4a8-mxfp4  | marlin | marlin | marlin | marlin gen mega-dg | marlin
gpt-oss bf16        | trtllm | trtllm | trtllm deepgemm | trtllm deepgemm | trtllm
gpt-oss fp8-tensor  |        |        |        |        |
gpt-oss fp8-block   |        |        | deepgemm | deepgemm |
gpt-oss w4a16-int4  | marlin | marlin | marlin | marlin | marlin
gpt-oss w4a16-nvfp4 | marlin | marlin | marlin | marlin | marlin
gpt-oss w4a4-nvfp4  | marlin | marlin | marlin | marlin | marlin
gpt-oss w4a16-mxfp4 | marlin | marlin | marlin | marlin gen | marlin
gpt-oss w4a8-mxfp4  | marlin | marlin | marlin | marlin gen | marlin
relu2   bf16        |        |        | deepgemm cute | deepgemm |
relu2   fp8-tensor  |        |        |        |        |
relu2   fp8-block   |        |        | deepgemm | deepgemm |
relu2   w4a16-int4  | marlin | marlin | marlin | marlin | marlin
relu2   w4a16-nvfp4 | marlin | marlin | marlin | marlin cute | marlin
relu2   w4a4-nvfp4  | marlin | marlin | marlin | marlin cute | marlin
relu2   w4a16-mxfp4 | marlin | marlin | marlin | marlin | marlin
relu2   w4a8-mxfp4  | marlin | marlin | marlin | marlin | marlin
"""
ACCEPTING = {
    tuple(row.split()): [set(cell.split()) for cell in cells]
    for row, *cells in (line.split("|") for line in TABLE.strip().splitlines())
}
# Hopper's mega kernel tracks a token's activation tiles in 64 bits, which is a width of 4096.
TOO_WIDE = {("Mixtral-8x7B", "fp8-block"): {"mega-dg"}}


def describe(model, format_name, sm, providers=None):
    kind, num_experts, top_k, hidden_size, width = MODELS[model]
    weight_format, activation_format = FORMATS[format_name]
    problem = MoEProblem(
        num_experts=num_experts,
        top_k=top_k,
        hidden_size=hidden_size,
        intermediate_size=width,
        dtype=torch.bfloat16,
        weight_format=weight_format,
        activation_format=activation_format,
        activation=ACTIVATIONS[kind],
        bias=kind == "gpt-oss",
    )
    env = MoEEnvironment(device_type="cuda", sm=sm, providers=providers)
    return problem, MoEDeployment(
        env=env, num_local_slots=num_experts, local_intermediate_size=width
    )


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("model", MODELS)
def test_the_units_that_accept_and_the_one_that_auto_picks(model, format_name):
    for sm, cell in zip(SMS, ACCEPTING[MODELS[model][0], format_name], strict=True):
        expected = {UNITS[short] for short in cell - TOO_WIDE.get((model, format_name), set())}
        problem, deployment = describe(model, format_name, sm)
        named = {unit for unit in UNITS.values() if resolve(problem, deployment, unit).winner}
        assert named == expected, sm

        auto = resolve(problem, deployment)
        assert auto.winner == "TritonFusedMoE", sm
        reasons = {r.name: r.reason for r in auto.rejected if r.name in UNITS.values()}
        assert {u for u, why in reasons.items() if why is MoERejectReason.BY_NAME_ONLY} == expected
        assert MoERejectReason.PLUGIN_BROKEN not in reasons.values()


@pytest.mark.parametrize(
    ("family", "format_name", "sm", "unit"),
    [
        ("DEEPGEMM", "fp8-block", 90, "deepgemm"),
        ("TRTLLM", "bf16", 100, "gen"),
        ("CUTEDSL", "w4a4-nvfp4", 100, "cute"),
        ("CUTEDSL", "w4a4-nvfp4", 120, "b12x"),
        ("MARLIN", "w4a16-int4", 80, "marlin"),
        ("MEGAMOE_DEEPGEMM", "w4a8-mxfp4", 100, "mega-dg"),
        ("MEGAMOE_CUTEDSL", "w4a16-nvfp4", 100, "mega-cute"),
        ("CUTLASS", "fp8-tensor", 89, "trtllm"),
    ],
)
def test_a_family_finds_its_unit(family, format_name, sm, unit):
    assert resolve(*describe("DeepSeek-V3", format_name, sm), family).winner == UNITS[unit]


@pytest.mark.parametrize(
    ("unit", "format_name", "sm", "installed", "advice"),
    [
        ("deepgemm", "bf16", 90, {}, "moe-core[deepgemm]"),
        ("mega-dg", "fp8-block", 90, {"deep_gemm": "0.1.4"}, "moe-core[deepgemm]"),
        ("gen", "bf16", 100, {"flashinfer": "0.6.0"}, "moe-core[flashinfer]"),
        ("cute", "bf16", 90, {}, "moe-core[flashinfer]"),
        ("b12x", "w4a4-nvfp4", 120, {}, "moe-core[flashinfer]"),
        ("mega-cute", "w4a16-nvfp4", 100, {"flashinfer": "0.7.8"}, "nvshmem4py"),
        ("marlin", "w4a16-int4", 80, {"vllm": "0.32.0"}, "moe-core[marlin]"),
        ("trtllm", "bf16", 90, {"tensorrt_llm": "1.1.0"}, "moe-core[trtllm]"),
    ],
)
def test_a_missing_or_unsuitable_provider_says_what_to_install(
    unit, format_name, sm, installed, advice
):
    case = describe("DeepSeek-V3", format_name, sm, tuple(installed.items()))
    (rejection,) = resolve(*case, UNITS[unit]).rejected
    assert rejection.reason is MoERejectReason.DEP_MISSING
    assert advice in rejection.detail


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("deepgemm-fp8-90", {"activation_format": None}, "quant_unsupported"),
        ("deepgemm-fp8-90", {"weight_format": Fp8BlockFormat(block=(64, 64))}, "quant_unsupported"),
        ("deepgemm-bf16-90", {"dtype": torch.float16}, "dtype_unsupported"),
        ("deepgemm-mega-fp8", {"hidden_size": 8704}, "shape_unsupported"),
        ("deepgemm-mega-mxfp4", {"num_experts": 513}, "shape_unsupported"),
        ("flashinfer-gen-nvfp4", {"activation": GPT_OSS}, "activation_unsupported"),
        ("flashinfer-gen-bf16", {"bias": True}, "bias_unsupported"),
        ("flashinfer-cutedsl-nvfp4", {"dtype": torch.float16}, "dtype_unsupported"),
        ("flashinfer-cutedsl-nvfp4", {"activation": SwigluActivation(7)}, "activation_unsupported"),
        ("marlin-int4", {"weight_format": Int4Format(group_size=16)}, "quant_unsupported"),
        ("marlin-int4", {"weight_format": Int4Format(has_input_order=True)}, "quant_unsupported"),
        ("marlin-int4", {"num_experts": 1024}, "shape_unsupported"),
        ("marlin-mxfp4", {"dtype": torch.float16}, "dtype_unsupported"),
        ("trtllm-fp8", {"activation": SwigluActivation(7)}, "activation_unsupported"),
        ("trtllm-fp8", {"bias": True}, "bias_unsupported"),
    ],
)
def test_one_change_turns_acceptance_into_a_refusal(name, change, reason):
    assert KERNELS[name].resolve().winner == KERNELS[name].unit
    (rejection,) = replace(KERNELS[name], **change).resolve().rejected
    assert rejection.reason.value == reason


@pytest.mark.parametrize(
    ("format_name", "sm", "most"), [("fp8-block", 90, 32), ("w4a8-mxfp4", 100, 72)]
)
def test_the_most_ranks_of_a_mega_kernel(format_name, sm, most):
    problem, deployment = describe("DeepSeek-V3", format_name, sm)
    (unit,) = find_units("MegaMoEDeepGemm")
    for ranks in (most, most + 1):
        verdict = unit.can_implement(problem, replace(deployment, num_local_slots=8, ep_size=ranks))
        assert verdict.eligible == (ranks == most)


@pytest.mark.parametrize("name", UNITS.values())
def test_an_extra_installs_only_versions_that_its_units_admit(name):
    provider = find_units(name)[0].providers[0]
    bounds = requirement_of(provider).specifier
    assert {bound.operator for bound in bounds} in ({"=="}, {">=", "<="})
    assert all(bound.version in SpecifierSet(provider.versions) for bound in bounds)
