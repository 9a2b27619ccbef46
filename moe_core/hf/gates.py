"""Recognises the activation of a transformers experts module."""

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import activations
from transformers.integrations.moe import _default_apply_gate

from moe_contracts import Activation, SimpleActivation, SwigluActivation, SwigluBiasActivation

_SILU = (activations.SiLUActivation, nn.SiLU)
_GATED: dict[type, Activation] = {
    **dict.fromkeys(_SILU, SwigluActivation()),
    activations.GELUActivation: SimpleActivation("Geglu"),
    activations.GELUTanh: SimpleActivation("GegluTanh"),
    activations.NewGELUActivation: SimpleActivation("GegluTanh"),
}
_UNGATED: dict[type, Activation] = {
    **dict.fromkeys(_SILU, SimpleActivation("Silu")),
    activations.GELUActivation: SimpleActivation("Gelu"),
    activations.LinearActivation: SimpleActivation("Identity"),
    activations.ReLUSquaredActivation: SimpleActivation("Relu2"),
    nn.ReLU: SimpleActivation("Relu"),
}


def _from_act_fn(experts: Any) -> Activation:
    known = _GATED if experts.has_gate else _UNGATED
    if type(experts.act_fn) not in known:
        raise refusal(experts, f"the activation {type(experts.act_fn).__name__}")
    return known[type(experts.act_fn)]


def _clamped(experts: Any, *, after_silu: bool) -> Activation:
    if experts.limit is None:
        return _from_act_fn(experts)
    if type(experts.act_fn) not in _SILU:
        raise refusal(experts, f"a clamped {type(experts.act_fn).__name__}")
    return SwigluActivation(experts.limit, clamp_after_silu=after_silu)


# By the class of transformers that defines `_apply_gate`.
_OWN_GATES: dict[str, Callable[[Any], Activation]] = {
    "BailingHybridExperts": lambda e: _clamped(e, after_silu=True),
    "BeamExperts": _from_act_fn,
    "DeepseekV4Experts": lambda e: _clamped(e, after_silu=False),
    "Glm5NextTextExperts": lambda e: SwigluActivation(e.swiglu_limit),
    "GptOssExperts": lambda e: SwigluBiasActivation(e.alpha, 1.0, e.limit),
    "HYV4Experts": lambda e: SwigluActivation(e.swiglu_limit),
    "HYV4VLExperts": lambda e: SwigluActivation(e.swiglu_limit),
    "MiniMaxM3VLExperts": lambda e: SwigluBiasActivation(e.swiglu_alpha, 1.0, e.swiglu_limit),
    "OpenAIPrivacyFilterExperts": lambda e: SwigluBiasActivation(e.alpha, 1.0, e.limit),
    "Step3p7Experts": lambda e: _clamped(e, after_silu=True),
}
_INTERLEAVING_GATES = {"GptOssExperts"}


def activation_of(experts: Any) -> Activation:
    if not experts.has_gate:
        return _from_act_fn(experts)
    gate = type(experts)._apply_gate
    owner = gate.__qualname__.removesuffix("._apply_gate")
    is_known = gate is _default_apply_gate or (
        owner in _OWN_GATES and gate.__module__.startswith("transformers.models.")
    )
    if not is_known or "_apply_gate" in experts.__dict__:
        raise refusal(experts, "its own _apply_gate")
    if experts.is_concatenated == (owner in _INTERLEAVING_GATES):
        raise refusal(experts, f"is_concatenated={experts.is_concatenated} with its _apply_gate")
    return _from_act_fn(experts) if gate is _default_apply_gate else _OWN_GATES[owner](experts)


def refusal(experts: nn.Module, feature: str) -> NotImplementedError:
    return NotImplementedError(
        f'experts_implementation="moe_core" cannot compute {type(experts).__name__}: '
        f"it does not support {feature}"
    )
