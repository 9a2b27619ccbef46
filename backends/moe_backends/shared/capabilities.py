"""What the CUDA units have in common. Each derives its own with `dataclasses.replace`."""

from dataclasses import replace

import torch

from moe_contracts import ActivationType, MoEStaticCapability

# Experts can move, because a `Packing` stores all that belongs to one under its slot.
BF16_ON_CUDA = MoEStaticCapability(
    device_types={"cuda"}, dtypes={torch.bfloat16}, supports_eplb=True
)
# For a unit whose kernel only multiplies, and which leaves biases and the activation to torch.
ANY_ACTIVATION_AND_BIAS = replace(
    BF16_ON_CUDA,
    activations=set(ActivationType),
    supports_activation_clamp=True,
    supports_bias=True,
)
# The epilogue of TensorRT-LLM's kernels, which FlashInfer ships too.
SWIGLU_AND_BIAS = replace(
    ANY_ACTIVATION_AND_BIAS, activations={ActivationType.Swiglu, ActivationType.SwigluBias}
)
