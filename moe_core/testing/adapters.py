"""Seeded LoRA adapters, and what a batch that uses them should give."""

from dataclasses import astuple, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from moe_contracts import MoELoraFactors, UnquantizedFormat, projection_tensors
from moe_core.store.adapters import Adapter

from .decoding import decode, to_float64
from .inputs import Batch
from .oracle import Expectation, Oracle
from .trial import Trial
from .weights import Experts

RANK = 11


class Adapters:
    """Two of them. The tokens take none, the first and the second, in turn."""

    def __init__(self, trial: Trial, experts: Experts) -> None:
        self._trial, self._experts, problem = trial, experts, trial.problem
        self._shapes = problem.projections(problem.intermediate_size)
        self._generator = torch.Generator().manual_seed(trial.case.seed)
        self.factors: list[Adapter] = [
            {name: self._draw(name, 2.0) for name in self._shapes},
            {"w2": self._draw("w2", -1.5)},
        ]
        self.ids = torch.arange(trial.case.tokens, device=trial.device) % 3 - 1
        plain = replace(problem, weight_format=UnquantizedFormat())
        merged = (Oracle(plain, partial(self._merged, adapter)) for adapter in self.factors)
        self._oracles = [experts.oracle, *merged]

    def stacks(self, index: int) -> tuple[dict[str, Tensor], float]:
        """The weights and the scale that `load_adapter` takes."""
        adapter = self.factors[index]
        weights = {f"{name}.lora_A": f.a for name, f in adapter.items()}
        weights |= {f"{name}.lora_B": f.b.mT for name, f in adapter.items()}
        return weights, adapter["w2"].scale

    def expect(self, batch: Batch) -> Expectation:
        parts = [self._trial.ask(oracle, batch[i::3]) for i, oracle in enumerate(self._oracles)]
        rows = np.arange(len(batch.x))
        order = np.argsort(np.concatenate([rows[i::3] for i in range(3)]))
        fields = zip(*map(astuple, parts), strict=True)
        return Expectation(*(np.concatenate(field)[order] for field in fields))

    def _draw(self, name: str, scale: float) -> MoELoraFactors:
        problem, (outputs, inputs) = self._trial.problem, self._shapes[name]

        def factor(size: int, deviation: float) -> Tensor:
            values = torch.randn(problem.num_experts, size, RANK, generator=self._generator)
            return (values * deviation).to(self._trial.device, problem.dtype).mT

        a = factor(inputs, inputs**-0.5).contiguous()
        return MoELoraFactors(a, factor(outputs, 0.2), scale)

    def _merged(self, adapter: Adapter, expert: int) -> dict[str, Tensor]:
        tensors, weight_format = self._experts.read(expert), self._trial.problem.weight_format
        whole = {key: tensor for key, tensor in tensors.items() if key.endswith(".bias")}
        for name in self._shapes:
            matrix = decode(weight_format.of(name), projection_tensors(tensors, name))
            if f := adapter.get(name):
                matrix = matrix + f.scale * to_float64(f.b[expert]).T @ to_float64(f.a[expert])
            whole[f"{name}.weight"] = torch.from_numpy(matrix)
        return whole
