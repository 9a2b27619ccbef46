"""CUDA peers, written from the source of vLLM 0.32, FlashInfer 0.7.8 and SonicMoE 0.1.2."""

from functools import partial

import torch
from torch import Tensor

from ..candidate import Batch, Call, Candidate, CannotRunError
from .base import PeerInput


def build_vllm(source: PeerInput) -> Candidate:
    _require_plain_swiglu(source)
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    def bind(batch: Batch) -> Call:
        w13 = source.shared_stack(batch.layer, "w1.weight", "w3.weight")
        w2 = source.shared_stack(batch.layer, "w2.weight")
        return partial(fused_experts, batch.x, w13, w2, batch.weights, batch.ids)

    return source.peer("vllm", bind)


def build_flashinfer(source: PeerInput) -> Candidate:
    _require_plain_swiglu(source)
    from flashinfer import autotune, cutlass_fused_moe

    def bind(batch: Batch) -> Call:
        up_then_gate = source.shared_stack(batch.layer, "w3.weight", "w1.weight")
        w2 = source.shared_stack(batch.layer, "w2.weight")
        y = torch.zeros_like(batch.x)

        def call() -> Tensor:
            cutlass_fused_moe(
                batch.x,
                batch.ids,
                batch.weights,
                up_then_gate,
                w2,
                y.dtype,
                quant_scales=[],
                output=y,
                tune_max_num_tokens=len(y),
            )
            return y

        with autotune(True):
            call()
        return call

    return source.peer("flashinfer", bind)


def build_sonicmoe(source: PeerInput) -> Candidate:
    _require_plain_swiglu(source)
    from sonicmoe import moe_general_routing_inputs
    from sonicmoe.enums import ActivationType

    def bind(batch: Batch) -> Call:
        tokens, top_k = batch.ids.shape
        rows = torch.arange(tokens, dtype=torch.int32, device=source.device)
        run = partial(
            moe_general_routing_inputs,
            batch.x,
            batch.weights.flatten(),
            rows.repeat_interleave(top_k),
            batch.ids.flatten(),
            w1=source.shared_stack(batch.layer, "w1.weight", "w3.weight").permute(1, 2, 0),
            b1=None,
            w2=source.shared_stack(batch.layer, "w2.weight").permute(1, 2, 0),
            b2=None,
            E=source.problem.num_experts,
            activation_type=ActivationType.SWIGLU,
            is_inference_mode_enabled=True,
            concat_layout=True,
        )
        return lambda: run(stream_id=torch.cuda.current_stream().cuda_stream)[0]

    return source.peer("sonicmoe", bind)


def _require_plain_swiglu(source: PeerInput) -> None:
    source.require_device("cuda")
    if source.is_gpt_oss() or source.problem.dtype == torch.float32:
        raise CannotRunError("it is set up for 16-bit SwiGLU experts without biases only")
