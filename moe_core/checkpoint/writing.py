"""Writes a model's folder: safetensors shards, a few tensors at a time, and all or nothing.

The safetensors package takes all tensors of a file at once, so it would hold a whole shard.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from .tensor_file import DTYPES

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items() if name != "F4"}
_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


@dataclass(frozen=True)
class TensorGroup:
    """Tensors that are made together. `blanks` have their shapes and dtypes, on any device."""

    blanks: Mapping[str, Tensor]
    read: Callable[[], Mapping[str, Tensor]]

    @property
    def nbytes(self) -> int:
        return sum(blank.nbytes for blank in self.blanks.values())


def write_weights(
    folder: Path, groups: Sequence[TensorGroup], shard_bytes: int, wrote: Callable[[int], object]
) -> None:
    """Reads the groups in order, each once. `wrote` gets the bytes of each."""
    shards: list[list[TensorGroup]] = [[]]
    size = 0
    for group in groups:
        if shards[-1] and size + group.nbytes > shard_bytes:
            shards.append([])
            size = 0
        shards[-1].append(group)
        size += group.nbytes
    if len(shards) == 1:
        _write_shard(folder / "model.safetensors", groups, wrote)
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        _write_shard(folder / name, shard, wrote)
        weight_map |= {key: name for group in shard for key in group.blanks}
    index = {"metadata": {"total_size": sum(g.nbytes for g in groups)}, "weight_map": weight_map}
    text = json.dumps(index, indent=2, sort_keys=True)
    (folder / "model.safetensors.index.json").write_text(text + "\n", encoding="utf-8")


def _write_shard(path: Path, groups: Sequence[TensorGroup], wrote: Callable[[int], object]) -> None:
    blanks = {key: blank for group in groups for key, blank in group.blanks.items()}
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offsets, end = {}, 0
    # The format allows no gaps, so the widest types go first to keep every tensor aligned.
    for key, blank in sorted(blanks.items(), key=lambda item: -item[1].itemsize):
        offsets[key], end = end, end + blank.nbytes
        span = [offsets[key], end]
        entries[key] = {
            "dtype": _DTYPE_NAMES[blank.dtype],
            "shape": blank.shape,
            "data_offsets": span,
        }
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for group in groups:
            tensors = group.read()
            for key, blank in group.blanks.items():
                if (tensors[key].shape, tensors[key].dtype) != (blank.shape, blank.dtype):
                    raise RuntimeError(f"{key} changed its shape or dtype while it was saved")
                file.seek(8 + len(header) + offsets[key])
                file.write(_flat_bytes(tensors[key]).cpu().numpy().data)
            del tensors
            wrote(group.nbytes)
        file.flush()
        os.fsync(file.fileno())


def _flat_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().reshape(-1)
    if flat.stride() != (1,):  # `contiguous` lets any stride pass if there is one element
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


@contextmanager
def replacing_model(folder: Path) -> Iterator[Path]:
    """A folder to write in. When the block ends, its files replace the model in `folder`.

    Until then an earlier model there is whole. config.json comes last, so whenever the process
    dies, no reader takes a part of the files for a model.
    """
    is_new = not folder.exists()
    staging = folder / ".incomplete"
    shutil.rmtree(staging, ignore_errors=True)  # a killed run's
    staging.mkdir(parents=True)
    try:
        yield staging
    except BaseException:
        shutil.rmtree(folder if is_new and len([*folder.iterdir()]) == 1 else staging)
        raise
    (folder / "config.json").unlink(missing_ok=True)
    for path in folder.iterdir():
        if _WEIGHTS.fullmatch(path.name):
            path.unlink()
    for path in sorted(staging.iterdir(), key=lambda path: path.name == "config.json"):
        path.replace(folder / path.name)
    staging.rmdir()
