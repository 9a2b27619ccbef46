"""The methods of a transformers model that must know about packed weights."""

import weakref
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from .packed import PackedExperts
from .saving import save_pretrained


def replace_methods(model: PreTrainedModel) -> None:
    """On the instances, so that each keeps its class."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and "num_parameters" not in vars(module):
            vars(module).update({name: _Method(name, module) for name in _FUNCTIONS})


def _num_parameters(
    model: PreTrainedModel, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    count = type(model).num_parameters(model, only_trainable, exclude_embeddings)
    packed = (m.num_parameters for m in model.modules() if isinstance(m, PackedExperts))
    return count if only_trainable else count + sum(packed)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "num_parameters": _num_parameters,
    "save_pretrained": save_pretrained,
}


class _Method:
    """A bound method would be a reference cycle, and `del model` would no longer free the weights.

    This holds the model's attributes, and leaves them when the model goes. It can then rebuild the
    model, as `load_model(name).save_pretrained(folder)` needs.
    """

    def __init__(self, name: str, model: PreTrainedModel) -> None:
        self._name, self._class, self._attributes = name, type(model), (own := vars(model))
        self._reference = weakref.ref(model, lambda _: own.pop(name, None))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _FUNCTIONS[self._name](self._model(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Method, (self._name, self._model())

    def _model(self) -> PreTrainedModel:
        if (model := self._reference()) is None:
            model = object.__new__(self._class)
            vars(model).update(self._attributes)
            replace_methods(model)
        return model
