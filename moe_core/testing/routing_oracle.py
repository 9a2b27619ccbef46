"""A `RoutingSpec` in float64, one token at a time, for finite logits."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from moe_contracts import RoutingSpec

from .decoding import Array, to_float64
from .oracle import sigmoid
from .tolerance import ROUTING_TOLERANCE


@dataclass(frozen=True)
class ExpectedRouting:
    ids: Tensor  # [T, K], best first
    weights: Tensor  # float64 [T, K]
    decided: list[int]  # the rows whose ranking does not hang on the last bits of fp32


def _scores(scoring: str, z: Array) -> Array:
    if scoring == "softmax":
        return np.asarray(np.exp(z - np.logaddexp.reduce(z)))
    return sigmoid(z) if scoring == "sigmoid" else np.sqrt(np.logaddexp(0, z))


def _best(keys: dict[int, float], count: int) -> tuple[list[int], bool]:
    """The winners, and whether fp32 is bound to agree on them."""
    ranked = sorted(keys, key=lambda index: (-keys[index], index))
    levels = sorted(set(keys.values()), reverse=True)
    close = any(
        high >= keys[ranked[count - 1]] and high - low < ROUTING_TOLERANCE * abs(high)
        for high, low in pairwise(levels)
    )
    return ranked[:count], not close


def expected_routing(spec: RoutingSpec, logits: Tensor) -> ExpectedRouting:
    bias = 0.0 if spec.selection_bias is None else to_float64(spec.selection_bias)
    all_ids, all_weights, decided = [], [], []
    for token, z in enumerate(to_float64(logits)):
        scores = _scores(spec.scoring, z)
        ranks_logits = spec.selection_bias is None and spec.n_group == 1
        keys = z if ranks_logits else scores + bias

        groups = np.sort(keys.reshape(spec.n_group, -1), axis=1)
        group_keys = groups[:, -1] if spec.group_score == "max" else groups[:, -2:].sum(axis=1)
        kept, groups_decided = _best(dict(enumerate(group_keys)), spec.topk_group)
        in_play = {e: key for e, key in enumerate(keys) if e // groups.shape[1] in kept}
        ids, ids_decided = _best(in_play, spec.top_k)

        weights = scores[ids]
        if spec.renormalize:
            weights = weights / max(weights.sum() + spec.norm_epsilon, spec.norm_floor)
        all_ids.append(ids)
        all_weights.append((weights * spec.scaling_factor).tolist())
        if groups_decided and ids_decided:
            decided.append(token)
    shape = (len(all_ids), spec.top_k)
    return ExpectedRouting(
        torch.tensor(all_ids, dtype=torch.int32).reshape(shape),
        torch.tensor(all_weights, dtype=torch.float64).reshape(shape),
        decided,
    )
