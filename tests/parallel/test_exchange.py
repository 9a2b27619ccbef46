"""Real processes. The kit's `layouts` check crosses these layouts with units and formats."""

import dataclasses
import itertools

import pytest
import torch
import torch.distributed as dist

from moe_contracts import Fp8BlockFormat
from moe_contracts.unit import UNIT_REGISTRY
from moe_core import Mapping, ModelConfig, QuantConfig, create_moe
from moe_core.comm.all_gather import AllGatherReduceScatter
from moe_core.routing import DeepSeekV3MoeRoutingMethod, RenormalizeMoeRoutingMethod
from tests.support.layers import (
    E,
    H,
    Plain,
    assert_close,
    build,
    constant_weights,
    loop,
    randn,
    random_weights,
    routed_loop,
    unit_class,
)
from tests.support.ranks import STRATEGIES, mapping, own_tokens

WEIGHTS = random_weights(bias=True)


def every_layout(counts):
    size = dist.get_world_size()
    sizes = [ep for ep in range(1, size + 1) if size % ep == 0]
    for ep, dp, method, on_input in itertools.product(
        sizes, [True, False], [None, *STRATEGIES], [False, True]
    ):
        moe = build(
            WEIGHTS,
            config={"mapping": mapping(ep, dp), "moe_max_num_tokens": 8},
            communication_method=method,
            reduce_results=True,
            apply_router_weight_on_input=on_input,
        )
        x, logits = own_tokens(counts) if dp else (randn(5, H), randn(5, E))
        expected = routed_loop(WEIGHTS, x, logits, on_input=on_input)
        assert_close(moe(x, logits), expected)
        rows, weights = moe.forward_unfinalized(x, logits)
        assert_close((rows * weights[..., None]).sum(dim=1), expected)
        assert moe(x[:0], logits[:0]).shape == (0, H)


@pytest.mark.parametrize("counts", [[0, 3], [1, 9, 0], [5, 0, 2, 6]])
def test_every_layout_equals_one_rank(ranks, counts):
    ranks(len(counts)).run(every_layout, counts)


def partial_sums(method):
    moe = build(
        WEIGHTS,
        config={"mapping": mapping(dp=False)},
        reduce_results=False,
        communication_method=method,
    )
    return moe(randn(5, H), randn(5, E))


@pytest.mark.parametrize("method", [None, "ALLTOALL"])
def test_unreduced_results_add_up(ranks, method):
    first, second = ranks(2).run(partial_sums, method)
    assert first.any() and second.any()
    assert_close(first + second, routed_loop(WEIGHTS, randn(5, H), randn(5, E)))


def uneven_experts(num_experts, method):
    routing = DeepSeekV3MoeRoutingMethod(num_experts, 1, 1, 2.5)
    weights = constant_weights(range(1, num_experts + 1))
    moe = build(weights, routing, config={"mapping": mapping()}, communication_method=method)
    return moe.placement, moe(randn(2, H), torch.zeros(2, num_experts)).mean().item()


@pytest.mark.parametrize("method", STRATEGIES)
@pytest.mark.parametrize(
    ("experts", "placement", "mean"), [(7, [0, 1, 2, 3, 4, -1, 5, 6, -1], 4), (2, [0, 1, -1], 1.5)]
)
def test_experts_need_not_divide_by_the_ranks(ranks, method, experts, placement, mean):
    assert (
        ranks(3).run(uneven_experts, experts, method)
        == [(placement, pytest.approx(2.5 * mean))] * 3
    )


def block_scales(width):
    config = ModelConfig(
        mapping=mapping(1, dp=False), quant_config=QuantConfig(weight_format=Fp8BlockFormat())
    )
    moe = create_moe(
        RenormalizeMoeRoutingMethod(1), 1, 128, width, model_config=config, reduce_results=True
    )
    ones, scales = torch.ones(width, 128).to(torch.float8_e4m3fn), torch.tensor([[1.0], [2], [4]])
    weights = {f"0.{name}.weight": ones.T if name == "w2" else ones for name in ("w1", "w3", "w2")}
    weights |= {
        "0.w1.weight_scale_inv": scales * 32,
        "0.w3.weight_scale_inv": scales,
        "0.w2.weight_scale_inv": scales.T,
    }
    moe.load_weights(weights)
    y = moe(torch.full((1, 128), 1 / 128), torch.zeros(1, 1))
    return moe.resolution.deployment.local_intermediate_size, y[0, 0].item()


