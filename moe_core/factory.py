"""The way in for model authors."""

from typing import Any

import torch

from moe_contracts import Activation, MoEProblem, SwigluActivation
from moe_core.config import ModelConfig, QuantConfig
from moe_core.layer import ConfigurableMoE
from moe_core.layer.trainable import TrainableMoE
from moe_core.routing import BaseMoeRoutingMethod


def create_moe(
    routing_method: BaseMoeRoutingMethod,
    num_experts: int | None = None,
    hidden_size: int | None = None,
    intermediate_size: int | None = None,
    dtype: torch.dtype | None = None,
    *,
    device: torch.device | str | None = None,
    model_config: ModelConfig | None = None,
    activation: Activation = SwigluActivation(),
    bias: bool = False,
    layer_idx: int | None = 0,
    apply_router_weight_on_input: bool = False,
    override_quant_config: QuantConfig | None = None,
    communication_method: str | None = None,
    reduce_results: bool | None = None,
    trainable: bool = False,
) -> ConfigurableMoE:
    """A layer on the fastest unit that is right for these arguments. Load its weights next.

    Sizes and dtype that are left out come from `model_config.pretrained_config`; failing that,
    dtype and device are torch's defaults. With several ranks, all must call this together, and
    `reduce_results` must be stated unless each has its own tokens. With `trainable`, the experts
    are initialized parameters.
    """
    arguments = {name: value for name, value in locals().items() if name != "trainable"}
    return (TrainableMoE if trainable else ConfigurableMoE)(**arguments)


def arguments_of(problem: MoEProblem) -> dict[str, Any]:
    """The keywords of `create_moe` that give this problem. Its `top_k` is the routing method's."""
    given = dict(vars(problem))
    formats = {name: given.pop(name) for name in ("weight_format", "activation_format")}
    del given["top_k"], given["borrowed_weights"]
    return given | {"override_quant_config": QuantConfig(**formats)}
