"""ERNIE 4.5 VL has experts for text and others for images. A block holds those for text."""

import re
from dataclasses import replace

import torch

from moe_core.dialects.settings import Settings
from moe_core.dialects.stored import StoredTensor

_PAIRS = (
    "moe_num_experts",
    "moe_intermediate_size",
    "moe_layer_start_index",
    "moe_layer_end_index",
)


def text_settings(config: Settings) -> Settings:
    """These keys hold a value for text and then one for images."""
    pairs = [key for key in _PAIRS if isinstance(config.values.get(key), list)]
    firsts = {key: config.get(key, tuple[int, int], (0, 0))[0] for key in pairs}
    return replace(config, values={**config.values, **firsts})


def text_name(config: Settings, name: str) -> str | None:
    """The release numbers the image experts after the others. transformers names both sets."""
    expert = re.match(r"experts\.([0-9]+)\.", name)
    if expert and int(expert[1]) >= config.integer("moe_num_experts"):
        return None
    if name == "gate.weight_1" or name.startswith("vision_moe."):
        return None
    return name.removeprefix("text_moe.")


def text_tensor(key: str, tensor: StoredTensor) -> StoredTensor:
    """The release has its router transposed, and both selection biases in one tensor."""
    if key.endswith("mlp.gate.weight") and len(tensor.shape) == 2:
        return tensor.view(tensor.shape[::-1], torch.t)
    if key.endswith("mlp.moe_statics.e_score_correction_bias") and tensor.shape[:1] == (2,):
        return tensor.select(0)
    return tensor
