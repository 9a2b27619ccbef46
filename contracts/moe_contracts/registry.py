"""Registration by subclassing, for execution units and for communication strategies."""

import inspect
from typing import ClassVar, Generic, Protocol, TypeVar


class _Candidate(Protocol):
    auto_priority: ClassVar[int | None]


_Base = TypeVar("_Base", bound=_Candidate)


class Registry(Generic[_Base]):
    """Defining a class again, as a notebook does, replaces the earlier one."""

    def __init__(self) -> None:
        self._classes: dict[tuple[str, str], type[_Base]] = {}

    def add(self, cls: type[_Base]) -> None:
        self._classes[cls.__module__, cls.__qualname__] = cls

    def remove(self, cls: type[_Base]) -> None:
        self._classes.pop((cls.__module__, cls.__qualname__), None)

    def ranked(self, *, include_abstract: bool = False) -> tuple[type[_Base], ...]:
        """AUTO's favourite first. Among equals ours lead, and then the first to be defined."""

        def rank(cls: type[_Base]) -> tuple[bool, int, bool]:
            is_ours = cls.__module__.startswith(("moe_backends.", "moe_core."))
            return cls.auto_priority is None, -(cls.auto_priority or 0), not is_ours

        classes = sorted(self._classes.values(), key=rank)
        return tuple(cls for cls in classes if include_abstract or not inspect.isabstract(cls))
