"""The checks on a call's tensors. Nothing unchecked reaches a kernel."""

import torch
from torch import Tensor

from moe_contracts import MoEProblem
from moe_core.config.dtypes import FLOAT_DTYPES
from moe_core.tensors import plain

_ID_DTYPES = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)


def checked_rows(
    x: Tensor, problem: MoEProblem, device: torch.device, output_dtype: torch.dtype | None
) -> Tensor:
    """Contiguous [T, H]."""
    x = _tensor("x", x)
    shape = x.shape
    if not shape or shape[-1] != problem.hidden_size:
        raise ValueError(f"x is {list(shape)}, but the hidden size is {problem.hidden_size}")
    if x.dtype != problem.dtype:
        raise ValueError(f"x is {x.dtype}, but the layer is {problem.dtype}")
    if x.device != device:
        raise ValueError(f"x is on {x.device}, but the layer is on {device}")
    if output_dtype is not None and output_dtype not in FLOAT_DTYPES:
        raise ValueError(f"output_dtype must be float32, bfloat16 or float16, got {output_dtype}")
    return (x if len(shape) == 2 else x.reshape(-1, shape[-1])).contiguous()


def checked_logits(logits: Tensor | None, x: Tensor, num_experts: int) -> Tensor:
    """Contiguous [T, E], in a dtype that kernels read."""
    logits = _per_token("router_logits", _tensor("router_logits", logits), x)
    if logits.shape[1] != num_experts:
        raise ValueError(f"router_logits has {logits.shape[1]} columns, for {num_experts} experts")
    if logits.dtype not in FLOAT_DTYPES:
        if not logits.is_floating_point():
            raise ValueError(f"router_logits must be floating point, got {logits.dtype}")
        logits = logits.float()
    return logits.contiguous()


def checked_routing(
    ids: Tensor, weights: Tensor, x: Tensor, num_experts: int, may_raise: bool
) -> tuple[Tensor, Tensor]:
    """Contiguous [T, K] int32 ids in [-1, E), and fp32 weights.

    An id out of range raises if `may_raise`, and otherwise becomes -1.
    """
    ids, weights = _tensor("expert_ids", ids), _tensor("expert_weights", weights)
    if ids.shape != weights.shape:
        raise ValueError(f"expert_ids is {list(ids.shape)}, expert_weights {list(weights.shape)}")
    if ids.dtype not in _ID_DTYPES or not weights.is_floating_point():
        raise ValueError(
            f"expert_ids must be integers and expert_weights floating point, "
            f"got {ids.dtype} and {weights.dtype}"
        )
    ids, weights = _per_token("expert_ids", ids, x), _per_token("expert_weights", weights, x)
    if ids.shape[1] == 0:
        raise ValueError("expert_ids has no columns; use the id -1 for no expert")
    if ids.element_size() < 4:
        ids = ids.int()
    if not may_raise:
        ids = torch.where((ids >= 0) & (ids < num_experts), ids, -1)
    elif ids.numel():
        # For one token, a list is quicker than a reduction.
        values = ids.tolist()[0] if ids.shape[0] == 1 else [int(end) for end in ids.aminmax()]
        lowest, highest = min(values), max(values)
        if lowest < -1 or highest >= num_experts:
            bad = highest if highest >= num_experts else lowest
            raise ValueError(f"expert id {bad} is out of range for {num_experts} experts")
    return ids.int().contiguous(), weights.float().contiguous()


def _tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        raise ValueError(f"{name} must be dense, not sparse or nested")
    return plain(value)


def _per_token(name: str, tensor: Tensor, x: Tensor) -> Tensor:
    """[T, columns], from a tensor that is flat already or has the leading shape of x."""
    if tensor.device != x.device:
        raise ValueError(f"{name} is on {tensor.device}, but x is on {x.device}")
    shape, tokens = tensor.shape, x.numel() // x.shape[-1]
    if len(shape) == 2 and shape[0] == tokens:
        return tensor
    if not shape or shape[:-1] != x.shape[:-1]:
        raise ValueError(f"{name} is {list(shape)}, which does not go with x {list(x.shape)}")
    return tensor.reshape(tokens, shape[-1])
