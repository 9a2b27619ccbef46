"""What strategies allocate once for a process group. All layers share it, and it dies with it."""

import weakref
from collections.abc import Hashable
from typing import Any

from torch.distributed import ProcessGroup

_buffers: weakref.WeakKeyDictionary[ProcessGroup, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def buffers_of(group: ProcessGroup | None) -> dict[Hashable, Any]:
    """Ranks must add and remove entries together. One that refers to the group keeps it alive."""
    if group is None:
        raise ValueError("one rank alone has nothing to exchange")
    found = _buffers.get(group)
    return _buffers.setdefault(group, {}) if found is None else found
