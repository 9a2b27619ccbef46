"""Puts the rest of a transformers model on the CPU kernel: linear layers, norms and blocks."""

import re
from collections import defaultdict
from collections.abc import Collection

from torch import nn
from transformers import PreTrainedModel

from moe_contracts import ActivationFormat, Int8Format, WeightFormat
from moe_core.checkpoint.description import ModelDescription
from moe_core.config.schema import errors_about
from moe_core.dense.linear import use_kernel_for_linears
from moe_core.dense.packed_weight import PackedWeight, packed_weight, save_without_unpacking
from moe_core.dense.quantizing import quantize
from moe_core.dense_kernels import DenseKernels
from moe_core.resolution.discovery import dense_kernels

from .blocks import use_one_call
from .crowding import yield_to_other_programs
from .norms import use_kernel_for_norms
from .rotary import use_kernel_for_rotary
from .routers import router_of

# These and the output head get int8, whatever the others get. In 4 bits, Granite's queries,
# keys and values cost it more perplexity than all of its experts do.
_ATTENTION_INPUTS = re.compile(r"(^|_)(q|k|v|kv|qkvz?|query|key|value)(_|$)")
# A gate that has fewer outputs decides much, and weighs nothing.
_LEAST_OUTPUTS = 16


def use_cpu_kernel(
    model: PreTrainedModel, description: ModelDescription, blocks: Collection[nn.Module]
) -> None:
    use_kernel_for_linears(model)
    for module in model.modules():
        is_packed = isinstance(module._parameters.get("weight"), PackedWeight)
        if is_packed and save_without_unpacking not in module._state_dict_hooks.values():
            module.register_state_dict_post_hook(save_without_unpacking)
    if kernels := dense_kernels():
        use_kernel_for_norms(model, kernels)
        use_kernel_for_rotary(model)
        yield_to_other_programs(model)
        for block in blocks:
            use_one_call(block, description.family)


def quantize_linears(
    model: PreTrainedModel,
    description: ModelDescription,
    blocks: Collection[nn.Module],
    weight_format: WeightFormat,
    activation_format: ActivationFormat | None,
    kernels: DenseKernels,
) -> None:
    """All but the routers, and those that are quantized already or do not fit the format."""
    routers = {part for block in blocks for part in router_of(block, description).modules()}
    owners: dict[int, list[nn.Module]] = defaultdict(list)  # an embedding may share its weight
    for module in model.modules():
        owners[id(module._parameters.get("weight"))].append(module)
    head = model.get_output_embeddings()
    for name, module in model.named_modules():
        if type(module) is not nn.Linear or module in routers:
            continue
        is_sensitive = module is head or _ATTENTION_INPUTS.search(name.rpartition(".")[2])
        weight, chosen = module.weight, Int8Format() if is_sensitive else weight_format
        n, k = weight.shape
        if isinstance(weight, PackedWeight) or n < _LEAST_OUTPUTS or k % chosen.input_multiple:
            continue
        with errors_about(name):
            tensors = quantize(weight.detach(), chosen, "w1")
        if (matrix := kernels.pack(tensors, (n, k), chosen, activation_format)) is not None:
            packed = nn.Parameter(packed_weight(matrix, weight.dtype), weight.requires_grad)
            for owner in owners[id(weight)]:
                owner.weight = packed
