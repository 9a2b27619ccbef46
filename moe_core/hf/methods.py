"""The methods of a transformers model that must know about packed weights."""

import copy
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
            twin = copy.copy(module)
            vars(module)["num_parameters"] = _Method(_num_parameters, module, twin)
            vars(module)["save_pretrained"] = _Method(save_pretrained, module, twin)


def _num_parameters(
    model: PreTrainedModel, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    count = type(model).num_parameters(model, only_trainable, exclude_embeddings)
    packed = (m.num_parameters for m in model.modules() if isinstance(m, PackedExperts))
    return count if only_trainable else count + sum(packed)


class _Method:
    """A bound method would be a reference cycle, and `del model` would no longer free the weights.

    `twin` has the model's modules. It serves when nothing else holds the model, as in
    `load_model(name).save_pretrained(folder)`.
    """

    def __init__(
        self, function: Callable[..., Any], model: PreTrainedModel, twin: PreTrainedModel
    ) -> None:
        self._function, self._model, self._twin = function, weakref.ref(model), twin

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._model() or self._twin, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Method, (self._function, self._model() or self._twin, self._twin)
