"""Readers for a setting's value, which may be text from a flag or a file, or a Python value."""

import math
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from ..config.files import check_output

Reader = Callable[[object], Any]  # it raises ValueError, and can read its own result again

_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def text(value: object) -> str:
    if not isinstance(value, str | PathLike) or not str(value).strip():
        raise ValueError(f"expected a name, got {value!r:.80}")
    return str(value)


def switch(value: object) -> bool:
    return _SWITCHES[one_of(*_SWITCHES)(str(value))]


def one_of(*names: str) -> Reader:
    """In any letter case."""

    def read(value: object) -> str:
        for name in names:
            if name.lower() == str(value).strip().lower():
                return name
        raise ValueError(f"expected one of {', '.join(names)}, got {value!r:.80}")

    return read


def integer(least: int = 1, most: int = 2**31 - 1) -> Reader:
    return _bounded(int, "an integer", least, most)


def number(least: float = 0, most: float = 10**9) -> Reader:
    return _bounded(float, "a number", least, most)


def list_of(item: Reader, *, may_be_none: bool = False) -> Reader:
    """A list, one item, or text with commas. Repeats are dropped.

    >>> list_of(integer())("8, 1,8")
    (8, 1)
    """

    def read(value: object) -> tuple[Any, ...]:
        if isinstance(value, str):
            is_none = may_be_none and value.lower() == "none"
            value = [] if is_none else [part.strip() for part in value.split(",")]
        items = value if isinstance(value, Sequence) else [value]
        if not items and not may_be_none:
            raise ValueError("the list is empty")
        return tuple(dict.fromkeys(map(item, items)))

    return read


def old_file(value: object) -> Path:
    if not (path := Path(text(value))).is_file():
        raise ValueError(f"there is no file {path}")
    return path


def new_file(value: object) -> Path:
    check_output(path := Path(text(value)))
    return path


def _bounded(kind: Callable[[str], float], what: str, least: float, most: float) -> Reader:
    def read(value: object) -> float:
        try:
            parsed = kind(str(value))  # through text, so that neither True nor 2.5 is an integer
        except ValueError:
            parsed = math.nan
        if not least <= parsed <= most:
            raise ValueError(f"expected {what} from {least:,} to {most:,}, got {value!r:.80}")
        return parsed

    return read
