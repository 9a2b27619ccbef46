"""Tensors to addresses. The extension trusts what it is given, so the checks are here."""

import os
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from moe_contracts import (
    Activation,
    MoEBorrowedWeights,
    MoEProblem,
    MoERunContext,
    MoEUnitSetup,
    RoutingSpec,
    projection_tensors,
)

from . import _kernels
from ._kernels import ActivationKind, Codec, Matrix, Operand, Scalar, Scoring
from .encoding import CODE_SUFFIXES, SCALE_SUFFIXES, PanelLayout, encodings_of, float_encoding

BEST_PATH = _kernels.paths()[-1]
os.register_at_fork(before=_kernels.end_threads)

FLOATS = {torch.float32: Scalar.f32, torch.bfloat16: Scalar.bf16, torch.float16: Scalar.f16}
_SCALES = FLOATS | {torch.float8_e4m3fn: Scalar.e4m3, torch.uint8: Scalar.e8m0}
_SCORINGS = dict(Scoring.__members__)


class PackedExperts:
    """A unit's storage, bound once. It is read anew on each call, so it may change in place."""

    def __init__(
        self, setup: MoEUnitSetup, weights: Mapping[str, Tensor], path: str = BEST_PATH
    ) -> None:
        problem, deployment = setup.problem, setup.deployment
        encodings = encodings_of(problem, setup.activation_format)
        linears = {}
        for name, (n, k) in problem.projections(deployment.local_intermediate_size).items():
            matrix = packed_matrix(projection_tensors(weights, name), n, k, encodings[name])
            linears[name] = linear_of(path, matrix, encodings[name], problem.dtype)
        self.native = bind_experts(problem.activation, deployment.num_local_slots, linears)
        self.path, self.linears, self.hidden_size = path, linears, problem.hidden_size
        self._kept_alive = tuple(weights.values())
        for tensor in weights.values():
            if tensor.is_cpu:
                _kernels.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)

    def run(self, ctx: MoERunContext) -> Tensor:
        return run_native(self.native.run, self.hidden_size, ctx)


def run_borrowed(
    problem: MoEProblem, weights: MoEBorrowedWeights, ctx: MoERunContext, path: str = BEST_PATH
) -> Tensor:
    slots, width, hidden_size = weights.w1.shape
    dtype = weights.w1.dtype
    encoding = float_encoding(dtype)
    stacks = {
        "w1": (weights.w1, weights.b1, (slots, width, hidden_size)),
        "w2": (weights.w2, weights.b2, (slots, hidden_size, width)),
    }
    if problem.activation.is_gated:
        if weights.w3 is None:
            raise ValueError(f"{problem.activation} needs w3")
        stacks["w3"] = (weights.w3, weights.b3, (slots, width, hidden_size))
    linears = {}
    for name, (stack, bias, shape) in stacks.items():
        if stack.shape != shape or stack.dtype != dtype or not stack.is_cpu:
            raise ValueError(f"{name} must be {dtype} {list(shape)} on the CPU, got {_show(stack)}")
        if bias is not None and (bias.shape != shape[:2] or not bias.is_cpu):
            raise ValueError(f"{name} needs a bias {list(shape[:2])} on the CPU, got {_show(bias)}")
        _, n, k = shape
        n_step, k_step = (stride * dtype.itemsize for stride in stack.stride()[1:])
        matrix = Matrix.borrowed(n, k, encoding.depth(k), _stack(stack), n_step, k_step)
        set_bias(matrix, bias)
        linears[name] = linear_of(path, matrix, encoding, ctx.x.dtype)
    return run_native(bind_experts(problem.activation, slots, linears).run, hidden_size, ctx)


def route(spec: RoutingSpec, logits: Tensor) -> tuple[Tensor, Tensor] | None:
    tokens, experts = logits.shape
    if not (logits.is_cpu and logits.is_contiguous() and (routing := bind_routing(spec, experts))):
        return None
    ids = logits.new_empty(tokens, spec.top_k, dtype=torch.int32)
    weights = logits.new_empty(tokens, spec.top_k, dtype=torch.float32)
    routing.run(
        logits.data_ptr(), FLOATS[logits.dtype], tokens,
        ids.data_ptr(), weights.data_ptr(), torch.get_num_threads(),
    )  # fmt: skip
    return ids, weights