def too_few_blocks():
    with pytest.raises(ValueError, match="valid sizes are 1 to 1"):
        block_scales(128)


def test_tensor_parallelism_deals_whole_blocks(ranks):
    expected = pytest.approx(128 * 32 * (1 + 2**3 + 4**3))
    assert ranks(2).run(block_scales, 384) == [(256, expected), (128, expected)]
    ranks(2).run(too_few_blocks)


def skewed(method, counts):
    config = {"mapping": mapping(), "moe_max_num_tokens": 32}
    moe = build(WEIGHTS, config=config, communication_method=method)
    x, scores = own_tokens(counts)
    ids = torch.tensor([[0, 1, 99, -7]]).expand(len(x), 4)  # a wild id adds nothing here
    y = moe.forward_routed(x, ids, scores[:, :4], all_rank_num_tokens=counts)
    assert_close(y, loop(WEIGHTS, x, ids[:, :2], scores[:, :2]))


@pytest.mark.parametrize("method", STRATEGIES)
@pytest.mark.parametrize("counts", [[8, 8, 8, 8], [8, 8, 9, 8]])
def test_nothing_is_dropped_under_skew(ranks, method, counts):
    ranks(4).run(skewed, method, counts)


def padded(method, compiled):
    counts, moe = [2, 5], build(WEIGHTS, config={"mapping": mapping()}, communication_method=method)
    x, logits = own_tokens(counts)
    padding = torch.full((5 - len(x), H), torch.nan)
    arguments = (torch.cat([x, padding]), torch.cat([logits, padding[:, :E]]))
    run = torch.compile(moe, backend="aot_eager", fullgraph=True) if compiled else moe
    y = run(*arguments, all_rank_num_tokens=counts, use_dp_padding=True)
    assert_close(y, routed_loop(WEIGHTS, x, logits))


@pytest.mark.parametrize(
    ("method", "compiled"), [*((method, False) for method in STRATEGIES), (None, True)]
)
def test_padding_rows_are_cut_off(ranks, method, compiled):
    ranks(2).run(padded, method, compiled)


