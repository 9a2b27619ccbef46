"""What has to be known about a family of models to read its MoE layers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields

import torch
from torch import Tensor

from moe_contracts import Activation, SimpleActivation, SwigluActivation
from moe_core.dialects.experts import FusedLayout
from moe_core.dialects.settings import Settings
from moe_core.dialects.stored import StoredTensor
from moe_core.routing import BaseMoeRoutingMethod

# (a tensor's aliases within the block, its shape, its dtype) -> its values
TensorReader = Callable[[tuple[str, ...], tuple[int, ...], torch.dtype], Tensor]


@dataclass(frozen=True, kw_only=True)
class LayerInfo:
    """What a family builds one layer's routing method from."""

    config: Settings
    layer_idx: int
    num_experts: int
    top_k: int
    tensor: TensorReader


def gated_activation(config: Settings) -> Activation:
    gelu, tanh_gelu = SimpleActivation("Geglu"), SimpleActivation("GegluTanh")
    choices = {
        "silu": SwigluActivation(),
        "swish": SwigluActivation(),
        "gelu": gelu,
        "gelu_pytorch_tanh": tanh_gelu,
        "gelu_new": tanh_gelu,
    }
    return config.choice(("hidden_act", "hidden_activation"), choices, "silu")


def every_layer(config: Settings) -> list[bool]:
    return [True] * config.integer("num_hidden_layers")


def no_shared_expert(config: Settings) -> int:
    return 0


@dataclass(frozen=True, kw_only=True)
class MoEFamily:
    """A tuple of names holds the aliases of one thing. Tensor names are relative to the block."""

    routing: Callable[[LayerInfo], BaseMoeRoutingMethod]
    activation: Callable[[Settings], Activation] = gated_activation
    moe_layers: Callable[[Settings], list[bool]] = every_layer  # one flag for each decoder layer

    num_experts: tuple[str, ...] = ("num_experts", "num_local_experts", "n_routed_experts")
    top_k: tuple[str, ...] = ("num_experts_per_tok",)
    intermediate_size: tuple[str, ...] = ("moe_intermediate_size",)
    latent_size: tuple[str, ...] = ()  # if the config sets it, experts work at this width
    defaults: Mapping[str, object] = field(default_factory=dict)  # for keys left out of a config

    block: tuple[str, ...] = ("mlp",)
    beside_block: tuple[str, ...] = ()  # modules of the decoder layer that count as the block's
    router: tuple[str, ...] = ("gate",)
    router_has_bias: bool = False
    router_softcap: tuple[str, ...] = ()  # a config key: logits are c * tanh(z / c)
    fused_layout: FusedLayout = field(default_factory=FusedLayout)
    experts_have_bias: bool = False
    apply_router_weight_on_input: bool = False

    shared_width: Callable[[Settings], int] = no_shared_expert
    shared_expert: tuple[str, ...] = ("shared_experts", "shared_expert", "shared_mlp")
    shared_gate: tuple[str, ...] = ()  # the shared output is multiplied by its sigmoid
    dense_bias: tuple[str, ...] = ()  # a config key: shared and latent projections have biases
    has_branch_norms: bool = False  # Gemma 4's norms around the router and around each branch


@dataclass(frozen=True, kw_only=True)
class ExtendedFamily(MoEFamily):
    """What only a few built-in families need, kept out of the public class."""

    # (config, layer) -> the activations of the routed experts and of the shared one
    layer_activations: Callable[[Settings, int], tuple[Activation, Activation]] | None = None
    adapt_config: Callable[[Settings], Settings] = lambda config: config
    # (config, a tensor's name within the block) -> its usual name, or None to leave it out
    adapt_name: Callable[[Settings, str], str | None] = lambda config, name: name
    # (a tensor's key in the checkpoint, the tensor) -> the tensor in its usual layout
    adapt_tensor: Callable[[str, StoredTensor], StoredTensor] = lambda key, tensor: tensor
    left_out: str = ""  # experts that the model has beside those that the family describes


def extended(family: MoEFamily) -> ExtendedFamily:
    if isinstance(family, ExtendedFamily):
        return family
    return ExtendedFamily(**{own.name: getattr(family, own.name) for own in fields(MoEFamily)})
