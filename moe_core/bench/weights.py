"""The experts of a benchmark: random or from a checkpoint, and quantized if asked."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from moe_contracts import MoEProblem, WeightFormat, projection_tensors

Tensors = Mapping[str, Tensor]


class ExpertWeights(ABC):
    """The experts of every layer, in the format of `problem`."""

    def __init__(self, problem: MoEProblem) -> None:
        self.problem = problem

    @abstractmethod
    def canonical(self, layer: int, expert: int) -> Tensors:
        """The tensors that a layer loads, under keys such as "w1.weight"."""

    def dense(self, layer: int, expert: int) -> Tensors:
        """What those tensors stand for: fp32 "w1.weight", "w1.bias" and so on."""
        return _dequantize(self.problem, self.canonical(layer, expert))

    def in_format(self, weight_format: WeightFormat) -> "ExpertWeights":
        if weight_format == self.problem.weight_format:
            return self
        problem = replace(self.problem, weight_format=weight_format)
        read = functools.cache(lambda layer, expert: _quantize(problem, self.dense(layer, expert)))
        return CheckpointWeights(problem, read)

    @property
    def expert_bytes(self) -> int:
        return expert_bytes(self.problem)


class CheckpointWeights(ExpertWeights):
    def __init__(self, problem: MoEProblem, read: Callable[[int, int], Tensors]) -> None:
        super().__init__(problem)
        self._read = read

    def canonical(self, layer: int, expert: int) -> Tensors:
        return self._read(layer, expert)


class DummyWeights(ExpertWeights):
    """Each projection is a window on the rows of one random matrix.

    So experts differ, yet a layer of gigabytes costs one expert's worth of random numbers and of
    quantizing. Each candidate copies every expert, so memory traffic is as with real weights.
    """

    _WINDOWS = 61

    def __init__(self, problem: MoEProblem, device: torch.device) -> None:
        super().__init__(problem)
        self._device = device
        blocks = [tensor.n_block for tensor in problem.canonical_tensors("w1").values()]
        self._step = math.lcm(*(block for block in blocks if block))

    def canonical(self, layer: int, expert: int) -> Tensors:
        return {
            f"{name}.{suffix}": tensor.shard(self._tensors[f"{name}.{suffix}"], rows, along_k=False)
            for name, rows in self._windows(layer, expert).items()
            for suffix, tensor in self.problem.canonical_tensors(name).items()
        }

    def dense(self, layer: int, expert: int) -> Tensors:
        return {
            f"{name}.{suffix}": tensor[rows.start : rows.stop]
            for name, rows in self._windows(layer, expert).items()
            for suffix, tensor in projection_tensors(self._dense, name).items()
        }

    def in_format(self, weight_format: WeightFormat) -> ExpertWeights:
        if weight_format == self.problem.weight_format:
            return self
        return DummyWeights(replace(self.problem, weight_format=weight_format), self._device)

    def _windows(self, layer: int, expert: int) -> dict[str, range]:
        start = (layer + expert) % self._WINDOWS * self._step
        return {name: range(start, start + n) for name, (n, _) in _shapes(self.problem).items()}

    @functools.cached_property
    def _tensors(self) -> Tensors:
        generator = torch.Generator(self._device).manual_seed(0)
        dense = {}
        for name, (n, k) in _shapes(self.problem).items():
            rows = n + (self._WINDOWS - 1) * self._step
            noise = torch.randn(rows, k, generator=generator, device=self._device)
            dense[f"{name}.weight"] = noise.mul_(k**-0.5)
            if self.problem.bias:
                dense[f"{name}.bias"] = noise[:, 0] * (0.1 * k**0.5)
        return _quantize(self.problem, dense)

    @functools.cached_property
    def _dense(self) -> Tensors:
        return _dequantize(self.problem, self._tensors)


def expert_bytes(problem: MoEProblem) -> int:
    specs = problem.canonical_specs(problem.intermediate_size).values()
    return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)


def expert_parameters(problem: MoEProblem) -> int:
    return sum(n * k for n, k in _shapes(problem).values())


def _shapes(problem: MoEProblem) -> dict[str, tuple[int, int]]:
    return problem.projections(problem.intermediate_size)


def _dequantize(problem: MoEProblem, canonical: Tensors) -> Tensors:
    dense = {}
    for name in _shapes(problem):
        tensors = projection_tensors(canonical, name)
        dense[f"{name}.weight"] = problem.weight_format.of(name).dequantize(tensors)
        if problem.bias:
            dense[f"{name}.bias"] = tensors["bias"].float()
    return dense


def _quantize(problem: MoEProblem, dense: Tensors) -> Tensors:
    canonical = {}
    for name in _shapes(problem):
        matrix = dense[f"{name}.weight"]
        tensors = projection_tensors(dense, name) | problem.weight_format.quantize(matrix, name)
        for suffix, tensor in problem.canonical_tensors(name).items():
            value = tensors[suffix] if tensor.default is None else matrix.new_tensor(tensor.default)
            canonical[f"{name}.{suffix}"] = value.to(tensor.dtype)
    return canonical
