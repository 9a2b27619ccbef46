"""ggml's `mul_mat_id`, in the graph that llama.cpp builds for an MoE layer.

ggml lists a tensor's axes innermost first: torch's [E, N, K] is its (K, N, E).
"""

import ctypes
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from moe_contracts import WeightFormat

from ...dialects.ggml import GGML_FORMATS
from ..candidate import Batch, Call, Candidate, CannotRunError
from ..weights import ExpertWeights, Tensors
from . import ggml_library
from .base import GPT_OSS_ACTIVATION, Peer, PeerInput
from .ggml_library import TYPES

_FLOAT_TYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
_BY_NAME = {"int8": "q8_0", "int4": "q4_0", "mxfp4": "mxfp4"}
_BY_FORMAT = {GGML_FORMATS[name.upper()]: name for name in TYPES if name.upper() in GGML_FORMATS}
_MOST_TENSORS = 32  # and two for each expert of a token


def block_types(weight_format: WeightFormat) -> dict[str, str] | None:
    """ggml's counterpart of each projection's quantized format. Gate and up are one matrix."""
    parts = {name: weight_format.of(name) for name in ("w1", "w3", "w2")}
    types = {name: _BY_FORMAT.get(own) or _BY_NAME.get(own.name, "") for name, own in parts.items()}
    return types if all(types.values()) and types["w1"] == types["w3"] else None


def build(source: PeerInput, weight_format: WeightFormat, *, repack: bool) -> Candidate:
    """A peer on ggml's counterpart of our weight format."""
    source.require_device("cpu")
    if source.ggml_library is None:
        raise CannotRunError("no --ggml-library was given")
    source.is_gpt_oss()  # it refuses other kinds of expert
    library = ggml_library.load(source.ggml_library)
    cpu_has_avx = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if cpu_has_avx and not library.ggml_cpu_has_avx2():
        raise CannotRunError("this build leaves out AVX2; build it with -DGGML_NATIVE=ON")

    problem, weights, blocks = source.problem, source.weights, block_types(weight_format)
    types = blocks or dict.fromkeys(("w1", "w3", "w2"), _FLOAT_TYPES[problem.dtype])
    label = "+".join(dict.fromkeys(types.values()))
    if blocks:
        for name, (_, inputs) in problem.projections(problem.intermediate_size).items():
            if inputs % (block := GGML_FORMATS[blocks[name].upper()].shard_multiple):
                raise CannotRunError(f"it needs both widths to be multiples of {block}")
        weights = source.quantized.setdefault(label, _Blocks(library, weights, types))
    runtime = _Runtime(library, weights, types, repack)
    return Peer(
        name="ggml_repacked" if repack else "ggml",
        weights=weights,
        format_label=label,
        activation_formats=("int8",) if blocks else (),
        bind=partial(runtime.prepare, {layer: runtime.load(layer) for layer in source.layers}),
    )


class _Blocks(ExpertWeights):
    """Experts as ggml's own quantizer writes them: each matrix is uint8 [N, bytes of a row]."""

    def __init__(self, library: ctypes.CDLL, source: ExpertWeights, types: dict[str, str]) -> None:
        super().__init__(source.problem)
        self._ggml, self._source, self._types = library, source, types
        self._shapes = self.problem.projections(self.problem.intermediate_size)
        self._quantized: dict[tuple[int, int], Tensors] = {}

    def canonical(self, layer: int, expert: int) -> Tensors:
        if (layer, expert) not in self._quantized:
            tensors = dict(self._source.canonical(layer, expert))
            for name, (n, k) in self._shapes.items():
                matrix = tensors[f"{name}.weight"].float().contiguous()
                blocks = torch.empty(n, self._row_bytes(name, k), dtype=torch.uint8)
                self._ggml.ggml_quantize_chunk(
                    TYPES[self._types[name]], matrix.data_ptr(), blocks.data_ptr(), 0, n, k, None
                )
                tensors[f"{name}.weight"] = blocks
            self._quantized[layer, expert] = tensors
        return self._quantized[layer, expert]

    def dense(self, layer: int, expert: int) -> Tensors:
        tensors = dict(self.canonical(layer, expert))
        for name, (n, k) in self._shapes.items():
            matrix = torch.empty(n, k, dtype=torch.float32)
            dequantize = getattr(self._ggml, f"dequantize_row_{self._types[name]}")
            dequantize(tensors[f"{name}.weight"].data_ptr(), matrix.data_ptr(), n * k)
            tensors[f"{name}.weight"] = matrix
        return {key: tensor.float() for key, tensor in tensors.items()}

    @property
    def expert_bytes(self) -> int:
        return sum(n * self._row_bytes(name, k) for name, (n, k) in self._shapes.items())

    def _row_bytes(self, name: str, k: int) -> int:
        return int(self._ggml.ggml_row_size(TYPES[self._types[name]], k))


