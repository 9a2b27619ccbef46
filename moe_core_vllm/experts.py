"""vLLM's routed experts on a ConfigurableMoE. vLLM still routes, and runs the shared experts."""

import math
from dataclasses import astuple
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.models.utils import extract_layer_index
from vllm.platforms import current_platform

from moe_contracts import MoEProblem
from moe_core import ConfigurableMoE, ModelConfig, QuantConfig
from moe_core.checkpoint.budget import ModelBudget
from moe_core.checkpoint.files import ModelFiles
from moe_core.checkpoint.stored_layer import Checkpoint, StoredLayer
from moe_core.config.quant import quantize_format
from moe_core.config.schema import parse

from .config import NAME

_log = init_logger("vllm.moe_core")  # vLLM shows only the logs under its own name
_SETTINGS = {"backend": str, "quantize": str, "int8_activations": bool, "expert_memory": int | str}
# vLLM's name for each of our kinds of activation.
_ACTIVATIONS = {
    "swiglu": ("silu",),
    "swiglu_clamp_after": ("swiglustep",),
    "swiglu_bias": ("swigluoai", "swigluoai_uninterleave"),
    "situ": ("situ",),
    "geglu": ("gelu",),
    "geglu_tanh": ("gelu_tanh",),
    "relu2": ("relu2_no_mul",),
    "silu": ("silu_no_mul",),
    "gelu": ("gelu_no_mul",),
}


class ModelExperts:
    """What one model's layers share: the checkpoint, the settings and `expert_memory`."""

    def __init__(self) -> None:
        self._vllm = vllm = get_current_vllm_config()
        _refuse_what_would_be_ignored(vllm)
        self._config = _model_config(vllm.additional_config)
        model, self._device = vllm.model_config, vllm.device_config.device
        files = ModelFiles(
            model.model, revision=model.revision, cache_dir=vllm.load_config.download_dir
        )
        self._checkpoint = Checkpoint.open(files)
        self._layers: dict[int, StoredLayer] = {}
        self.loaded = False

    def method_for(self, layer: Any) -> "MoeCoreMethod":
        index = extract_layer_index(layer.layer_name)
        if index in self._layers:
            raise ValueError(f"{NAME}: {layer.layer_name} repeats the experts of layer {index}")
        stored = StoredLayer(self._checkpoint, index, layer.params_dtype)
        _check_same_layer(layer, stored.problem)
        self._layers[index] = stored
        return MoeCoreMethod(layer.moe_config, partial(self._load, index))

    @cached_property
    def _budget(self) -> ModelBudget:
        quant = self._config.quant_config
        planned = [(index, *one.experts.planned(quant)) for index, one in self._layers.items()]
        return ModelBudget(self._config, planned, self._device)

    def _load(self, index: int) -> ConfigurableMoE:
        stored, self.loaded = self._layers[index], True
        create = partial(stored.experts.create_layer, stored.routing_method, index, self._device)
        moe = self._budget.spend(create)
        waits = moe.backend.capabilities.syncs_host or moe.cache_stats is not None
        if waits and moe.device.type == "cuda" and not self._vllm.model_config.enforce_eager:
            raise ValueError(
                f"{NAME}: a CUDA graph cannot capture these experts: add --enforce-eager"
            )
        unit, weights = type(moe.backend).__name__, moe.problem.weight_format.name
        _log.info_once("%s runs the %s experts", unit, weights)
        return moe


class MoeCoreMethod(FusedMoEMethodBase):  # type: ignore[misc]
    _layer: ConfigurableMoE

    def __init__(self, moe_config: Any, load: "partial[ConfigurableMoE]") -> None:
        super().__init__(moe_config)
        self._load = load

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        """There are none for vLLM to fill."""

    def process_weights_after_loading(self, layer: Any) -> None:
        self._layer = self._load()

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        ids = topk_ids.int() if topk_ids.dtype is torch.uint32 else topk_ids
        return self._layer.forward_routed(x, ids, topk_weights)


