"""The kit's runs against the doubles. `python -m tests.providers.conformance` records them."""

from dataclasses import replace

from moe_contracts import MoEEnvironment
from moe_core.resolution.resolve import find_units
from moe_core.testing import check_unit
from moe_core.testing.evidence import SHIPPED
from tests.providers.kernels import alone_in_a_group, double_for

RUNS = {
    "deepgemm-90": ("DeepGemmFusedMoE", 90),
    "deepgemm-100": ("DeepGemmFusedMoE", 100),
    "deepgemm-mega-90": ("MegaMoEDeepGemm", 90),
    "deepgemm-mega-100": ("MegaMoEDeepGemm", 100),
    "flashinfer-gen-100": ("TRTLLMGenFusedMoE", 100),
    "flashinfer-cutedsl-90": ("CuteDslFusedMoE", 90),
    "flashinfer-cutedsl-100": ("CuteDslFusedMoE", 100),
    "flashinfer-b12x-120": ("CuteDslB12xFusedMoE", 120),
    "flashinfer-mega-100": ("MegaMoECuteDsl", 100),
    "marlin-90": ("MarlinFusedMoE", 90),
    "trtllm-90": ("TrtllmCutlassFusedMoE", 90),
}


def run_kit(name, **options):
    unit, sm = RUNS[name]
    with alone_in_a_group(), double_for(name).installed(sm=sm):
        return check_unit(unit, environment=MoEEnvironment(device_type="cuda", sm=sm), **options)


def evidence_of(report):
    provider = find_units(report.unit)[0].providers[0]
    evidence = replace(report.evidence, device="", versions={provider.module: provider.versions})
    # Its calls cannot be bound to anything: there is only a stub of it to install.
    is_read_only = provider.module == "tensorrt_llm"
    return replace(evidence, label="source read") if is_read_only else evidence


if __name__ == "__main__":
    for name in RUNS:
        report = run_kit(name)
        if not report.passed:
            raise SystemExit(report.describe())
        print(evidence_of(report).save(SHIPPED))
