"""Checks settings against their type annotations.

`check` takes Python values as they are. `parse` first converts those of a file or a flag, where
a number may be text. In `Annotated[int, between(1, 8)]`, the extra is called with the setting's
name and value, and returns the value to keep.
"""

import difflib
import inspect
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import InitVar, dataclass, fields, is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

_MOST_ERRORS = 5
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "t", "y", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "f", "n", "0"), False)
_WANTED = {int: "an integer", float: "a number", bool: "true or false", str: "a string"}


def between(least: float, most: float = math.inf) -> Callable[[str, float], float]:
    def in_range(name: str, value: float) -> float:
        if not least <= value <= most:
            bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise ValueError(f"{name} must be {bounds}, got {value}")
        return value

    return in_range


def check(name: str, value: object, hint: Any) -> Any:
    """Raises TypeError for a value of the wrong type, and ValueError for one out of range."""
    return _Validator(converts=False).read(name, value, hint)


def check_fields(settings: Any, *, skip: Iterable[str] = ()) -> None:
    for field in fields(settings):
        if field.name not in skip:
            check(field.name, getattr(settings, field.name), field.type)


def parse(name: str, value: object, hint: Any, *, ignore_unknown: bool = False) -> Any:
    """Raises ValueError. `hint` may also be a dataclass, or a dict of optional keys' hints.

    >>> parse("", {"ids": ["010", 2], "fast": "On"}, {"ids": Sequence[int], "fast": bool})
    {'ids': (10, 2), 'fast': True}
    """
    return _Validator(converts=True, ignores_unknown=ignore_unknown).read(name, value, hint)


def hints_of(settings: type, *, skip: Iterable[str] = ()) -> dict[str, Any]:
    """The annotation of each argument of a dataclass."""
    hints = get_type_hints(settings, include_extras=True)
    return {key: hints[key] for key in inspect.signature(settings).parameters if key not in skip}


def match_choice(name: str, value: object, choices: Sequence[str], *, any_case: bool) -> str:
    for choice in choices:
        if choice == value or (any_case and choice.lower() == str(value).strip().lower()):
            return choice
    raise ValueError(f"{name} {value!r:.60} is not supported; known are {', '.join(choices)}")


@dataclass(frozen=True, kw_only=True)
class _Validator:
    converts: bool
    ignores_unknown: bool = False

    def read(self, name: str, value: Any, hint: Any) -> Any:
        origin, arguments = get_origin(hint), get_args(hint)
        if isinstance(hint, InitVar):
            return self.read(name, value, hint.type)
        if origin is Annotated:
            return arguments[1](name, self.read(name, value, arguments[0]))
        if origin is Literal:
            return match_choice(name, value, arguments, any_case=self.converts)
        if origin in (Union, UnionType):
            if value is None and NoneType in arguments:
                return None
            *others, last = (option for option in arguments if option is not NoneType)
            for option in others:
                with suppress(TypeError, ValueError):
                    return self.read(name, value, option)
            return self.read(name, value, last)
        if origin in (Sequence, list, tuple):
            return self._items(name, value, origin, arguments)
        if origin in (Mapping, dict):
            self._expect(isinstance(value, Mapping), name, value, "hold `key: value` lines")
            return {
                self.read(name, key, arguments[0]): self.read(f"{name}.{key}", item, arguments[1])
                for key, item in value.items()
            }
        if isinstance(hint, dict) or (self.converts and is_dataclass(hint)):
            return self._section(name, value, hint)
        return value if hint is Any else self._scalar(name, value, origin or hint)

    def _scalar(self, name: str, value: Any, kind: type) -> Any:
        if self.converts:
            with suppress(TypeError, ValueError, KeyError, OverflowError):  # it is refused below
                value = _converted(value, kind)
        fits = isinstance(value, int | float if kind is float else kind)
        if fits and kind in (int, float):
            fits = not isinstance(value, bool) and value == value  # NaN is not equal to itself
        self._expect(fits, name, value, f"be {_WANTED.get(kind) or f'a {kind.__name__}'}")
        return value

    def _items(self, name: str, value: Any, kind: type, hints: tuple[Any, ...]) -> Sequence[Any]:
        is_list = isinstance(value, Sequence) and not isinstance(value, str)
        self._expect(is_list, name, value, "be a list")
        if kind is not tuple or hints[-1] is ...:
            hints = hints[:1] * len(value)
        self._expect(len(value) == len(hints), name, value, f"have {len(hints)} items")
        items = [self.read(f"{name}.{i}", item, hints[i]) for i, item in enumerate(value)]
        return items if kind is list else tuple(items)

    def _section(self, name: str, given: Any, schema: Any) -> Any:
        """Reports several errors at once, so that a file can be fixed in one go."""
        self._expect(isinstance(given, Mapping), name, given, "hold `key: value` lines")
        prefix, values, errors = f"{name}." if name else "", {}, []
        if isinstance(schema, dict):
            hints, schema = schema, dict
        else:
            hints, arguments = hints_of(schema), inspect.signature(schema).parameters.values()
            required = [each.name for each in arguments if each.default is each.empty]
            errors = [f"{prefix}{key} is missing" for key in required if key not in given]
        for key, value in given.items():
            if key in hints:
                try:
                    values[key] = self.read(prefix + key, value, hints[key])
                except ValueError as error:
                    errors.append(str(error))
            elif not self.ignores_unknown:
                close = difflib.get_close_matches(str(key).lower(), hints, n=1)
                guess = f" (did you mean {close[0]}?)" if close else ""
                errors.append(f"unknown key {prefix}{key}{guess}")
            if len(errors) >= _MOST_ERRORS:
                break
        if errors:
            raise ValueError("; ".join(errors))
        with errors_about(name):
            return schema(**values)

    def _expect(self, holds: bool, name: str, value: object, wanted: str) -> None:
        if not holds:
            got = "nothing" if value is None else f"{value!r:.60}"
            error = ValueError if self.converts else TypeError
            raise error(f"{name or 'it'} must {wanted}, got {got}")


def _converted(value: Any, kind: type) -> object:
    if kind is bool:
        return _BOOLEANS[str(value).strip().lower()]
    if kind is int and isinstance(value, str):
        return int(re.sub(r"\.0+$", "", value))
    if kind is int:
        return int(value) if int(value) == value else value
    return kind(value) if kind in (float, Path) else value


@contextmanager
def errors_about(source: object) -> Iterator[None]:
    """Starts the message of any ValueError with the file or the key that it concerns."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{source}: {error}" if source else str(error)) from None
