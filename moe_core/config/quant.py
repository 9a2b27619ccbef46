"""The names of weight formats: our short ones, and TensorRT-LLM's algorithms."""

from dataclasses import KW_ONLY, dataclass

import torch

from moe_contracts import (
    ActivationFormat,
    Fp8BlockFormat,
    Fp8ChannelFormat,
    Fp8TensorFormat,
    Int4Format,
    Int8Format,
    IntFormat,
    Mxfp4Format,
    Mxfp8Format,
    Nvfp4Format,
    UnquantizedFormat,
    WeightFormat,
)

from .schema import check

# What `quantize=` and `--quantize` can make of unquantized experts while they load.
QUANTIZE_FORMATS: dict[str, WeightFormat] = {
    "int8": Int8Format(),
    "int4": Int4Format(group_size=32, scale_dtype=torch.float16),
    "fp8": Fp8ChannelFormat(),
    "mxfp4": Mxfp4Format(),
    "nvfp4": Nvfp4Format(),
}
ALGORITHMS: dict[str, tuple[WeightFormat, ActivationFormat | None]] = {
    "NO_QUANT": (UnquantizedFormat(), None),
    "FP8": (Fp8TensorFormat(), "fp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": (Fp8ChannelFormat(), "fp8"),
    "FP8_BLOCK_SCALES": (Fp8BlockFormat(), "fp8"),
    "MXFP8": (Mxfp8Format(), "mxfp8"),
    "NVFP4": (Nvfp4Format(), "nvfp4"),
    "W4A16_NVFP4": (Nvfp4Format(), None),
    "W4A8_NVFP4_FP8": (Nvfp4Format(), "fp8"),
    "W4A16_MXFP4": (Mxfp4Format(), None),
    "W4A8_MXFP4_FP8": (Mxfp4Format(), "fp8"),
    "W4A8_MXFP4_MXFP8": (Mxfp4Format(), "mxfp8"),
    "W8A16": (Int8Format(), None),
    "W8A16_GPTQ": (Int8Format(group_size=128), None),
    "W8A8_SQ_PER_CHANNEL": (Int8Format(), "int8"),
    "W4A16": (Int4Format(), None),
    "W4A16_GPTQ": (Int4Format(group_size=128), None),
    "W4A16_AWQ": (Int4Format(group_size=128), None),
    "W4A8_AWQ": (Int4Format(group_size=128), "fp8"),
}
_FIXED_GROUP_SIZES = {"fp8_block": 128, "mxfp8": 32, "mxfp4": 32, "nvfp4": 16}


def quantize_format(name: str, argument: str = "quantize") -> WeightFormat:
    if name not in QUANTIZE_FORMATS:
        raise ValueError(f"{argument} must be one of {', '.join(QUANTIZE_FORMATS)}, got {name!r}")
    return QUANTIZE_FORMATS[name]


@dataclass(frozen=True)
class QuantConfig:
    """How expert weights are stored: a `quant_algo` with its options, or a `weight_format`.

    `activation_format` lets a unit quantize activations, where the algorithm's name does not.
    """

    quant_algo: str | None = None
    _: KW_ONLY
    group_size: int | None = None  # -1 or 0 is the whole row
    has_zero_point: bool = False
    pre_quant_scale: bool = False
    weight_format: WeightFormat | None = None
    activation_format: ActivationFormat | None = None

    def __post_init__(self) -> None:
        check("quant_algo", self.quant_algo, str | None)
        check("activation_format", self.activation_format, ActivationFormat | None)
        if self.quant_algo is not None:
            object.__setattr__(self, "quant_algo", self.quant_algo.upper())
        self.formats()

    def formats(self) -> tuple[WeightFormat, ActivationFormat | None]:
        """The format of the weights, and the one that activations may be quantized to."""
        if self.weight_format is not None:
            if self.quant_algo or self.group_size or self.has_zero_point or self.pre_quant_scale:
                raise ValueError("give weight_format or quant_algo and its options, not both")
            return self.weight_format, self.activation_format
        algorithm = self.quant_algo or "NO_QUANT"
        if algorithm not in ALGORITHMS:
            raise ValueError(f"unknown quant_algo {algorithm!r}; known: {', '.join(ALGORITHMS)}")
        weights, activations = ALGORITHMS[algorithm]
        if isinstance(weights, IntFormat):
            group_size = weights.group_size if self.group_size is None else self.group_size
            weights = type(weights)(
                group_size=0 if group_size == -1 else group_size,
                has_zero_point=self.has_zero_point,
                has_pre_quant_scale=self.pre_quant_scale,
            )
        elif self.has_zero_point or self.pre_quant_scale:
            raise ValueError(f"{algorithm} has neither has_zero_point nor pre_quant_scale")
        elif self.group_size not in (None, _FIXED_GROUP_SIZES.get(weights.name)):
            raise ValueError(f"{algorithm} cannot have group_size={self.group_size}")
        return weights, self.activation_format or activations
