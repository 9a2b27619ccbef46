"""What the doubles of the two transports share. R is ranks."""

import torch
import torch.distributed as dist

from .boundary import require
from .numerics import as_bytes


def gather(group, settings, value=None):
    """Every rank's `value`. Ranks whose `settings` differ would hang or read the wrong bytes."""
    pairs = [None] * group.size()
    dist.all_gather_object(pairs, (settings, value), group=group)
    seen, values = zip(*pairs, strict=True)
    require(all(other == settings for other in seen), f"the ranks' calls differ: {seen}")
    return values


def poison(tensor):
    """NaN, or integers of which some pass for expert ids and others are far out of range."""
    if tensor.dtype in (torch.int32, torch.int64):
        junk = torch.tensor([0, 1 << 30, -(1 << 30)])[torch.arange(tensor.numel()) % 3]
        return tensor.copy_(junk.view(tensor.shape))
    as_bytes(tensor).fill_(255)
    return tensor


def send_rows(group, settings, tensors, owners_TK, order):
    """Sends each token once to each owner, in `order`. Returns the tokens by sender, and rows."""
    order = torch.tensor(order, dtype=torch.int64)
    tokens = [order[(owners_TK[order] == rank).any(1)] for rank in range(group.size())]
    parcels = [(some, *(as_bytes(t)[some] for t in tensors.values())) for some in tokens]
    formats = {name: (t.dtype, t.shape[1]) for name, t in tensors.items()}
    arrived = [sent[group.rank()] for sent in gather(group, (*settings, formats), parcels)]
    sources, *columns = zip(*arrived, strict=True)
    rows = zip(tensors.items(), columns, strict=True)
    return sources, {name: torch.cat(parts).view(t.dtype) for (name, t), parts in rows}


def return_rows(group, settings, sources, rows, owners_TK, by):
    """Each rank's part of each token in fp32, ordered `by` the "amin" or "amax" of its choices."""
    (tokens, top_k), hidden, ranks = owners_TK.shape, rows[0].shape[1], group.size()
    parcels = [(source, part.clone()) for source, part in zip(sources, rows, strict=True)]
    parts_RTH = torch.zeros(ranks, tokens, hidden, dtype=torch.float32)
    for rank, sent in enumerate(gather(group, (*settings, rows[0].dtype, hidden), parcels)):
        source, part = sent[group.rank()]
        parts_RTH[rank, source] = part.float()
    choices_TR = torch.full((tokens, 1 + ranks), top_k).scatter_reduce(
        1, owners_TK.long() + 1, torch.arange(top_k).expand(tokens, top_k), by, include_self=False
    )[:, 1:]
    return parts_RTH[choices_TR.argsort(1).T, torch.arange(tokens)]
