"""A transformers router runs in fp32, under autocast too."""

from typing import Any

import torch
from torch import nn
from transformers.utils import output_capturing

from moe_core.checkpoint.description import ModelDescription
from moe_core.tensors import autocast_type, without_autocast


def child_named(block: nn.Module, names: tuple[str, ...]) -> str | None:
    """The first of `names`, cut at its first dot, that is a child of the block."""
    children = dict(block.named_children())
    return next((head for name in names if (head := name.partition(".")[0]) in children), None)


def router_of(block: nn.Module, description: ModelDescription) -> nn.Module:
    if name := child_named(block, description.family.router):
        return block.get_submodule(name)
    raise ValueError(f"{type(block).__name__} has no router named {description.family.router[0]}")


def run_in_fp32(router: nn.Module) -> None:
    router.float().register_forward_pre_hook(_upcast_tokens)
    router.register_forward_hook(_route_without_autocast, prepend=True, with_kwargs=True)


def _upcast_tokens(router: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (args[0].to(next(router.parameters()).dtype), *args[1:])


def _route_without_autocast(router: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
    """A hook cannot wrap a call, so under autocast the router runs a second time."""
    if not torch.is_autocast_enabled(autocast_type(args[0].device)):
        return output
    with without_autocast(args[0].device):
        return router.forward(*args, **kwargs)


def is_idle_hook(hook: Any) -> bool:
    """Whether it leaves a router's choice alone: it is ours, or transformers' recorder."""
    is_recorder = getattr(hook, "__module__", "") == output_capturing.__name__
    return is_recorder or hook is _upcast_tokens or hook is _route_without_autocast
