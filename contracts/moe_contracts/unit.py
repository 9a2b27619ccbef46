"""The execution unit, and its registration by subclassing."""

from abc import ABCMeta, abstractmethod
from typing import Any, ClassVar, NoReturn

from torch import Tensor

from .adapters import GroupedProduct, MoEAdapters
from .block import BlockCall, MoEBlockSpec
from .context import MoEBorrowedWeights, MoEEplbBinding, MoERunContext, MoEUnitSetup
from .eligibility import MoEEligibility
from .execution import (
    MoEExecutionContractMixin,
    MoEInputRequirement,
    MoEProvider,
    MoESchedulerKind,
    MoEStaticCapability,
)
from .problem import MoEDeployment, MoEProblem
from .registry import Registry
from .routing import RoutingSpec
from .weight_owner import MoEWeightOwnerMixin

# The framework's own. The last two are hooks in TensorRT-LLM, and here nothing would call them.
_SEALED = ("forward", "weights_loaded", "traced_output", "create_weights", "load_weights")
UNIT_REGISTRY: "Registry[MoEImplBase]" = Registry()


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
        cls.auto_priority = cls.__dict__.get("auto_priority")
        check_declarations(cls)
        UNIT_REGISTRY.add(cls)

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

    def bind_block(self, block: MoEBlockSpec) -> BlockCall | None:
        """One call for a whole block; None leaves its steps to the wrapper.

        `call(x, with_ids)` gets contiguous x [..., H] in the layer's dtype, with 1 to
        `max_num_tokens` rows. It returns a new tensor like x, and the chosen ids if asked.
        Slot s holds expert `binding.slot_start + s`. Those of other ranks add nothing.
        """
        return None

    def run_backward(self, ctx: MoERunContext, dy: Tensor) -> tuple[Tensor, Tensor] | None:
        """New fp32 gradients of `ctx.x` and `ctx.weights`; None leaves them to the products.

        `ctx` is as for `run_moe`, with x not quantized, and `dy` is like x. A weight whose id is
        -1 gets 0.
        """
        return None

    def bind_products(self) -> GroupedProduct | None:
        """The unit's own products for backward passes and adapters; None leaves them to torch."""
        return None

    def run_with_adapters(self, ctx: MoERunContext, adapters: MoEAdapters) -> Tensor | None:
        """As `run_moe`, with LoRA and with x not quantized; None leaves it to the products."""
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


def check_declarations(unit: type[MoEImplBase]) -> None:
    """Every layer reads every unit's declarations, so a malformed one must not be registered."""
    for name in _SEALED:
        if getattr(unit, name, None) is not getattr(MoEImplBase, name, None):
            raise TypeError(f"{unit.__name__} may not define {name}: the framework owns it")
    kinds: dict[str, tuple[Any, str]] = {
        "family": (str, "a string"),
        "auto_priority": (int | None, "an int or None"),
        "scheduler_kind": (MoESchedulerKind, "a MoESchedulerKind"),
        "capabilities": (MoEStaticCapability, "a MoEStaticCapability"),
        "input_requirement": (MoEInputRequirement, "a MoEInputRequirement"),
        "providers": (tuple, "a tuple"),
    }
    for name, (kind, wanted) in kinds.items():
        if not isinstance(value := getattr(unit, name), kind):
            raise TypeError(f"{unit.__name__}.{name} must be {wanted}, got {value!r}")
    for provider in unit.providers:
        if not isinstance(provider, MoEProvider):
            raise TypeError(f"{unit.__name__}.providers holds {provider!r}, not a MoEProvider")


def build_unit(
    unit_class: type[MoEImplBase], setup: MoEUnitSetup, *, shared_memory: bool = False
) -> MoEImplBase:
    """The wrapper's way past the guard on construction."""
    unit = unit_class.__new__(unit_class)
    vars(unit)["_in_shared_memory"] = shared_memory  # before the unit can bind an address
    unit_class.__init__(unit, setup)
    return unit
