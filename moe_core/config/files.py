"""Users' files: read within limits, with errors that name the file, and written atomically."""

import json
import os
import shutil
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from .limits import MAX_JSON_BYTES, MAX_YAML_BYTES
from .schema import errors_about, parse
from .yaml_text import parse_yaml

FilePath = str | PathLike[str]
PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_Record = TypeVar("_Record")


def read_yaml(path: FilePath) -> Any:
    """Every scalar is text or None, so a number means the same with and without quotes."""
    data = _read_bytes(path, MAX_YAML_BYTES)
    with errors_about(f"{path} is not usable YAML"):
        return parse_yaml(data)


def read_json(path: FilePath) -> Any:
    data = _read_bytes(path, MAX_JSON_BYTES)
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not usable JSON: {error}") from None


def read_record(path: FilePath, schema: type[_Record], kind: str, version: int) -> _Record:
    """A JSON file of our own, whose "format" is `kind`."""
    data = read_json(path)
    check_format(path, data if isinstance(data, dict) else {}, kind, version)
    with errors_about(path):
        record: _Record = parse("", data, schema, ignore_unknown=True)
    return record


def check_format(path: FilePath, header: Mapping[str, object], kind: str, version: object) -> None:
    if header.get("format") != kind:
        raise ValueError(f"{path} is not a {kind} file")
    if (found := header.get("version")) != version:
        raise ValueError(f"{path} has version {found}, and this release reads {version}")


def read_text(path: Path, most_characters: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(most_characters)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None
    if not text.strip():
        raise ValueError(f"{path} has no text")
    return text


def named_in(file: FilePath, path: str) -> Path:
    """A path that `file` holds, which is relative to that file."""
    return Path(file).parent / Path(path).expanduser()


def check_output(output: Path, *inputs: Path | None) -> None:
    """Call it before the work starts, so that no result is lost to a bad path."""
    if output.is_dir() or not output.parent.is_dir():
        raise ValueError(f"cannot write {output}: name a file in a folder that exists")
    is_open = _is_stream(output) or os.access(output.resolve().parent, os.W_OK)
    if not is_open or _is_read_only(output):
        raise ValueError(f"cannot write {output}: permission denied")
    if output.exists() and any(p and p.exists() and output.samefile(p) for p in inputs):
        raise ValueError(f"{output} is an input, and would be overwritten")


def write_whole(path: FilePath, content: bytes) -> None:
    """An interruption leaves the old file, never half of the new one. Links and modes are kept."""
    if _is_read_only(Path(path)):
        raise PermissionError(f"cannot write {path}: permission denied")
    if _is_stream(Path(path)):
        Path(path).write_bytes(content)
        return
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}.part")
    try:
        with draft.open("wb") as file:
            if target.is_file():
                shutil.copymode(target, draft)
            file.write(content)
        draft.replace(target)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)


def _is_read_only(path: Path) -> bool:
    """The mode is read too, because `access` lets root write anything."""
    return path.exists() and not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222)


def _is_stream(path: Path) -> bool:
    """Such as /dev/stdout, which must not be replaced by a file."""
    return path.is_fifo() or path.is_char_device()


def _read_bytes(path: FilePath, limit: int) -> bytes:
    with open(path, "rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise ValueError(f"{path} is over the limit of {limit >> 20} MiB")
    return data
