"""The tensors and the quantization config of a checkpoint that is about to be written."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_contracts import MixedFormat, MoEProblem, UnquantizedFormat, WeightFormat
from moe_core.checkpoint.writing import TensorGroup
from moe_core.dialects.compressed_tensors import ConfigGroup, quantization_config

from .names import CheckpointNames
from .sites import Site

Tensors = Mapping[str, Tensor]
_ALL_EXPERTS = r"re:.*\.experts\.\d+\.\w+$"


class Export:
    """Nothing is read until `groups` are. `sites` are all that the model has."""

    def __init__(self, names: CheckpointNames, sites: Collection[Site]) -> None:
        self.groups: list[TensorGroup] = []
        # transformers can neither tie a quantized weight nor load a quantized embedding. So a head
        # that shares its codes with the embedding keeps them, and the embedding gets their values.
        self.is_untied = False
        self._names, self._num_sites, self._has_mixed = names, len(sites), False
        self._experts: dict[ConfigGroup, list[str]] = defaultdict(list)
        self._linears: dict[ConfigGroup, list[str]] = defaultdict(list)

    def add_tensor(self, key: str, blank: Tensor, read: Callable[[], Tensor]) -> None:
        self.groups.append(TensorGroup({key: blank}, lambda: {key: read()}))

    def add_linear(
        self,
        module: str,
        path: str,
        shape: tuple[int, int],
        weight_format: WeightFormat,
        read: Callable[[], Tensors],
    ) -> None:
        """`module` is its name on disk. Readers match targets against that, or against `path`."""
        group = ConfigGroup(weight_format)
        self._linears[group] += dict.fromkeys((module, path))
        tensors = weight_format.tensors("w1", torch.float32).items()
        specs = {suffix: tensor.spec(*shape) for suffix, tensor in tensors}
        blanks = {
            s: torch.empty(spec.shape, dtype=spec.dtype, device="meta") for s, spec in specs.items()
        }

        def encode(canonical: Tensors) -> Tensors:
            return {f"{module}.{s}": t for s, t in group.encode(canonical, *shape).items()}

        self.groups.append(TensorGroup(encode(blanks), lambda: encode(read())))

    def add_experts(
        self,
        site: Site,
        problem: MoEProblem,
        read: Callable[[int], Tensors],
        has_input_scale: bool = False,
    ) -> None:
        """`read` gives one expert's canonical tensors, in the format that `problem` has."""
        modules, blanks = self._names.experts_on_disk(site), blank_expert(problem)
        owner = re.sub(r"\.0\.\w+$", "", modules["0.w2"])
        groups, is_mixed = {}, isinstance(problem.weight_format, MixedFormat)
        for name in problem.projections(problem.intermediate_size):
            if (own := problem.weight_format.of(name)) != UnquantizedFormat():
                group = groups[name] = ConfigGroup(own, problem.activation_format, has_input_scale)
                last = modules[f"0.{name}"].rpartition(".")[2] if is_mixed else r"\w+"
                if (target := rf"re:{re.escape(owner)}\.\d+\.{last}$") not in self._experts[group]:
                    self._experts[group].append(target)
        self._has_mixed |= is_mixed

        def encode(expert: int, read: Callable[[int], Tensors]) -> Tensors:
            canonical = read(expert)
            stored: dict[str, Tensor] = {}
            for name, (n, k) in problem.projections(problem.intermediate_size).items():
                own = {key[3:]: t for key, t in canonical.items() if key.startswith(f"{name}.")}
                module = modules[f"{expert}.{name}"]
                own = groups[name].encode(own, n, k) if name in groups else own
                stored |= {f"{module}.{suffix}": tensor for suffix, tensor in own.items()}
            return stored

        # All experts have the same shapes, and making meta tensors for each is slow.
        first = encode(0, lambda _: blanks)
        for expert in range(problem.num_experts):
            renamed: dict[str, Tensor] = {}
            for name in problem.projections(problem.intermediate_size):
                old, new = f"{modules[f'0.{name}']}.", f"{modules[f'{expert}.{name}']}."
                renamed |= {new + k[len(old) :]: t for k, t in first.items() if k.startswith(old)}
            self.groups.append(TensorGroup(renamed, partial(encode, expert, read)))

    def quantization_config(self, ignore: Collection[str] = ()) -> dict[str, Any] | None:
        """None if nothing is quantized."""
        # transformers takes the first group whose expression says "experts" for all experts.
        targets = dict(self._experts)
        if [len(layers) for layers in targets.values()] == [
            self._num_sites
        ] and not self._has_mixed:
            targets = {group: [_ALL_EXPERTS] for group in targets}
        groups = [*targets.items(), *self._linears.items()]
        return quantization_config(groups, ignore) if groups else None


def blank_expert(problem: MoEProblem) -> dict[str, Tensor]:
    specs = problem.canonical_specs(problem.intermediate_size)
    return {key: torch.empty(s.shape, dtype=s.dtype, device="meta") for key, s in specs.items()}
