"""The execution unit, and its registration by subclassing."""

import inspect
from abc import ABCMeta, abstractmethod
from typing import Any, ClassVar, NoReturn

from torch import Tensor

from .context import MoEBorrowedWeights, MoEEplbBinding, MoERunContext, MoEUnitSetup
from .eligibility import MoEEligibility
from .execution import MoEExecutionContractMixin
from .problem import MoEDeployment, MoEProblem
from .routing import RoutingSpec
from .weight_owner import MoEWeightOwnerMixin

_SEALED = (
    "forward",
    "weights_loaded",
    "create_weights",
    "pack_expert",
    "stage_weights",
    "commit_weights",
    "unpack_slot",
    "traced_output",
)
_units: dict[tuple[str, str], type["MoEImplBase"]] = {}


class _BuiltByWrapper(ABCMeta):
    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        missing = ", ".join(sorted(cls.__abstractmethods__))
        raise TypeError(
            f"{cls.__name__} is an execution unit, not a layer. Build it with "
            f'create_moe(..., model_config=ModelConfig(moe_backend="{cls.__name__}"))'
            + (f", once it defines its abstract methods: {missing}" if missing else "")
        )


class MoEImplBase(MoEExecutionContractMixin, MoEWeightOwnerMixin, metaclass=_BuiltByWrapper):
    """Computes y[t] = sum over k of weights[t, k] * expert(slot_ids[t, k])(x[t]) on one rank."""

    family: ClassVar[str] = ""
    auto_priority: ClassVar[int | None] = None  # AUTO takes the highest; never inherited

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in _SEALED:
            if getattr(cls, name) is not getattr(MoEImplBase, name):
                raise TypeError(f"{cls.__name__} may not define {name}: the framework owns it")
        cls.auto_priority = cls.__dict__.get("auto_priority")
        if not (isinstance(cls.family, str) and isinstance(cls.auto_priority, int | None)):
            raise TypeError(f"{cls.__name__}: family is a string, and auto_priority an int or None")
        _units[cls.__module__, cls.__qualname__] = cls

    @property
    def binding(self) -> MoEEplbBinding:
        return self.setup.binding

    @classmethod
    @abstractmethod
    def can_implement(cls, problem: MoEProblem, deployment: MoEDeployment) -> MoEEligibility:
        """A pure function of its arguments, asked only about what `capabilities` declares."""

    @abstractmethod
    def quantize_input(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Rows, and their 2-D scales. Each row stands alone: it may then go to another rank."""

    @abstractmethod
    def run_moe(self, ctx: MoERunContext) -> Tensor:
        """A new contiguous [T, H] tensor in `ctx.output_dtype`, summed in fp32."""

    def route(self, spec: RoutingSpec, logits: Tensor) -> tuple[Tensor, Tensor] | None:
        """int32 expert ids and fp32 weights, [T, top_k]; None leaves routing to the wrapper.

        `logits` is contiguous [T, E] in fp32, bf16 or fp16, with T at least 1.
        """
        return None

    @classmethod
    def run_borrowed(
        cls, problem: MoEProblem, weights: MoEBorrowedWeights, ctx: MoERunContext
    ) -> Tensor:
        """As `run_moe`, on the caller's weights, for units with `supports_borrowed_weights`."""
        raise NotImplementedError(f"{cls.__name__} does not run borrowed weights")

    @classmethod
    def tuning_choices(cls, problem: MoEProblem, deployment: MoEDeployment) -> tuple[str, ...]:
        """Names of ways to run that are worth timing. See `MoEUnitSetup.tuned_choice`."""
        return ()


def build_unit(unit_class: type[MoEImplBase], setup: MoEUnitSetup) -> MoEImplBase:
    """The wrapper's way past the guard on construction."""
    unit: MoEImplBase = ABCMeta.__call__(unit_class, setup)
    return unit


def registered_units(*, include_abstract: bool = False) -> tuple[type[MoEImplBase], ...]:
    """Every unit defined so far, in order of definition."""
    return tuple(u for u in _units.values() if include_abstract or not inspect.isabstract(u))


def forget_unit(unit_class: type[MoEImplBase]) -> None:
    """Undo a registration, so that a test's unit does not outlive the test."""
    _units.pop((unit_class.__module__, unit_class.__qualname__), None)
