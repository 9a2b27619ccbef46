"""Weights as the kernels take them, whether the unit stores them or borrows them."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from moe_contracts import Activation, MoEBorrowedWeights, MoEProblem, projection_tensors

from .encoding import KernelFormat


@dataclass(frozen=True, kw_only=True)
class Projection:
    """One matrix of every slot. All but `codes` are contiguous; `packing.py` has their shapes."""

    codes: Tensor  # [L, N, elements] with any strides; or [L, N / 2, 2, elements]
    parts: int = 1  # 2 if rows alternate between gate and up
    output_scale: Tensor | None = None
    group_scale: Tensor | None = None
    zero: Tensor | None = None
    input_order: Tensor | None = None
    input_factor: Tensor | None = None
    bias: Tensor | None = None

    @property
    def width(self) -> int:
        """The number of outputs, after the activation."""
        return self.codes.shape[1:-1].numel() // self.parts


@dataclass(frozen=True, kw_only=True)
class Experts:
    dtype: torch.dtype
    encoding: KernelFormat
    activation: Activation
    gate: Projection | None  # only where it cannot be part of `first`
    first: Projection
    last: Projection

    @property
    def num_slots(self) -> int:
        return self.last.codes.shape[0]


def stored_experts(
    problem: MoEProblem, encoding: KernelFormat, weights: Mapping[str, Tensor]
) -> Experts:
    """Views of a unit's storage, so they follow every reload and every move between slots."""

    def projection(matrix: str) -> Projection:
        tensors = projection_tensors(weights, matrix)
        codes = tensors["codes"]
        return Projection(
            codes=codes.view(torch.int16) if encoding.per_element > 1 else codes,
            parts=2 if matrix == "w13" else 1,
            output_scale=tensors.get("output_scale"),
            group_scale=tensors.get("group_scale"),
            zero=tensors.get("zero"),
            input_order=tensors.get("input_order"),
            input_factor=tensors.get("input_factor"),
            bias=tensors.get("bias"),
        )

    first = next(matrix for matrix in ("w13", "w3", "w1") if f"{matrix}.codes" in weights)
    return Experts(
        dtype=problem.dtype,
        encoding=encoding,
        activation=problem.activation,
        gate=projection("w1") if first == "w3" else None,
        first=projection(first),
        last=projection("w2"),
    )


def borrowed_experts(
    problem: MoEProblem, weights: MoEBorrowedWeights, device: torch.device
) -> Experts:
    """The caller's matrices in place. Only biases are copied."""
    _check_borrowed(problem, weights, device)

    def projection(matrix: Tensor, bias: Tensor | None) -> Projection:
        return Projection(codes=matrix, bias=None if bias is None else bias.contiguous())

    gate, first = None, projection(weights.w1, weights.b1)
    if weights.w3 is not None:
        both = _as_one_matrix(weights.w1, weights.w3)
        if both is None or (weights.b1 is None) != (weights.b3 is None):
            gate, first = first, projection(weights.w3, weights.b3)
        else:
            biases = [bias for bias in (weights.b1, weights.b3) if bias is not None]
            bias = torch.stack(biases, dim=2) if biases else None
            first = Projection(codes=both, parts=2, bias=bias)
    return Experts(
        dtype=problem.dtype,
        encoding=KernelFormat(),
        activation=problem.activation,
        gate=gate,
        first=first,
        last=projection(weights.w2, weights.b2),
    )


def _as_one_matrix(gate: Tensor, up: Tensor) -> Tensor | None:
    """A view whose rows alternate between the two, if there is one that can be read fast."""
    distance = int(up.storage_offset()) - int(gate.storage_offset())
    shares_storage = gate.untyped_storage().data_ptr() == up.untyped_storage().data_ptr()
    if not shares_storage or gate.stride() != up.stride() or distance <= 0:
        return None
    (slots, width, inputs), (slot_stride, row_stride, input_stride) = gate.shape, gate.stride()
    if row_stride == 2 * distance:
        return gate.as_strided((slots, 2 * width, inputs), (slot_stride, distance, input_stride))
    if input_stride == 1:
        return gate.as_strided((slots, width, 2, inputs), (slot_stride, row_stride, distance, 1))
    return None


def _check_borrowed(problem: MoEProblem, weights: MoEBorrowedWeights, device: torch.device) -> None:
    if problem.activation.is_gated != (weights.w3 is not None):
        raise ValueError(f"w3 must be given exactly if {problem.activation} is gated")
    slots, hidden, width = problem.num_experts, problem.hidden_size, problem.intermediate_size
    for name, tensor, shape in (
        ("w1", weights.w1, (slots, width, hidden)),
        ("w3", weights.w3, (slots, width, hidden)),
        ("w2", weights.w2, (slots, hidden, width)),
        ("b1", weights.b1, (slots, width)),
        ("b3", weights.b3, (slots, width)),
        ("b2", weights.b2, (slots, hidden)),
    ):
        if tensor is not None:
            check_buffer(name, tensor, shape, problem.dtype, device, any_strides=True)


def check_buffer(
    name: str,
    tensor: Tensor,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    *,
    any_strides: bool = False,
) -> None:
    """A kernel sees only an address, so whatever it assumes has to be checked here."""
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
        raise ValueError(
            f"{name} is {tensor.dtype} {list(tensor.shape)} on {tensor.device}, "
            f"expected {dtype} {list(shape)} on {device}"
        )
    if not (any_strides or tensor.is_contiguous()):
        raise ValueError(f"{name} must be contiguous, but has strides {tensor.stride()}")
