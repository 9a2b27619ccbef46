"""Typed access to a JSON object that someone else wrote."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import GenericAlias
from typing import Annotated, Any, TypeVar

from moe_core.config.schema import between, check, errors_about, match_choice

T = TypeVar("T")
Keys = str | Sequence[str]


@dataclass(frozen=True)
class Settings:
    """Every getter takes one key, or several aliases of it, and its errors name `origin`.

    A key that is absent or null takes the default; without one, that is an error.
    """

    values: Mapping[str, Any]
    origin: str

    def has(self, keys: Keys) -> bool:
        return any(self.values.get(key) is not None for key in _aliases(keys))

    def get(self, keys: Keys, hint: Any, default: T | None = None) -> T:
        """The value, checked against a type annotation."""
        try:
            value: T = check(*self._find(keys, default), hint)
        except (TypeError, ValueError) as error:
            raise self.error(str(error)) from None
        return value

    def of_text_model(self) -> "Settings":
        return self.section("text_config") if self.has("text_config") else self

    def integer(self, keys: Keys, default: int | None = None, *, least: int = 1) -> int:
        return self.get(keys, Annotated[int, between(least)], default)

    def number(self, keys: Keys, default: float | None = None) -> float:
        return float(self.get(keys, float, default))

    def flag(self, keys: Keys, default: bool | None = None) -> bool:
        return self.get(keys, bool, default)

    def text(self, keys: Keys, default: str | None = None) -> str:
        return self.get(keys, str, default)

    def choice(self, keys: Keys, choices: Mapping[str, T], default: str | None = None) -> T:
        """What `choices` holds for the key's value, in any letter case."""
        with errors_about(self.origin):
            return choices[match_choice(*self._find(keys, default), list(choices), any_case=True)]

    def items(self, keys: Keys, kind: type[T], default: Sequence[T] | None = None) -> list[T]:
        return list(self.get(keys, GenericAlias(list, kind), default))

    def section(self, key: str) -> "Settings":
        """A nested object, empty if there is none."""
        return Settings(self.get(key, dict, {}), f"{self.origin}, {key}")

    def error(self, cause: str) -> ValueError:
        return ValueError(f"{self.origin}: {cause}")

    def _find(self, keys: Keys, default: object) -> tuple[str, object]:
        aliases = _aliases(keys)
        found = [(key, self.values[key]) for key in aliases if self.values.get(key) is not None]
        if any(value != found[0][1] for _, value in found[1:]):
            raise ValueError(" contradicts ".join(f"{key} = {value!r}" for key, value in found))
        if not found and default is None:
            raise ValueError(f"{' or '.join(aliases)} is missing")
        return found[0] if found else (aliases[0], default)


def _aliases(keys: Keys) -> Sequence[str]:
    return (keys,) if isinstance(keys, str) else keys