@dataclass(frozen=True, kw_only=True)
class _Projection:
    matrix: int
    bias: int | None


_Layer = tuple[_Projection, _Projection]  # gate and up as one, then down


class _Runtime:
    """Owns all that ggml allocates for one peer. Its tensors and graphs are addresses."""

    def __init__(
        self, library: ctypes.CDLL, weights: ExpertWeights, types: dict[str, str], repack: bool
    ) -> None:
        self._ggml, self._weights, self._types, self._repack = library, weights, types, repack
        self._owned = ExitStack()
        self._for_graphs = self._owned.enter_context(ExitStack())
        weakref.finalize(self, self._owned.close)
        self._backend = library.ggml_backend_cpu_init()
        self._owned.callback(library.ggml_backend_free, self._backend)
        library.ggml_backend_cpu_set_n_threads(self._backend, torch.get_num_threads())

    def load(self, layer: int) -> _Layer:
        return self._load(layer, ("w1", "w3")), self._load(layer, ("w2",))

    def prepare(self, layers: dict[int, _Layer], batches: Sequence[Batch]) -> list[Call]:
        """Calls that were prepared before are no longer valid."""
        self._for_graphs.close()
        # One arena serves the graphs of all layers, as in llama.cpp.
        arena = self._ggml.ggml_gallocr_new(self._ggml.ggml_backend_cpu_buffer_type())
        self._for_graphs.callback(self._ggml.ggml_gallocr_free, arena)
        return [self._graph(layers[batch.layer], batch, arena) for batch in batches]

    def _load(self, layer: int, names: tuple[str, ...]) -> _Projection:
        ggml, problem = self._ggml, self._weights.problem
        n, k = problem.projections(problem.intermediate_size)[names[0]]
        context = self._context(self._owned)
        shape = (k, n * len(names), problem.num_experts)
        matrix = ggml.ggml_new_tensor_3d(context, TYPES[self._types[names[0]]], *shape)
        kind = self._repacking(self._types[names[0]], shape) if self._repack else None
        if self._repack and kind is None and "w1" in names:
            raise CannotRunError(f"ggml does not repack {self._types['w1']} on this CPU")
        kind = kind or ggml.ggml_backend_cpu_buffer_type()
        buffer = ggml.ggml_backend_alloc_ctx_tensors_from_buft(context, kind)
        if not buffer:
            raise CannotRunError("it could not allocate its weights")
        self._owned.callback(ggml.ggml_backend_buffer_free, buffer)

        experts = [self._weights.canonical(layer, e) for e in range(problem.num_experts)]
        data = torch.cat([tensors[f"{name}.weight"] for tensors in experts for name in names])
        ggml.ggml_backend_tensor_set(matrix, data.data_ptr(), 0, data.nbytes)
        if not problem.bias:
            return _Projection(matrix=matrix, bias=None)
        biases = torch.cat([tensors[f"{name}.bias"] for tensors in experts for name in names])
        bias = self._wrap(self._owned, context, biases.float().view(problem.num_experts, -1))
        return _Projection(matrix=matrix, bias=bias)

    def _repacking(self, type_name: str, shape: tuple[int, int, int]) -> int | None:
        """The first of ggml's repacking buffers that can multiply by such a matrix."""
        ggml = self._ggml
        for buffer_type in ggml_library.repacking_buffer_types(ggml, self._backend):
            with ExitStack() as trial:
                context = self._context(trial)
                matrix = ggml.ggml_new_tensor_3d(context, TYPES[type_name], *shape[:2], 2)
                buffer = ggml.ggml_backend_alloc_ctx_tensors_from_buft(context, buffer_type)
                trial.callback(ggml.ggml_backend_buffer_free, buffer)
                x = ggml.ggml_new_tensor_3d(context, TYPES["f32"], shape[0], 1, 1)
                ids = ggml.ggml_new_tensor_3d(context, TYPES["i32"], 1, 1, 1)
                product = ggml.ggml_mul_mat_id(context, matrix, x, ids)
                if ggml.ggml_backend_supports_op(self._backend, product):
                    return buffer_type
        return None

    def _graph(self, layer: _Layer, batch: Batch, arena: int) -> Call:
        ggml, problem = self._ggml, self._weights.problem
        (tokens, top_k), hidden = batch.ids.shape, problem.hidden_size
        context = self._context(self._for_graphs)
        wrap = partial(self._wrap, self._for_graphs, context)
        ids = wrap(batch.ids.clone())

        def project(projection: _Projection, rows: int) -> int:
            product: int = ggml.ggml_mul_mat_id(context, projection.matrix, rows, ids)
            if projection.bias is not None:
                product = ggml.ggml_add_id(context, product, projection.bias, ids)
            return product

        gate_up = project(layer[0], wrap(batch.x[:, None].to(torch.float32, copy=True)))
        rows = project(layer[1], self._activate(context, gate_up, tokens, top_k))
        rows = ggml.ggml_mul(context, rows, wrap(batch.weights[..., None].clone()))
        row_bytes = 4 * hidden
        total, *others = (
            ggml.ggml_view_2d(context, rows, hidden, tokens, top_k * row_bytes, k * row_bytes)
            for k in range(top_k)
        )
        for other in others:
            total = ggml.ggml_add(context, total, other)
        if not others:
            total = ggml.ggml_cont(context, total)
        y = torch.zeros(tokens, hidden, dtype=torch.float32)
        self._place(self._for_graphs, total, y)
        graph = ggml.ggml_new_graph(context)
        ggml.ggml_build_forward_expand(graph, total)
        if not ggml.ggml_gallocr_alloc_graph(arena, graph):
            raise CannotRunError("it could not allocate its scratch memory")

        def call() -> Tensor:
            if status := ggml.ggml_backend_graph_compute(self._backend, graph):
                raise CannotRunError(f"it failed with status {status}")
            return y

        return call

    def _activate(self, context: int, gate_up: int, tokens: int, top_k: int) -> int:
        ggml, problem = self._ggml, self._weights.problem
        if problem.activation != GPT_OSS_ACTIVATION:
            return int(ggml.ggml_swiglu(context, gate_up))
        width, constants = problem.intermediate_size, problem.activation.constants
        strides = (8 * width, 8 * width * top_k)
        gate, up = (
            ggml.ggml_view_3d(context, gate_up, width, top_k, tokens, *strides, offset)
            for offset in (0, 4 * width)
        )
        return int(ggml.ggml_swiglu_oai(context, gate, up, constants.alpha, constants.limit))

    def _context(self, owner: ExitStack) -> int:
        tensors = _MOST_TENSORS + 2 * self._weights.problem.top_k
        size = tensors * self._ggml.ggml_tensor_overhead() + self._ggml.ggml_graph_overhead()
        context: int = self._ggml.ggml_init(ggml_library.InitParams(size, None, True))
        owner.callback(self._ggml.ggml_free, context)
        return context

    def _wrap(self, owner: ExitStack, context: int, values: Tensor) -> int:
        """A ggml tensor on the memory of a fresh fp32 or int32 torch tensor."""
        kind = TYPES["i32" if values.dtype == torch.int32 else "f32"]
        shape = (*reversed(values.shape), 1)[:3]
        tensor: int = self._ggml.ggml_new_tensor_3d(context, kind, *shape)
        self._place(owner, tensor, values)
        return tensor

    def _place(self, owner: ExitStack, tensor: int, values: Tensor) -> None:
        ggml = self._ggml
        buffer = ggml.ggml_backend_cpu_buffer_from_ptr(values.data_ptr(), values.nbytes)
        ggml.ggml_backend_tensor_alloc(buffer, tensor, values.data_ptr())
        owner.callback(lambda kept_alive: ggml.ggml_backend_buffer_free(buffer), values)
