"""Recognises the activation of a transformers experts module by what it computes."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._python_dispatch import _disable_current_modes

from moe_contracts import (
    Activation,
    SimpleActivation,
    SiTuActivation,
    SwigluActivation,
    SwigluBiasActivation,
)

Gate = Callable[[Tensor, Tensor], Tensor]
# An activation as plain values, which a compiler can keep: a key of _BUILDERS, and its arguments.
_Recipe = tuple[str, tuple[Any, ...]]

_BUILDERS: dict[str, Callable[..., Activation]] = {
    "simple": SimpleActivation,
    "swiglu": SwigluActivation,
    "clamp after": lambda limit: SwigluActivation(limit, clamp_after_silu=True),
    "bias": SwigluBiasActivation,
    "situ": SiTuActivation,
}
_TINY, _SMALL, _HUGE = 2.0**-20, 2.0**-5, 2.0**40
_known: "weakref.WeakKeyDictionary[nn.Module, tuple[object, _Recipe | None]]" = (
    weakref.WeakKeyDictionary()
)


def activation_of(experts: Any) -> Activation:
    """Cheap enough for every call, so that a change to the module's own settings is seen."""
    recipe = _recipe_of(experts, _settings(experts))
    if recipe is None:
        act_fn = experts._modules.get("act_fn")
        name = "" if act_fn is None else f" with {type(act_fn).__name__}"
        own = f"its _apply_gate{name}" if experts.has_gate else f"its act_fn{name}"
        raise refusal(experts, f"what {own} computes (is_concatenated={experts.is_concatenated})")
    return _BUILDERS[recipe[0]](*recipe[1])


def refusal(experts: nn.Module, feature: str) -> NotImplementedError:
    return NotImplementedError(
        f"moe_core cannot compute {type(experts).__name__}: it does not support {feature}"
    )


def _settings(module: nn.Module) -> tuple[Any, ...]:
    """The numbers that a gate may read. Under a compiler, reading them here guards them."""
    own = [guard_scalar(v) for v in module.__dict__.values() if isinstance(v, int | float)]
    own += [len(module._forward_hooks), len(module._forward_pre_hooks)]
    return (type(module).__name__, *own, *(_settings(child) for child in module.children()))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _recipe_of(experts: Any, settings: tuple[Any, ...]) -> _Recipe | None:
    own = vars(experts)
    functions = (own.get("_apply_gate"), own.get("act_fn"), experts._modules.get("act_fn"))
    tensors = (t for t in (*own.values(), *experts._buffers.values()) if isinstance(t, Tensor))
    edits = ((id(t), t.is_inference() or t._version) for t in tensors)
    key = (settings, type(experts)._apply_gate, *map(id, functions), *edits)
    if (known := _known.get(experts)) is None or known[0] != key:
        with _disable_current_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            try:
                known = _known[experts] = key, _recognise(experts)
            except RuntimeError:  # it takes only rows of its own width, so it is none of ours
                return None
    return known[1]


def _recognise(experts: Any) -> _Recipe | None:
    def compute(gate: Tensor, up: Tensor) -> Tensor:
        if not experts.has_gate:
            return torch.as_tensor(experts.act_fn(gate.clone()))
        both = torch.stack((gate, up), dim=0 if experts.is_concatenated else 1)
        return torch.as_tensor(experts._apply_gate(both.reshape(1, -1)))[0]

    # An activation that learns may be one of ours today, and no longer tomorrow.
    if any(name.startswith("act_fn.") for name, _ in experts.named_parameters()):
        return None
    gate, up = _probes()
    found = compute(gate, up).double()
    for recipe in _gated(compute) if experts.has_gate else _ungated():
        with suppress(ValueError):  # the measured constants make no such activation
            if _gives(_BUILDERS[recipe[0]](*recipe[1]), gate, up, found):
                return recipe
    return None


def check_act_fn(experts: Any, activation: Activation) -> None:
    """For experts that have no `_apply_gate`, and whose activation the config gave."""
    gate, up = _probes()
    if not _gives(activation, gate, up, experts.act_fn(gate.clone()) * up):
        raise refusal(experts, "an act_fn that differs from the config's")


def _probes() -> Tensor:
    """[2, pairs]: values of the gate and of up."""
    sizes = torch.logspace(-2, 5, 29, dtype=torch.float64, device="cpu")
    values = torch.cat((-sizes, sizes.new_zeros(1), sizes))
    return torch.cartesian_prod(values, values).T


def _gives(activation: Activation, gate: Tensor, up: Tensor, found: Tensor) -> bool:
    expected = activation.apply(gate, up if activation.is_gated else None)
    # A gate may compute in fp32, and the rounding of its first factor grows with `up`.
    slack = 1e-5 * expected.abs() + 1e-7 * (1 + up.abs() * activation.is_gated)
    return found.shape == expected.shape and bool(((found - expected).abs() <= slack).all())


def _ungated() -> Iterator[_Recipe]:
    for name in ("Relu2", "Relu", "Silu", "Gelu", "Identity"):
        yield "simple", (name,)


def _gated(compute: Gate) -> Iterator[_Recipe]:
    """Each of our gates, with the constants that it would need to equal `compute`."""

    def at(gate: float, up: float) -> Tensor:
        pair = torch.tensor([[gate], [up]], dtype=torch.float64, device="cpu")
        return compute(*pair).double().flatten()[0]

    yield "swiglu", ()
    yield "simple", ("Geglu",)
    yield "simple", ("GegluTanh",)
    # Near zero the result is linear in `up`, and far out a clamp or a soft cap holds it.
    slope = (at(_SMALL, _SMALL) - at(_SMALL, -_SMALL)) / (2 * _SMALL)
    limit = _rounded((at(_SMALL, _HUGE) - at(_SMALL, 0)) / slope)
    clamp = None if limit > math.sqrt(_HUGE) else limit
    yield "swiglu", (clamp,)
    yield "clamp after", (clamp,)
    offset = _rounded(at(_SMALL, 0) / slope)
    yield "bias", (_rounded((slope / _SMALL).logit() / _SMALL), offset, clamp)
    gate_cap, up_cap = at(_HUGE, _TINY) / _TINY, at(1, _HUGE) / at(1, _TINY) * _TINY
    yield "situ", (_rounded(gate_cap), _rounded(up_cap))


def _rounded(measured: Tensor) -> float:
    """To the constant that the model's author wrote, such as 1.702."""
    return float(f"{float(measured):.7g}")
