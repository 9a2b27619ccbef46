"""A LoRA adapter's factors: reading them, cutting them for a rank, and merging them."""

import re
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from moe_contracts import MoELoraFactors, MoEProblem, projection_tensors
from moe_core.dialects.experts import Quantize
from moe_core.tensors import plain

Adapter = Mapping[str, MoELoraFactors]  # by projection
_KEY = re.compile(r"(?:(0|[1-9][0-9]{0,9})\.)?(w[123])\.lora_([AB])")


def map_factors(adapter: Adapter, change: Callable[[Tensor], Tensor]) -> Adapter:
    return {name: MoELoraFactors(change(f.a), change(f.b), f.scale) for name, f in adapter.items()}


def shard_adapter(adapter: Adapter, span: range) -> Adapter:
    """Views of whole factors, for a part of the expert width."""
    part = slice(span.start, span.stop)
    return {
        name: MoELoraFactors(f.a[..., part], f.b, f.scale)
        if name == "w2"
        else MoELoraFactors(f.a, f.b[..., part], f.scale)
        for name, f in adapter.items()
    }


def read_adapter(
    problem: MoEProblem,
    tensors: Mapping[str, Tensor],
    scale: float,
    experts: Sequence[int],
    max_rank: int,
) -> Adapter:
    """Whole fp32 factors on the CPU, with an entry for each of `experts`. What is left out is 0."""
    shapes, adapter = problem.projections(problem.intermediate_size), {}
    by_projection = _by_expert(problem, tensors)
    for name, (outputs, inputs) in shapes.items():
        pairs = {}
        for expert, given in by_projection.get(name, {}).items():
            if len(given) < 2:
                raise ValueError(f"{name} of expert {expert} needs both lora_A and lora_B")
            a, b = pairs[expert] = given["A"], given["B"].T
            if a.shape[1] != inputs or b.shape != (len(a), outputs) or not 0 < len(a) <= max_rank:
                raise ValueError(
                    f"{name} of expert {expert} has lora_A {list(a.shape)} and lora_B "
                    f"{list(b.T.shape)}, expected [r, {inputs}] and [{outputs}, r] with r from 1 "
                    f"to max_rank={max_rank}"
                )
        if pairs:
            rank = max(len(a) for a, _ in pairs.values())
            a, b = (
                torch.zeros(len(experts), rank, size, dtype=torch.float32, device="cpu")
                for size in (inputs, outputs)
            )
            for entry, expert in enumerate(experts):
                for stack, factor in zip((a, b), pairs.get(expert, ()), strict=False):
                    stack[entry, : len(factor)] = factor
            adapter[name] = MoELoraFactors(a, b, scale)
    return adapter


def _by_expert(
    problem: MoEProblem, tensors: Mapping[str, Tensor]
) -> dict[str, dict[int, dict[str, Tensor]]]:
    """[projection][expert]["A" or "B"]"""
    count, names = problem.num_experts, problem.projections(problem.intermediate_size)
    found: dict[str, dict[int, dict[str, Tensor]]] = {}
    for key, tensor in tensors.items():
        match = _KEY.fullmatch(str(key))
        if not match or match[2] not in names or int(match[1] or 0) >= count:
            raise ValueError(
                f"unexpected tensor {key}: this layer takes keys such as 0.w1.lora_A, for "
                f"{', '.join(names)} of experts 0 to {count - 1}"
            )
        if not (isinstance(tensor, Tensor) and tensor.is_floating_point()) or tensor.is_meta:
            raise TypeError(f"{key} must be a floating-point tensor with values")
        tensor, is_stacked = plain(tensor.detach()), match[1] is None
        if not tensor.isfinite().all():
            raise ValueError(f"{key} has values that are not finite")
        if tensor.ndim != 2 + is_stacked or (is_stacked and len(tensor) not in (1, count)):
            wanted = f"a stack of {count} matrices, or of 1" if is_stacked else "a matrix"
            raise ValueError(f"{key} is {list(tensor.shape)}, expected {wanted}")
        each = enumerate(tensor.expand(count, -1, -1)) if is_stacked else [(int(match[1]), tensor)]
        for expert, factor in each:
            given = found.setdefault(match[2], {}).setdefault(expert, {})
            if given.setdefault(match[3], factor) is not factor:
                raise ValueError(f"{key} gives a factor of expert {expert} a second time")
    return found


def merged_expert(
    problem: MoEProblem,
    canonical: Mapping[str, Tensor],
    adapter: Adapter,
    entry: int,
    quantize: Quantize,
) -> dict[str, Tensor]:
    """One expert's canonical tensors with the update added, and quantized again."""
    merged = dict(canonical)
    for name, f in adapter.items():
        weight_format = problem.weight_format.of(name)
        weight = weight_format.dequantize(projection_tensors(canonical, name))
        b, a = f.b[entry].detach().to(weight), f.a[entry].detach().to(weight)
        if not (weight := weight.addmm(b.T, a, alpha=f.scale)).isfinite().all():
            raise ValueError(f"merging the adapter gives {name} values that are not finite")
        merged |= {f"{name}.{k}": t for k, t in quantize(weight, weight_format, name).items()}
    return merged
