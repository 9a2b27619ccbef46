"""Greedy generation, timed: the work behind `moe-core generate`."""

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import astuple, dataclass
from itertools import starmap
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import TextStreamer
from transformers.generation.streamers import BaseStreamer
from transformers.utils import logging

from moe_contracts import UnquantizedFormat
from moe_core.checkpoint.description import read_config, read_quantization
from moe_core.comm.ranks import Ranks
from moe_core.config import ModelConfig, QuantConfig
from moe_core.config.dtypes import dtype_name
from moe_core.config.memory import show_bytes
from moe_core.eplb import MoeLoadBalancer, warm_caches
from moe_core.eplb.layers import layers_of
from moe_core.layer import ConfigurableMoE
from moe_core.store.cache import CacheStats

from .adapters import files_of_base
from .loading import load_model
from .tokenizer import load_tokenizer

_DECODING: dict[str, Any] = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}


@dataclass(frozen=True, kw_only=True)
class GenerationReport:
    text: str
    token_ids: list[int]
    prompt_tokens: int
    units: list[str]  # each distinct one, with the formats that it runs
    expert_bytes: list[int]  # on each rank
    prompt_tokens_per_s: float
    tokens_per_s: float | None  # after the first token
    hit_rate: float | None = None  # if experts are cached; of all ranks, and with the prompt
    bytes_read: int = 0

    def summary(self) -> str:
        sizes = " + ".join(f"{size / 2**20:,.0f}" for size in self.expert_bytes)
        ranks = f" on {len(self.expert_bytes)} ranks" if len(self.expert_bytes) > 1 else ""
        speed = f", {self.tokens_per_s:.1f} tokens/s" if self.tokens_per_s else ""
        read = show_bytes(self.bytes_read)
        cache = "" if self.hit_rate is None else f" Cache: {self.hit_rate:.0%} hits, {read} read."
        return (
            f"Unit: {'; '.join(self.units)}. Experts: {sizes} MiB{ranks}.{cache}\n"
            f"Prompt: {self.prompt_tokens} tokens, {self.prompt_tokens_per_s:.1f} tokens/s. "
            f"Generated: {len(self.token_ids)} tokens{speed}."
        )


class _Steps(BaseStreamer):
    """`generate` hands it the prompt, and then each token."""

    def __init__(self, printer: TextStreamer | None, between: Callable[[], object] | None) -> None:
        self.times: list[float] = []
        self._printer, self._between = printer, between

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())
        if self._printer is not None:
            self._printer.put(value)
        if self._between is not None and len(self.times) > 1:
            self._between()

    def end(self) -> None:
        if self._printer is not None:
            self._printer.end()


def generate_text(
    name: str,
    prompt: str,
    *,
    revision: str | None,
    gguf_file: str | None,
    max_new_tokens: int,
    use_chat_template: bool,
    dtype: torch.dtype | None,
    device: torch.device,
    model_config: ModelConfig,
    quantize: str | None,
    quantize_dense: str | None,
    stream: bool,
    loads: Path | None = None,
) -> GenerationReport:
    files, _ = files_of_base(name, gguf_file, {"revision": revision})
    config = read_config(files)
    scheme = read_quantization(files, config)
    tokenizer = load_tokenizer(name, revision=revision, gguf_file=gguf_file)
    inputs = _encode(tokenizer, prompt, use_chat_template)
    prompt_tokens = inputs["input_ids"].shape[1]
    text = config.of_text_model()
    limit = text.integer("max_position_embeddings", sys.maxsize)
    if prompt_tokens >= limit:
        raise ValueError(
            f"the prompt has {prompt_tokens} tokens, and the model takes {limit} in all"
        )
    named, activations = (model_config.quant_config or QuantConfig()).formats()
    is_packed = files.gguf.has_packed_weights if files.gguf else scheme.rules
    is_quantized = quantize or is_packed or named != UnquantizedFormat()
    if activations and not (is_quantized or quantize_dense):
        raise ValueError(f"{activations} activations need quantized experts: add --quantize")
    if model_config.mapping.rank > 0:
        logging.disable_progress_bar()
    model: Any = load_model(
        name,
        dtype,
        device,
        model_config,
        quantize,
        quantize_dense=quantize_dense,
        revision=revision,
        gguf_file=gguf_file,
    )

    if loads is not None:
        warm_caches(model, loads)

    with ExitStack() as stack:
        between = None
        balancing = model_config.moe_load_balancer
        if balancing is not None and balancing.layer_updates_per_iter > 0:
            between = stack.enter_context(MoeLoadBalancer(model)).step
        printer = TextStreamer(tokenizer, skip_prompt=True, **_DECODING)
        steps = _Steps(printer if stream else None, between)
        with torch.inference_mode():
            output = model.generate(
                input_ids=inputs["input_ids"].to(device),
                attention_mask=torch.ones_like(inputs["input_ids"], device=device),
                max_new_tokens=min(max_new_tokens, limit - prompt_tokens),
                do_sample=False,
                num_beams=1,
                streamer=steps,
            )

    token_ids = output[0, prompt_tokens:].tolist()
    layers = list(layers_of(model).values())
    own_bytes = sum(tensor.nbytes for layer in layers for tensor in layer.backend.weights.values())
    start, first, last = steps.times[0], steps.times[1], steps.times[-1]
    ranks = Ranks(model_config.mapping, device)
    own = sum(filter(None, (layer.cache_stats for layer in layers)), CacheStats())
    cache = sum(starmap(CacheStats, ranks.gather("adding the hits", astuple(own))), CacheStats())
    return GenerationReport(
        text=tokenizer.decode(token_ids, **_DECODING),
        token_ids=token_ids,
        prompt_tokens=prompt_tokens,
        units=list(dict.fromkeys(map(_describe_unit, layers))),
        expert_bytes=ranks.gather("counting the experts' bytes", own_bytes),
        prompt_tokens_per_s=prompt_tokens / (first - start),
        tokens_per_s=(len(token_ids) - 1) / (last - first) if last > first else None,
        hit_rate=cache.hit_rate if cache.misses or cache.hits else None,
        bytes_read=cache.bytes_read,
    )


def _encode(tokenizer: Any, prompt: str, use_chat_template: bool) -> Any:
    if not prompt.strip():
        raise ValueError("the prompt is empty")
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise ValueError("the prompt is not valid UTF-8") from None
    if not (use_chat_template and tokenizer.chat_template):
        return tokenizer(prompt, return_tensors="pt")
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")


def _describe_unit(layer: ConfigurableMoE) -> str:
    setup = layer.backend.setup
    dtype = dtype_name(layer.dtype)
    weights = setup.problem.weight_format.name.replace("unquantized", dtype)
    activations = setup.activation_format or dtype
    return f"{type(layer.backend).__name__} ({weights} weights, {activations} activations)"
