"""One GGUF file's metadata, and where its tensors lie.

The gguf package's reader believes any count, and makes an array of each string in a vocabulary,
which takes seconds.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from moe_core.dialects.ggml import block_of, gguf_package
from moe_core.dialects.stored import StoredTensor

from ..tensor_file import FileTensor

MAGIC = b"GGUF"
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MAX_ENTRIES, _MAX_ITEMS, _MAX_HEADER_BYTES = 2**17, 2**22, 2**28
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]  # a quantized one is its rows' bytes


class _Reader:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self.at = path, data, len(MAGIC)

    def corrupt(self, cause: str) -> ValueError:
        return ValueError(f"{self._path} has a corrupt GGUF header: {cause}")

    def take(self, size: int) -> bytes:
        if self.at + size > _MAX_HEADER_BYTES:
            raise self.corrupt(f"it claims a value of {size} bytes at byte {self.at}")
        if self.at + size > len(self._data):
            raise ValueError(
                f"{self._path} is truncated: it ends after {len(self._data)} bytes, in its header"
            )
        self.at += size
        return self._data[self.at - size : self.at]

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(f"<{code}")))

    def count(self, code: str, what: str, most: int) -> int:
        if (count := int(self.numbers(code)[0])) > most:
            raise self.corrupt(f"it claims {count} {what}, and the limit is {most}")
        return count

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self.text() for _ in range(count)]
        if kind not in _NUMBERS:
            raise self.corrupt(f"it has a value of the unknown type {kind}")
        return list(self.numbers(_NUMBERS[kind], count))

    def value(self) -> Any:
        if (kind := self.numbers("I")[0]) != _ARRAY:
            return self.values(kind, 1)[0]
        return self.values(self.numbers("I")[0], self.count("Q", "items", _MAX_ITEMS))


def read_header(path: Path) -> Header:
    """It raises unless the file is long enough for all of its tensors."""
    with path.open("rb") as file:
        if (start := file.read(8)) == b"version ":
            raise ValueError(f"{path} is a Git LFS pointer, not the weights: run git lfs pull")
        if not start.startswith(MAGIC):
            raise ValueError(f"{path} is not a GGUF file")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _parse(path, _Reader(path, data), len(data))


def _parse(path: Path, reader: _Reader, size: int) -> Header:
    if (version := reader.numbers("I")[0]) not in (2, 3):
        raise ValueError(f"{path} has GGUF version {version}; little-endian 2 and 3 are read")
    count, keys = (reader.count("Q", what, _MAX_ENTRIES) for what in ("tensors", "metadata keys"))
    metadata = {reader.text(): reader.value() for _ in range(keys)}
    entries: list[tuple[Any, ...]] = []
    for _ in range(count):
        name, axes = reader.text(), reader.count("I", "axes", 4)
        shape = reader.numbers("Q", axes)[::-1]
        entries.append((name, shape, *reader.numbers("I"), *reader.numbers("Q")))
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise reader.corrupt(f"general.alignment is {alignment!r}")

    tensors: dict[str, StoredTensor] = {}
    end = start = reader.at + -reader.at % alignment
    for name, shape, kind, offset in sorted(entries, key=lambda entry: entry[3]):
        if name in tensors or start + offset < end or not math.prod(shape or (0,)):
            raise reader.corrupt(f"{name} is empty, is listed twice or overlaps another tensor")
        tensors[name] = tensor = _tensor(path, name, shape, kind, start + offset)
        end = tensor.offset + tensor.nbytes
    if tensors and end > size:
        raise ValueError(f"{path} is truncated: it has {size} bytes, and its header says {end}")
    return Header(metadata, tensors)


def _tensor(path: Path, name: str, shape: tuple[int, ...], kind: int, offset: int) -> FileTensor:
    origin, known = f"{path}: {name}", gguf_package().GGMLQuantizationType
    if kind not in {*known}:
        raise ValueError(f"{origin} has type number {kind}, which the gguf package does not know")
    place: dict[str, Any] = {"origin": origin, "path": path, "offset": offset}
    if (ggml_type := known(kind).name) in _FLOATS:
        return FileTensor(shape=shape, dtype=_FLOATS[ggml_type], **place)
    weights, size = block_of(ggml_type)
    if shape[-1] % weights:
        raise ValueError(f"{origin} has rows of {shape[-1]}, but {ggml_type} blocks of {weights}")
    shape = (*shape[:-1], shape[-1] // weights * size)
    return FileTensor(shape=shape, dtype=torch.uint8, ggml_type=ggml_type, **place)
