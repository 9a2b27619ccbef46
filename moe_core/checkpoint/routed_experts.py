"""One layer's routed experts in a checkpoint, of any family, and the layer that they become."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from moe_contracts import ActivationFormat, MoEProblem, UnquantizedFormat, WeightFormat
from moe_core.config import ModelConfig, QuantConfig
from moe_core.dense.quantizing import quantize
from moe_core.dialects.encoding import PLAIN, Encoding
from moe_core.dialects.experts import FusedLayout, StoredExperts
from moe_core.dialects.scheme import QuantScheme
from moe_core.dialects.stored import StoredTensor, files_of
from moe_core.factory import arguments_of, create_moe
from moe_core.layer import ConfigurableMoE
from moe_core.layer.module import load_from
from moe_core.routing import BaseMoeRoutingMethod
from moe_core.store import ExpertOrigin


@dataclass(frozen=True)
class StoredModel:
    """A model's tensors, in files or in memory. `where` names it in errors."""

    tensors: Mapping[str, StoredTensor]
    scheme: QuantScheme
    where: str

    @cached_property
    def has_quantized_tensors(self) -> bool:
        marks = ("_scale", "_scale_inv", "scales", "_packed", "qweight", ".w1.scale")
        return any(key.endswith(marks) and "per_expert" not in key for key in self.tensors)


class RoutedExperts:
    """`tensors` have names such as "experts.0.w1.weight", and are all checked here.

    For a module such as "experts.0.w1", `aliases` gives the names that the scheme may use.
    `problem` gives the sizes. The attribute of that name also has the stored formats.
    """

    def __init__(
        self,
        model: StoredModel,
        tensors: Mapping[str, StoredTensor],
        problem: MoEProblem,
        layout: FusedLayout,
        aliases: Callable[[str], Sequence[str]],
        where: str,
    ) -> None:
        self._model, self._aliases, self._where = model, aliases, where
        self._files = files_of(tensors.values())
        self._key = min((one.origin.rpartition(": ")[2] for one in tensors.values()), default="")
        self._activation_formats: set[ActivationFormat | None] = set()
        self._stored = StoredExperts(tensors, problem, layout, self._encoding, where)
        self._stored.check_complete()
        activations = self._activation_formats
        self.problem = replace(
            problem,
            weight_format=self._stored.weight_format or self._mixed_formats(),
            activation_format=activations.pop() if len(activations) == 1 else None,
        )

    def read(self, expert: int, problem: MoEProblem | None = None) -> dict[str, Tensor]:
        """One expert's canonical tensors. Each may be a view that holds a file descriptor."""
        problem = problem or self.problem
        tensors = self._stored.read(expert, problem.weight_format, quantize)
        specs = problem.canonical_specs(problem.intermediate_size)
        absent = torch.zeros(())  # only input_scale can be missing, and 0 stands for none
        return {key: tensors.get(key, absent).to(spec.dtype) for key, spec in specs.items()}

    def problem_under(self, quant: QuantConfig | None) -> MoEProblem:
        """With the formats that `quant` names, or else as stored."""
        problem, quant = self.problem, quant or QuantConfig()
        weight_format, activations = quant.formats()
        # A named format decides the activations too: "W4A16_NVFP4" forbids NVFP4 ones.
        if not (quant.quant_algo or quant.weight_format):
            weight_format = problem.weight_format
            activations = activations or problem.activation_format
        is_quantizing = weight_format not in (problem.weight_format, UnquantizedFormat())
        if is_quantizing and self._stored.formats != {UnquantizedFormat()}:
            raise ValueError(
                f"{self._where}: the experts are quantized already, as {problem.weight_format}, "
                f"and would lose more if they were quantized again to {weight_format}"
            )
        return replace(problem, weight_format=weight_format, activation_format=activations)

    def planned(self, quant: QuantConfig | None) -> tuple[MoEProblem, ExpertOrigin]:
        """The problem and the origin of the layer that these experts become."""
        problem = self.problem_under(quant)
        return problem, ExpertOrigin(self._files, f"{self._key} {problem!r}")

    def create_layer(
        self,
        routing_method: BaseMoeRoutingMethod,
        layer_idx: int,
        device: torch.device | str | None,
        model_config: ModelConfig,
        to_come: Sequence[tuple[ExpertOrigin, int]] = (),
    ) -> ConfigurableMoE:
        """`to_come` has the origin and the bytes of each later layer that will be cached."""
        problem, origin = self.planned(model_config.quant_config)
        moe = create_moe(
            routing_method,
            **arguments_of(problem),
            device=device,
            model_config=model_config,
            layer_idx=layer_idx,
            reduce_results=True,
        )
        read = partial(self._stored.read, weight_format=problem.weight_format, quantize=quantize)
        load_from(moe, read, origin._replace(to_come=to_come))
        return moe

    def _encoding(self, module: str, stored: Mapping[str, StoredTensor]) -> Encoding:
        scheme = self._model.scheme
        if not scheme.rules:
            return scheme.rule_for_stored((), stored).encoding
        names = self._aliases(module)
        rule = scheme.rule_for_stored(names, stored)
        self._activation_formats.add(rule.activation_format)
        # Quantizers silently skip experts that are no nn.Linear, or that calibration never reached.
        may_be_skipped = self._model.has_quantized_tensors
        if rule.encoding == PLAIN and not may_be_skipped and (claim := scheme.rule_for(names)):
            raise ValueError(
                f"{next(iter(stored.values())).origin} is not quantized, "
                f"but {scheme.origin} says {claim.encoding.weight_format.name}"
            )
        return rule.encoding

    def _mixed_formats(self) -> WeightFormat:
        names = sorted({weight_format.name for weight_format in self._stored.formats})
        warnings.warn(
            f"{self._where}: the experts mix {' and '.join(names)}. A projection has one format "
            "for all experts, so these are dequantized",
            stacklevel=2,
        )
        return UnquantizedFormat()