def bind_routing(spec: RoutingSpec, experts: int) -> _kernels.Routing | None:
    bias = spec.selection_bias
    if bias is not None and not (
        bias.shape == (experts,)
        and bias.dtype is torch.float32
        and bias.is_cpu
        and bias.is_contiguous()
    ):
        return None
    return _kernels.Routing(
        experts, spec.top_k, _SCORINGS[spec.scoring], spec.renormalize,
        spec.norm_epsilon, spec.norm_floor, spec.scaling_factor,
        0 if bias is None else bias.data_ptr(),
        spec.n_group, spec.topk_group, spec.group_score == "top2_sum",
    )  # fmt: skip


def operand_of(path: str, encoding: PanelLayout, input_dtype: torch.dtype) -> Operand:
    if encoding.int8_block:
        return Operand[f"int8x{encoding.int8_block}"]
    forms = (Operand.bf16x32, Operand.bf16) if input_dtype is torch.bfloat16 else ()
    offered = (form for form in forms if _kernels.has_product(path, Codec[encoding.codec], form))
    return next(offered, Operand.f32)


def run_native(run: Callable[..., None], hidden_size: int, ctx: MoERunContext) -> Tensor:
    x, ids, weights = ctx.x, ctx.slot_ids, ctx.weights
    tokens, top_k = ids.shape
    if not (
        x.shape == (tokens, hidden_size)
        and weights.shape == (tokens, top_k)
        and ids.dtype is torch.int32
        and weights.dtype is torch.float32
        and x.is_cpu and ids.is_cpu and weights.is_cpu
        and x.is_contiguous() and ids.is_contiguous() and weights.is_contiguous()
    ):  # fmt: skip
        raise ValueError(
            f"expected contiguous CPU tensors: rows [T, {hidden_size}], int32 ids [T, K] and fp32 "
            f"weights [T, K]; got {_show(x)}, {_show(ids)} and {_show(weights)}"
        )
    y = x.new_empty(tokens, hidden_size, dtype=ctx.output_dtype)
    run(
        x.data_ptr(), FLOATS[x.dtype], ids.data_ptr(), weights.data_ptr(),
        y.data_ptr(), FLOATS[ctx.output_dtype],
        tokens, top_k, torch.get_num_threads(),
    )  # fmt: skip
    return y


def linear_of(
    path: str, matrix: Matrix, encoding: PanelLayout, input_dtype: torch.dtype
) -> _kernels.Linear:
    operand = operand_of(path, encoding, input_dtype)
    return _kernels.Linear(path, Codec[encoding.codec], operand, matrix)


def bind_experts(
    activation: Activation, slots: int, linears: Mapping[str, _kernels.Linear]
) -> _kernels.Experts:
    constants = activation.constants
    return _kernels.Experts(
        ActivationKind[activation.kind.value], constants.alpha, constants.beta, constants.limit,
        slots, linears["w1"], linears.get("w3", linears["w1"]), linears["w2"],
    )  # fmt: skip


def packed_matrix(tensors: Mapping[str, Tensor], n: int, k: int, encoding: PanelLayout) -> Matrix:
    codes = next(tensors[suffix] for suffix in CODE_SUFFIXES if suffix in tensors)
    matrix = Matrix.packed(n, k, encoding.depth(k), _stack(codes), codes.stride(1) * codes.itemsize)
    set_bias(matrix, tensors.get("bias"))
    if own := encoding.block_int:
        subgroups = own.super_group // own.group_size or 1
        matrix.set_block_int(own.bits, encoding.codec == "int8", own.is_nonlinear, subgroups)
    setters = {
        "weight_high": matrix.set_high,
        "weight_offset": matrix.set_offsets,
        "weight_subscale": matrix.set_subscales,
        "weight_suboffset": matrix.set_suboffsets,
        "weight_zero": matrix.set_zeros,
        "weight_scale_2": matrix.set_factor,
        "factor": matrix.set_factor,
        "input_order": matrix.set_input_order,
        "pre_quant_scale": matrix.set_input_scale,
    }
    for suffix, tensor in tensors.items():
        if suffix in SCALE_SUFFIXES:
            matrix.set_scales(
                _stack(tensor), _SCALES[tensor.dtype], encoding.group, tensor.shape[-1]
            )
        elif suffix in setters:
            setters[suffix](_stack(tensor))
    return matrix


def set_bias(matrix: Matrix, bias: Tensor | None) -> None:
    if bias is not None:
        matrix.set_bias(_stack(bias), FLOATS[bias.dtype], bias.stride(1) * bias.itemsize)


def _stack(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.stride(0) * tensor.itemsize


def _show(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
