"""How a unit is driven: its declarations, as data."""

from collections.abc import Iterable, Set
from dataclasses import dataclass, fields
from enum import Enum
from typing import Any, ClassVar

import torch
from torch import Tensor

from .activations import ActivationType

# For a unit that reads weights only through `WeightFormat.dequantize`.
ANY_WEIGHT_FORMAT = "*"
_MEMBERS = {
    "device_types": str,
    "dtypes": torch.dtype,
    "weight_formats": str,
    "activations": ActivationType,
}


def _check_booleans(record: Any) -> None:
    for field in fields(record):
        if field.type is bool and not isinstance(value := getattr(record, field.name), bool):
            raise TypeError(f"{field.name} must be True or False, got {value!r}")


class MoESchedulerKind(Enum):
    EXTERNAL_COMM = "external_comm"  # the wrapper moves tokens between ranks
    FUSED_COMM = "fused_comm"  # the unit does, inside `run_moe`


@dataclass(frozen=True, kw_only=True)
class MoEStaticCapability:
    """What a unit can do. Anything undeclared is refused before `can_implement` is asked."""

    device_types: Set[str] | None = None  # None leaves the question to `can_implement`
    dtypes: Set[torch.dtype] | None = None  # likewise
    weight_formats: Set[str] = frozenset({"unquantized"})  # see `WeightFormat.features`
    activations: Set[ActivationType] = frozenset({ActivationType.Swiglu})
    supports_activation_clamp: bool = False
    supports_bias: bool = False
    supports_eplb: bool = False  # all that depends on an expert is in `weights`, and read each call
    supports_backward: bool = False  # autograd can follow `run_moe` to x and the routing weights
    supports_borrowed_weights: bool = False
    batch_invariant: bool = False  # a token's bits do not depend on the other tokens
    # Also, in fp32 a token's result is its single choices' results, added in the order given.
    sums_in_order: bool = False
    # Departures from the rules, which a unit has to own up to:
    nondeterministic: bool = False
    syncs_host: bool = False  # so it cannot be captured in a CUDA graph

    def __post_init__(self) -> None:
        _check_booleans(self)
        for name, kind in _MEMBERS.items():
            value = getattr(self, name)
            if value is None and name in ("device_types", "dtypes"):
                continue
            if isinstance(value, str) or not isinstance(value, Iterable):
                raise TypeError(f"{name} must be a set, got {value!r}")
            object.__setattr__(self, name, members := frozenset(value))
            for member in members:
                if not isinstance(member, kind):
                    raise TypeError(f"{name} holds {member!r}, not a {kind.__name__}")


@dataclass(frozen=True, kw_only=True)
class MoEInputRequirement:
    """What the wrapper must do to a call before the unit sees it."""

    fixed_top_k: bool = False  # pad each token's ids to `top_k` with -1
    max_num_tokens: int | None = None  # lower this layer's chunk size to this

    def __post_init__(self) -> None:
        _check_booleans(self)
        if (most := self.max_num_tokens) is not None and not (isinstance(most, int) and most > 0):
            raise ValueError(f"max_num_tokens must be a positive int or None, got {most!r}")


@dataclass(frozen=True, kw_only=True)
class MoEProvider:
    """Something that must be installed. Resolution looks for it without importing it."""

    module: str
    # The first one installed gives the version. The default is the module's own name.
    distributions: tuple[str, ...] = ()
    versions: str = ""  # a PEP 440 range, such as ">=3.6"
    install: str  # what to run to get it

    def __post_init__(self) -> None:
        if not isinstance(self.distributions, tuple):
            raise TypeError(f"distributions must be a tuple of names, got {self.distributions!r}")


class MoEExecutionContractMixin:
    scheduler_kind: ClassVar[MoESchedulerKind] = MoESchedulerKind.EXTERNAL_COMM
    capabilities: ClassVar[MoEStaticCapability] = MoEStaticCapability()
    input_requirement: ClassVar[MoEInputRequirement] = MoEInputRequirement()
    providers: ClassVar[tuple[MoEProvider, ...]] = ()

    @staticmethod
    def traced_output(x: Tensor, output_dtype: torch.dtype) -> Tensor:
        """An empty tensor like the result for unquantized rows `x`: all that a compiler sees."""
        return x.new_empty(x.shape, dtype=output_dtype)
