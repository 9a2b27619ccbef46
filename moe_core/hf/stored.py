"""A model's files, matched with the transformers class that they are for. No weight is read."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Annotated, Any

import torch
import transformers
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from moe_contracts import MoEProblem
from moe_core.checkpoint.description import (
    TEXT_PREFIXES,
    ModelDescription,
    read_config,
    read_quantization,
)
from moe_core.checkpoint.families import UnknownFamilyError
from moe_core.checkpoint.files import ModelFiles, read_settings
from moe_core.checkpoint.routed_experts import RoutedExperts, StoredModel
from moe_core.checkpoint.stored_layer import LAYER_KEY
from moe_core.config.dtypes import checked_dtype
from moe_core.config.limits import MAX_LAYERS
from moe_core.config.schema import between, errors_about
from moe_core.dialects.experts import module_names
from moe_core.dialects.settings import Settings

from .names import CheckpointNames, FoundExperts
from .sites import Site, find_sites


class StoredArchitecture:
    """Building it takes only the config. The weights' files are opened when they are needed."""

    def __init__(self, files: ModelFiles) -> None:
        self.files, self.settings = files, read_config(files)
        self.scheme = read_quantization(files, self.settings)
        with suppress(UnknownFamilyError):  # a family's checks name the cause; transformers' do not
            ModelDescription(self.settings, self.scheme).routing_method()
        self.model_class, self.config = _architecture(self.settings)
        try:
            with torch.device("meta"):
                self.skeleton: PreTrainedModel = self.model_class(self.config)
        except Exception as error:  # a bad size may fail in any way
            raise self.settings.error(f"transformers cannot build it: {error!r}") from error
        with errors_about(self.settings.origin):
            self.sites = find_sites(self.skeleton)
        self.names = CheckpointNames(self.skeleton)

    @property
    def generation_config(self) -> GenerationConfig | None:
        if not self.skeleton.can_generate():
            return None
        own, path = self.skeleton.generation_config, self.files.find("generation_config.json")
        return own if path is None else type(own).from_dict(dict(read_settings(path).values))

    @cached_property
    def stored(self) -> StoredModel:
        if adapter := self.files.find("adapter_config.json"):
            raise ValueError(f"{adapter}: moe_core would drop this adapter, so merge it first")
        return StoredModel(self.files.tensors(), self.scheme, self.files.origin)

    @property
    def dense_keys(self) -> list[str]:
        return self._experts_and_dense_keys[1]

    @cached_property
    def _experts_and_dense_keys(self) -> tuple[dict[str, FoundExperts], list[str]]:
        found, others = self.names.find_experts(self.stored.tensors, self.sites)
        copies = tuple(f"{path}." for site in self.sites for path in site.tied_paths)
        for key in others if copies else ():
            if (target := self.names.target(key)) and target.name.startswith(copies):
                raise self.settings.error(f"it ties {key} to other experts, but the files have it")
        return found, others

    @property
    def config_dtype(self) -> torch.dtype | None:
        dtype = self.config.dtype or self.config.get_text_config().dtype
        return None if dtype is None else checked_dtype(dtype)

    def default_dtype(self) -> torch.dtype:
        """The config's, or else the narrowest that the checkpoint has."""
        if self.config_dtype is not None:
            return self.config_dtype
        found = self._experts_and_dense_keys[0][self.sites[0].path].tensors.values()
        block = [k for k in self.dense_keys if f".{self.sites[0].layer_idx}." in k]
        dtypes = {t.dtype for t in (*found, *map(self.stored.tensors.__getitem__, block))}
        halves = (dtype for dtype in (torch.bfloat16, torch.float16) if dtype in dtypes)
        return next(halves, torch.float32)

    def problem(self, site: Site, dtype: torch.dtype | None = None) -> MoEProblem:
        """By the config alone, as `ModelDescription.problem`."""
        dtype = checked_dtype(dtype or self.config_dtype or torch.bfloat16)
        on_disk = self.names.experts_on_disk(site)["0.w2"]
        names = _aliases(site, {"experts.0.w2": on_disk}, "experts.0.w2")
        return self.scheme.applied_to(replace(site.problem, dtype=dtype), names)

    def experts(self, site: Site, dtype: torch.dtype) -> RoutedExperts:
        found = self._experts_and_dense_keys[0][site.path]
        return RoutedExperts(
            self.stored,
            found.tensors,
            replace(site.problem, dtype=dtype),
            found.layout,
            partial(_aliases, site, found.modules),
            f"{self.stored.where}, layer {site.layer_idx}",
        )


def _aliases(site: Site, on_disk: dict[str, str], module: str) -> Sequence[str]:
    """The names that a quantization config may use for a module such as "experts.0.w1"."""
    owner, _, projection = module.rpartition(".")
    usual = module_names(site.problem).get(projection, projection)
    names = [f"{site.block_path}.{module}", f"{site.block_path}.{owner}.{usual}"]
    names += [on_disk[module]] if module in on_disk else []
    tails = {name[name.index("layers.") :] for name in names if "layers." in name}
    is_text = LAYER_KEY.fullmatch(site.path) is not None
    return names + [prefix + tail for prefix in TEXT_PREFIXES for tail in tails if is_text]


def is_in_transformers(settings: Settings) -> bool:
    return _model_type(settings) in transformers.CONFIG_MAPPING


def _model_type(settings: Settings) -> str:
    model_type = settings.text("model_type", "")
    return "deepseek_v3" if model_type == "kimi_k2" else model_type


def _architecture(settings: Settings) -> tuple[Any, PreTrainedConfig]:
    """Always a class of transformers itself: code that comes with a checkpoint is never run."""
    model_type = _model_type(settings)
    if not is_in_transformers(settings):
        raise settings.error(f"transformers has no model of model_type {model_type!r}")
    for part in (settings, settings.section("text_config")):
        part.get("num_hidden_layers", Annotated[int, between(1, MAX_LAYERS)], 1)
    config_class = transformers.CONFIG_MAPPING[model_type]
    try:
        values = _for_transformers({**settings.values, "model_type": model_type})
        config = config_class.from_dict(values)
    except Exception as error:  # its validators raise a type of their own
        raise settings.error(f"transformers refuses it: {error}") from error
    for name in settings.items("architectures", str, ()):
        named: Any = getattr(transformers, name, None)
        is_model = isinstance(named, type) and issubclass(named, PreTrainedModel)
        if is_model and named.config_class is config_class:
            return named, config
    for mapping in (
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    ):
        if config_class in mapping:
            return mapping[config_class], config
    raise settings.error(f"transformers has no language model for {model_type!r}")


def _for_transformers(value: Any) -> Any:
    """Drops the keys that transformers must not act on, and decodes its JSON form of infinity."""
    if isinstance(value, list):
        return [_for_transformers(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    ours = ("quantization_config", "auto_map", "transformers_weights")
    return {key: _for_transformers(item) for key, item in value.items() if key not in ours}
