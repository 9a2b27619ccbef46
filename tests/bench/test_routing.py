import pytest
import torch

from moe_core.bench.model import open_model
from moe_core.bench.plan import choose_layers
from moe_core.bench.routing import RoutingSource, balance, deal_experts
from moe_core.bench.trace import LayerTrace, RoutingTrace
from moe_core.routing import RenormalizeMoeRoutingMethod


def softmax_source(experts, top_k, **options):
    method = RenormalizeMoeRoutingMethod(top_k)
    return RoutingSource(
        num_experts=experts, top_k=top_k, routing_method=lambda _: method, **options
    )


def ids_of(method, tokens, *, experts=8, top_k=2, ranks=2, ratio=1.0, start=0):
    return balance(
        method,
        tokens=tokens,
        token_ranks=ranks,
        top_k=top_k,
        experts_of_rank=deal_experts(experts, ranks),
        ratio=ratio,
        start=start,
    )


@pytest.mark.parametrize(
    ("experts", "top_k", "ranks"), [(8, 2, 2), (12, 5, 3), (32, 8, 16), (4, 4, 1)]
)
@pytest.mark.parametrize("tokens", [1, 3, 50])
@pytest.mark.parametrize("start", [0, 7])
def test_balanced_counts_differ_by_at_most_one(experts, top_k, ranks, tokens, start):
    ids = ids_of("Balanced", tokens, experts=experts, top_k=top_k, ranks=ranks, start=start)
    assert ids.shape == (ranks * tokens, top_k)
    assert all(len(set(row)) == top_k for row in ids.tolist())
    by_expert = ids.flatten().bincount(minlength=experts)
    for counts in (by_expert, by_expert.view(ranks, -1).sum(dim=1)):
        assert counts.max() - counts.min() <= 1


def test_experts_that_do_not_divide_among_the_ranks_are_still_level():
    counts = ids_of("Balanced", 5, experts=7, top_k=3, ranks=3).flatten().bincount()
    assert sorted(counts.tolist()) == [6, 6, 6, 6, 7, 7, 7]


@pytest.mark.parametrize(
    ("method", "ratio", "counts"),
    [
        ("ImbalancedRanks", 0.0, [10, 10, 10, 10, 0, 0, 0, 0]),
        ("ImbalancedExperts", 0.0, [20, 0, 0, 0, 20, 0, 0, 0]),
        # Two tokens a rank reach every expert; half of the other eight are balanced too.
        ("ImbalancedRanks", 0.5, [7, 7, 7, 7, 3, 3, 3, 3]),
        ("ImbalancedExperts", 0.5, [11, 3, 3, 3, 11, 3, 3, 3]),
        ("ImbalancedRanks", 1.0, [5] * 8),
    ],
)
def test_imbalance(method, ratio, counts):
    ids = ids_of(method, 10, ratio=ratio)
    assert ids.flatten().bincount(minlength=8).tolist() == counts
    assert (ids[:, 0] != ids[:, 1]).all()


def test_a_rank_with_too_few_experts_cannot_take_whole_tokens():
    with pytest.raises(ValueError, match="3 experts of rank 0, which holds only 2"):
        ids_of("ImbalancedRanks", 4, top_k=3, ranks=4)


def test_a_sequence_is_a_run_of_recorded_tokens():
    ids = torch.arange(100, dtype=torch.int32)[:, None]
    layer = LayerTrace(num_experts=100, ids=ids, weights=torch.ones(100, 1), call_sizes=(100,))
    source = softmax_source(100, 1, trace=RoutingTrace({3: layer}))
    drawn = source.draw(3, sequences=4, seq_len=30, seed=0)[0].view(4, 30)
    assert (drawn.diff(dim=1) % 100 == 1).all()
    assert len(drawn[:, 0].unique()) == 4


def test_synthetic_routing_favours_the_same_experts_in_every_batch_of_a_layer():
    source = softmax_source(32, 4)

    def loads(layer, seed):
        ids, weights = source.draw(layer, sequences=1, seq_len=2000, seed=seed)
        torch.testing.assert_close(weights.sum(dim=1), torch.ones(2000))
        return ids.flatten().bincount(minlength=32).float()

    assert loads(0, 0).max() > 2 * loads(0, 0).mean()
    likeness = torch.stack([loads(0, 0), loads(0, 1), loads(1, 0)]).corrcoef()[0]
    assert likeness[1] > 0.95
    assert likeness[2] < 0.5


def test_synthetic_routing_keeps_to_four_of_deepseeks_eight_groups():
    model = open_model("deepseek-v3", None, torch.bfloat16, torch.device("cpu"), dummy=True)
    source = RoutingSource(num_experts=256, top_k=8, routing_method=model.routing_method)
    ids, _ = source.draw(0, sequences=1, seq_len=100, seed=0)
    assert max(len(set(row)) for row in (ids // 32).tolist()) == 4


def test_small_layers_are_taken_in_numbers():
    assert choose_layers(range(24), layer_bytes=100, cache_flush=200) == (2, 6, 10, 14, 18, 22)
    assert choose_layers((3, 4, 5), layer_bytes=1000, cache_flush=200) == (4,)
    assert choose_layers((3, 4, 5), layer_bytes=1, cache_flush=200) == (3, 4, 5)
