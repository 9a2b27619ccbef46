"""A transformers block in one call. Its router and shared expert stay its own modules."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn
from transformers.utils import output_capturing

from moe_contracts import MoEBlockSpec, MoELinear
from moe_core.checkpoint.family import MoEFamily
from moe_core.comm.ranks import Ranks
from moe_core.dialects.experts import module_names
from moe_core.layer import ConfigurableMoE
from moe_core.layer.module import BoundBlock, bind_block
from moe_core.layer.one_call import (
    describe_linears,
    forget_binding,
    has_other_forward,
    is_altered,
    parts_of,
    run_in_one_call,
)
from moe_core.routing.base import spec_of
from moe_core.routing.top_k import route_in_torch

from .mixins import Mixin, mix_into
from .packed import PackedExperts
from .routers import child_named, is_idle_hook

# What the present call is to record, such as router logits. The hooks for that stay for ever.
_COLLECTOR = output_capturing._active_collector


class _Anatomy(NamedTuple):
    """A block's children by name, and the settings of all its modules when it was tried."""

    router: str
    shared: str | None
    shared_gate: str | None
    settings: list[tuple[str, dict[str, Any]]]


class OneCallBlock(Mixin):
    _anatomy: _Anatomy

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        y = None
        is_plain_call = len(args) == 1 and not kwargs and not torch.compiler.is_dynamo_compiling()
        if is_plain_call and self.is_unpatched() and not _COLLECTOR.get():
            y = run_in_one_call(self, args[0], _describe)
        return super().forward(*args, **kwargs) if y is None else y

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        forget_binding(self)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call, no-any-return]


def use_one_call(block: nn.Module, family: MoEFamily) -> None:
    """If the block is no more than a router, experts and a shared expert, and a trial agrees."""
    children = dict(block.named_children())

    child = functools.partial(child_named, block)
    router = child(family.router)
    if router is None or not family.block or family.router_softcap:
        return
    if not isinstance(experts := children.get("experts"), PackedExperts):
        return
    ranks = Ranks(experts.layer.model_config.mapping, experts.layer.device)
    shared = child(family.shared_expert), child(family.shared_gate)
    anatomy = _Anatomy(router, *shared, _settings(block))
    training = {module: module.training for module in block.modules()}
    try:
        is_own = not (isinstance(block, Mixin) or has_other_forward(block))
        described = _describe_as(block.eval(), anatomy) if is_own else None
        call = described and bind_block(*described)
        # The trial is a collective.
        may_try = all(ranks.gather("trying a block in one call", call is not None))
        if may_try and described and call and _agrees(block, *described, call):
            block._anatomy = anatomy  # type: ignore[assignment]
            mix_into(block, OneCallBlock)
    finally:
        for module, mode in training.items():
            module.training = mode


def _describe(block: OneCallBlock) -> tuple[ConfigurableMoE, MoEBlockSpec] | None:
    return _describe_as(block, block._anatomy)


def _describe_as(
    block: nn.Module, anatomy: _Anatomy
) -> tuple[ConfigurableMoE, MoEBlockSpec] | None:
    parts, experts = [*parts_of(block)], block.get_submodule("experts")
    # While they train, some blocks add noise.
    if block.training or any(m.training or is_altered(m, is_idle_hook) for m in parts):
        return None
    if not (isinstance(experts, PackedExperts) and experts.is_intact):
        return None
    if (layer := experts.layer).device.type != "cpu":
        return None
    routing = spec_of(layer.routing_method, layer.device)
    if routing is None or _settings(block) != anatomy.settings:
        return None
    router = block.get_submodule(anatomy.router)
    tensors = {
        name.rpartition(".")[2]: tensor
        for owner, recurse in ((block, False), (router, True))
        for members in (owner.named_parameters, owner.named_buffers)
        for name, tensor in members(recurse=recurse)
    }
    if "weight" not in tensors or any(t.dtype != torch.float32 for t in tensors.values()):
        return None
    if routing.selection_bias is not None:
        if (bias := tensors.get("e_score_correction_bias")) is None:
            return None
        routing = replace(routing, selection_bias=bias.detach().flatten())
    names = module_names(layer.problem)
    inner = dict(block.get_submodule(anatomy.shared).named_children()) if anatomy.shared else {}
    gate = block.get_submodule(anatomy.shared_gate) if anatomy.shared_gate else None
    linears = describe_linears(
        {w: inner.pop(name, None) for w, name in names.items()} | {"gate": gate}
    )
    if linears is None or (anatomy.shared and not _is_activation([*inner.values()], layer)):
        return None
    return layer, MoEBlockSpec(
        router=MoELinear(tensors["weight"], tensors.get("bias")),
        routing=routing,
        shared_gate=linears.pop("gate", None),
        shared=linears,
    )