def traffic(method, low_precision):
    config = {"mapping": mapping(), "use_low_precision_moe_combine": low_precision}
    moe = build(WEIGHTS, RenormalizeMoeRoutingMethod(4), config=config, communication_method=method)
    sent = {}
    moe.register_phase_hook(sent.__setitem__)
    x, logits = own_tokens([20, 20, 20])
    y = moe(x, logits)
    pairs = sum(
        len({e // 2 for e in row} - {dist.get_rank()}) for row in logits.topk(4).indices.tolist()
    )
    assert sent["dispatch"] == pairs * (4 * H + 4 * 8)
    rows, weights = build(WEIGHTS, RenormalizeMoeRoutingMethod(4)).forward_unfinalized(x, logits)
    terms = rows * weights[..., None]
    # e4m3 keeps 3 bits after the point; the rest is for values that become subnormal.
    bound = terms.abs().sum(dim=1) * (2**-4 if low_precision else 0) + 2e-5
    assert ((y - terms.sum(dim=1)).abs() <= bound).all()
    return pairs, sent["combine"]


@pytest.mark.parametrize("low_precision", [False, True])
@pytest.mark.parametrize("method", ["ALLTOALL", "SHARED_MEMORY"])
def test_a_token_goes_once_to_each_rank(ranks, method, low_precision):
    pairs, returned = map(sum, zip(*ranks(3).run(traffic, method, low_precision), strict=True))
    assert returned == pairs * (H + 4 if low_precision else 4 * H)


def order_of_events():
    events = []

    class Logged(AllGatherReduceScatter):
        def dispatch(self, batch, counts, fixed_shape):
            events.append(f"send {batch.x.dtype} {counts}")
            return super().dispatch(batch, counts, fixed_shape)

    def quantize_input(self, x):
        scale = x.abs().amax(dim=1, keepdim=True) / 32767
        return (x / scale).round().to(torch.int16), scale

    def run_moe(self, ctx):
        events.append(f"run {len(ctx.x)}")
        return Plain.run_moe(self, dataclasses.replace(ctx, x=ctx.x * ctx.x_sf))

    unit = unit_class("Quantizing", quantize_input=quantize_input, run_moe=run_moe)
    config, weights = {"mapping": mapping(), "moe_max_num_tokens": 4}, random_weights()
    moe = build(weights, unit="Quantizing", config=config, communication_method="logged")
    UNIT_REGISTRY.remove(unit)
    x, logits = own_tokens([5, 1])
    torch.testing.assert_close(
        moe(x, logits).double(), routed_loop(weights, x, logits), rtol=0, atol=1e-3
    )
    assert build(config={"mapping": mapping()}).comm.name == "SHARED_MEMORY"
    return events


def test_an_outside_strategy_gets_quantized_rows_one_chunk_ahead(ranks):
    sends = [f"send torch.int16 {counts}" for counts in ([2, 1], [2, 0], [1, 0])]
    assert ranks(2).run(order_of_events) == [[*sends[:2], "run 3", sends[2], "run 2", "run 1"]] * 2


def fused(dp):
    from examples.fused_communication.ring_moe import RingMoE

    weights, launches = random_weights(7), []

    class Counted(RingMoE):
        def run_moe(self, ctx):
            launches.append(len(ctx.x))
            return super().run_moe(ctx)

    config = {"mapping": mapping(dp=dp), "moe_max_num_tokens": 12}
    moe = build(weights, unit="Counted", config=config, reduce_results=True)
    x, logits = own_tokens([1, 9, 0], 7) if dp else (randn(2, H), randn(2, 7))
    assert_close(moe(x, logits), routed_loop(weights, x, logits))
    assert moe.comm is None
    with pytest.raises(ValueError, match="does its own exchange"):
        build(
            weights,
            unit="Counted",
            config=config,
            reduce_results=True,
            communication_method="ALLTOALL",
        )
    UNIT_REGISTRY.remove(Counted)
    return launches


def test_a_fused_unit_is_launched_for_every_chunk_on_every_rank(ranks):
    assert ranks(3).run(fused, True) == [[1, 0, 0], [4, 4, 1], [0, 0, 0]]
    assert ranks(3).run(fused, False) == [[1], [1], [0]]


def pipeline_stages(own_group):
    rank = dist.get_rank()
    groups = [dist.new_group(members) for members in ([0, 1], [2, 3])] if own_group else [None] * 2
    layout = Mapping(
        4,
        rank,
        tp_size=2,
        pp_size=2,
        moe_ep_size=2,
        enable_attention_dp=True,
        group=groups[rank // 2],
    )
    weights = random_weights(seed=layout.pp_rank)
    x, logits = own_tokens([3, 1, 0, 6])
    for layer_idx in range(1 + layout.pp_rank):  # stages need not keep step
        moe = build(
            weights, config={"mapping": layout, "moe_max_num_tokens": 4}, layer_idx=layer_idx
        )
        y = moe(x, logits, all_rank_num_tokens=[[3, 1], [0, 6]][layout.pp_rank])
        assert_close(y, routed_loop(weights, x, logits))


@pytest.mark.parametrize("own_group", [False, True])
def test_pipeline_stages_keep_to_themselves(ranks, own_group):
    ranks(4).run(pipeline_stages, own_group)


def saved_shards():
    config = {"mapping": mapping(2)}
    state = build(WEIGHTS, config=config).state_dict()
    moe = build(random_weights(bias=True, seed=1), config=config)
    moe.load_state_dict(state)
    x, logits = own_tokens([2] * 4)
    assert_close(moe(x, logits), routed_loop(WEIGHTS, x, logits))
    with pytest.raises(ValueError, match="but this rank holds"):
        moe.load_weights(state | {"width_span": torch.tensor([1, 6])})
    moe.half().float()
    return sorted({int(key[0]) for key in state if key[0].isdigit()}), state["width_span"].tolist()


def test_a_state_dict_holds_this_ranks_shard(ranks):
    first, second = [0, 1, 2], [3, 4, 5]
    assert ranks(4).run(saved_shards) == [
        (first, [0, 5]),
        (second, [0, 5]),
        (first, [5, 10]),
        (second, [5, 10]),
    ]
