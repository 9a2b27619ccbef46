"""The routing method of a layer whose caller routes."""

from torch import Tensor

from .base import BaseMoeRoutingMethod


class ExternalRouting(BaseMoeRoutingMethod):
    """It only says how many experts a token has. Any formula here would be a guess."""

    def select(self, logits: Tensor, input_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        raise RuntimeError("the model's own router chooses these experts: call forward_routed")
