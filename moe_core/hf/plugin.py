"""experts_implementation="moe_core": our kernels on transformers' own tensors.

Nothing is cached. An optimizer, `load_state_dict` or PEFT may change the tensors between calls.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
from transformers.integrations.moe import ExpertsInterface

from moe_contracts import MoEBorrowedWeights
from moe_core.config import ModelConfig
from moe_core.layer import BorrowedConfig, run_borrowed

from .gates import activation_of, refusal

# (tokens, ids, weights) -> the weighted sum of each token's experts
Run = Callable[[Tensor, Tensor, Tensor], Tensor]

NAME = "moe_core"
_CONFIG, _DEFAULT_CONFIG = "moe_core_config", BorrowedConfig()


def register() -> None:
    ExpertsInterface.register(NAME, experts_forward)
    FP8ExpertsInterface.register(NAME, _refuse_fp8)


def uses_interface(module: nn.Module) -> bool:
    """transformers gives these flags to every module that calls its experts interface."""
    return {"has_gate", "is_transposed"} <= vars(module).keys()


def enable(model: PreTrainedModel, model_config: ModelConfig) -> None:
    config = BorrowedConfig.of(model_config)
    modules = [*filter(uses_interface, model.modules())]
    if not modules:
        raise ValueError(
            f"{type(model).__name__} is packed already, or never calls the experts interface"
        )
    model.set_experts_implementation(NAME)
    for experts in modules:
        vars(experts)[_CONFIG] = config


def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    activation, weights = activation_of(experts), borrowed_weights(experts)
    ids, config = top_k_index, experts.__dict__.get(_CONFIG, _DEFAULT_CONFIG)
    if experts._is_expert_parallel:
        ids = torch.where(ids == experts.num_experts, -1, ids)  # a route to another rank
    run = partial(run_borrowed, weights, activation=activation, config=config)
    if not experts.has_post_expert_norm:
        return run(hidden_states, ids, top_k_weights)
    return run_with_norm(run, experts._apply_post_expert_norm, hidden_states, ids, top_k_weights)


def run_with_norm(
    run: Run, norm: Callable[[Tensor, Tensor], Tensor], x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """The norm comes before the weighted sum, so each route is computed as a token of its own."""
    routes = ids.reshape(-1, 1)
    tokens = x.repeat_interleave(ids.shape[1], dim=0)
    rows = run(tokens, routes, torch.ones_like(routes, dtype=torch.float32))
    rows = norm(rows, routes[:, 0].clamp(min=0))
    rows = torch.where(routes >= 0, rows.float() * weights.reshape(-1, 1), 0)
    return rows.view(*ids.shape, rows.shape[1]).sum(dim=1).to(x.dtype)


def borrowed_weights(experts: Any) -> MoEBorrowedWeights:
    first = experts.gate_up_proj if experts.has_gate else experts.up_proj
    w2, first_bias, b2 = experts.down_proj, None, None
    if first.dtype.itemsize == 1 or not first.is_floating_point():
        raise refusal(experts, f"{first.dtype} weights; moe_core.hf.load_model does")
    if experts.is_transposed:
        first, w2 = first.mT, w2.mT
    if experts.has_bias:
        first_bias = experts.gate_up_proj_bias if experts.has_gate else experts.up_proj_bias
        b2 = experts.down_proj_bias
    if not experts.has_gate:
        return MoEBorrowedWeights(w1=first, w3=None, w2=w2, b1=first_bias, b2=b2)

    def halves(both: Tensor) -> tuple[Tensor, ...]:
        return both.chunk(2, dim=1) if experts.is_concatenated else (both[:, 0::2], both[:, 1::2])

    w1, w3 = halves(first)
    b1, b3 = (None, None) if first_bias is None else halves(first_bias)
    return MoEBorrowedWeights(w1=w1, w3=w3, w2=w2, b1=b1, b3=b3, b2=b2)


def _refuse_fp8(experts: nn.Module, *args: object, **kwargs: object) -> Tensor:
    raise refusal(experts, "FP8 weights in place; moe_core.hf.load_model does, packed")
