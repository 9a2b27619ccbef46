"""The "quantization" that takes a model's routed experts, and leaves the rest to vLLM's own."""

import re
from typing import Any

import torch
from vllm.model_executor.layers import quantization

NAME = "moe_core"
# We read these from the checkpoint ourselves, an expert at a time and in any format.
_EXPERT_KEYS = re.compile(
    r"\.experts\.(?!e_score_correction_bias$)"  # Laguna keeps its router's bias there
    r"|_moe\.(input|output)_linear\.|\.mlp[12]_|\.moe\.(gate|up|gate_up|down)_proj"
)


class MoeCoreConfig(quantization.QuantizationConfig):  # type: ignore[misc]
    def __init__(self, checkpoint: dict[str, Any] | None = None) -> None:
        """`checkpoint` is its quantization_config, if it has one."""
        super().__init__()
        self._checkpoint = checkpoint
        self._dense: Any = None if checkpoint is None else _own_config(checkpoint, None)
        self._experts: Any = None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "MoeCoreConfig":
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return NAME if user_quant == NAME else None

    # vLLM probes for these two. Without a dense method that has them, they raise AttributeError.
    @property
    def weight_block_size(self) -> Any:
        return self._dense.weight_block_size

    @property
    def kv_cache_scheme(self) -> Any:
        return self._dense.kv_cache_scheme

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        own = [torch.float32, torch.bfloat16, torch.float16]
        return own if self._dense is None else [*self._dense.get_supported_act_dtypes()]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        if isinstance(layer, RoutedExperts):
            from .experts import ModelExperts

            self._experts = self._experts or ModelExperts()
            return self._experts.method_for(layer)
        if self._dense is None:
            return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
        self._dense.packed_modules_mapping = self.packed_modules_mapping
        return self._dense.get_quant_method(layer, prefix)

    @property
    def _rest(self) -> Any:
        """The config that handles the dense layers: vLLM's own, or the base class."""
        return self._dense or super()

    def get_checkpoint_weight_mapper(self) -> Any:
        from vllm.model_executor.models.utils import WeightsMapper

        if self._experts is not None and self._experts.loaded:
            raise ValueError(f"{NAME}: reloading weights would keep the old experts: restart vLLM")
        own = self._rest.get_checkpoint_weight_mapper()
        return own | WeightsMapper(orig_to_new_regex={_EXPERT_KEYS: None})

    def get_cache_scale_mapper(self) -> Any:
        return self._rest.get_cache_scale_mapper()

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        if self._dense is not None:
            self._dense.apply_vllm_mapper(hf_to_vllm_mapper)

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        if self._checkpoint is not None:  # only now is the model known, which may change the choice
            self._dense = _own_config(self._checkpoint, hf_config)
            self._dense.maybe_update_config(model_name, hf_config=hf_config, revision=revision)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_experts": None}  # vLLM copies its configs, and sends them on


def _own_config(checkpoint: dict[str, Any], hf_config: Any) -> Any:
    """The one that vLLM would use without us."""
    kinds = map(quantization.get_quantization_config, quantization.QUANTIZATION_METHODS)
    names = (
        kind.override_quantization_method(checkpoint, None, hf_config=hf_config) for kind in kinds
    )
    name = next(filter(None, names), checkpoint["quant_method"])
    return quantization.get_quantization_config(name).from_config(checkpoint)
