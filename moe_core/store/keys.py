"""The keys of a state dict, and the other forms that `load_weights` takes."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moe_contracts import BlockIntFormat, IntFormat, MixedFormat, MoEProblem, UnquantizedFormat
from moe_core.dialects.encoding import PLAIN, Encoding
from moe_core.dialects.experts import FusedLayout, StoredExperts
from moe_core.dialects.floats import FloatCodes
from moe_core.dialects.integers import SignedBytes, SignedColumnPairs, SignedRowPairs
from moe_core.dialects.stored import StoredTensor, in_memory, listed
from moe_core.tensors import plain

# A global expert id -> its tensors under keys such as "w1.weight"
ExpertReader = Callable[[int], Mapping[str, Tensor]]

_FORMAT_VERSION = 1
_VERSION_KEY = "format_version"
_SPAN_KEY = "width_span"  # [start, stop] of the expert width; only in a tensor-parallel shard
_PER_EXPERT_KEY = re.compile(r"(0|[1-9][0-9]{0,9})\.(.+)")
_DIALECT_SUFFIXES = ("weight", "weight_scale", "weight_scale_inv", "input_scale")


def state_header(problem: MoEProblem, span: range) -> dict[str, Tensor]:
    """A state dict's entries that belong to no expert."""
    header = {_VERSION_KEY: torch.tensor(_FORMAT_VERSION, device="cpu")}
    if len(span) != problem.intermediate_size:
        header[_SPAN_KEY] = torch.tensor([span.start, span.stop], device="cpu")
    return header


def read_weights(
    problem: MoEProblem, span: range, weights: dict[str, Tensor]
) -> tuple[ExpertReader, bool]:
    """A reader of `weights`, which loses its header; and whether they are sharded already."""
    version, shard = weights.pop(_VERSION_KEY, None), weights.pop(_SPAN_KEY, None)
    if version is not None and (version.numel() != 1 or version.item() != _FORMAT_VERSION):
        raise ValueError(
            f"{_VERSION_KEY} is {version.tolist()}, and this release reads {_FORMAT_VERSION}"
        )
    if shard is None:
        return _expert_reader(problem, weights), False
    if shard.tolist() != [span.start, span.stop]:
        raise ValueError(
            f"these weights are the shard {shard.tolist()} of the expert width, "
            f"but this rank holds {[span.start, span.stop]}"
        )
    return _expert_reader(replace(problem, intermediate_size=len(span)), weights), True


def _expert_reader(problem: MoEProblem, weights: Mapping[str, Tensor]) -> ExpertReader:
    """Raises for any key that nothing would consume. The caller checks what an expert holds."""
    known = problem.canonical_specs(problem.intermediate_size)
    is_fused = "gate_up_proj" in weights or "down_proj" in weights
    is_ours = type(problem.weight_format).__module__.startswith("moe_contracts.")
    # TensorRT-LLM has no keys for these.
    is_ours = is_ours and not isinstance(problem.weight_format, BlockIntFormat | MixedFormat)
    if is_fused and not is_ours:
        raise ValueError(f"{problem.weight_format.name} has no fused form: give each expert's keys")
    is_quantized = is_ours and problem.weight_format != UnquantizedFormat()
    if is_fused or (is_quantized and _is_dialect(known, weights)):
        return _dialect_reader(problem, weights)
    experts: dict[int, dict[str, Tensor]] = {}
    for key, tensor in weights.items():
        match = _PER_EXPERT_KEY.fullmatch(str(key))
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{key} must be a tensor, got {type(tensor).__name__}")
        if match and int(match[1]) < problem.num_experts:
            if match[2] in known:
                experts.setdefault(int(match[1]), {})[match[2]] = tensor
                continue
            if match[2].startswith("w3.") and tensor.numel() == 0:  # TensorRT-LLM's "no gate"
                continue
        raise ValueError(
            f"unexpected tensor {key}: this layer takes {', '.join(known)} "
            f"for experts 0 to {problem.num_experts - 1}"
        )
    return lambda expert: experts.get(expert, {})


def _is_dialect(known: Collection[str], weights: Mapping[str, Tensor]) -> bool:
    """Whether some key is one that TensorRT-LLM has, and the canonical format has not."""
    foreign = {f"w2.{suffix}" for suffix in _DIALECT_SUFFIXES}.difference(known)
    return any(str(key).partition(".")[2] in foreign for key in weights)


def _dialect_reader(problem: MoEProblem, weights: Mapping[str, Tensor]) -> ExpertReader:
    """TensorRT-LLM's fused form, and its quantized keys for each expert."""
    stored: dict[str, StoredTensor] = {}
    for key, value in weights.items():
        tensor, name = _stored(str(key), value), str(key)
        if not problem.activation.is_gated:  # it keeps the name where there is no gate
            name = name.replace("gate_up_proj", "w1")
        if name in stored:
            raise ValueError(f"unexpected tensor {key}: {stored[name].origin} gives the same")
        if 0 not in tensor.shape or ".w3." not in name:
            stored[name] = tensor
    weight_format, layout = problem.weight_format, FusedLayout(transposed=True)

    def encoding_of(module: str, tensors: Mapping[str, StoredTensor]) -> Encoding:
        if weight_format == UnquantizedFormat():
            return PLAIN
        if not isinstance(weight_format, IntFormat):
            return FloatCodes(weight_format=weight_format)
        if weight_format.bits == 8:
            return SignedBytes(weight_format=weight_format)
        is_custom = "weight_scale_inv" in tensors  # W4A8_CUSTOM packs along the other axis
        return (SignedColumnPairs if is_custom else SignedRowPairs)(weight_format=weight_format)

    if isinstance(weight_format, IntFormat):
        scaled = next((key for key in stored if key.endswith("pre_quant_scale")), None)
        if scaled and not weight_format.has_pre_quant_scale:
            raise ValueError(
                f"unexpected tensor {scaled}: it needs QuantConfig(pre_quant_scale=True)"
            )
        if not scaled and weight_format.has_pre_quant_scale:
            raise ValueError("missing tensor pre_quant_scale, which the QuantConfig asks for")
    experts = StoredExperts(stored, problem, layout, encoding_of, "the weights")
    return lambda expert: experts.read(expert, weight_format)


def _stored(key: str, value: object) -> StoredTensor:
    """A fused value may be a list with one tensor for each expert."""
    parts: Sequence[Any] = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(part, Tensor) for part in parts):
        raise TypeError(f"{key} must be a tensor, got {type(value).__name__}")
    if any(part.is_meta for part in parts):
        raise ValueError(f"{key} is a meta tensor, which holds no values")
    if len({(part.shape, part.dtype) for part in parts}) != 1:
        raise ValueError(f"the tensors in {key} must have one shape and one dtype")
    parts = [plain(part) for part in parts]
    return in_memory(key, parts[0]) if isinstance(value, Tensor) else listed(key, parts)
