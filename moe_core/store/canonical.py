"""Checking an expert's canonical tensors on their way into a store."""

from collections.abc import Mapping

import torch
from torch import Tensor

from moe_contracts import MoEProblem, MoEUnitSetup
from moe_core.dialects.encoding import FLOATS
from moe_core.tensors import plain

from .sharding import shard_expert


def checked_expert(
    setup: MoEUnitSetup, expert: int, given: Mapping[str, Tensor], span: range | None
) -> dict[str, Tensor]:
    """`given` as `setup.canonical_specs` has it. With `span`, it is whole and is cut to that."""
    problem, specs = setup.problem, setup.canonical_specs
    width = setup.deployment.local_intermediate_size if span is None else problem.intermediate_size
    tensors = _complete(problem, width, expert, given)
    if span is not None:
        tensors = shard_expert(problem, tensors, span)
    return {key: _cast(f"{expert}.{key}", t, specs[key].dtype) for key, t in tensors.items()}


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
            tensors[key] = plain(tensor.detach())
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
