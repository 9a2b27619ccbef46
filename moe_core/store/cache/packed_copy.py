"""One layer's packed experts in a file: a record for each, with the unit's tensors back to back.

The file is named SOURCE-FORM-CONTENT.experts, by three hashes. SOURCE is which layer it holds.
FORM is which part of it, and for what unit. CONTENT is the sizes and times of the source files, and
one freshly packed expert, which notices another config or another release of the unit.
"""

import functools
import hashlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import torch
from filelock import FileLock
from huggingface_hub import cached_assets_path
from torch import Tensor

from moe_core.config.files import FilePath
from moe_core.config.memory import show_bytes

from ..packed import ExpertOrigin
from .readers import PAGE, PIECE, Bytes, Job, read_at

VERSION = "experts-v1"  # the folder that the files are in
_Stamp = tuple[int, int]  # a file's size and time of change
_Pack = Callable[[int], Sequence[Bytes]]


def bytes_of(tensor: Tensor) -> Bytes:
    return tensor.view(-1).view(torch.uint8).numpy()


class _OpenFile:
    """Open while anything refers to it, so that deleting or replacing the file does no harm."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    @property
    def stamp(self) -> _Stamp:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns


class PackedCopy:
    def __init__(self, file: _OpenFile, path: Path | None, stride: int, stamp: _Stamp) -> None:
        self._file, self._path, self._stride, self._stamp = file, path, stride, stamp

    @classmethod
    def make(
        cls,
        folder: FilePath | None,
        origin: ExpertOrigin | None,
        form: str,
        records: Sequence[int],
        record_bytes: int,
        pack: _Pack,
    ) -> "PackedCopy":
        """Open the copy, or write it. One without an origin has no name, and ends with its use."""
        folder = (
            Path(folder or cached_assets_path("moe-core", "cache")).expanduser().resolve() / VERSION
        )
        folder.mkdir(parents=True, exist_ok=True)
        stride = record_bytes + -record_bytes % PAGE
        size = stride * (max(records, default=-1) + 1)

        def write(file: IO[bytes], seconds: int) -> None:
            later = origin.to_come if origin else ()
            _check_room(folder, size + sum(_unwritten(folder, *layer) for layer in later))
            for index in records:
                file.seek(index * stride)
                file.writelines(part.data for part in pack(index))
            file.truncate(size)
            file.flush()
            os.utime(file.fileno(), (seconds, seconds))

        if origin is None or not origin.files:
            with tempfile.TemporaryFile(dir=folder) as unnamed:
                write(unnamed, 0)
                opened = _OpenFile(os.dup(unnamed.fileno()))
            return cls(opened, None, stride, opened.stamp)

        sources = _describe(origin.files)
        place = f"{_source(origin)}-{_digest(form.encode())}"
        content = _digest(repr(sources).encode(), *(part for i in records[:1] for part in pack(i)))
        path, draft = folder / f"{place}-{content}.experts", folder / f"{place}.incomplete"
        # A time that any later write would change, and that every file system can store.
        seconds = max(changed for _, changed, _ in sources) // 10**9 // 2 * 2 - 2
        stamp = size, seconds * 10**9
        with FileLock(folder / f"{place}.lock"):
            if not _open_intact(path, stamp):
                for stale in (draft, *folder.glob(f"{place}-*.experts")):
                    stale.unlink(missing_ok=True)
                try:
                    with open(draft, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
                        write(file, seconds)
                        os.fsync(file.fileno())
                    if _describe(origin.files) != sources:
                        raise OSError(f"{origin.files[0]} changed while its experts were packed")
                    draft.replace(path)
                finally:
                    draft.unlink(missing_ok=True)
            return cls(_OpenFile(os.open(path, os.O_RDONLY)), path, stride, stamp)

    def jobs(self, index: int, buffers: Sequence[Bytes]) -> Iterator[Job]:
        """Together they read one record into `buffers`."""
        start = index * self._stride
        for number, piece in enumerate(_pieces(buffers)):
            yield functools.partial(self._read, start + number * PIECE, piece)

    def _read(self, offset: int, buffers: Sequence[Bytes]) -> None:
        try:
            self._read_from(self._file, offset, buffers)
        except OSError:
            # A later load may have written a good copy under the same name.
            if not (self._path and (file := _open_intact(self._path, self._stamp))):
                raise
            self._read_from(file, offset, buffers)
            self._file = file

    def _read_from(self, file: _OpenFile, offset: int, buffers: Sequence[Bytes]) -> None:
        name = self._path or "a temporary copy"
        try:
            is_whole = read_at(file.descriptor, offset, buffers)
            is_intact = file.stamp == self._stamp
        except OSError as error:
            cause = f"an expert could not be read from {name}: {error.strerror}"
            raise OSError(
                error.errno, f"{cause}. If that lasts, delete it and load again"
            ) from None
        if not (is_intact and is_whole):
            cause = "ended early" if is_intact else "has changed since the experts were packed"
            raise OSError(f"{name} {cause}. Loading again writes a new copy")


def _open_intact(path: Path, stamp: _Stamp) -> _OpenFile | None:
    with suppress(OSError):
        if (file := _OpenFile(os.open(path, os.O_RDONLY))).stamp == stamp:
            return file
    return None


def _pieces(buffers: Sequence[Bytes]) -> Iterator[list[Bytes]]:
    piece: list[Bytes] = []
    room = PIECE
    for buffer in buffers:
        while len(buffer) >= room:
            yield [*piece, buffer[:room]]
            piece, room, buffer = [], PIECE, buffer[room:]
        if len(buffer):
            piece, room = [*piece, buffer], room - len(buffer)
    if piece:
        yield piece


def _unwritten(folder: Path, origin: ExpertOrigin, size: int) -> int:
    """The room that a layer's copy will take, beyond the files that it can use or replace."""
    for path in folder.glob(f"{_source(origin)}-*.experts"):
        with suppress(FileNotFoundError):  # another process may be replacing it
            size -= path.stat().st_size
    return max(size, 0)


def _check_room(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise OSError(
            f"expert_memory needs {show_bytes(needed)} on disk for the packed experts, and "
            f"{folder} has {show_bytes(free)} free. ModelConfig's expert_cache_dir can name another"
        )


def _describe(files: Sequence[Path]) -> list[tuple[int, int, int]]:
    return [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, files)]


def _source(origin: ExpertOrigin) -> str:
    return _digest(repr(([path.resolve() for path in origin.files], origin.name)).encode())


def _digest(*parts: bytes | Bytes) -> str:
    return hashlib.sha256(b"".join(map(bytes, parts))).hexdigest()[:32]
