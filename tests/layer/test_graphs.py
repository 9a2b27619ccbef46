"""The layer under autograd and torch.compile."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from moe_contracts import MoEBorrowedWeights
from moe_core.layer.ops import host_waiting_layer_op, layer_op
from moe_core.routing import DeepSeekV4MoeRoutingMethod
from tests.support.layers import (
    UNITS,
    E,
    H,
    K,
    assert_close,
    build,
    randn,
    random_weights,
    routed_loop,
)

WEIGHTS = random_weights()
X, LOGITS = randn(33, H, seed=1), randn(33, E, seed=2)
each_unit = pytest.mark.parametrize("unit", UNITS)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


class Block(nn.Module):
    def __init__(self, unit, index):
        super().__init__()
        self.weights = random_weights(seed=index)
        self.moe = build(self.weights, unit=unit, layer_idx=index)

    def forward(self, x, logits):
        return x + self.moe(x, logits) + x.tanh()


@each_unit
def test_one_graph_serves_every_layer_and_token_count(unit):
    counter = CompileCounterWithBackend("aot_eager")
    for index in range(3):
        block = Block(unit, index)
        block.compile(backend=counter, fullgraph=True)
        for tokens in (7, 33):
            x, logits = X[:tokens].clone(), LOGITS[:tokens].clone()
            for tensor in (x, logits):
                torch._dynamo.mark_dynamic(tensor, 0)
            assert_close(block(x, logits), x + routed_loop(block.weights, x, logits) + x.tanh())
    assert counter.frame_count == 1


@pytest.mark.slow
@each_unit
def test_inductor_leaves_inputs_and_earlier_outputs_alone(unit):
    block = Block(unit, 0)
    compiled, x = torch.compile(block, fullgraph=True), X.clone()
    outputs = {tokens: compiled(x[:tokens], LOGITS[:tokens]) for tokens in (1, 7, 0, 33)}
    assert torch.equal(x, X)
    for tokens, y in outputs.items():
        assert_close(y, block(x[:tokens], LOGITS[:tokens]))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_call_with_an_empty_or_unused_result_still_happens(backend):
    moe, calls = build(), []
    moe.register_routing_hook(lambda _, ids, weights: calls.append(len(ids)))

    def idle_step(x, logits):
        moe(x, logits)
        return x[:0] + moe(x[:0], logits[:0])

    with torch._inductor.config.patch(force_disable_caches=True):
        torch.compile(idle_step, backend=backend, fullgraph=True)(X, LOGITS)
    assert calls == [33, 0]


def test_the_placement_can_be_read_in_a_graph():
    moe = build()
    last = torch.compile(lambda x: x[moe.placement[-1]], backend="eager", fullgraph=True)
    assert torch.equal(last(X), X[E - 1])


def test_a_rebuilt_layer_has_a_new_handle():
    moe = build()
    before = moe._parts.handle
    assert moe.half().float()._parts.handle.shape != before.shape
    with pytest.raises(RuntimeError, match="no longer exists"):
        layer_op(before, [X, LOGITS], "x router_logits", "", None, False, torch.float32, 0, False)


def test_every_argument_survives_compilation():
    table = torch.tensor([[0, 1], [5, 3]])
    moe = build(WEIGHTS, DeepSeekV4MoeRoutingMethod(K, 1, 1, 2.0, None, table))
    tokens = torch.arange(33) % 2

    def calls(x):
        options = {"input_ids": tokens, "all_rank_num_tokens": [33], "output_dtype": torch.half}
        routed = moe.forward_routed(x, table[tokens], LOGITS[:, :2])
        return moe(x, LOGITS, **options), *moe.forward_unfinalized(x, LOGITS, **options), routed

    x = X.view(3, 11, H)
    compiled = torch.compile(calls, backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(compiled, calls(x), rtol=0, atol=0)


@pytest.mark.parametrize(("op", "columns"), [(layer_op, 0), (host_waiting_layer_op, K)])
def test_opcheck(op, columns):
    moe = build()
    arguments = (
        moe._parts.handle,
        [X.clone().requires_grad_(columns > 0), LOGITS],
        "x router_logits",
        "",
        None,
        False,
        torch.float16,
        columns,
        columns > 0,
    )
    assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_opcheck_of_borrowed_weights():
    w = borrowed()
    arguments = (X, LOGITS.topk(K).indices, LOGITS[:, :K], w.w1, w.w3, w.w2, None, None, None)
    results = torch.library.opcheck(
        torch.ops.moe_core.borrowed, (*arguments, "swiglu", 1.0, 0.0, 2.0)
    )
    assert set(results.values()) == {"SUCCESS"}


def test_the_references_gradients_match_finite_differences():
    x, logits = X[:3].clone().requires_grad_(), LOGITS[:3].clone().requires_grad_()
    build(unit="VanillaMoE")(x, logits).sum().backward()
    dx, dz = 1e-6 * randn(3, H).double(), 1e-6 * randn(3, E).double()
    change = routed_loop(WEIGHTS, X[:3] + dx, LOGITS[:3] + dz) - routed_loop(
        WEIGHTS, X[:3], LOGITS[:3]
    )
    predicted = (x.grad * dx).sum() + (logits.grad * dz).sum()
    assert predicted.item() == pytest.approx(change.sum().item(), rel=1e-3)


def borrowed():
    stacks = {
        n: torch.stack([WEIGHTS[f"{e}.{n}.weight"] for e in range(E)]) for n in ("w1", "w3", "w2")
    }
    return MoEBorrowedWeights(**stacks)
