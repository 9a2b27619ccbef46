"""Gives a transformers module a faster `forward`, while it stays an instance of its own class."""

import functools
from typing import Any

from torch import nn


class Mixin(nn.Module):
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The mixed class has no name by which pickle could find it.
        return _blank, type(self).__bases__, self.__getstate__()  # type: ignore[no-untyped-call]


def mix_into(module: nn.Module, mixin: type[Mixin]) -> None:
    bases: tuple[type, type] = mixin, type(module)
    module.__class__ = _mixed(*bases)


@functools.cache
def _mixed(mixin: type, own: type) -> type[nn.Module]:
    return type(own.__name__, (mixin, own), {})


def _blank(mixin: type, own: type) -> nn.Module:
    return object.__new__(_mixed(mixin, own))