def _model_config(additional: object) -> ModelConfig:
    given = additional.get(NAME, {}) if isinstance(additional, dict) else {}
    settings = parse(NAME, given, _SETTINGS)
    name = settings.get("quantize")
    quant = QuantConfig(
        weight_format=None if name is None else quantize_format(name),
        activation_format="int8" if settings.get("int8_activations") else None,
    )
    return ModelConfig(
        moe_backend=settings.get("backend", "AUTO"),
        quant_config=quant,
        expert_memory=settings.get("expert_memory"),
    )


def _refuse_what_would_be_ignored(vllm: Any) -> None:
    parallel, load_format = vllm.parallel_config, vllm.load_config.load_format
    drafts, kind = vllm.speculative_config, vllm.model_config.hf_config.model_type
    refusals = {
        f"{kind} here: vLLM's loader for it insists on filling the experts itself": (
            kind in ("ernie4_5_moe_vl", "ernie4_5_vl_moe")
            or (kind == "deepseek_v4" and not current_platform.is_cuda())
        ),
        "speculative decoding by a draft model: it would get the target's experts": (
            drafts is not None and drafts.method not in ("ngram", "ngram_gpu", "suffix")
        ),
        "weight transfer: it would keep the old experts": vllm.weight_transfer_config,
        "tensor, expert and data parallelism: each rank would need its part of the experts": (
            parallel.tensor_parallel_size * parallel.data_parallel_size > 1
            or parallel.prefill_context_parallel_size > 1
        ),
        "--enable-eplb: vLLM cannot move packed experts": parallel.enable_eplb,
        "--enable-lora: vLLM's adapters cannot reach packed experts": vllm.lora_config,
        "--enable-sleep-mode: it would drop the experts": vllm.model_config.enable_sleep_mode,
        f"--load-format {load_format}: the experts are read from the model's safetensors": (
            load_format not in ("auto", "safetensors")
        ),
        f'--moe-backend: name ours in --additional-config \'{{"{NAME}": {{"backend": ...}}}}\'': (
            vllm.kernel_config.moe_backend != "auto"
        ),
    }
    for reason in filter(refusals.__getitem__, refusals):
        raise ValueError(f"--quantization {NAME} does not go with {reason}")


def _check_same_layer(layer: Any, problem: MoEProblem) -> None:
    """vLLM and we each read the model's config, and --hf-overrides reaches only vLLM."""
    config, activation = layer.moe_config, problem.activation
    name = config.activation.value
    pairs = {
        "experts": (config.num_experts, problem.num_experts),
        "fused shared experts": (layer.expert_map_manager.num_fused_shared_experts, 0),
        "hidden size": (config.hidden_dim, problem.hidden_size),
        "expert width": (config.intermediate_size, problem.intermediate_size),
        "biases": (config.has_bias, problem.bias),
        "activation": (
            name,
            name if name in _ACTIVATIONS.get(activation.kind.value, ()) else activation,
        ),
        "apply_router_weight_on_input": (
            layer.apply_router_weight_on_input,
            problem.apply_router_weight_on_input,
        ),
        "activation's alpha, beta and limit": (_constants(layer), astuple(activation.constants)),
    }
    for what, (theirs, ours) in pairs.items():
        if theirs != ours:
            raise ValueError(
                f"{layer.layer_name} differs in its {what}: vLLM has {theirs}, and the checkpoint "
                f"{ours}"
            )


def _constants(layer: Any) -> tuple[float | None, float | None, float]:
    """Of vLLM's activation, as `ActivationConstants` has them."""
    config = layer.moe_config
    limit = layer.swiglu_limit or config.swiglu_limit or math.inf
    return {
        "swigluoai": (1.702, 1.0, 7.0),
        "swiglustep": (1.0, 0.0, 7.0),
        "swigluoai_uninterleave": (layer.swiglu_alpha, layer.swiglu_beta, limit),
        "situ": (config.activation_situ_beta, config.activation_situ_linear_beta, limit),
    }.get(config.activation.value, (1.0, 0.0, limit))
