"""A model's own routing, from one run over some text."""

import hashlib
from importlib.util import find_spec
from pathlib import Path

import torch
from huggingface_hub import cached_assets_path

from ..checkpoint.files import ModelFiles
from ..config.files import read_text
from ..config.memory import free_memory
from .description import describe_layers
from .trace import RoutingTrace, record_routing
from .weights import expert_bytes

_WINDOW = 512
_MOST_WINDOWS = 16
_MOST_CHARACTERS = 8 * _WINDOW * _MOST_WINDOWS


def routing_text(path: Path | None) -> str:
    """By default prose with some code in it, from the language reference that comes with Python."""
    if path:
        return read_text(path, _MOST_CHARACTERS)
    from pydoc_data.topics import topics

    return "\n".join(" ".join(topics[name].split())[:1500] for name in ("objects", "for", "types"))


def cache_path(files: ModelFiles, text: str) -> Path:
    """Where the routing of these very files on this text is kept."""
    folder = files.folder.resolve()
    weights = files.gguf.paths if files.gguf else sorted(folder.glob("*.safetensors"))
    stamps = [(path.name, path.stat().st_mtime_ns) for path in weights]
    key = hashlib.sha256(repr((str(folder), stamps, text)).encode()).hexdigest()[:24]
    return cached_assets_path("moe-core", "routing") / f"{key}.safetensors"


def record(files: ModelFiles, text: str, device: torch.device) -> RoutingTrace:
    """Run the whole model over `text`, and keep the result for the next time."""
    from ..hf import load_model
    from ..hf.tokenizer import tokenizer_of

    token_ids = tokenizer_of(files)(text, return_tensors="pt").input_ids.to(device)
    loaded = load_model(files.name, device=device, **files.load_options)
    with torch.inference_mode(), record_routing(loaded) as trace:
        for window in token_ids.split(_WINDOW, dim=1)[:_MOST_WINDOWS]:
            loaded.base_model(window, use_cache=False)
    trace.save(cache_path(files, text))
    return trace


def obstacle(files: ModelFiles, device: torch.device) -> str | None:
    """Why the whole model cannot be run here, if it cannot."""
    if find_spec("transformers") is None:
        return 'running the model needs transformers (pip install "moe-core[hf]")'
    description = describe_layers(files)
    problems = (description.problem(index, None) for index in description.indices)
    size = sum(problem.num_experts * expert_bytes(problem) for problem in problems)
    if 1.5 * size > free_memory(device):
        return f"the whole model, with {size / 1e9:.0f} GB of experts, does not fit in memory"
    return None if files.has_tokenizer() else "the model has no tokenizer"
