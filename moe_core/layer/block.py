"""A whole MoE block: router, routed experts and shared expert."""

import functools
from collections.abc import Callable, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_contracts import Activation, MoEBlockSpec, MoELinear
from moe_core.routing.base import spec_of
from moe_core.tensors import autocast_type, moved_like, without_autocast

from .module import ConfigurableMoE
from .one_call import describe_linears, forget_binding, is_altered, parts_of, run_in_one_call


class Router(nn.Module):
    """fp32 logits, whatever the dtype of the tokens.

    With `input_scale`, tokens are first normalized to unit RMS and multiplied by it.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        softcap: float = 0.0,
        input_scale: Tensor | None = None,
        norm_epsilon: float = 0.0,
    ) -> None:
        super().__init__()
        self.weight: Tensor
        self.bias: Tensor | None
        self.input_scale: Tensor | None
        for name, tensor in (("weight", weight), ("bias", bias), ("input_scale", input_scale)):
            self.register_buffer(name, None if tensor is None else tensor.float().clone())
        self.softcap = softcap
        self.norm_epsilon = norm_epsilon

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(autocast_type(x.device)):
            with without_autocast(x.device):
                return self.forward(x)
        x = x.float()
        if self.input_scale is not None:
            x = F.rms_norm(x, x.shape[-1:], self.input_scale, self.norm_epsilon)
        logits = F.linear(x, self.weight, self.bias)
        return self.softcap * torch.tanh(logits / self.softcap) if self.softcap > 0 else logits

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # It follows the block to another device, but `.half()` must not round it.
        for name, tensor in self.named_buffers():
            setattr(self, name, moved_like(tensor, fn))
        return self


class SharedExpert(nn.Module):
    """`w1` is the gate, `w3` up and `w2` down. The sigmoid of `gate` weighs the output."""

    def __init__(
        self,
        w1: nn.Linear,
        w3: nn.Linear | None,
        w2: nn.Linear,
        activation: Activation,
        gate: nn.Linear | None,
    ) -> None:
        super().__init__()
        self.w1, self.w3, self.w2, self.gate = w1, w3, w2, gate
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        up = None if self.w3 is None else self.w3(x)
        y: Tensor = self.w2(self.activation.apply(self.w1(x), up))
        return y if self.gate is None else y * torch.sigmoid(self.gate(x))


class MoEBlock(nn.Module):
    """after_experts(experts(before_experts(x), router(x))) + shared_expert(x)

    Only `experts` is divided among ranks. It returns whole sums, so each rank adds the shared
    expert to the tokens that it holds, and no sum over ranks can count that twice.
    """

    def __init__(
        self,
        router: Router,
        experts: ConfigurableMoE,
        shared_expert: nn.Module | None = None,
        before_experts: nn.Module | None = None,
        after_experts: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.router = router
        self.before_experts = before_experts
        self.experts = experts
        self.after_experts = after_experts
        self.shared_expert = shared_expert

    def forward(
        self,
        x: Tensor,
        input_ids: Tensor | None = None,
        *,
        all_rank_num_tokens: Sequence[int] | None = None,
        use_dp_padding: bool = False,
    ) -> Tensor:
        if all_rank_num_tokens is None and (y := run_in_one_call(self, x, _describe)) is not None:
            return y

        def routed() -> Tensor:
            y: Tensor = self.experts(
                x if self.before_experts is None else self.before_experts(x),
                self.router(x),
                input_ids=input_ids,
                all_rank_num_tokens=all_rank_num_tokens,
                use_dp_padding=use_dp_padding,
            )
            return y if self.after_experts is None else self.after_experts(y)

        if self.shared_expert is None:
            return routed()
        real = x
        counts = all_rank_num_tokens
        if use_dp_padding and counts is not None and min(counts) != max(counts):
            # The routed experts leave the padding rows out of their result.
            count = counts[self.experts.model_config.mapping.tp_rank]
            real = x.reshape(-1, x.shape[-1])[:count]
        if not x.is_cuda or torch.compiler.is_compiling():
            return _add(routed(), self.shared_expert(real))
        main, side = torch.cuda.current_stream(x.device), _side_stream(x.device)
        # Each stream waits for the other, so neither reuses memory that the other still reads.
        side.wait_stream(main)
        try:
            with torch.cuda.stream(side):
                shared = self.shared_expert(real)
            y = routed()
        finally:
            main.wait_stream(side)
        shared.record_stream(main)
        return _add(y, shared)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        forget_binding(self)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call, no-any-return]


def _describe(block: MoEBlock) -> tuple[ConfigurableMoE, MoEBlockSpec] | None:
    router, layer, shared = block.router, block.experts, block.shared_expert
    has_more = block.before_experts is not None or block.after_experts is not None
    if has_more or any(map(is_altered, parts_of(block))):
        return None
    if type(router) is not Router or router.softcap > 0 or router.input_scale is not None:
        return None
    if not isinstance(layer, ConfigurableMoE) or router.weight.dtype != torch.float32:
        return None
    linears: dict[str, MoELinear] | None = {}
    if shared is not None:
        if type(shared) is not SharedExpert or shared.activation != layer.problem.activation:
            return None
        linears = describe_linears(dict(shared.named_children()))
    if linears is None or (routing := spec_of(layer.routing_method, layer.device)) is None:
        return None
    return layer, MoEBlockSpec(
        router=MoELinear(router.weight, router.bias),
        routing=routing,
        shared_gate=linears.pop("gate", None),
        shared=linears,
    )


def _add(routed: Tensor, shared: Tensor) -> Tensor:
    """Under autocast the two may differ in dtype, and the routed experts' is the caller's."""
    return (routed + shared).to(routed.dtype)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Kept outside the block, which could not be copied with a stream in it."""
    return torch.cuda.Stream(device)
