"""PEFT's LoRA on packed experts, and adapters from disk. PEFT is imported once it is in use."""

import contextlib
import os
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers.utils.hub import cached_file

from moe_core.checkpoint.files import ModelFiles, ModelName, read_settings

from .packed import PackedExperts

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PEFT_WRAPPER = "peft.tuners.lora.layer", "ParamWrapper"


def register() -> None:
    register_module_module_registration_hook(_take_over_wrapper)


def _take_over_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """PEFT has no other way to let a module bring its own wrapper, without a change of config."""
    if name == "base_layer" and (type(parent).__module__, type(parent).__name__) == _PEFT_WRAPPER:
        from .peft_layer import ParamWrapper

        if isinstance(child, PackedExperts | ParamWrapper):
            parent.__class__ = ParamWrapper


def files_of_base(
    name: ModelName, gguf_file: str | None, hub: dict[str, Any]
) -> tuple[ModelFiles, bool]:
    """A model's files; or, and then True, those of the model that `name` is an adapter for."""
    try:
        return ModelFiles(name, gguf_file=gguf_file, **hub), False
    except FileNotFoundError:
        path = None
        with contextlib.suppress(OSError, ValueError):  # the first error says more
            path = _find(name, _CONFIG, hub)
        if path is None:
            raise
    settings = read_settings(path)
    hub = hub | {"revision": settings.values.get("revision"), "subfolder": ""}
    return ModelFiles(settings.text("base_model_name_or_path"), gguf_file=gguf_file, **hub), True


def has_own_tokenizer(name: ModelName, hub: dict[str, Any]) -> bool:
    """Whether an adapter brings one, which may have another template or more tokens."""
    return _find(name, "tokenizer_config.json", hub) is not None


def load_adapter(
    model: nn.Module,
    name: ModelName,
    adapter_name: str = "default",
    *,
    is_trainable: bool = False,
    revision: str | None = None,
    subfolder: str = "",
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
) -> Any:
    """Add a LoRA adapter from a folder or the hub to a model or a `PeftModel`; return the latter.

    Unlike PEFT's own, it reads each layout of experts' factors, and refuses a tensor that nothing
    uses. `revision` and the keywords after it are as for `load_model`.
    """
    from .adapter_files import add_adapter

    hub: dict[str, Any] = {"revision": revision, "subfolder": subfolder, "token": token}
    hub |= {"cache_dir": cache_dir, "local_files_only": local_files_only}
    config, weights = (_find(name, file, hub) for file in (_CONFIG, _WEIGHTS))
    if not (config and weights):
        raise FileNotFoundError(f"{name} has no {_WEIGHTS if config else _CONFIG}")
    return add_adapter(model, config, weights, adapter_name, is_trainable)


def _find(name: ModelName, file: str, hub: dict[str, Any]) -> Path | None:
    found = cached_file(
        os.path.expanduser(name), file, **hub, _raise_exceptions_for_missing_entries=False
    )
    return None if found is None else Path(found)
