"""Whether a unit or a strategy can run a problem: by its declarations, then by `can_implement`."""

import math
from collections.abc import Collection, Iterator

from packaging.specifiers import SpecifierSet

from moe_contracts import (
    ANY_WEIGHT_FORMAT,
    MoEDeployment,
    MoEEligibility,
    MoEEnvironment,
    MoEImplBase,
    MoEProblem,
    MoERejectReason,
    MoESchedulerKind,
)
from moe_core.comm import Communication

_Candidate = type[MoEImplBase] | type[Communication]
_Refusals = Iterator[tuple[MoERejectReason, str]]


def judge(
    unit: type[MoEImplBase], problem: MoEProblem, deployment: MoEDeployment
) -> MoEEligibility:
    return _judge(unit, _undeclared(unit, problem, deployment), problem, deployment)


def _judge(
    unit: _Candidate, undeclared: _Refusals, problem: MoEProblem, deployment: MoEDeployment
) -> MoEEligibility:
    try:
        for refusal in undeclared:
            return MoEEligibility.refuse(*refusal)
        verdict = unit.can_implement(problem, deployment)
        if not isinstance(verdict, MoEEligibility):
            raise TypeError(f"can_implement returned {verdict!r}, not a MoEEligibility")
        if verdict.activation_format not in (None, problem.activation_format):
            raise ValueError(f"it would quantize x to {verdict.activation_format} unasked")
        # Last, so that nobody is told to install something that would not help.
        if verdict and (missing := missing_provider(unit, deployment.env)):
            return MoEEligibility.refuse(MoERejectReason.DEP_MISSING, missing)
    except Exception as error:  # a faulty one must not keep the others from being chosen
        detail = f"asking it raised {type(error).__name__}: {error}"
        return MoEEligibility.refuse(MoERejectReason.PLUGIN_BROKEN, detail)
    return verdict


def judge_strategy(
    strategy: type[Communication],
    problem: MoEProblem,
    deployment: MoEDeployment,
    low_precision: bool,
    has_adapters: bool = False,
) -> MoEEligibility:
    def undeclared() -> _Refusals:
        yield from _other_device(strategy.device_types, deployment.env)
        if low_precision and not strategy.supports_low_precision_combine:
            yield MoERejectReason.OPTION_UNSUPPORTED, "it has no use_low_precision_moe_combine"
        if has_adapters and not strategy.supports_adapter_ids:
            yield MoERejectReason.OPTION_UNSUPPORTED, "it does not carry adapter_ids, for lora"

    return _judge(strategy, undeclared(), problem, deployment)


def missing_provider(unit: _Candidate, env: MoEEnvironment) -> str | None:
    """What has to be installed before `unit` can run, as a sentence."""
    if env.providers is None:
        return None
    installed = dict(env.providers)
    for provider in unit.providers:
        version = installed.get(provider.module)
        if version is None:
            return f"{provider.module} is not installed: {provider.install}"
        if version and not SpecifierSet(provider.versions).contains(version, prereleases=True):
            return (
                f"it needs {provider.module}{provider.versions}, not {version}: {provider.install}"
            )
    return None


def _other_device(device_types: Collection[str] | None, env: MoEEnvironment) -> _Refusals:
    if device_types is not None and env.device_type not in device_types:
        detail = f"it runs on {', '.join(sorted(device_types))}, not {env.device_type}"
        yield MoERejectReason.DEVICE_UNSUPPORTED, detail


def _undeclared(
    unit: type[MoEImplBase], problem: MoEProblem, deployment: MoEDeployment
) -> _Refusals:
    """Refuses what the unit's capabilities leave out, so that `can_implement` need not know of it.

    A new field of either record needs a refusal here: tests/kit/test_declarations.py enforces it.
    """
    can, why = unit.capabilities, MoERejectReason
    activation = problem.activation
    yield from _other_device(can.device_types, deployment.env)
    if can.dtypes is not None and problem.dtype not in can.dtypes:
        yield why.DTYPE_UNSUPPORTED, f"it does not compute in {problem.dtype}"
    unknown = problem.weight_format.features - set(can.weight_formats)
    if ANY_WEIGHT_FORMAT in can.weight_formats:
        unknown &= {"mixed"}  # which has no one `dequantize`
    if unknown:
        yield why.QUANT_UNSUPPORTED, f"it does not run {', '.join(sorted(unknown))} weights"
    if activation.kind not in can.activations:
        yield why.ACTIVATION_UNSUPPORTED, f"it has no {activation.kind.name} activation"
    if math.isfinite(activation.constants.limit) and not can.supports_activation_clamp:
        yield why.ACTIVATION_UNSUPPORTED, "it does not clamp activations"
    if problem.bias and not can.supports_bias:
        yield why.BIAS_UNSUPPORTED, "it has no expert biases"
    if problem.borrowed_weights and not can.supports_borrowed_weights:
        yield why.OPTION_UNSUPPORTED, "it runs only weights that it has packed itself"
    if deployment.eplb_enabled and not can.supports_eplb:
        yield why.EPLB_UNSUPPORTED, "it supports neither load balancing nor expert_memory"
    if unit.scheduler_kind is MoESchedulerKind.FUSED_COMM:
        if deployment.tp_size > 1:
            yield why.TOPOLOGY_UNSUPPORTED, "fused communication needs moe_tp_size = 1"
        if deployment.external_comm_required:
            settings = "communication_method, use_low_precision_moe_combine, lora or expert_memory"
            yield why.OPTION_UNSUPPORTED, f"it does its own exchange, so {settings} cannot apply"
