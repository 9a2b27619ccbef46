"""Typed access to a JSON object that someone else wrote."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")
Keys = str | Sequence[str]


@dataclass(frozen=True)
class Settings:
    """Every getter takes one key, or several spellings of it, and its errors name `origin`.

    A key that is absent or null takes the default; without one, that is an error.
    """

    values: Mapping[str, Any]
    origin: str

    def has(self, keys: Keys) -> bool:
        return any(self.values.get(key) is not None for key in _spellings(keys))

    def integer(self, keys: Keys, default: int | None = None, *, least: int = 1) -> int:
        key, value = self._find(keys, default)
        if isinstance(value, bool) or not isinstance(value, int) or value < least:
            raise self.error(f"{key} must be a whole number of at least {least}, got {value!r}")
        return value

    def number(self, keys: Keys, default: float | None = None) -> float:
        key, value = self._find(keys, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or math.isnan(value):
            raise self.error(f"{key} must be a number, got {value!r}")
        return float(value)

    def flag(self, keys: Keys, default: bool | None = None) -> bool:
        return self._typed(keys, default, bool, "true or false")

    def text(self, keys: Keys, default: str | None = None) -> str:
        return self._typed(keys, default, str, "a string")

    def choice(self, keys: Keys, choices: Mapping[str, T], default: str | None = None) -> T:
        """What `choices` holds for the key's value, in any letter case."""
        value = self.text(keys, default)
        for name, chosen in choices.items():
            if name.lower() == value.lower():
                return chosen
        key = self._find(keys, default)[0]
        raise self.error(f"{key} {value!r} is not supported; known are {', '.join(choices)}")

    def items(self, keys: Keys, kind: type[T], default: Sequence[T] | None = None) -> list[T]:
        key, value = self._find(keys, default)
        if not isinstance(value, list | tuple) or not all(isinstance(v, kind) for v in value):
            raise self.error(f"{key} must be a list of {kind.__name__}, got {value!r}")
        return list(value)

    def section(self, key: str) -> "Settings":
        """A nested object, empty if there is none."""
        return Settings(self._typed(key, {}, dict, "an object"), f"{self.origin}, {key}")

    def error(self, cause: str) -> ValueError:
        return ValueError(f"{self.origin}: {cause}")

    def _typed(self, keys: Keys, default: T | None, kind: type[T], wanted: str) -> T:
        key, value = self._find(keys, default)
        if not isinstance(value, kind):
            raise self.error(f"{key} must be {wanted}, got {value!r}")
        return value

    def _find(self, keys: Keys, default: object) -> tuple[str, object]:
        spellings = _spellings(keys)
        found = [(key, self.values[key]) for key in spellings if self.values.get(key) is not None]
        if any(value != found[0][1] for _, value in found[1:]):
            raise self.error(" contradicts ".join(f"{key} = {value!r}" for key, value in found))
        if not found and default is None:
            raise self.error(f"{' or '.join(spellings)} is missing")
        return found[0] if found else (spellings[0], default)


def _spellings(keys: Keys) -> Sequence[str]:
    return (keys,) if isinstance(keys, str) else keys
