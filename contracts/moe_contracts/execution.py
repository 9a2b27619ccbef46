"""How a unit is driven: its declarations, as data."""

from collections.abc import Set
from dataclasses import dataclass, fields
from enum import Enum
from typing import ClassVar

import torch
from torch import Tensor

from .activations import ActivationType

# For a unit that reads weights only through `WeightFormat.dequantize`.
ANY_WEIGHT_FORMAT = "*"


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
    # Departures from the rules, which a unit has to own up to:
    nondeterministic: bool = False
    syncs_host: bool = False  # so it cannot be captured in a CUDA graph

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is bool:
                if not isinstance(value, bool):
                    raise TypeError(f"{field.name} must be True or False, got {value!r}")
            elif isinstance(value, str):
                raise TypeError(f"{field.name} must be a set, got the string {value!r}")
            elif value is not None:
                object.__setattr__(self, field.name, frozenset(value))


@dataclass(frozen=True, kw_only=True)
class MoEInputRequirement:
    """What the wrapper must do to a call before the unit sees it."""

    fixed_top_k: bool = False  # pad every call to `top_k` columns, with id -1
    max_num_tokens: int | None = None  # lower this layer's chunk size to this


@dataclass(frozen=True, kw_only=True)
class MoEProvider:
    """Something that must be installed. Resolution looks for it without importing it."""

    module: str
    distributions: tuple[str, ...] = ()  # the first one installed gives the version
    versions: str = ""  # a PEP 440 range, such as ">=3.6"
    install: str  # what to run to get it


class MoEExecutionContractMixin:
    scheduler_kind: ClassVar[MoESchedulerKind] = MoESchedulerKind.EXTERNAL_COMM
    capabilities: ClassVar[MoEStaticCapability] = MoEStaticCapability()
    input_requirement: ClassVar[MoEInputRequirement] = MoEInputRequirement()
    providers: ClassVar[tuple[MoEProvider, ...]] = ()

    @staticmethod
    def traced_output(x: Tensor, output_dtype: torch.dtype) -> Tensor:
        """An empty tensor like the result for unquantized rows `x`: all that a compiler sees."""
        return x.new_empty(x.shape, dtype=output_dtype)
