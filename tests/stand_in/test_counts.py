"""What one token costs the device in operations. None of these calls may make the host wait."""

import pytest
import torch

from moe_core import Mapping, ModelConfig, create_moe
from moe_core.eplb import MoeLoadBalancerConfig
from moe_core.routing import DeepSeekV3MoeRoutingMethod
from tests.stand_in import gpu

pytestmark = pytest.mark.stand_in
E, K, H = 16, 2, 32
EP_8 = Mapping(8, 0, tp_size=8, moe_ep_size=8, enable_attention_dp=True)


def operations(routed, slots=None, strategy=None, counts=None):
    balancer = slots and MoeLoadBalancerConfig(slots)
    mapping = EP_8 if strategy else Mapping()
    moe = create_moe(
        DeepSeekV3MoeRoutingMethod(K, 4, 2, 2.5, e_score_correction_bias=torch.zeros(E)),
        *(E, H, H, torch.bfloat16),
        device="cuda:0",
        model_config=ModelConfig(probe_backends=False, mapping=mapping, moe_load_balancer=balancer),
        communication_method=strategy,
    )
    moe.load_experts(lambda _: {f"{w}.weight": torch.zeros(H, H) for w in ("w1", "w2", "w3")})
    x, logits = torch.ones(1, H).to("cuda:0", torch.bfloat16), torch.randn(1, E).to("cuda:0")
    weights, ids = logits.bfloat16().topk(K)  # bf16 and int64, as transformers gives them
    options = {"all_rank_num_tokens": counts, "use_dp_padding": bool(counts)}
    with gpu.recording() as log:
        moe.forward_routed(x, ids, weights, **options) if routed else moe(x, logits, **options)
    assert not log.waits
    return [name.removeprefix("triton.") for name in log.operations]


@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize("slots", [None, E, E + 8])
def test_one_rank(routed, slots):
    before = ["keep_ids" if routed else "route", *["deal_slots"] * bool(slots)]
    assert operations(routed, slots) == [*before, "project", "project", "sum_choices"]


@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize("strategy", ["ALLGATHER", "ALLTOALL"])
@pytest.mark.parametrize(
    ("slots", "counts", "expected"),
    [
        (None, [1] * 8, 11),
        (E + 8, [1] * 8, 12),
        (None, [*torch.tensor([0] + [1] * 7)], 12),  # as `all_gather` fills a list
    ],
)
def test_eight_ranks_with_padding(routed, strategy, slots, counts, expected):
    with gpu.fake_world(8):
        found = operations(routed, slots, strategy, counts)
    assert len(found) == expected, found
