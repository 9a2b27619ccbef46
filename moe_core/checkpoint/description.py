"""What a model's config alone says about its MoE layers."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
from torch import Tensor

from moe_contracts import Activation, MoEProblem
from moe_core.config.dtypes import FLOAT_DTYPES, checked_dtype, dtype_name
from moe_core.config.limits import MAX_EXPERTS, MAX_LAYERS, MAX_WIDTH
from moe_core.config.model import CONFIG_KEYS
from moe_core.config.schema import between, errors_about
from moe_core.dialects.experts import MODULE_NAMES
from moe_core.dialects.methods import read_scheme
from moe_core.dialects.scheme import QuantScheme
from moe_core.dialects.settings import Settings
from moe_core.routing.base import BaseMoeRoutingMethod, check_num_experts

from .families import UnknownFamilyError, get_family
from .family import LayerInfo, MoEFamily, TensorReader, extended
from .files import ModelFiles, NotFetchedError, read_settings

# A quantization config may name a text layer as any release of transformers has.
TEXT_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "backbone.")
# Models that were released under the model_type of another, by their architecture.
_TRUE_MODEL_TYPES = {"MiniMaxM2ForCausalLM": "minimax_m2"}
_QUANTIZED_KEY = re.compile(r"weight_scale|weight_packed|qweight|proj_scale")


def _zeros(names: tuple[str, ...], shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.zeros(shape, dtype=dtype)


class ModelDescription:
    """`layer_indices` are the MoE layers. Methods that take one of them default to the first."""

    def __init__(self, config: Settings, scheme: QuantScheme) -> None:
        text = config.of_text_model()
        self.model_type = text.text("model_type", config.values.get("model_type"))
        self.family = extended(_family(self.model_type, config))
        text = self.family.adapt_config(text)
        # A null turns an option off, as in transformers, so it wins over the family's default.
        self.config = replace(text, values={**self.family.defaults, **text.values})
        self.scheme = scheme
        self.dtype = _dtype(config) or _dtype(text)  # None if the config does not say
        self.config.get("num_hidden_layers", Annotated[int, between(1, MAX_LAYERS)], 1)
        is_moe = self.family.moe_layers(self.config)
        self.num_layers = len(is_moe)
        self.layer_indices = tuple(i for i, flag in enumerate(is_moe) if flag)
        if not self.layer_indices or 0 in map(text.values.get, self.family.num_experts):
            raise text.error(f"this {self.model_type} model has no experts")
        self.problem()  # so that a config without sizes is refused here

    def problem(self, layer_idx: int | None = None, dtype: torch.dtype | None = None) -> MoEProblem:
        """The routed experts. The dtype of integer formats' scales is the dialect's usual one."""
        layer_idx, family = self.check_layer(layer_idx), self.family
        width = family.latent_size if self.config.has(family.latent_size) else ("hidden_size",)
        problem = MoEProblem(
            num_experts=self._size(family.num_experts, layer_idx, MAX_EXPERTS),
            top_k=self._size(family.top_k, layer_idx, MAX_EXPERTS),
            hidden_size=self._size(width, layer_idx, MAX_WIDTH),
            intermediate_size=self._size(family.intermediate_size, layer_idx, MAX_WIDTH),
            dtype=checked_dtype(dtype or self.dtype or torch.bfloat16),
            activation=self.activations(layer_idx)[0],
            bias=family.experts_have_bias,
            apply_router_weight_on_input=family.apply_router_weight_on_input,
        )
        return self.scheme.applied_to(problem, self.aliases(layer_idx, "experts.0.down_proj"))

    def activations(self, layer_idx: int) -> tuple[Activation, Activation]:
        """That of the routed experts, and that of the shared one."""
        if self.family.layer_activations is not None:
            return self.family.layer_activations(self.config, layer_idx)
        activation = self.family.activation(self.config)
        return activation, activation

    def routing_method(
        self, layer_idx: int | None = None, tensor: TensorReader = _zeros
    ) -> BaseMoeRoutingMethod:
        """Without `tensor` to read them, its selection bias and other tensors are zeros."""
        layer_idx = self.check_layer(layer_idx)
        problem = self.problem(layer_idx)
        method = self.family.routing(
            LayerInfo(
                config=self.config,
                layer_idx=layer_idx,
                num_experts=problem.num_experts,
                top_k=problem.top_k,
                tensor=tensor,
            )
        )
        with errors_about(self.config.origin):
            check_num_experts(method, problem.num_experts)
        return method

    def check_layer(self, layer_idx: int | None) -> int:
        if layer_idx is None:
            return self.layer_indices[0]
        if layer_idx not in self.layer_indices:
            raise self.config.error(
                f"layer {layer_idx!r} is no MoE layer; those are {list(self.layer_indices)}"
            )
        return int(layer_idx)

    def aliases(self, layer_idx: int, module: str) -> list[str]:
        """The names that a quantization config may use for a module of a block."""
        in_memory = module
        for short, long in MODULE_NAMES.items():
            in_memory = in_memory.replace(f".{short}", f".{long}")
        names = {module, in_memory}
        blocks = [f"{block}." for block in self.family.block] or [""]
        paths = [block + name for block in blocks for name in names]
        if "moe" in self.family.beside_block and module.startswith("experts."):
            paths += (f"moe.{name}" for name in (in_memory, in_memory.rpartition(".")[2]))
        return [f"{prefix}layers.{layer_idx}.{path}" for prefix in TEXT_PREFIXES for path in paths]

    def _size(self, keys: tuple[str, ...], layer_idx: int, limit: int) -> int:
        config = self.config
        for key in keys:
            if isinstance(per_layer := config.values.get(key), list):
                own = per_layer[layer_idx] if layer_idx < len(per_layer) else None
                config = replace(config, values={key: own})
        return config.get(keys, Annotated[int, between(1, limit)])


def describe_files(files: ModelFiles) -> ModelDescription:
    config = read_config(files)
    return ModelDescription(config, read_quantization(files, config))


def read_config(files: ModelFiles) -> Settings:
    """config.json, with the `model_type` that the model really has."""
    config = files.config()
    if not config.has("model_type") and config.has("experts_per_token"):
        # OpenAI's own release of gpt-oss names neither its type nor its format.
        implied = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
        config = replace(config, values={**implied, **config.values})
    architectures = config.values.get("architectures")
    for name, model_type in _TRUE_MODEL_TYPES.items():
        if architectures == [name]:
            config = replace(config, values={**config.values, "model_type": model_type})
    return config


def read_quantization(files: ModelFiles, config: Settings) -> QuantScheme:
    if files.gguf is not None:  # each tensor names its own type
        return QuantScheme(origin=config.origin)
    if isinstance(mlx := config.values.get("quantization"), dict) and "bits" in mlx:
        raise config.error(
            f"this model was quantized to {mlx['bits']} bits by MLX, whose format is not "
            "supported. Use the model that it was converted from"
        )
    quantization = quantization_settings(config)
    return read_scheme(quantization if quantization.values else _beside_config(files, quantization))


def _beside_config(files: ModelFiles, empty: Settings) -> Settings:
    """Older releases of ModelOpt and AutoGPTQ describe the quantization in a file of their own."""
    has_asked_hub = False
    try:
        if path := files.fetch("hf_quant_config.json"):
            return read_settings(path).section("quantization")
        has_asked_hub = True
        if path := files.fetch("quantize_config.json"):
            return _gptq_settings(path)
    except NotFetchedError as error:
        if (path := files.folder / "quantize_config.json").is_file():
            return _gptq_settings(path)
        keys = files.cached_weight_map()
        # A cache that knows the first file to be absent was filled online, so it lacks neither.
        is_settled = bool(keys) or (has_asked_hub and error.is_offline)
        if not is_settled or any(map(_QUANTIZED_KEY.search, keys)):
            cause = f"{error}. That file would say whether and how the model is quantized"
            raise NotFetchedError(cause, error.is_offline) from error
    return empty


def _gptq_settings(path: Path) -> Settings:
    settings = read_settings(path)
    return replace(settings, values={"quant_method": "gptq", **settings.values})


def quantization_settings(config: Settings) -> Settings:
    owner = config if config.has("quantization_config") else config.section("text_config")
    if not owner.has("quantization_config"):
        return replace(config, values={})
    section = owner.section("quantization_config")
    # DeepSeek-V4 says beside this section, not in it, that its experts have four bits.
    return replace(
        section, values={"expert_dtype": owner.values.get("expert_dtype"), **section.values}
    )


def _family(model_type: str, config: Settings) -> MoEFamily:
    try:
        return get_family(model_type)
    except UnknownFamilyError as error:
        cause = str(error) if _mentions_experts(config.values) else None
        cause = cause or f"this {model_type} model has no experts"
        raise UnknownFamilyError(f"{config.origin}: {cause}") from None


def _mentions_experts(values: Mapping[str, Any]) -> bool:
    """At any depth: DBRX, for one, has its experts' settings in `ffn_config`."""
    return any(
        (("expert" in key or "moe" in key) and value)
        or (isinstance(value, dict) and _mentions_experts(value))
        for key, value in values.items()
    )


def _dtype(config: Settings) -> torch.dtype | None:
    names, keys = {dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}, CONFIG_KEYS["dtype"]
    return next((config.choice(key, names) for key in keys if config.has(key)), None)
