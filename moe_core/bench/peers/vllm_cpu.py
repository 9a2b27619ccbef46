"""vLLM's `cpu_fused_moe`, from its compiled library alone."""

import torch
from torch import Tensor

from ..candidate import Batch, Call, Candidate, CannotRunError
from .base import PeerInput, interleave


def build(source: PeerInput) -> Candidate:
    if source.vllm_library is None:
        raise CannotRunError("no --vllm-library was given")
    if source.problem.hidden_size % 32 or source.problem.intermediate_size % 32:
        raise CannotRunError("it needs both widths to be multiples of 32")
    is_gpt_oss = source.is_gpt_oss()
    torch.ops.load_library(str(source.vllm_library))
    if not hasattr(torch.ops._C, "cpu_fused_moe"):
        raise ValueError(f"{source.vllm_library} is not vLLM's CPU library: no cpu_fused_moe")
    uses_amx = source.problem.dtype == torch.bfloat16 and torch.cpu._init_amx()
    isa = "amx" if uses_amx and "AVX" not in source.vllm_library.name else "vec"

    def pack(weight: Tensor) -> Tensor:
        packed = torch.empty_like(weight)
        torch.ops._C.prepack_moe_weight(weight, packed, isa)
        return packed

    def parameters(layer: int) -> tuple[Tensor | None, ...]:
        w13, w2 = source.stack(layer, "w1.weight", "w3.weight"), source.stack(layer, "w2.weight")
        if not is_gpt_oss:
            return pack(w13), pack(w2), None, None
        b13 = interleave(source.stack(layer, "w1.bias", "w3.bias"))
        return pack(interleave(w13)), pack(w2), b13, source.stack(layer, "w2.bias")

    layers = {layer: parameters(layer) for layer in source.layers}
    activation = "swigluoai" if is_gpt_oss else "silu"
    run = torch.ops._C.cpu_fused_moe.default

    def bind(batch: Batch) -> Call:
        y = torch.zeros_like(batch.x)
        arguments = (batch.x, *layers[batch.layer], batch.weights, batch.ids)

        def call() -> Tensor:
            run(y, *arguments, False, activation, isa)
            return y

        return call

    return source.peer("vllm", bind)
