"""Lays a config.json over the config of the GGUF file that it came with."""

import math
import warnings
from typing import Any

from moe_core.dialects.settings import Settings

# What a file decides, whatever config.json says of the model that it was made from.
_OF_THE_FILE = {
    *("model_type", "architectures", "tie_word_embeddings", "vocab_size"),
    *("quantization_config", "transformers_weights"),
}
# Model types that llama.cpp's converter writes as another.
_FAMILIES = {
    **dict.fromkeys(("granitemoeshared", "granitemoehybrid"), "granitemoe"),
    **dict.fromkeys(("kimi_k2", "glm4_moe_lite"), "deepseek_v3"),
    "glm4v_moe": "glm4_moe",
}
_ROPE_KEYS = {"rope_parameters", "rope_scaling", "rope_theta"}
_OF_ANY_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def merged(own: Settings, published: Settings, origin: str) -> Settings:
    text = published.of_text_model()
    theirs = {key: value for key, value in text.values.items() if key not in _OF_THE_FILE}
    if theirs:  # a stub's model_type is often a guess, and nothing is taken from it
        _check_same_model(own, text, published.text("model_type", own.text("model_type")))
    values = {**own.values, **{key: theirs[key] for key in theirs.keys() - _ROPE_KEYS}}
    if _ROPE_KEYS & theirs.keys():
        values["rope_parameters"] = _rope(own.values["rope_parameters"], text, origin)
    ends: int | list[int] = text.get("eos_token_id", int | list[int], [])
    ends = [*([ends] if isinstance(ends, int) else ends), *own.items("eos_token_id", int, [])]
    return Settings(values | {"eos_token_id": [*dict.fromkeys(ends)] or None}, origin)


def _family(model_type: str) -> str:
    name = model_type.removesuffix("_text")
    return _FAMILIES.get(name, name)


def _check_same_model(own: Settings, text: Settings, outer_type: str) -> None:
    kind, layers = own.text("model_type"), own.integer("num_hidden_layers")
    if _family(their_kind := text.text("model_type", outer_type)) != _family(kind):
        cause = f"model_type is {their_kind!r}, but {own.origin} holds a {kind} model"
    elif (their_layers := text.integer("num_hidden_layers", layers)) != layers:
        cause = f"num_hidden_layers is {their_layers}, but {own.origin} has {layers} layers"
    else:
        return
    raise text.error(f"{cause}. To use the file alone, give its path and no gguf_file")


def _rope(own: dict[str, Any], text: Settings, origin: str) -> dict[str, Any]:
    stated = {key: text.values.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    stated |= {**text.section("rope_parameters").values, **text.section("rope_scaling").values}
    stated = {"rope_type": stated.pop("type", None)} | stated
    theirs = {key: value for key, value in stated.items() if value is not None}
    is_other_scaling = theirs.get("rope_type", own["rope_type"]) != own["rope_type"]
    rope = {k: v for k, v in own.items() if k in _OF_ANY_SCALING or not is_other_scaling} | theirs
    differences = [
        f"{key} is {value!r} in config.json and {own[key]!r} in the file, and {rope[key]!r} is used"
        for key, value in ({"rope_type": "default"} | theirs).items()
        if key in own and not _is_same(value, own[key])
    ]
    if differences:
        warnings.warn(f"{origin} disagree: {'; '.join(differences)}", stacklevel=2)
    return rope


def _is_same(a: object, b: object) -> bool:
    """A GGUF file's numbers are rounded to fp32."""
    if isinstance(a, int | float) and isinstance(b, int | float):
        return math.isclose(a, b, rel_tol=1e-6)
    return a == b
