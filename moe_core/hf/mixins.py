"""Gives a transformers module a faster `forward`, while it stays an instance of its own class."""

import functools
from typing import Any

from torch import nn


class Mixin(nn.Module):
    _own_class: Any
    _own_forward: object

    def is_unpatched(self) -> bool:
        """Whether its own class still has the `forward` that ours stands for."""
        return self._own_class.forward is type(self)._own_forward

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The mixed class has no name by which pickle could find it.
        return _blank, type(self).__bases__, self.__getstate__()  # type: ignore[no-untyped-call]

    def __prepare_scriptable__(self) -> nn.Module:
        plain: nn.Module = object.__new__(self._own_class)
        vars(plain).update(vars(self))
        return plain


def mix_into(module: nn.Module, mixin: type[Mixin]) -> None:
    module.__class__ = type(_blank(mixin, type(module)))


def _blank(mixin: Any, own: Any) -> nn.Module:
    return object.__new__(_mixed(mixin, own, own.forward))


@functools.cache
def _mixed(mixin: type, own: type, forward: object) -> type[nn.Module]:
    return type(own.__name__, (mixin, own), {"_own_class": own, "_own_forward": forward})
