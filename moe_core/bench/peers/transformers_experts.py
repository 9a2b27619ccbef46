"""transformers' own experts module, under each of its `experts_implementation`s."""

from dataclasses import replace
from functools import partial
from importlib import import_module

import torch
from torch import nn

from ...config.memory import free_memory
from ..candidate import Batch, Call, Candidate, CannotRunError
from .base import PeerInput, interleave


def build(implementation: str, source: PeerInput) -> Candidate:
    is_ours = implementation == "moe_core"
    if is_ours:
        import_module("moe_core.hf")
    modules = {layer: _experts(source, layer, implementation) for layer in source.layers}

    def bind(batch: Batch) -> Call:
        copies = batch.ids.numel() * source.weights.expert_bytes
        if implementation == "batched_mm" and copies > 0.4 * free_memory(source.device):
            raise CannotRunError(f"it would copy {copies / 1e9:.0f} GB of weights")
        with torch.enable_grad():
            weights = batch.weights.to(batch.x.dtype)  # as transformers' routers give them
        return partial(modules[batch.layer], batch.x, batch.ids.long(), weights)

    # Outside bf16, and before Hopper, torch's grouped product loops on the host.
    has_grouped_kernel = (
        source.device.type == "cuda"
        and source.problem.dtype == torch.bfloat16
        and torch.cuda.get_device_capability(source.device)[0] in (9, 10)
    )
    syncs = implementation == "eager" or (implementation == "grouped_mm" and not has_grouped_kernel)
    name = "plugin" if is_ours else implementation
    return replace(source.peer(name, bind), is_peer=not is_ours, capturable=not syncs)


def _experts(source: PeerInput, layer: int, implementation: str) -> nn.Module:
    from transformers import GptOssConfig, MixtralConfig
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts

    problem = source.problem
    options = {
        "num_local_experts": problem.num_experts,
        "num_experts_per_tok": problem.top_k,
        "hidden_size": problem.hidden_size,
        "intermediate_size": problem.intermediate_size,
        "experts_implementation": implementation,
    }
    module: nn.Module
    if source.is_gpt_oss():
        with torch.device("meta"):
            module = GptOssExperts(GptOssConfig.from_dict(options))
        stack = partial(source.stack, layer)
        tensors = {
            "gate_up_proj": interleave(stack("w1.weight", "w3.weight")).mT.contiguous(),
            "gate_up_proj_bias": interleave(stack("w1.bias", "w3.bias")),
            "down_proj": stack("w2.weight").mT.contiguous(),
            "down_proj_bias": stack("w2.bias"),
        }
    else:
        with torch.device("meta"):
            module = MixtralExperts(MixtralConfig.from_dict(options))
        stack = partial(source.shared_stack, layer)
        tensors = {"gate_up_proj": stack("w1.weight", "w3.weight"), "down_proj": stack("w2.weight")}
    module.load_state_dict(tensors, assign=True)
    return module.requires_grad_(False)
