"""What a model's tensors are called in its checkpoints, by transformers' own conversions."""

import copy
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers import core_model_loading as conversions
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming

from moe_core.dialects.experts import FUSED_PARAMETERS, FusedLayout, module_names
from moe_core.dialects.stored import StoredTensor, files_of

from .sites import Site

# Experts under names that only quantizers write, so that no conversion knows them.
_QUANTIZER_KEY = re.compile(r"(.+?)(?:\.moe)?\.((?:experts|input_linear|output_linear)\..+)")


@dataclass(frozen=True)
class Target:
    """The tensor of the model that a key goes into, and the converter on the way, if any."""

    name: str
    converter: Any = None
    pattern: str | None = None  # which of the converter's sources the key is


@dataclass
class FoundExperts:
    """A site's tensors, under names such as "experts.0.w1.weight"."""

    layout: FusedLayout
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    modules: dict[str, str] = field(default_factory=dict)  # "experts.0.w1" -> its name on disk


class CheckpointNames:
    """`skeleton` is the unconverted model, on the meta device."""

    def __init__(self, skeleton: PreTrainedModel) -> None:
        self._skeleton, self._state = skeleton, skeleton.state_dict()
        mapping = get_model_conversion_mapping(skeleton)
        self._renamings = [one for one in mapping if isinstance(one, WeightRenaming)]
        self._converters = [one for one in mapping if isinstance(one, WeightConverter)]

    def target(self, key: str) -> Target | None:
        name, pattern = conversions.rename_source_key(
            key, self._renamings, self._converters, self._skeleton.base_model_prefix, self._state
        )
        if name not in self._state:
            return Target(key) if key in self._state else None
        matching = (one for one in self._converters if pattern in one.source_patterns)
        return Target(name, next(matching, None), pattern)

    def in_memory(self, state: Mapping[str, Tensor], wanted: Collection[str]) -> dict[str, Tensor]:
        """The model's `wanted` tensors, from those of a checkpoint."""
        found: dict[str, Tensor] = {}
        rearranged: dict[str, dict[str, Target]] = defaultdict(dict)
        for key, tensor in state.items():
            if (target := self.target(key)) and target.name in wanted:
                if target.converter is None:
                    found[target.name] = tensor
                else:
                    rearranged[target.name][key] = target
        for sources in rearranged.values():
            found |= self._convert(sources, state.__getitem__)
        return found

    def on_disk(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """These tensors of the model as transformers would save them."""
        return dict(conversions.revert_weight_conversion(self._skeleton, dict(state)))

    def linear_on_disk(self, path: str) -> str | None:
        """The module's name in a checkpoint; None if its weight is rearranged on the way."""
        name = f"{path}.weight"
        [key, *others] = self.on_disk({name: self._state[name]})
        is_renamed = not others and key.endswith(".weight") and self.target(key) == Target(name)
        return key.removesuffix(".weight") if is_renamed else None

    def experts_on_disk(self, site: Site) -> dict[str, str]:
        """A name for each module such as "0.w1": the model's own, if it has one for each expert."""
        parameters = self._skeleton.get_submodule(site.path).named_parameters(site.path, False)
        state = {name: self._state[name] for name, _ in parameters}
        own = {}
        if all(_stacks(site, one) for one in self._converters_into(state)):
            for key in self.on_disk(state):
                if (target := self.target(key)) and target.converter and key.endswith(".weight"):
                    own[_role(key, target).removeprefix("experts.")] = key.removesuffix(".weight")
        projections = site.problem.projections(site.problem.intermediate_size)
        usual = module_names(site.problem)
        tail = ".0.down_proj.weight"
        [key] = self.on_disk({site.path + tail: next(iter(state.values()))})
        is_found = self._quantizer_key(key, {site.path}) and not self.target(key)
        owner = key.removesuffix(tail) if is_found and key.endswith(tail) else site.path
        return {
            f"{e}.{p}": own.get(f"{e}.{p}", f"{owner}.{e}.{usual[p]}")
            for e in range(site.problem.num_experts)
            for p in projections
        }

    def find_experts(
        self, tensors: Mapping[str, StoredTensor], sites: Iterable[Site]
    ) -> tuple[dict[str, FoundExperts], list[str]]:
        """The tensors of each site by its path, and the keys of all other tensors."""
        by_path = {site.path: site for site in sites}
        found = {path: FoundExperts(site.layout) for path, site in by_path.items()}
        rearranged: dict[str, dict[str, Target]] = defaultdict(dict)
        others, target_of = [], functools.cache(self.target)
        for key in tensors:
            module, _, suffix = key.rpartition(".")
            whole = target_of(key)
            target = whole or target_of(f"{module}.weight")  # as for a scale
            path, _, parameter = target.name.rpartition(".") if target else ("", "", "")
            if target and path in by_path:
                converter = target.converter
                if converter is None or _only_transposes(converter):
                    name = f"experts.{parameter}" + ("" if whole else f".{suffix}")
                    if converter is not None:
                        found[path].layout = _transposed(by_path[path].layout, converter)
                elif _stacks(by_path[path], converter):
                    name = f"{_role(key, target)}.{suffix}"
                elif whole:
                    rearranged[target.name][key] = target
                    continue
                else:
                    raise ValueError(
                        f"{tensors[key].origin}: transformers rearranges these experts "
                        f"({converter.operations}), which moe_core cannot do to quantized ones"
                    )
            elif not target and (place := self._quantizer_key(key, by_path)):
                path, name = place
            else:
                others.append(key)
                continue
            if (first := found[path].tensors.get(name)) is not None:
                raise ValueError(f"{first.origin} and {key} are one tensor twice")
            found[path].tensors[name] = tensors[key]
            found[path].modules[name.rpartition(".")[0]] = module
        for name, tensor in self._converted(tensors, rearranged).items():
            path, _, parameter = name.rpartition(".")
            found[path].tensors[f"experts.{parameter}"] = tensor
        return found, others

    def _quantizer_key(self, key: str, sites: Collection[str]) -> tuple[str, str] | None:
        """The site that it belongs to, and its name there."""
        base = f"{self._skeleton.base_model_prefix}."
        for renamed in (conversions.apply_renamings(key, self._renamings), key):
            if match := _QUANTIZER_KEY.fullmatch(renamed):
                for block in (match[1], f"{match[1]}.moe"):
                    for path in (block, base + block, block.removeprefix(base)):
                        if f"{path}.experts" in sites:
                            return f"{path}.experts", match[2]
        return None

    def _converters_into(self, names: Iterable[str]) -> list[Any]:
        patterns = ((one, p) for one in self._converters for p in one.target_patterns)
        return [one for one, p in patterns if any(re.search(p, name) for name in names)]

    def _convert(
        self, sources: Mapping[str, Target], read: Callable[[str], Tensor]
    ) -> dict[str, Tensor]:
        """Run the converter that these keys share."""
        target = next(iter(sources.values()))
        converter = copy.deepcopy(target.converter)
        for key in sorted(sources, key=conversions.dot_natural_key):
            converter.add_tensor(target.name, key, sources[key].pattern, partial(read, key))
        result = converter.convert(target.name, model=self._skeleton, config=self._skeleton.config)
        return {name: t[0] if isinstance(t, list) else t for name, t in result.items()}

    def _converted(
        self, tensors: Mapping[str, StoredTensor], rearranged: Mapping[str, Mapping[str, Target]]
    ) -> dict[str, StoredTensor]:
        """What transformers' own converters make of these tensors. That takes a layer's memory."""

        def convert(first: str, read: Callable[[StoredTensor], Tensor]) -> dict[str, Tensor]:
            return self._convert(rearranged[first], lambda key: read(tensors[key]))

        @functools.lru_cache(maxsize=4)  # a layer's two tensors and their biases
        def values(first: str) -> dict[str, Tensor]:
            return convert(first, lambda stored: stored.read().clone())

        return {
            name: _Converted(
                # One source may become the experts of several layers.
                origin=f"{tensors[next(iter(sources))].origin} (as {name})",
                files=files_of(tensors[key] for key in sources),
                shape=tuple(blank.shape),
                dtype=blank.dtype,
                values=partial(values, first),
                name=name,
            )
            for first, sources in rearranged.items()
            for name, blank in convert(first, _blank).items()
        }


@dataclass(frozen=True, kw_only=True, eq=False)
class _Converted(StoredTensor):
    values: Callable[[], dict[str, Tensor]]
    name: str

    def read(self) -> Tensor:
        return self.values()[self.name]


def keep_orientation_on_saving(model: PreTrainedModel) -> None:
    """Drop the conversions that would look up a packed parameter, only to leave it as it is."""
    mapping = get_model_conversion_mapping(model, add_legacy=False)
    kept = [
        one
        for one in mapping
        if not (isinstance(one, WeightConverter) and _only_transposes(one))
        or not vars(one.operations[0])["check_dims"]
    ]
    if len(kept) < len(mapping):
        kept = [one for one in kept if not isinstance(one, conversions.PrefixChange)]
        vars(model)["_weight_conversions"] = kept


def _blank(stored: StoredTensor) -> Tensor:
    return torch.empty(stored.shape, dtype=stored.dtype, device="meta")


def _stacks(site: Site, converter: Any) -> bool:
    """Whether it only stacks the experts and joins gate and up, which we need not do."""
    steps = {(type(step), vars(step).get("dim")) for step in converter.operations}
    is_plain = steps <= {(conversions.MergeModulelist, 0), (conversions.Concatenate, 1)}
    return is_plain and len(converter.target_patterns) == 1 and site.layout == FusedLayout()


def _role(key: str, target: Target) -> str:
    """Such as "experts.0.w1", for a key whose converter only stacks."""
    parameter = target.name.rpartition(".")[2].removesuffix("_bias")
    sources, roles = target.converter.source_patterns, FUSED_PARAMETERS[parameter]
    role = roles[sources.index(target.pattern)] if len(sources) == len(roles) else parameter
    is_one_expert = "*" in str(target.pattern)
    expert = re.findall(r"\.(\d+)\.", key)[-1] + "." if is_one_expert else ""
    return f"experts.{expert}{role}"


def _only_transposes(converter: Any) -> bool:
    [step, *others] = converter.operations
    is_transpose = isinstance(step, conversions.Transpose)
    return not others and is_transpose and {step.dim0 % 3, step.dim1 % 3} == {1, 2}


def _transposed(layout: FusedLayout, converter: Any) -> FusedLayout:
    may_be_either = converter.operations[0].check_dims
    return replace(layout, transposed=None if may_be_either else not layout.transposed)
