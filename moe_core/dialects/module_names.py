"""The sets of modules that a quantization config names."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from .settings import Settings


@dataclass(frozen=True, kw_only=True)
class ModuleNames:
    """A plain entry matches whole dotted parts, anywhere in a module's name.

    >>> gate = ModuleNames(plain=frozenset({"mlp.gate"}))
    >>> [gate.matches([name]) for name in ("0.mlp.gate", "0.mlp.gate.wg", "0.mlp.gate_proj")]
    [True, True, False]
    """

    plain: frozenset[str] = frozenset()  # looked up, since a config may list thousands
    patterns: tuple[re.Pattern[str], ...] = ()
    with_children: bool = True  # otherwise a plain entry must end the name

    def matches(self, aliases: Sequence[str]) -> bool:
        """Whether the module that has these names is in the set."""
        if any(pattern.match(name) for pattern in self.patterns for name in aliases):
            return True
        return bool(self.plain) and any(map(self._has_plain, aliases))

    def _has_plain(self, name: str) -> bool:
        parts = name.split(".")
        for length in self._lengths:
            starts = range(len(parts) - length + 1)
            for start in starts if self.with_children else starts[-1:]:
                if ".".join(parts[start : start + length]) in self.plain:
                    return True
        return False

    @cached_property
    def _lengths(self) -> set[int]:
        return {entry.count(".") + 1 for entry in self.plain}


NO_MODULE = ModuleNames()
EVERY_MODULE = ModuleNames(patterns=(re.compile(""),))
ROUTED_EXPERTS = ModuleNames(patterns=(re.compile(r".*\.experts(\.|$)"),))


def read_names(entries: Iterable[str], settings: Settings) -> ModuleNames:
    """An entry is plain, or has a * that stands for anything, or is an expression after "re:"."""
    plain, globs, patterns = set(), [], []
    for entry in entries:
        if entry.startswith("re:"):
            patterns.append(_compile(entry[3:], settings))
        elif "*" in entry:
            globs.append(".*".join(map(re.escape, re.split(r"\*+", entry.strip(".")))))
        else:
            plain.add(entry.strip("."))
    if globs:
        patterns.append(re.compile(rf"(?:.*\.)?(?:{'|'.join(globs)})(?:\.|$)"))
    return ModuleNames(plain=frozenset(plain), patterns=tuple(patterns))


def _compile(expression: str, settings: Settings) -> re.Pattern[str]:
    try:
        return re.compile(expression)
    except re.error as error:
        raise settings.error(f"{expression!r} is no regular expression: {error}") from None
