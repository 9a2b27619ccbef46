"""A model in one GGUF file, or in a split set."""

import math
import re
import warnings
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from moe_core.dialects.ggml import GGML_FORMATS, block_of, expand
from moe_core.dialects.settings import Settings
from moe_core.dialects.stored import StoredTensor

from .config import config_of
from .header import MAGIC, read_header
from .names import shape_of, tensors_of

_SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)
# What a file decides, whatever config.json says of the model that it was made from.
_OF_THE_FILE = ("model_type", "architectures", "tie_word_embeddings", "vocab_size")
_ROPE_KEYS = {"rope_parameters", "rope_scaling", "rope_theta"}


def is_gguf(path: Path) -> bool:
    if path.suffix.lower() == ".gguf" or not path.is_file():
        return path.suffix.lower() == ".gguf" and not path.is_dir()
    with path.open("rb") as file:  # Ollama's files have no suffix
        return file.read(len(MAGIC)) == MAGIC


class GgufModel:
    """`path` is any file of the set. `fetch` gives the one of a name, or None if there is none."""

    def __init__(self, path: Path, fetch: Callable[[str], Path | None]) -> None:
        self.paths, names = [], [path.name]
        if match := _SPLIT.fullmatch(path.name):
            names = [f"{match[1]}-{n + 1:05d}-of-{match[3]}.gguf" for n in range(int(match[3]))]
        self._tensors: dict[str, StoredTensor] = {}
        for number, name in enumerate(names or [path.name]):
            if (found := fetch(name)) is None:
                raise FileNotFoundError(
                    f"{path.parent / name} is missing: the model is split into {len(names)} files"
                )
            header = read_header(found)
            own = Settings(header.metadata, str(found))
            place = own.integer("split.no", 0, least=0), own.integer("split.count", 1, least=0) or 1
            if place != (number, len(names)):
                raise own.error(
                    f"it is part {place[0] + 1} of {place[1]}, but its name does not say so: "
                    "the parts must be named NAME-00001-of-0000N.gguf"
                )
            if not number:
                self.metadata = own
            if twice := header.tensors.keys() & self._tensors.keys():
                raise own.error(f"{min(twice)} is in another part too")
            self._tensors |= header.tensors
            self.paths.append(found)
        count = len(self._tensors)
        if (expected := self.metadata.integer("split.tensors.count", count, least=0)) != count:
            raise self.metadata.error(f"its parts have {count} tensors, and it says {expected}")
        self._config = config_of(self.metadata, self._tensors)

    def config(self, published: Settings | None) -> Settings:
        """`published` is a config.json that came with the file. It may be a mere stub."""
        if published is None:
            return self._config
        text = published.section("text_config") if published.has("text_config") else published
        own = self._config.values
        ignored = {"quantization_config", "transformers_weights", *_OF_THE_FILE}
        theirs = {key: value for key, value in text.values.items() if key not in ignored}
        replaced = _ROPE_KEYS if _ROPE_KEYS & theirs.keys() else ()
        values: dict[str, Any] = {key: value for key, value in own.items() if key not in replaced}
        return Settings(values | theirs, f"{published.origin} and {self.paths[0].name}")

    @cached_property
    def tensors(self) -> Mapping[str, StoredTensor]:
        """Under transformers' names, with each layer's experts stacked."""
        self._check_types()
        blocks = self.metadata.integer(f"{self.metadata.text('general.architecture')}.block_count")
        return tensors_of(self._tensors, self._config, blocks)

    def _check_types(self) -> None:
        foreign = [t for t in self._tensors.values() if t.ggml_type not in ("", *GGML_FORMATS)]
        for ggml_type, tensor in (by_type := {t.ggml_type: t for t in foreign}).items():
            try:
                expand(
                    torch.zeros(block_of(ggml_type)[1], dtype=torch.uint8, device="cpu"), ggml_type
                )
            except NotImplementedError:
                raise ValueError(f"{tensor.origin} is {ggml_type}, which cannot be read") from None
        if foreign:
            stored = sum(math.prod(tensor.shape) for tensor in foreign) / 2**20
            expanded = sum(2 * math.prod(shape_of(tensor)) for tensor in foreign) / 2**20
            warnings.warn(
                f"{self.paths[0]}: tensors of type {', '.join(sorted(by_type))} are expanded. "
                f"Their {stored:,.1f} MiB become {expanded:,.1f} MiB in a 16-bit dtype",
                stacklevel=2,
            )
