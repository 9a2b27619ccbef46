"""Router logits on which a model's own routing method chooses given experts.

Shapes: T tokens, E experts, K experts per token.
"""

from dataclasses import replace

import torch

from ..routing import BaseMoeRoutingMethod
from .candidate import Batch

# In logits. With it, two unchosen experts' scores add up to less than any chosen one's.
_MARGIN = 2.0


def with_logits(batch: Batch, method: BaseMoeRoutingMethod, num_experts: int, seed: int) -> Batch:
    """The batch with logits for its ids, and with the weights that `method` then gives.

    Some ids are out of a method's reach, such as those of more groups than it keeps. The batch is
    then marked as forced, and keeps its weights.
    """
    ids, chosen = batch.ids.cpu(), batch.weights.cpu().log()
    # The unchosen differ, as real ones do: equal values would flatter a top-k.
    noise = torch.rand(len(ids), num_experts, generator=torch.Generator().manual_seed(seed))
    logits = chosen.amin(dim=1, keepdim=True) - _MARGIN - noise
    logits.scatter_(1, ids.long(), chosen)
    own_ids, own_weights = method.apply(logits, torch.zeros(len(ids), dtype=torch.int64))
    device = batch.x.device
    if not torch.equal(own_ids.sort().values, ids.sort().values):
        return replace(batch, logits=logits.to(device), is_forced=True)
    return replace(
        batch, logits=logits.to(device), ids=own_ids.to(device), weights=own_weights.to(device)
    )
