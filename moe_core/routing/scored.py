"""The named settings of scored top-k routing, with TensorRT-LLM's leading arguments."""

from typing import ClassVar, Literal

import torch
from torch import Tensor

from moe_contracts import RoutingSpec

from .base import TensorSource
from .top_k import TopKMoeRoutingMethod, score, weigh


def _one_bias(positional: TensorSource | None, keyword: TensorSource | None) -> TensorSource | None:
    if positional is not None and keyword is not None:
        raise ValueError(
            "give callable_e_score_correction_bias or e_score_correction_bias, not both"
        )
    return keyword if positional is None else positional


class _SoftmaxRouting(TopKMoeRoutingMethod):
    _renormalize: ClassVar[bool]

    def __init__(
        self,
        top_k: int,
        output_dtype: torch.dtype = torch.float32,
        force_enable_pytorch_op: bool = False,
    ) -> None:
        super().__init__(
            top_k,
            scoring="softmax",
            renormalize=self._renormalize,
            output_dtype=output_dtype,
            is_fused=not force_enable_pytorch_op,
        )


class DefaultMoeRoutingMethod(_SoftmaxRouting):
    """Softmax over all experts; the winners' probabilities are not renormalized."""

    _renormalize = False


class RenormalizeMoeRoutingMethod(_SoftmaxRouting):
    """Softmax over the winners."""

    _renormalize = True


class RenormalizeNaiveMoeRoutingMethod(RenormalizeMoeRoutingMethod):
    """Softmax, top-k, then division by the sum: the same numbers as its parent."""


class Llama4RenormalizeMoeRoutingMethod(TopKMoeRoutingMethod):
    """The sigmoid of the winners' logits, not normalized."""

    def __init__(self, top_k: int, output_dtype: torch.dtype = torch.float32) -> None:
        super().__init__(top_k, scoring="sigmoid", renormalize=False, output_dtype=output_dtype)


class SigmoidRenormMoeRoutingMethod(TopKMoeRoutingMethod):
    """The sigmoid of the winners' logits, divided by their sum if `renormalize`."""

    def __init__(
        self,
        top_k: int,
        num_experts: int | None = None,
        renormalize: bool = True,
        output_dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(
            top_k,
            scoring="sigmoid",
            renormalize=renormalize,
            num_experts=num_experts,
            output_dtype=output_dtype,
        )


class DeepSeekV3MoeRoutingMethod(TopKMoeRoutingMethod):
    """Biased sigmoid scores, chosen within the best groups, renormalized and scaled."""

    def __init__(
        self,
        top_k: int,
        n_group: int,
        topk_group: int,
        routed_scaling_factor: float,
        callable_e_score_correction_bias: TensorSource | None = None,
        is_fused: bool = True,
        *,
        e_score_correction_bias: TensorSource | None = None,
    ) -> None:
        bias = _one_bias(callable_e_score_correction_bias, e_score_correction_bias)
        super().__init__(
            top_k,
            scoring="sigmoid",
            renormalize=True,
            routed_scaling_factor=routed_scaling_factor,
            e_score_correction_bias=bias,
            n_group=n_group,
            topk_group=topk_group,
            is_fused=is_fused,
        )


class MiniMaxM3MoeRoutingMethod(TopKMoeRoutingMethod):
    """Biased sigmoid scores, renormalized and scaled."""

    def __init__(
        self,
        top_k: int,
        num_experts: int | None = None,
        callable_e_score_correction_bias: TensorSource | None = None,
        routed_scaling_factor: float = 1.0,
        output_dtype: torch.dtype = torch.float32,
        *,
        e_score_correction_bias: TensorSource | None = None,
    ) -> None:
        bias = _one_bias(callable_e_score_correction_bias, e_score_correction_bias)
        super().__init__(
            top_k,
            scoring="sigmoid",
            renormalize=True,
            routed_scaling_factor=routed_scaling_factor,
            e_score_correction_bias=bias,
            num_experts=num_experts,
            output_dtype=output_dtype,
        )


class _BiasedRouting(TopKMoeRoutingMethod):
    _scoring: ClassVar[Literal["sigmoid", "sqrt_softplus"]]

    def __init__(
        self,
        top_k: int,
        num_experts: int | None = None,
        callable_e_score_correction_bias: TensorSource | None = None,
        output_dtype: torch.dtype = torch.float32,
        *,
        e_score_correction_bias: TensorSource | None = None,
    ) -> None:
        bias = _one_bias(callable_e_score_correction_bias, e_score_correction_bias)
        super().__init__(
            top_k,
            scoring=self._scoring,
            renormalize=True,
            e_score_correction_bias=bias,
            num_experts=num_experts,
            output_dtype=output_dtype,
        )


class MiniMaxM2MoeRoutingMethod(_BiasedRouting):
    """Biased sigmoid scores, renormalized."""

    _scoring = "sigmoid"


class SqrtSoftplusMoeRoutingMethod(_BiasedRouting):
    """Biased sqrt(softplus) scores, renormalized."""

    _scoring = "sqrt_softplus"


class DeepSeekV4MoeRoutingMethod(TopKMoeRoutingMethod):
    """sqrt(softplus) scores, renormalized and scaled.

    A hashed layer looks its experts up by token id in `callable_tid2eid` [vocabulary, K]; any
    other ranks biased scores. So a model may pass both to every layer, and each uses its own.
    The model's config has group sizes, but the model uses no groups.
    """

    def __init__(
        self,
        top_k: int,
        n_group: int,
        topk_group: int,
        routed_scaling_factor: float,
        callable_e_score_correction_bias: TensorSource | None = None,
        callable_tid2eid: TensorSource | None = None,
        is_hashed: bool = True,
        *,
        e_score_correction_bias: TensorSource | None = None,
    ) -> None:
        bias = _one_bias(callable_e_score_correction_bias, e_score_correction_bias)
        super().__init__(
            top_k,
            scoring="sqrt_softplus",
            renormalize=True,
            routed_scaling_factor=routed_scaling_factor,
            e_score_correction_bias=None if is_hashed else bias,
        )
        if is_hashed and callable_tid2eid is None:
            raise ValueError(
                "hashed routing needs callable_tid2eid; otherwise pass is_hashed=False"
            )
        self.is_hashed = is_hashed
        self.hold("tid2eid", callable_tid2eid if is_hashed else None)

    def _spec(self, device: torch.device) -> RoutingSpec | None:
        return None if self.is_hashed else super()._spec(device)

    def select(self, logits: Tensor, input_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        table = self.held("tid2eid", logits.device)
        if table is None:
            return super().select(logits, input_ids)
        if table.ndim != 2 or table.shape[1] != self.top_k or table.is_floating_point():
            raise ValueError(f"tid2eid must be integers [vocabulary, {self.top_k}]")
        if input_ids is None or input_ids.numel() != len(logits):
            raise ValueError(f"hashed routing needs input_ids for each of {len(logits)} tokens")
        tokens = input_ids.reshape(-1, 1)
        known = (tokens >= 0) & (tokens < len(table))
        # An unknown token gets an id out of range, which the layer handles like any bad id.
        ids = torch.where(known, table[tokens[:, 0].clamp(0, len(table) - 1)].long(), -2)
        spec = self._describe(logits.device)
        return ids, weigh(spec, score(spec, logits).gather(1, ids.clamp(0, logits.shape[1] - 1)))
