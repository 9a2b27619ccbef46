"""What is benchmarked: a checkpoint, a config, a built-in shape or four sizes."""

import functools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from moe_contracts import ActivationFormat, MoEProblem, UnquantizedFormat, WeightFormat

from ..checkpoint.files import ModelFiles
from ..config import QuantConfig
from ..config.limits import MAX_EXPERTS, MAX_WIDTH, check_size
from ..config.quant import QUANTIZE_FORMATS
from ..config.schema import errors_about
from ..dialects.ggml import GGML_FORMATS
from ..routing import BaseMoeRoutingMethod, DeepSeekV3MoeRoutingMethod, RenormalizeMoeRoutingMethod
from .description import describe_layers
from .peers.base import GPT_OSS_ACTIVATION
from .routing import MethodOfLayer
from .weights import CheckpointWeights, DummyWeights, ExpertWeights, Tensors

# name: (E, K, H, I)
SHAPES = {
    "granite-1b": (32, 8, 1024, 512),
    "qwen3-30b-a3b": (128, 8, 2048, 768),
    "qwen3-235b-a22b": (128, 8, 4096, 1536),
    "mixtral-8x7b": (8, 2, 4096, 14336),
    "gpt-oss-20b": (32, 4, 2880, 2880),
    "gpt-oss-120b": (128, 4, 2880, 2880),
    "deepseek-v3": (256, 8, 7168, 2048),
    "deepseek-v3-ep8": (32, 8, 7168, 2048),
    "kimi-k2": (384, 8, 7168, 2048),
}
# name: (groups, groups kept, scaling factor). The other shapes take a softmax over the winners.
_DEEPSEEK_ROUTING = {
    "deepseek-v3": (8, 4, 2.5),
    "deepseek-v3-ep8": (1, 1, 2.5),
    "kimi-k2": (1, 1, 2.827),
}
_SIZES = re.compile(r"e=(\d+),k=(\d+),h=(\d+),i=(\d+)")
_LAYERS_OF_A_SHAPE = tuple(range(24))


@dataclass(frozen=True, kw_only=True)
class BenchModel:
    name: str
    weights: ExpertWeights
    routing_method: MethodOfLayer  # any selection bias is zero
    layers: tuple[int, ...]  # those asked for, or else all that are like the first
    num_layers: int = len(_LAYERS_OF_A_SHAPE)  # that have experts
    files: ModelFiles | None = None  # None for a shape

    @property
    def has_real_weights(self) -> bool:
        return isinstance(self.weights, CheckpointWeights)


def open_model(
    name: str,
    layers: Sequence[int] | None,
    dtype: torch.dtype,
    device: torch.device,
    *,
    dummy: bool,
    revision: str | None = None,
    gguf_file: str | None = None,
) -> BenchModel:
    layers = tuple(layers or ())
    if problem := shape_in_place_of_files(name, dtype, revision, gguf_file):
        return BenchModel(
            name=name,
            weights=DummyWeights(problem, device),
            routing_method=functools.partial(_routing_of_shape, name, problem),
            layers=layers or _LAYERS_OF_A_SHAPE,
        )

    files = ModelFiles(name, revision=revision, gguf_file=gguf_file)
    description = describe_layers(files)
    chosen = layers or description.indices
    problem = description.problem(chosen[0], dtype)
    alike = tuple(i for i in chosen if description.problem(i, dtype) == problem)
    if layers and alike != layers:
        raise ValueError(f"layers {list(layers)} differ in shape or format; time them separately")
    model = functools.partial(
        BenchModel,
        name=name,
        routing_method=description.routing_method,
        layers=alike,
        files=files,
        num_layers=len(description.indices),
    )
    if dummy or (os.path.isfile(name) and not files.gguf):
        return model(weights=DummyWeights(problem, device))

    stored = functools.cache(lambda layer: description.experts(layer, dtype))
    try:
        as_stored = stored(alike[0]).problem
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{error}. --load-format DUMMY needs no weights") from None

    def read(layer: int, expert: int) -> Tensors:
        if stored(layer).problem != as_stored:
            raise ValueError(f"layers {alike[0]} and {layer} are stored in different formats")
        return stored(layer).read(expert)

    return model(weights=CheckpointWeights(as_stored, read))


def shape_in_place_of_files(
    name: str, dtype: torch.dtype, revision: str | None, gguf_file: str | None
) -> MoEProblem | None:
    problem = None if os.path.exists(name) else named_shape(name, dtype)
    if problem and (revision or gguf_file):
        raise ValueError(f"{name} is a shape, and has no revision or GGUF file: name a model")
    return problem


def parse_format(text: str) -> tuple[WeightFormat, ActivationFormat | None]:
    """A name of `generate --quantize` or of `QuantConfig`, then maybe ":" and the activations'."""
    short_names = {"unquantized": UnquantizedFormat(), **QUANTIZE_FORMATS}
    short_names |= {name.lower(): own for name, own in GGML_FORMATS.items()}
    name, _, activations = text.partition(":")
    if name not in ("FP8", "NVFP4") and name.lower() in short_names:  # those are quant_algos
        name = name.lower()
    with errors_about(f"format {text!r} is none of {', '.join(short_names)}"):
        return QuantConfig(
            None if name in short_names else name,
            weight_format=short_names.get(name),
            activation_format=activations.lower() or None,  # type: ignore[arg-type]
        ).formats()


def _routing_of_shape(name: str, problem: MoEProblem, layer: int) -> BaseMoeRoutingMethod:
    if (grouping := _DEEPSEEK_ROUTING.get(name.lower())) is None:
        return RenormalizeMoeRoutingMethod(problem.top_k)
    bias = torch.zeros(problem.num_experts)
    return DeepSeekV3MoeRoutingMethod(problem.top_k, *grouping, e_score_correction_bias=bias)


def named_shape(name: str, dtype: torch.dtype) -> MoEProblem | None:
    """A built-in shape or four sizes. None if `name` may be a hub name or a config.json."""
    key = name.lower().replace(" ", "")
    if match := _SIZES.fullmatch(key):
        experts, top_k, hidden, width = map(int, match.groups())
    elif key in SHAPES:
        experts, top_k, hidden, width = SHAPES[key]
    elif "/" not in name and not name.endswith((".json", ".gguf")):
        raise ValueError(
            f"model {name!r} is no folder, no hub name (owner/model), no sizes such as "
            f"E=32,K=8,H=1024,I=512 and none of {', '.join(SHAPES)}"
        )
    else:
        return None
    check_size("E", experts, MAX_EXPERTS)
    check_size("K", top_k, experts)
    check_size("H", hidden, MAX_WIDTH)
    check_size("I", width, MAX_WIDTH)
    problem = MoEProblem(
        num_experts=experts, top_k=top_k, hidden_size=hidden, intermediate_size=width, dtype=dtype
    )
    is_gpt_oss = key.startswith("gpt-oss")
    return replace(problem, activation=GPT_OSS_ACTIVATION, bias=True) if is_gpt_oss else problem
