"""Top-k routing as `RoutingSpec` defines it. Its settings are arguments, so all share a kernel."""

import triton
import triton.language as tl

from .activations import sigmoid
from .numerics import await_previous_kernel, widen

SCORINGS = ("softmax", "sigmoid", "sqrt_softplus")
_LARGEST = tl.constexpr(3.4028234663852886e38)
_OUT_OF_PLAY = tl.constexpr(-(2**31) + 1)  # below the rank of every float, -inf included


@triton.jit
def _flip_negatives(bits):
    """Between a float's bits and an integer that sorts as the float does. Its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _rank(keys):
    # Integers reduce across a warp in one instruction. -0 has to tie with 0.
    return _flip_negatives(tl.where(keys == 0, 0.0, keys).to(tl.int32, bitcast=True))


@triton.jit
def _key(ranks):
    return _flip_negatives(ranks).to(tl.float32, bitcast=True)


@triton.jit
def _best(ranks, labels):
    """The highest rank of each row, and the lowest label that has it."""
    top = tl.max(ranks, axis=1, keep_dims=True)
    return top, tl.min(tl.where(ranks == top, labels, 2**30), axis=1, keep_dims=True)


@triton.jit
def _softplus(logits):
    small = tl.exp(-tl.abs(logits))
    # log1p: the quotient undoes the rounding of the sum.
    rounded = 1 + small
    log1p = tl.where(rounded == 1, small, tl.log(rounded) * (small / (rounded - 1)))
    return tl.where(logits > 0, logits, 0.0) + log1p


@triton.jit
def _drop_losing_groups(ranks, experts, num_experts, n_group, topk_group, sums_two):
    groups = experts // (num_experts // n_group)
    group_ranks = tl.full(ranks.shape, _OUT_OF_PLAY, tl.int32)
    for group in range(n_group):
        members = tl.where(groups == group, ranks, _OUT_OF_PLAY)
        group_rank, leader = _best(members, experts)
        if sums_two != 0:
            others = tl.where(experts == leader, _OUT_OF_PLAY, members)
            group_rank = _rank(_key(group_rank) + _key(tl.max(others, axis=1, keep_dims=True)))
        group_ranks = tl.where(groups == group, group_rank, group_ranks)
    kept = tl.full(ranks.shape, _OUT_OF_PLAY, tl.int32)
    for _ in range(topk_group):
        _top, winner = _best(group_ranks, groups)
        kept = tl.where(groups == winner, ranks, kept)
        group_ranks = tl.where(groups == winner, _OUT_OF_PLAY, group_ranks)
    return kept


@triton.jit(
    do_not_specialize=[
        "num_tokens", "num_experts", "top_k", "scoring", "has_bias", "n_group", "topk_group",
        "sums_two", "renormalize",
    ],
    do_not_specialize_on_alignment=["logits", "bias"],
)  # fmt: skip
def route(
    logits,
    bias,
    ids_out,
    weights_out,
    num_tokens,
    num_experts,
    top_k,
    scoring,  # an index into SCORINGS
    has_bias,
    n_group,
    topk_group,
    sums_two,
    renormalize,
    norm_epsilon,
    norm_floor,
    scaling_factor,
    TOKENS: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    CHAINED: tl.constexpr,
):
    await_previous_kernel(CHAINED)
    tokens = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    experts = tl.arange(0, EXPERTS)[None, :]
    is_expert = experts < num_experts
    offsets = tl.load(bias + experts, experts < num_experts * has_bias, other=0.0)
    z = tl.load(logits + tokens * num_experts + experts, is_expert & (tokens < num_tokens), 0.0)
    z = tl.where(is_expert, widen(z), float("-inf"))

    if scoring == 0:
        powers = tl.exp(z - tl.max(z, axis=1, keep_dims=True))
        scores = powers / tl.sum(powers, axis=1, keep_dims=True)
    elif scoring == 1:
        scores = sigmoid(z)
    else:
        scores = tl.sqrt_rn(_softplus(z))

    keys = tl.where((has_bias != 0) | (n_group > 1), scores + offsets, z)
    keys = tl.where(keys > -_LARGEST, tl.where(keys < _LARGEST, keys, _LARGEST), -_LARGEST)
    ranks = tl.where(is_expert, _rank(keys), _OUT_OF_PLAY)
    if n_group > 1:
        ranks = _drop_losing_groups(ranks, experts, num_experts, n_group, topk_group, sums_two)

    choices = tl.arange(0, CHOICES)[None, :]
    ids = tl.zeros((TOKENS, CHOICES), tl.int32)
    weights = tl.zeros((TOKENS, CHOICES), tl.float32)
    for choice in range(top_k):
        _top, winner = _best(ranks, experts)
        # One term is not zero, so summing the bits picks that score out exactly.
        bits = tl.where(experts == winner, scores.to(tl.int32, bitcast=True), 0)
        score = tl.sum(bits, axis=1, keep_dims=True).to(tl.float32, bitcast=True)
        ids = tl.where(choices == choice, winner, ids)
        weights = tl.where(choices == choice, score, weights)
        ranks = tl.where(experts == winner, _OUT_OF_PLAY, ranks)

    if renormalize != 0:
        total = tl.sum(weights, axis=1, keep_dims=True) + norm_epsilon
        weights /= tl.where(total < norm_floor, norm_floor, total)
    is_choice = (tokens < num_tokens) & (choices < top_k)
    tl.store(ids_out + tokens * top_k + choices, ids, is_choice)
    tl.store(weights_out + tokens * top_k + choices, weights * scaling_factor, is_choice)