def _is_activation(modules: list[nn.Module], layer: ConfigurableMoE) -> bool:
    """Whether these are just the routed experts' activation, which the one call would use."""
    sizes, activation = torch.logspace(-2, 4, 50, device="cpu"), layer.problem.activation
    gate = torch.cat((sizes, -sizes))
    expected = activation.apply(gate, gate if activation.is_gated else None)
    if len(modules) != 1 or [*modules[0].parameters()]:
        return False
    found = modules[0].forward(gate.clone()) * (gate if activation.is_gated else 1)
    return torch.allclose(found, expected, rtol=1e-5, atol=1e-5)


def _settings(block: nn.Module) -> list[tuple[str, dict[str, Any]]]:
    """Such as a router's `top_k`. The block is described from the config, which knows no edits."""

    def own(module: nn.Module) -> dict[str, Any]:
        members = vars(module).items()
        plain = {k: v for k, v in members if isinstance(v, bool | int | float | str | None)}
        return {k: v for k, v in plain.items() if not k.startswith("_") and k != "training"}

    kinds = [(f"{type(m).__module__}.{type(m).__name__}", m) for m in parts_of(block)]
    return [("", own(block)), *((kind, own(module)) for kind, module in kinds)]


@torch.no_grad()
def _agrees(block: nn.Module, layer: ConfigurableMoE, spec: MoEBlockSpec, call: BoundBlock) -> bool:
    """Whether the block's own steps choose the same experts, and give the same result."""
    rows = min(4, layer.backend.setup.deployment.max_num_tokens)
    generator, routed = torch.Generator().manual_seed(0), []
    x = torch.randn(1, rows, layer.problem.hidden_size, generator=generator, device="cpu")
    x = x.to(layer.dtype)
    with torch.autocast("cpu", enabled=False):
        with layer.register_routing_hook(lambda _, *routing: routed.append(routing)):
            expected = type(block).forward(block, x)
        logits = nn.functional.linear(x[0].float(), spec.router.weight, spec.router.bias)  # type: ignore[arg-type]
    if not (isinstance(expected, Tensor) and expected.shape == x.shape and len(routed) == 1):
        return False

    def by_expert(ids: Tensor, weights: Tensor) -> Tensor:
        return torch.zeros_like(logits).scatter_add(1, ids.long(), weights)

    rounding = max(torch.finfo(layer.dtype).eps, 1e-5)
    ours, theirs = by_expert(*route_in_torch(spec.routing, logits)), by_expert(*routed[0])
    # With int8 activations, rounding a shared expert's hidden rows first can move their codes.
    is_packed = any(not isinstance(linear.weight, Tensor) for linear in spec.shared.values())
    slack = 0.03 if is_packed else 2 * rounding
    error = (cast(Tensor, call(x)).float() - expected.float()).norm()
    is_close = bool(error <= slack * expected.float().norm()) and expected.dtype == x.dtype
    return is_close and torch.allclose(ours, theirs, rtol=rounding, atol=0)
