"""A model in one GGUF file, or in a split set."""

import math
import re
import warnings
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path

import torch

from moe_core.dialects.ggml import GGML_FORMATS, block_of, expand
from moe_core.dialects.settings import Settings
from moe_core.dialects.stored import StoredTensor

from .config import config_of
from .header import MAGIC, read_header
from .names import shape_of, tensors_of
from .published import merged

_SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)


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
        return merged(self._config, published, f"{published.origin} and {self.paths[0].name}")

    @property
    def has_packed_weights(self) -> bool:
        return any(tensor.ggml_type in GGML_FORMATS for tensor in self._tensors.values())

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
        self._warn_expanded(foreign, f"tensors of type {', '.join(sorted(by_type))}")

    def warn_of_expanded_linears(self) -> None:
        """Qwen3.5's ssm_out has its columns reordered by head, and codes move in whole blocks."""
        head = self._config.integer("linear_value_head_dim", 0, least=0)
        outputs = (tensor for name, tensor in self._tensors.items() if ".ssm_out." in name)
        cut = [
            t for t in outputs if t.ggml_type in GGML_FORMATS and head % block_of(t.ggml_type)[0]
        ]
        self._warn_expanded(cut, "the ssm_out matrices, whose blocks span several heads,")

    def _warn_expanded(self, tensors: list[StoredTensor], what: str) -> None:
        if tensors:
            stored = sum(math.prod(tensor.shape) for tensor in tensors) / 2**20
            expanded = sum(2 * math.prod(shape_of(tensor)) for tensor in tensors) / 2**20
            warnings.warn(
                f"{self.paths[0]}: {what} are expanded. "
                f"Their {stored:,.1f} MiB become {expanded:,.1f} MiB in a 16-bit dtype",
                stacklevel=3,
            )
