"""transformers' own experts module, under each of its `experts_implementation`s."""

from functools import partial
from importlib import import_module

import torch
from torch import Tensor, nn

from ..candidate import Batch, Call, Candidate, CannotRunError
from ..machine import free_memory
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
    return source.peer(name, bind, is_peer=not is_ours, capturable=not syncs)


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
    is_gpt_oss = source.is_gpt_oss()
    with torch.device("meta"):
        module: nn.Module = (
            GptOssExperts(GptOssConfig.from_dict(options))
            if is_gpt_oss
            else MixtralExperts(MixtralConfig.from_dict(options))
        )
    tensors = _gpt_oss_tensors(source, layer) if is_gpt_oss else _mixtral_tensors(source, layer)
    module.load_state_dict(tensors, assign=True)
    return module.requires_grad_(False)


def _mixtral_tensors(source: PeerInput, layer: int) -> dict[str, Tensor]:
    return {
        "gate_up_proj": source.shared_stack(layer, "w1.weight", "w3.weight"),
        "down_proj": source.shared_stack(layer, "w2.weight"),
    }


def _gpt_oss_tensors(source: PeerInput, layer: int) -> dict[str, Tensor]:
    return {
        "gate_up_proj": interleave(source.stack(layer, "w1.weight", "w3.weight")).mT.contiguous(),
        "gate_up_proj_bias": interleave(source.stack(layer, "w1.bias", "w3.bias")),
        "down_proj": source.stack(layer, "w2.weight").mT.contiguous(),
        "down_proj_bias": source.stack(layer, "w2.bias"),
    }
