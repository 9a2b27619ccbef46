import pytest
import torch
import torch.distributed as dist

from tests.providers.doubles.exchange import route_over_ranks

pytestmark = pytest.mark.providers


def exchange():
    """Two experts a rank. Expert e multiplies by 10 ** e."""
    rank = dist.get_rank()
    x = torch.tensor([[[1.0], [2.0]], [[3.0], [0.0]]])[rank, : 2 - rank]
    ids = torch.tensor([[[0, 3], [2, -1]], [[1, 2], [0, 0]]])[rank, : 2 - rank]

    def run_expert(expert, rows, weights):
        return rows * weights * 10 ** (2 * rank + expert)

    weights = torch.tensor([1.0, 0.5]).expand(ids.shape)
    return route_over_ranks(dist.group.WORLD, x, ids, weights, 2, run_expert).tolist()


def test_tokens_reach_their_experts_and_come_back(ranks):
    assert ranks(2).run(exchange) == [[[1 + 500], [200]], [[30 + 150]]]
