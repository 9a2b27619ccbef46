"""The checks on a call's tensors. Nothing unchecked reaches a kernel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moe_contracts import MoEProblem
from moe_core.config.dtypes import FLOAT_DTYPES
from moe_core.row_ops import TORCH_ROW_OPS, RowOps
from moe_core.store.adapters import Adapter
from moe_core.tensors import plain

from .gradients import differentiated

_ID_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def checked_rows(x: Tensor, problem: MoEProblem, device: torch.device) -> tuple[Tensor, torch.Size]:
    """Contiguous [T, H], and the shape that x came in."""
    x = _dense("x", x, device)
    shape = x.shape
    if not shape or shape[-1] != problem.hidden_size:
        raise ValueError(f"x is {list(shape)}, but the hidden size is {problem.hidden_size}")
    if x.dtype is not problem.dtype:
        raise ValueError(f"x is {x.dtype}, but the layer is {problem.dtype}")
    return x if len(shape) == 2 else x.view(-1, shape[-1]), shape


def checked_logits(
    logits: Tensor | None, x_shape: torch.Size, device: torch.device, num_experts: int
) -> Tensor:
    """Contiguous [T, E], in a dtype that kernels read."""
    logits, columns = per_token("router_logits", logits, x_shape, device)
    if columns != num_experts:
        raise ValueError(f"router_logits has {columns} columns, for {num_experts} experts")
    if logits.dtype in FLOAT_DTYPES:
        return logits
    if not logits.is_floating_point():
        raise ValueError(f"router_logits must be floating point, got {logits.dtype}")
    return logits.float()


def checked_routing(
    ids: Tensor,
    weights: Tensor,
    x_shape: torch.Size,
    device: torch.device,
    num_experts: int,
    may_raise: bool,
    ops: RowOps,
) -> tuple[Tensor, Tensor]:
    """Contiguous [T, K] int32 ids in [-1, E), and fp32 weights.

    An id out of range raises if `may_raise`, and otherwise becomes -1.
    """
    ids, k = per_token("expert_ids", ids, x_shape, device)
    weights, columns = per_token("expert_weights", weights, x_shape, device)
    if k != columns:
        raise ValueError(f"expert_ids has {k} columns, and expert_weights {columns}")
    if k == 0:
        raise ValueError("expert_ids has no columns; use the id -1 for no expert")
    if ids.dtype not in _ID_DTYPES or not weights.is_floating_point():
        raise ValueError(
            f"expert_ids must be integers and expert_weights floating point, "
            f"got {ids.dtype} and {weights.dtype}"
        )
    if not may_raise:
        ops = TORCH_ROW_OPS if differentiated([weights]) else ops  # a kernel would cut the graph
        return ops.clean_routing(ids, weights, num_experts)
    if count := ids.numel():
        # For one token, a list is quicker than a reduction.
        values = ids.tolist()[0] if count == k else [int(end) for end in ids.aminmax()]
        lowest, highest = min(values), max(values)
        if lowest < -1 or highest >= num_experts:
            bad = highest if highest >= num_experts else lowest
            raise ValueError(f"expert id {bad} is out of range for {num_experts} experts")
    return ids.int(), weights if weights.dtype is torch.float32 else weights.float()


def checked_adapter_ids(
    ids: Tensor, x_shape: torch.Size, device: torch.device, known: Sequence[Adapter | None]
) -> Tensor:
    """Contiguous int32 [T, 1]. `known` has None where no adapter is loaded."""
    ids = _dense("adapter_ids", ids, device)
    if ids.dtype not in _ID_DTYPES or ids.shape not in (x_shape[:-1], (x_shape[:-1].numel(),)):
        raise ValueError(
            f"adapter_ids is {ids.dtype} {list(ids.shape)}, expected an integer for each token "
            f"of x {list(x_shape)}"
        )
    for index in set(ids.view(-1).tolist()) - {-1}:
        if not 0 <= index < len(known) or known[index] is None:
            raise ValueError(
                f"adapter {index} is not loaded: call load_adapter, or use -1 for none"
            )
    return ids.to(torch.int32, copy=True).view(-1, 1)  # a backward pass may keep it


def per_token(
    name: str, value: object, x_shape: torch.Size, device: torch.device
) -> tuple[Tensor, int]:
    """Contiguous [T, C], and C, from a tensor that is flat already or has x's leading shape."""
    tensor, tokens = _dense(name, value, device), x_shape.numel() // x_shape[-1]
    shape = tensor.shape
    if len(shape) == 2 and shape[0] == tokens:
        return tensor, shape[1]
    if not shape or shape[:-1] != x_shape[:-1]:
        raise ValueError(f"{name} is {list(shape)}, which does not go with x {list(x_shape)}")
    return tensor.view(tokens, shape[-1]), shape[-1]


def _dense(name: str, value: object, device: torch.device) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        raise ValueError(f"{name} must be dense, not sparse or nested")
    if value.device != device:
        raise ValueError(f"{name} is on {value.device}, but the layer is on {device}")
    return plain(value).contiguous()
