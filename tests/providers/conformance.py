"""The kit's runs against the doubles. To record them: make evidence ONLY=providers"""

import sys
from dataclasses import replace

from moe_contracts import MoEEnvironment
from moe_core.resolution.resolve import find_units
from moe_core.testing import check_unit
from moe_core.testing.hashing import source_hashes
from moe_core.testing.records import SHIPPED, SHIPPED_STRATEGIES, Record
from moe_core.testing.strategies import strategy_named
from tests.providers.extras import requirement_of
from tests.providers.kernels import alone_in_a_group, double_for
from tests.providers.transports import TRANSPORTS, check_with_double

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


def record_of(report, hashes):
    unit = strategy_named(report.unit) or find_units(report.unit)[0]
    provider = unit.providers[0]
    record = Record.of(unit, report, hashes)
    # The extra's range, which run.sh installs. A unit may admit more.
    checked = ",".join(sorted(map(str, requirement_of(provider).specifier), reverse=True))
    record = replace(record, device="", versions={provider.module: checked})
    # Only a stub of it can be installed, so nothing ties its double to it, and no case counts.
    if provider.module == "tensorrt_llm":
        return replace(record, label="source read", passed={}, declined={}, size=None)
    return record


def renew(name):
    if name in TRANSPORTS:
        hashes, folder = source_hashes(strategy_named(name)), SHIPPED_STRATEGIES
        report = check_with_double(name, ranks=4)
    else:
        hashes, folder = source_hashes(*find_units(RUNS[name][0])), SHIPPED
        report = run_kit(name)
    if not report.passed:
        raise SystemExit(report.describe())
    print("wrote", record_of(report, hashes).save(folder))


if __name__ == "__main__":
    for name in sys.argv[1:] or [*RUNS, *TRANSPORTS]:
        renew(name)
