"""Recognises the activation of a transformers experts module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import activations

from moe_contracts import (
    Activation,
    SimpleActivation,
    SiTuActivation,
    SwigluActivation,
    SwigluBiasActivation,
)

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


def _softcapped(experts: Any) -> Activation:
    return SiTuActivation(experts.act_fn.gate_softcap.softcap, experts.act_fn.up_softcap.softcap)


# By the class of transformers that defines `_apply_gate`.
_OWN_GATES: dict[str, Callable[[Any], Activation]] = {
    "BailingHybridExperts": lambda e: _clamped(e, after_silu=True),
    "BeamExperts": _from_act_fn,
    "DeepseekV4Experts": lambda e: _clamped(e, after_silu=False),
    "Glm5NextTextExperts": lambda e: SwigluActivation(e.swiglu_limit),
    "GptOssExperts": lambda e: SwigluBiasActivation(e.alpha, 1.0, e.limit),
    "HYV4Experts": lambda e: SwigluActivation(e.swiglu_limit),
    "HYV4VLExperts": lambda e: SwigluActivation(e.swiglu_limit),
    "Inkling2Experts": _softcapped,
    "Inkling2LoopExperts": _softcapped,
    "MiniMaxM3VLExperts": lambda e: SwigluBiasActivation(e.swiglu_alpha, 1.0, e.swiglu_limit),
    "OpenAIPrivacyFilterExperts": lambda e: SwigluBiasActivation(e.alpha, 1.0, e.limit),
    "Step3p7Experts": lambda e: _clamped(e, after_silu=True),
}
_DEFAULT = "_default_apply_gate"
_INTERLEAVING_GATES = {"GptOssExperts"}


def activation_of(experts: Any) -> Activation:
    if not experts.has_gate:
        return _from_act_fn(experts)
    owner = _gate_owner(type(experts))
    if (owner != _DEFAULT and owner not in _OWN_GATES) or "_apply_gate" in experts.__dict__:
        raise refusal(experts, "its own _apply_gate")
    if experts.is_concatenated == (owner in _INTERLEAVING_GATES):
        raise refusal(experts, f"is_concatenated={experts.is_concatenated} with its _apply_gate")
    return _from_act_fn(experts) if owner == _DEFAULT else _OWN_GATES[owner](experts)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _gate_owner(experts_class: Any) -> str:
    """The name of the class that defines the gate, if that is one of transformers'."""
    gate = experts_class._apply_gate
    is_theirs = gate.__module__.startswith("transformers.")
    return str(gate.__qualname__).removesuffix("._apply_gate") if is_theirs else ""


def refusal(experts: nn.Module, feature: str) -> NotImplementedError:
    return NotImplementedError(
        f'experts_implementation="moe_core" cannot compute {type(experts).__name__}: '
        f"it does not support {feature}"
    )
