"""Adapters and the backward pass with the layer on a GPU."""

import pytest
import torch

from tests.support.layers import E, H, K, assert_close, randn
from tests.training import oracle
from tests.training import test_adapters as adapters

pytestmark = pytest.mark.stand_in
GPU = "cuda:1"


def swiglu_gradients(hidden, inputs, dhidden):
    gate, up = (tensor.detach() for tensor in inputs)
    share = gate.sigmoid()
    return dhidden * up * share * (1 + gate * (1 - share)), dhidden * gate * share


@pytest.mark.parametrize("memory", [None, "8KiB"])
@pytest.mark.parametrize("unit", ["TritonFusedMoE", "VanillaMoE"])
def test_each_token_has_its_own_adapter_and_gradient(unit, memory, monkeypatch):
    config = {"probe_backends": False, "expert_memory": memory}
    moe, dy = adapters.loaded(config, unit=unit, device=GPU), randn(12, H)
    scores, ids = randn(12, E).topk(K)
    own = [adapters.MERGED[index] for index in adapters.IDS.tolist()]
    expected = oracle.results(
        lambda x, w: oracle.routed(own, x, ids, w), adapters.X, scores, dtype=torch.float64, dy=dy
    )
    x, scores = (tensor.to(GPU).requires_grad_() for tensor in (adapters.X, scores))
    y = moe.forward_routed(x, ids.to(GPU), scores, adapter_ids=adapters.IDS.to(GPU))
    assert_close(y.detach().cpu(), expected[0])
    # Autograd's engine wants a real GPU, so the layer's node is called by hand.
    monkeypatch.setattr(torch.autograd, "grad", swiglu_gradients)
    with torch.no_grad():
        found = [gradient.cpu() for gradient in y.grad_fn.apply(dy.to(GPU)) if gradient is not None]
    oracle.assert_same(found, expected[1:])
