"""KTransformers' bf16 experts, from the native extension of `kt-kernel` alone."""

import ctypes
import functools
import importlib.util
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...config.dtypes import dtype_name
from ..candidate import Batch, Call, Candidate, CannotRunError
from .base import PeerInput

_SPIN_SECONDS = 0.06  # its workers spin for 50 ms after their last task, and then sleep
# Layers share one scratch buffer, and when it grows the extension writes the new address into the
# layers made before. So none is freed.
_EVERY_LAYER: list[object] = []


def build(source: PeerInput) -> Candidate:
    source.require_device("cpu")
    problem = source.problem
    if source.kt_library is None:
        raise CannotRunError("no --kt-library was given")
    if source.is_gpt_oss() or problem.dtype != torch.bfloat16:
        raise CannotRunError("it is set up for bfloat16 SwiGLU experts without biases only")
    if problem.hidden_size % 32 or problem.intermediate_size % 32:
        raise CannotRunError("it needs both widths to be multiples of 32")
    extension = _load(source.kt_library.resolve())
    threads = extension.WorkerPoolConfig()
    threads.subpool_count, threads.subpool_numa_map = 1, [0]
    threads.subpool_thread_count = [torch.get_num_threads()]
    with _without_stdout():
        pools = [extension.CPUInfer(threads)]
        layers = {layer: _pack(extension, pools[0], source, layer) for layer in source.layers}
    return _KtKernel(
        name="kt_kernel",
        weights=source.weights,
        format_label=dtype_name(problem.dtype),
        pools=pools,
        layers=layers,
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class _KtKernel(Candidate):
    pools: list[object]  # one, until it is closed
    layers: dict[int, Any]

    def prepare(self, batches: Sequence[Batch]) -> list[Call]:
        return [self._bind(batch) for batch in batches]

    def _bind(self, batch: Batch) -> Call:
        tokens, top_k = batch.ids.shape
        count, y = torch.tensor([tokens], dtype=torch.int32), batch.x.new_zeros(batch.x.shape)
        tensors = [each.contiguous() for each in (batch.ids.long(), batch.weights, batch.x, y)]
        # Not `forward_task`: its queue would put one more thread between us and the workers.
        forward = self.layers[batch.layer].forward

        def call() -> Tensor:
            forward(count.data_ptr(), top_k, *map(Tensor.data_ptr, tensors), False)
            return y

        return call

    def settle(self) -> None:
        time.sleep(_SPIN_SECONDS)

    def close(self) -> None:
        self.layers.clear()
        with _without_stdout():
            self.pools.clear()


def _pack(extension: ModuleType, pool: Any, source: PeerInput, layer: int) -> Any:
    problem = source.problem
    config = extension.moe.MOEConfig(
        problem.num_experts, problem.top_k, problem.hidden_size, problem.intermediate_size
    )
    config.layer_idx, config.pool, config.max_len = layer, pool.backend_, source.max_tokens
    stacks = [source.stack(layer, key) for key in ("w1.weight", "w3.weight", "w2.weight")]
    config.gate_projs, config.up_projs, config.down_projs = (
        [[expert.data_ptr() for expert in stack]] for stack in stacks
    )
    # The first is also the kernel for AVX-512 with bf16. Older CPUs' builds have only the second.
    experts = (getattr(extension.moe, "AMXBF16_MOE", None) or extension.moe.AVX2BF16_MOE)(config)
    _EVERY_LAYER.append(experts)
    expert_of_slot = torch.arange(problem.num_experts)
    pool.submit(experts.load_weights_task(expert_of_slot.data_ptr()))
    pool.sync()
    return experts


@functools.cache
def _load(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("kt_kernel_ext", path)
    if spec is None or spec.loader is None:
        raise ValueError(f"{path} is not a Python extension")
    extension = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    return extension


@contextmanager
def _without_stdout() -> Iterator[None]:
    """Drop what the extension prints, which would spoil `--json`."""
    flush = ctypes.CDLL(None).fflush
    flush(None)
    with os.fdopen(os.dup(1), "wb") as saved, Path(os.devnull).open("wb") as null:
        os.dup2(null.fileno(), 1)
        try:
            yield
        finally:
            flush(None)
            os.dup2(saved.fileno(), 1)
