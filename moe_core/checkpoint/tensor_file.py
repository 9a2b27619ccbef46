"""One safetensors file, mapped a tensor at a time.

The safetensors package maps a whole file and keeps every page that was read, so loading would
cost twice the checkpoint, and a file larger than memory might not open at all.
"""

import json
import math
import mmap
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moe_core.dialects.stored import StoredTensor

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_SUB_BYTE_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


@dataclass(frozen=True, kw_only=True, eq=False)
class FileTensor(StoredTensor):
    path: Path
    offset: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "files", (self.path,))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def select(self, index: int) -> StoredTensor:
        step = self.nbytes // self.shape[0]
        return replace(self, shape=self.shape[1:], offset=self.offset + index * step)

    def read(self) -> Tensor:
        """Only the pages that are touched are read, and they are let go with the tensor."""
        if not self.nbytes:
            return torch.empty(self.shape, dtype=self.dtype)
        skip = self.offset % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            pages = mmap.mmap(
                file.fileno(),
                skip + self.nbytes,
                offset=self.offset - skip,
                access=mmap.ACCESS_COPY,
            )
        data = torch.frombuffer(pages, dtype=torch.uint8, offset=skip)
        # A mapping holds a file descriptor, and the format does not promise alignment.
        if self.nbytes < mmap.PAGESIZE or self.offset % self.dtype.itemsize:
            data = data.clone()
        return data.view(self.dtype).view(self.shape)


def read_header(path: Path) -> dict[str, StoredTensor]:
    """The file's tensors by name, once its header and its length agree."""
    size = path.stat().st_size
    with path.open("rb") as file:
        prefix = file.read(8)
        if prefix == b"version ":
            raise ValueError(f"{path} is a Git LFS pointer, not the weights: run git lfs pull")
        header_bytes = int.from_bytes(prefix, "little")
        if header_bytes > _MAX_HEADER_BYTES:
            raise ValueError(f"{path} is not a safetensors file")
        if size < 8 + header_bytes:
            raise ValueError(f"{path} is truncated: it ends after {size} bytes, inside its header")
        header = file.read(header_bytes)
    try:
        entries = json.loads(header)
        entries.pop("__metadata__", None)
        tensors = {
            key: _parse(path, key, entry, 8 + header_bytes) for key, entry in entries.items()
        }
    except (ValueError, TypeError, KeyError, AttributeError, IndexError, RecursionError) as error:
        raise ValueError(f"{path} has a corrupt safetensors header: {error}") from None
    end = 8 + header_bytes
    for tensor in sorted(tensors.values(), key=lambda tensor: (tensor.offset, tensor.nbytes)):
        if tensor.offset != end:
            raise ValueError(f"{tensor.origin} overlaps another tensor or follows a gap")
        end += tensor.nbytes
    if size != end:
        cause = "is truncated" if size < end else "is corrupt"
        raise ValueError(f"{path} {cause}: it has {size} bytes, and its header says {end}")
    return dict(tensors)


def _parse(path: Path, key: str, entry: dict[str, Any], data_start: int) -> FileTensor:
    shape, (start, stop) = list(entry["shape"]), entry["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*shape, start, stop)):
        raise ValueError(f"{key} has a size or an offset that is no whole number")
    name = entry["dtype"]
    dtype = DTYPES.get(name)
    if name == "F4" and shape and shape[-1] % 2 == 0:
        shape[-1] //= 2
    elif name in _SUB_BYTE_BITS:  # torch cannot hold these, so they are opaque bytes
        if (bits := math.prod(shape) * _SUB_BYTE_BITS[name]) % 8:
            raise ValueError(f"{key} ends inside a byte")
        dtype, shape = torch.bits8, [bits // 8]
    if dtype is None:
        raise ValueError(f"{key} has the unknown dtype {name}")
    tensor = FileTensor(
        origin=f"{path}: {key}",
        shape=tuple(shape),
        dtype=dtype,
        path=path,
        offset=data_start + start,
    )
    if tensor.nbytes != stop - start:
        raise ValueError(f"{key} takes {stop - start} bytes, and its shape needs {tensor.nbytes}")
    return tensor
