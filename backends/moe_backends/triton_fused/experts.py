"""Weights as the kernels take them, whether the unit stores them or borrows them."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_contracts import Activation, MoEBorrowedWeights, MoEProblem, projection_tensors

from .encoding import KernelFormat


class Projection(NamedTuple):
    """One matrix of every slot. All but `codes` are contiguous; `packing.py` has their shapes."""

    codes: Tensor  # [L, N, elements] with any strides; or [L, N / 2, 2, elements]
    parts: int = 1  # 2 if rows alternate between gate and up
    is_aligned: bool = True  # `codes` starts at a multiple of 16 bytes
    encoding: KernelFormat = KernelFormat()
    output_scale: Tensor | None = None
    group_scale: Tensor | None = None
    group_offset: Tensor | None = None
    subscale: Tensor | None = None
    suboffset: Tensor | None = None
    zero: Tensor | None = None
    input_order: Tensor | None = None
    input_factor: Tensor | None = None
    bias: Tensor | None = None

    @property
    def width(self) -> int:
        """The number of outputs, after the activation."""
        return self.codes.shape[1:-1].numel() // self.parts


class Experts:
    def __init__(
        self,
        dtype: torch.dtype,
        activation: Activation,
        first: Projection,
        last: Projection,
        gate: Projection | None = None,  # only where it cannot be part of `first`
    ) -> None:
        self.dtype, self.activation = dtype, activation
        self.first, self.last, self.gate = first, last, gate
        self.num_slots = last.codes.shape[0]
        self._fields = first + last + (gate or ())
        self.tensors = [field for field in self._fields if isinstance(field, Tensor)]

    @functools.cached_property
    def on_meta(self) -> "Experts":
        """One object for all experts that differ only in their addresses: they share plans."""
        layouts = [
            (f.shape, f.stride(), f.dtype) if isinstance(f, Tensor) else f for f in self._fields
        ]
        return _on_meta(self.dtype, self.activation, *layouts)


@functools.lru_cache(maxsize=256)
def _on_meta(dtype: torch.dtype, activation: Activation, *layouts: Any) -> Experts:
    fields = [
        torch.empty_strided(f[0], f[1], dtype=f[2], device="meta") if isinstance(f, tuple) else f
        for f in layouts
    ]
    size = len(Projection._fields)
    projections = (Projection._make(fields[i : i + size]) for i in range(0, len(fields), size))
    return Experts(dtype, activation, *projections)


def stored_experts(
    problem: MoEProblem, encodings: Mapping[str, KernelFormat], weights: Mapping[str, Tensor]
) -> Experts:
    """Views of a unit's storage, so they follow every reload and every move between slots."""

    def projection(matrix: str) -> Projection:
        tensors = projection_tensors(weights, matrix)
        codes, encoding = tensors["codes"], encodings["w1" if matrix == "w13" else matrix]
        return Projection(
            codes=codes.view(torch.int16) if encoding.per_element > 1 else codes,
            parts=2 if matrix == "w13" else 1,
            encoding=encoding,
            output_scale=tensors.get("output_scale"),
            group_scale=tensors.get("group_scale"),
            group_offset=tensors.get("group_offset"),
            subscale=tensors.get("subscale"),
            suboffset=tensors.get("suboffset"),
            zero=tensors.get("zero"),
            input_order=tensors.get("input_order"),
            input_factor=tensors.get("input_factor"),
            bias=tensors.get("bias"),
        )

    first = next(matrix for matrix in ("w13", "w3", "w1") if f"{matrix}.codes" in weights)
    return Experts(
        dtype=problem.dtype,
        activation=problem.activation,
        gate=projection("w1") if first == "w3" else None,
        first=projection(first),
        last=projection("w2"),
    )


def borrowed_experts(problem: MoEProblem, weights: MoEBorrowedWeights) -> Experts:
    """The caller's matrices in place. Only biases are copied."""
    _check_borrowed(problem, weights)

    def projection(matrix: Tensor, bias: Tensor | None, parts: int = 1) -> Projection:
        bias = None if bias is None else bias.contiguous()
        return Projection(matrix, parts, is_aligned=matrix.data_ptr() % 16 == 0, bias=bias)

    gate, first = None, projection(weights.w1, weights.b1)
    if weights.w3 is not None:
        both = _as_one_matrix(weights.w1, weights.w3)
        if both is None or (weights.b1 is None) != (weights.b3 is None):
            gate, first = first, projection(weights.w3, weights.b3)
        else:
            biases = [bias for bias in (weights.b1, weights.b3) if bias is not None]
            first = projection(both, torch.stack(biases, dim=2) if biases else None, parts=2)
    return Experts(
        dtype=problem.dtype,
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


def _check_borrowed(problem: MoEProblem, weights: MoEBorrowedWeights) -> None:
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
            check_buffer(name, tensor, shape, problem.dtype)
            if tensor.device != weights.w1.device:
                raise ValueError(f"{name} is on {tensor.device}, and w1 on {weights.w1.device}")


def check_buffer(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    """A kernel sees only an address, so whatever it assumes has to be checked."""
    if tensor.shape != shape or tensor.dtype != dtype:
        raise ValueError(
            f"{name} is {tensor.dtype} {list(tensor.shape)}, expected {dtype} {list(shape)}"
        )
