"""Checking weights on their way into a unit, and the layout of a state dict."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_contracts import MoEImplBase, MoEProblem
from moe_contracts.weight_owner import stage_weights, unpack_slot
from moe_core.dialects.encoding import FLOATS

from .sharding import shard_expert
from .weight_keys import ExpertReader

FORMAT_VERSION = 1
_VERSION_KEY = "format_version"
_SPAN_KEY = "width_span"  # [start, stop] of the expert width; only in a tensor-parallel shard


def one_dict(weights: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    if isinstance(weights, list | tuple) and len(weights) == 1:
        weights = weights[0]
    if not isinstance(weights, Mapping):
        raise TypeError("weights must be a dict of tensors, or a list of one such dict")
    return dict(weights)


def saved_state(unit: MoEImplBase, local_experts: Sequence[int], span: range) -> dict[str, Tensor]:
    """Copies of this rank's canonical tensors. Before loading they are meta tensors."""
    state = {_VERSION_KEY: torch.tensor(FORMAT_VERSION, device="cpu")}
    if len(span) != unit.setup.problem.intermediate_size:
        state[_SPAN_KEY] = torch.tensor([span.start, span.stop], device="cpu")
    for expert, slot in {e: slot for slot, e in enumerate(local_experts) if e >= 0}.items():
        if unit.weights_loaded:
            tensors = unpack_slot(unit, slot)
        else:
            specs = unit.setup.canonical_specs.items()
            tensors = {key: torch.empty(s.shape, dtype=s.dtype, device="meta") for key, s in specs}
        for key in unit.setup.canonical_specs:
            state[f"{expert}.{key}"] = tensors[key].clone(memory_format=torch.contiguous_format)
    return state


def take_header(state: dict[str, Tensor], span: range) -> bool:
    """Check and remove a state dict's own entries. True if its tensors are sharded already."""
    version = state.pop(_VERSION_KEY, None)
    if version is not None and (version.numel() != 1 or version.item() != FORMAT_VERSION):
        raise ValueError(
            f"{_VERSION_KEY} is {version.tolist()}, and this release reads {FORMAT_VERSION}"
        )
    saved = state.pop(_SPAN_KEY, None)
    if saved is not None and saved.tolist() != [span.start, span.stop]:
        raise ValueError(
            f"these weights are the shard {saved.tolist()} of the expert width, "
            f"but this rank holds {[span.start, span.stop]}"
        )
    return saved is not None


def stage(
    unit: MoEImplBase,
    local_experts: Sequence[int],
    read: ExpertReader,
    span: range,
    is_sharded: bool,
) -> Mapping[str, Tensor]:
    problem = unit.setup.problem
    if unit.setup.device.type == "meta":
        raise RuntimeError("the layer is on the meta device: call to_empty(device=...) first")

    def read_slot(slot: int) -> dict[str, Tensor] | None:
        expert = local_experts[slot]
        if expert < 0:
            return None
        width = len(span) if is_sharded else problem.intermediate_size
        tensors = _complete(problem, width, expert, read(expert))
        if not is_sharded:
            tensors = shard_expert(problem, tensors, span)
        specs = unit.setup.canonical_specs
        return {key: _cast(f"{expert}.{key}", t, specs[key].dtype) for key, t in tensors.items()}

    return stage_weights(unit, read_slot)


def _complete(
    problem: MoEProblem, width: int, expert: int, given: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Exactly the canonical tensors, in their shapes, with defaults filled in."""
    tensors = {}
    for projection, (n, k) in problem.projections(width).items():
        for suffix, canonical in problem.canonical_tensors(projection).items():
            key, shape = f"{projection}.{suffix}", canonical.spec(n, k).shape
            tensor = given.get(key)
            if tensor is None and canonical.default is not None:
                tensor = torch.full(shape, canonical.default, dtype=canonical.dtype, device="cpu")
            if tensor is None:
                cause = "" if given else f": expert {expert} lives on this rank, and was not given"
                raise ValueError(f"missing tensor {expert}.{key}{cause}")
            if tensor.is_meta:
                raise ValueError(f"{expert}.{key} is a meta tensor, which holds no values")
            if not shape and tensor.numel() == 1:
                tensor = tensor.reshape(())
            if tensor.shape != shape:
                raise ValueError(f"{expert}.{key} is {list(tensor.shape)}, expected {list(shape)}")
            tensors[key] = tensor.detach()
    if surplus := sorted(given.keys() - tensors.keys()):
        raise ValueError(f"unexpected tensor {expert}.{surplus[0]}")
    return tensors


def _cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    if (tensor.dtype, dtype) == (torch.float8_e8m0fnu, torch.uint8):
        return tensor.view(dtype)
    if tensor.dtype not in FLOATS or dtype not in FLOATS:
        raise ValueError(f"{name} is {tensor.dtype}, expected {dtype}")
    cast = tensor.to(dtype)
    if dtype == torch.float16 and bool((cast.isinf() & tensor.isfinite()).any()):
        raise ValueError(f"{name} has values too large for {dtype}")
    return cast
