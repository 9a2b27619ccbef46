"""Puts the rest of a transformers model on the CPU kernel: linear layers, norms and blocks."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from torch import nn
from transformers import PreTrainedModel

from moe_contracts import ActivationFormat, Int8Format, WeightFormat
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
from .sites import Site

# These and the output head get int8, whatever the others get. In 4 bits, Granite's queries,
# keys and values cost it more perplexity than all of its experts do.
_ATTENTION_INPUTS = re.compile(r"(^|_)(q|k|v|kv|qkvz?|query|key|value)(_|$)")
# A gate that has fewer outputs decides much, and weighs nothing.
_LEAST_OUTPUTS = 16
_ROUTERS = ("gate", "router")


def use_cpu_kernel(model: PreTrainedModel, sites: Collection[Site]) -> None:
    use_kernel_for_linears(model)
    for module in model.modules():
        is_packed = isinstance(module._parameters.get("weight"), PackedWeight)
        if is_packed and save_without_unpacking not in module._state_dict_hooks.values():
            module.register_state_dict_post_hook(save_without_unpacking)
    if kernels := dense_kernels():
        use_kernel_for_norms(model, kernels)
        use_kernel_for_rotary(model)
        yield_to_other_programs(model)
        for site in sites:
            description = site.description
            # A trial on ordinary numbers would miss a limit that only the shared expert has.
            if description and len(set(description.activations(site.layer_idx))) == 1:
                use_one_call(model.get_submodule(site.block_path), description.family)


def formats_of_linears(
    model: PreTrainedModel, sites: Collection[Site], weight_format: WeightFormat
) -> dict[str, WeightFormat]:
    """By path. Routers are left out, and those that are quantized already or do not fit."""
    routers = tuple(f"{site.block_path}.{name}." for site in sites for name in _ROUTERS)
    head, formats = model.get_output_embeddings(), {}
    for name, module in model.named_modules():
        if type(module) is not nn.Linear or f"{name}.".startswith(routers):
            continue
        is_sensitive = module is head or _ATTENTION_INPUTS.search(name.rpartition(".")[2])
        chosen, (n, k) = Int8Format() if is_sensitive else weight_format, module.weight.shape
        fits = n >= _LEAST_OUTPUTS and k % chosen.input_multiple == 0
        if fits and not isinstance(module.weight, PackedWeight):
            formats[name] = chosen
    return formats


def quantize_linears(
    model: PreTrainedModel,
    formats: Mapping[str, WeightFormat],
    activation_format: ActivationFormat | None,
    kernels: DenseKernels,
) -> None:
    owners: dict[int, list[nn.Module]] = defaultdict(list)  # an embedding may share its weight
    for module in model.modules():
        owners[id(module._parameters.get("weight"))].append(module)
    for name, chosen in formats.items():
        weight = model.get_parameter(f"{name}.weight")
        if isinstance(weight, PackedWeight):  # it is tied to an earlier one
            continue
        with errors_about(name):
            tensors = quantize(weight.detach(), chosen, "w1")
        n, k = weight.shape
        if (matrix := kernels.pack(tensors, (n, k), chosen, activation_format)) is not None:
            packed = nn.Parameter(packed_weight(matrix, weight.dtype), weight.requires_grad)
            for owner in owners[id(weight)]:
                owner.weight = packed
