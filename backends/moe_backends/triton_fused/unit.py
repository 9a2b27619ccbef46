"""The Triton unit. Its methods import the kernels, so that listing it needs no triton."""

import functools

import torch
from torch import Tensor

from moe_contracts import (
    ActivationType,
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

from .encoding import KernelFormat, can_multiply_in_fp8, encodings_of
from .experts import borrowed_experts, stored_experts
from .packing import TritonQuantMethod
from .tiles import default_choice, tile_choices

_MOST_SLOTS = 1024
# Under expert parallelism most pairs are other ranks', and the host cannot know how many.
MOST_SCRATCH = 1_400_000_000
# Those in kernels/activations.py, where swiglu runs as swiglu_bias.
_ACTIVATIONS = (
    *("swiglu", "swiglu_clamp_after", "swiglu_bias", "situ", "geglu", "geglu_tanh"),
    *("relu2", "relu", "silu", "gelu", "identity"),
)


class TritonFusedMoE(MoEImplBase):
    """Our own GPU kernels, for SM80 and later. Quantized weights stay packed."""

    family = "TRITON"
    auto_priority = 100
    providers = (
        MoEProvider(
            module="triton",
            distributions=("triton", "pytorch-triton"),
            versions=">=3.6",
            install="pip install 'moe-core[triton]'",
        ),
    )
    capabilities = MoEStaticCapability(
        device_types={"cuda", "cpu"},
        dtypes={torch.float32, torch.float16, torch.bfloat16},
        weight_formats={
            *("unquantized", "fp8_tensor", "fp8_channel", "fp8_block", "mxfp8", "mxfp4", "nvfp4"),
            *("int4", "int8", "int_zero_point", "int_input_order", "int_pre_quant_scale"),
            *("block_int", "mixed"),
        },
        activations={ActivationType(name) for name in _ACTIVATIONS},
        supports_activation_clamp=True,
        supports_bias=True,
        supports_eplb=True,
        supports_borrowed_weights=True,
    )

    def __init__(self, setup: MoEUnitSetup) -> None:
        super().__init__(setup)
        self._experts = stored_experts(setup.problem, _encodings(setup), self.weights)

    @classmethod
    def can_implement(cls, problem: MoEProblem, deployment: MoEDeployment) -> MoEEligibility:
        env = deployment.env
        if env.device_type == "cpu" and not env.triton_interpreter:
            return MoEEligibility.refuse(
                MoERejectReason.DEVICE_UNSUPPORTED,
                "it needs a CUDA device, or TRITON_INTERPRET=1 to be interpreted on the CPU",
            )
        if env.device_type == "cuda" and (env.sm is None or env.sm < 80):
            return MoEEligibility.refuse(
                MoERejectReason.SM_UNSUPPORTED, f"it needs SM80 or later, not SM{env.sm}"
            )
        if deployment.num_local_slots > _MOST_SLOTS:
            return MoEEligibility.refuse(
                MoERejectReason.SHAPE_UNSUPPORTED,
                f"it holds up to {_MOST_SLOTS} experts on a rank, not {deployment.num_local_slots}",
            )
        in_fp8 = can_multiply_in_fp8(problem) and (env.sm is None or env.sm >= 90)
        return MoEEligibility.accept(
            "Triton's interpreter runs the kernels, slowly" if env.triton_interpreter else "",
            by_name_only=env.triton_interpreter,
            activation_format="fp8" if in_fp8 else None,
        )

    @classmethod
    def tuning_choices(cls, problem: MoEProblem, deployment: MoEDeployment) -> tuple[str, ...]:
        in_fp8 = cls.can_implement(problem, deployment).activation_format == "fp8"
        encodings = encodings_of(problem.weight_format, fp8_activations=in_fp8)
        return tile_choices(encodings.values(), problem.dtype, deployment.env.sm or 90)

    def _get_quant_method(self) -> MoEQuantMethod:
        return TritonQuantMethod(self.setup, _encodings(self.setup))

    def quantize_input(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.setup.activation_format is None:
            return x, None
        from .forward import quantize

        return quantize(self._experts.first.encoding, x)

    def route(self, spec: RoutingSpec, logits: Tensor) -> tuple[Tensor, Tensor] | None:
        from .routing import route_tokens

        return route_tokens(spec, logits)

    def run_moe(self, ctx: MoERunContext) -> Tensor:
        from .forward import run_experts

        deployment, (num_tokens, top_k) = self.setup.deployment, ctx.slot_ids.shape
        rows_per_slot = num_tokens * top_k / deployment.num_slots
        if deployment.use_dp:  # an all-to-all sends only tokens that have an expert here
            rows_per_slot = max(rows_per_slot, num_tokens / deployment.num_local_slots)
        choice = self.setup.tuned_choice(num_tokens) if self.setup.tuning else None
        choice = choice or default_choice(rows_per_slot, beside_exchanges=deployment.use_dp)
        most_scratch = MOST_SCRATCH if deployment.ep_size > 1 else None
        return run_experts(self._experts, ctx, choice, most_scratch)

    def bind_products(self) -> GroupedProduct:
        from .products import multiply

        return functools.partial(multiply, self._experts)

    @classmethod
    def run_borrowed(
        cls, problem: MoEProblem, weights: MoEBorrowedWeights, ctx: MoERunContext
    ) -> Tensor:
        from .forward import run_experts

        experts = borrowed_experts(problem, weights)
        return run_experts(experts, ctx, default_choice(ctx.slot_ids.numel() / experts.num_slots))


def _encodings(setup: MoEUnitSetup) -> dict[str, KernelFormat]:
    fp8_activations = setup.activation_format == "fp8"
    return encodings_of(setup.problem.weight_format, fp8_activations=fp8_activations)
