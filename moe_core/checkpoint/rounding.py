"""The formats that unquantized experts can be rounded to while they load, by short name."""

from dataclasses import replace

import torch

from moe_contracts import (
    Fp8ChannelFormat,
    Int4Format,
    Int8Format,
    Mxfp4Format,
    Nvfp4Format,
    UnquantizedFormat,
    WeightFormat,
)
from moe_core.config import ModelConfig, QuantConfig

QUANTIZE_FORMATS: dict[str, WeightFormat] = {
    "int8": Int8Format(),
    "int4": Int4Format(group_size=32, scale_dtype=torch.float16),
    "fp8": Fp8ChannelFormat(),
    "mxfp4": Mxfp4Format(),
    "nvfp4": Nvfp4Format(),
}


def with_rounding(model_config: ModelConfig, quantize: str | None) -> ModelConfig:
    if quantize is None:
        return model_config
    if quantize not in QUANTIZE_FORMATS:
        raise ValueError(f"quantize must be one of {', '.join(QUANTIZE_FORMATS)}, got {quantize!r}")
    named, activations = (model_config.quant_config or QuantConfig()).formats()
    if named != UnquantizedFormat():
        raise ValueError(f"quantize={quantize!r} and quant_config's {named.name}: give only one")
    quant = QuantConfig(weight_format=QUANTIZE_FORMATS[quantize], activation_format=activations)
    return replace(model_config, quant_config=quant)
