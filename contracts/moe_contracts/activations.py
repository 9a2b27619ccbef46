"""Activations as frozen values. `apply` is the definition that every kernel must match."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum

import torch
import torch.nn.functional as F
from torch import Tensor


class ActivationType(Enum):
    Swiglu = "swiglu"
    SwigluClampAfter = "swiglu_clamp_after"
    SwigluBias = "swiglu_bias"
    SiTu = "situ"
    Geglu = "geglu"
    GegluTanh = "geglu_tanh"
    Relu2 = "relu2"
    Relu = "relu"
    Silu = "silu"
    Gelu = "gelu"
    Identity = "identity"


_UNGATED: dict[ActivationType, Callable[[Tensor], Tensor]] = {
    ActivationType.Relu2: lambda h: F.relu(h).square(),
    ActivationType.Relu: F.relu,
    ActivationType.Silu: F.silu,
    ActivationType.Gelu: F.gelu,
    ActivationType.Identity: lambda h: h,
}
_GELU_FORMS = {ActivationType.Geglu: "none", ActivationType.GegluTanh: "tanh"}


@dataclass(frozen=True, kw_only=True)
class ActivationConstants:
    """An activation's numbers, in the one form that kernels take."""

    alpha: float = 1.0  # SwigluBias: gate_sigmoid_scale. SiTu: gate_softcap
    beta: float = 0.0  # SwigluBias: linear_offset. SiTu: linear_softcap
    limit: float = math.inf


class Activation(ABC):
    kind: ActivationType

    def __init_subclass__(cls) -> None:
        # Kernels go by `kind` and `constants`, so they would ignore a subclass's own arithmetic.
        if cls.__module__ != __name__:
            raise TypeError(f"{cls.__name__}: activations cannot be subclassed")

    @property
    def is_gated(self) -> bool:
        """Whether experts have an up projection (w3) beside w1."""
        return self.kind not in _UNGATED

    @property
    def constants(self) -> ActivationConstants:
        return ActivationConstants()

    def apply(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        """Combine the outputs of w1 (`gate`) and, if gated, w3 (`up`)."""
        if self.is_gated != (up is not None):
            raise ValueError(f"{self} takes {'two inputs' if self.is_gated else 'one input'}")
        return _UNGATED[self.kind](gate) if up is None else self._apply_gated(gate, up)

    @abstractmethod
    def _apply_gated(self, gate: Tensor, up: Tensor) -> Tensor: ...


def _check_number(name: str, value: float, *, positive: bool, finite: bool = True) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be one number for all experts, got {value!r}")
    if math.isnan(value) or (finite and math.isinf(value)):
        raise ValueError(f"{name} must be finite, got {value}")
    if positive and value <= 0:
        raise ValueError(f"{name} must be positive, got {value}")


def _limit(clamp: float | None) -> float:
    return math.inf if clamp is None else float(clamp)


@dataclass(frozen=True)
class SwigluActivation(Activation):
    """silu(min(gate, clamp)) * clamp(up); `clamp_after_silu` bounds silu(gate) instead."""

    clamp: float | None = None
    clamp_after_silu: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.clamp is not None:
            _check_number("clamp", self.clamp, positive=True, finite=False)
        elif self.clamp_after_silu:
            raise ValueError("clamp_after_silu needs a clamp")
        kind = ActivationType.SwigluClampAfter if self.clamp_after_silu else ActivationType.Swiglu
        object.__setattr__(self, "kind", kind)

    @property
    def constants(self) -> ActivationConstants:
        return ActivationConstants(limit=_limit(self.clamp))

    def _apply_gated(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.clamp is None:
            return F.silu(gate) * up
        up = up.clamp(-self.clamp, self.clamp)
        if self.clamp_after_silu:
            return F.silu(gate).clamp(max=self.clamp) * up
        return F.silu(gate.clamp(max=self.clamp)) * up


@dataclass(frozen=True)
class SwigluBiasActivation(Activation):
    """g * sigmoid(gate_sigmoid_scale * g) * (u + linear_offset), clamped as in Swiglu."""

    gate_sigmoid_scale: float
    linear_offset: float
    clamp: float | None = None

    def __post_init__(self) -> None:
        _check_number("gate_sigmoid_scale", self.gate_sigmoid_scale, positive=False)
        _check_number("linear_offset", self.linear_offset, positive=False)
        if self.clamp is not None:
            _check_number("clamp", self.clamp, positive=True, finite=False)
        object.__setattr__(self, "kind", ActivationType.SwigluBias)

    @property
    def constants(self) -> ActivationConstants:
        return ActivationConstants(
            alpha=float(self.gate_sigmoid_scale),
            beta=float(self.linear_offset),
            limit=_limit(self.clamp),
        )

    def _apply_gated(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.clamp is not None:
            gate, up = gate.clamp(max=self.clamp), up.clamp(-self.clamp, self.clamp)
        return gate * torch.sigmoid(self.gate_sigmoid_scale * gate) * (up + self.linear_offset)


@dataclass(frozen=True)
class SiTuActivation(Activation):
    """a * tanh(gate / a) * sigmoid(gate) * b * tanh(up / b), for the two soft caps a and b."""

    gate_softcap: float
    linear_softcap: float

    def __post_init__(self) -> None:
        _check_number("gate_softcap", self.gate_softcap, positive=True)
        _check_number("linear_softcap", self.linear_softcap, positive=True)
        object.__setattr__(self, "kind", ActivationType.SiTu)

    @property
    def constants(self) -> ActivationConstants:
        return ActivationConstants(alpha=float(self.gate_softcap), beta=float(self.linear_softcap))

    def _apply_gated(self, gate: Tensor, up: Tensor) -> Tensor:
        a, b = self.gate_softcap, self.linear_softcap
        return a * torch.tanh(gate / a) * torch.sigmoid(gate) * b * torch.tanh(up / b)


@dataclass(frozen=True, init=False)
class SimpleActivation(Activation):
    """An activation without constants, given as an `ActivationType` or its name in any case."""

    kind: ActivationType

    def __init__(self, kind: ActivationType | str) -> None:
        choices = {simple.name.lower(): simple for simple in (*_GELU_FORMS, *_UNGATED)}
        name = kind.name if isinstance(kind, ActivationType) else str(kind).replace("_", "")
        if name.lower() not in choices:
            raise ValueError(
                f"SimpleActivation takes one of {', '.join(k.name for k in choices.values())}, "
                f"got {kind!r}. Swiglu, SwigluBias and SiTu have classes of their own"
            )
        object.__setattr__(self, "kind", choices[name.lower()])

    def _apply_gated(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.gelu(gate, approximate=_GELU_FORMS[self.kind]) * up
