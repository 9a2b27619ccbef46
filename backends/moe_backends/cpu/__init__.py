"""The CPU unit: one threaded C++ kernel from the sort to the weighted sum."""

from torch import Tensor

from moe_contracts import (
    ActivationType,
    MoEAdapters,
    MoEBlockSpec,
    MoEBorrowedWeights,
    MoEDeployment,
    MoEEligibility,
    MoEImplBase,
    MoEProblem,
    MoEProvider,
    MoEQuantMethod,
    MoERejectReason,
    MoERunContext,
    MoEStaticCapability,
    MoEUnitSetup,
    RoutingSpec,
)
from moe_contracts.adapters import GroupedProduct
from moe_contracts.block import BlockCall

from .encoding import FLOAT_CODECS, WEIGHT_FORMATS, encodings_of
from .packing import PanelQuantMethod

__all__ = ["CpuFusedMoE"]

# Those in csrc/activations.h. Listed here because the extension may not be built.
_ACTIVATIONS = (
    *("swiglu", "swiglu_clamp_after", "swiglu_bias", "situ", "geglu", "geglu_tanh"),
    *("relu2", "relu", "silu", "gelu", "identity"),
)


class CpuFusedMoE(MoEImplBase):
    """Our own vector kernels, on one packed copy of the weights in their own format."""

    family = "CPU"
    auto_priority = 100
    capabilities = MoEStaticCapability(
        device_types={"cpu"},
        dtypes=set(FLOAT_CODECS),
        weight_formats=WEIGHT_FORMATS,
        activations={ActivationType(name) for name in _ACTIVATIONS},
        supports_activation_clamp=True,
        supports_bias=True,
        supports_eplb=True,
        supports_borrowed_weights=True,
        batch_invariant=True,
        sums_in_order=True,
    )
    providers = (
        MoEProvider(
            module="moe_backends.cpu._kernels",
            install="reinstall moe-core from its checkout, with a C++ compiler: pip install .",
        ),
    )

    def __init__(self, setup: MoEUnitSetup) -> None:
        from . import binding

        super().__init__(setup)
        self._experts = binding.PackedExperts(setup, self.weights)
        self._route = binding.route

    @classmethod
    def can_implement(cls, problem: MoEProblem, deployment: MoEDeployment) -> MoEEligibility:
        encodings = encodings_of(problem, problem.activation_format)
        for name, encoding in encodings.items():
            if encoding.group % encoding.line_inputs:
                return MoEEligibility.refuse(
                    MoERejectReason.SHAPE_UNALIGNED,
                    f"{problem.weight_format.of(name).name} scales must cover a multiple of "
                    f"{encoding.line_inputs} inputs, not {encoding.group}",
                )
        if block := max(encoding.int8_block for encoding in encodings.values()):
            note = f"quantizes activations to int8 in blocks of {block}"
            return MoEEligibility.accept(note, activation_format="int8")
        return MoEEligibility.accept()

    def _get_quant_method(self) -> MoEQuantMethod:
        return PanelQuantMethod(self.setup)

    def quantize_input(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        # The kernel quantizes, after it applies an expert's own input order and scales.
        return x, None

    def run_moe(self, ctx: MoERunContext) -> Tensor:
        return self._experts.run(ctx)

    def route(self, spec: RoutingSpec, logits: Tensor) -> tuple[Tensor, Tensor] | None:
        return self._route(spec, logits)

    def bind_block(self, block: MoEBlockSpec) -> BlockCall | None:
        from .block import bind_block

        if type(self) is not CpuFusedMoE:  # the call would go round a subclass's methods
            return None
        return bind_block(self._experts, self.setup, block)

    def run_backward(self, ctx: MoERunContext, dy: Tensor) -> tuple[Tensor, Tensor] | None:
        from .training import run_backward

        return run_backward(self._experts, ctx, dy)

    def bind_products(self) -> GroupedProduct:
        from .training import bind_products

        return bind_products(self._experts, self.setup)

    def run_with_adapters(self, ctx: MoERunContext, adapters: MoEAdapters) -> Tensor | None:
        from .training import run_with_adapters

        return run_with_adapters(self._experts, self.setup, ctx, adapters)

    @classmethod
    def run_borrowed(
        cls, problem: MoEProblem, weights: MoEBorrowedWeights, ctx: MoERunContext
    ) -> Tensor:
        from . import binding

        return binding.run_borrowed(problem, weights, ctx)
