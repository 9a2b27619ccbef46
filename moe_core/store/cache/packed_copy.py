"""One layer's packed experts in a file: a record for each, with the unit's tensors back to back.

The file is named PLACE-CONTENT.experts. PLACE is a hash of which experts it holds, and in what
form. CONTENT is a hash of the sizes and times of their source files, and of one freshly packed
expert, which notices another config or another release of the unit.
"""

import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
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
_Pack = Callable[[int], Sequence[Bytes]]


def bytes_of(tensor: Tensor) -> Bytes:
    return tensor.view(-1).view(torch.uint8).numpy()


class PackedCopy:
    def __init__(self, file: Path | IO[bytes], stride: int, stamp: tuple[int, int]) -> None:
        """`stamp` is the size and the time of change that the file must have."""
        self._file, self._stride, self._stamp = file, stride, stamp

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
            _check_room(folder, size + (origin.bytes_to_come if origin else 0))
            for index in records:
                file.seek(index * stride)
                file.writelines(part.data for part in pack(index))
            file.truncate(size)
            file.flush()
            os.utime(file.fileno(), (seconds, seconds))

        if origin is None or not origin.files:
            write(unnamed := tempfile.TemporaryFile(dir=folder), 0)  # noqa: SIM115
            return cls(unnamed, stride, _stamp(os.fstat(unnamed.fileno())))

        sources = _describe(origin.files)
        place = _digest(
            repr(([path.resolve() for path in origin.files], origin.name, form)).encode()
        )
        content = _digest(repr(sources).encode(), *(part for i in records[:1] for part in pack(i)))
        path, draft = folder / f"{place}-{content}.experts", folder / f"{place}.incomplete"
        # A time that any later write would change, and that every file system can store.
        seconds = max(changed for _, changed, _ in sources) // 10**9 // 2 * 2 - 2
        stamp = size, seconds * 10**9
        with FileLock(folder / f"{place}.lock"):
            if not (path.is_file() and _stamp(path.stat()) == stamp):
                for stale in folder.glob(f"{place}-*.experts"):
                    stale.unlink()
                try:
                    with draft.open("wb") as file:
                        write(file, seconds)
                        os.fsync(file.fileno())
                    if _describe(origin.files) != sources:
                        raise OSError(f"{origin.files[0]} changed while its experts were packed")
                    draft.replace(path)
                finally:
                    draft.unlink(missing_ok=True)
        return cls(path, stride, stamp)

    def jobs(self, index: int, buffers: Sequence[Bytes]) -> Iterator[Job]:
        """Together they read one record into `buffers`."""
        start = index * self._stride
        for number, piece in enumerate(_pieces(buffers)):
            yield functools.partial(self._read, start + number * PIECE, piece)

    def _read(self, offset: int, buffers: Sequence[Bytes]) -> None:
        try:
            with self._open() as file:
                is_whole = read_at(file.fileno(), offset, buffers)
                is_intact = _stamp(os.fstat(file.fileno())) == self._stamp
        except OSError as error:
            cause = f"an expert could not be read from {self._file}: {error.strerror}"
            raise OSError(error.errno, f"{cause}. Loading again writes a new copy") from None
        if not (is_intact and is_whole):
            cause = "ended early" if is_intact else "has changed since the experts were packed"
            raise OSError(f"{self._file} {cause}. Loading again writes a new copy")

    def _open(self) -> AbstractContextManager[IO[bytes]]:
        file = self._file
        return file.open("rb", buffering=0) if isinstance(file, Path) else nullcontext(file)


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


def _check_room(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise OSError(
            f"expert_memory needs {show_bytes(needed)} on disk for the packed experts, and "
            f"{folder} has {show_bytes(free)} free. ModelConfig's expert_cache_dir can name another"
        )


def _describe(files: Sequence[Path]) -> list[tuple[int, int, int]]:
    return [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, files)]


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _digest(*parts: bytes | Bytes) -> str:
    return hashlib.sha256(b"".join(map(bytes, parts))).hexdigest()[:32]
