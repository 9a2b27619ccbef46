"""Gradients and adapters with the layer on a GPU."""

import pytest
import torch

from tests.support.layers import build
from tests.training import test_adapters
from tests.training.oracle import assert_gradients
from tests.training.test_gradients import EXPECTED, LOGITS, WEIGHTS, X
from tests.training.test_trainable import create

pytestmark = pytest.mark.stand_in
GPU, UNPROBED = "cuda:1", {"probe_backends": False}


def from_the_host(moe, **options):
    options = {name: tensor.to(GPU) for name, tensor in options.items()}
    return lambda x, logits: moe(x.to(GPU), logits.to(GPU), **options).cpu()


@pytest.mark.parametrize("unit", ["TritonFusedMoE", "DenseGEMMFusedMoE"])
def test_gradients(unit):
    moe = build(WEIGHTS, unit=unit, config=UNPROBED, device=GPU)
    assert_gradients(from_the_host(moe), EXPECTED, X, LOGITS)


@pytest.mark.parametrize("memory", [None, "8KiB"])
def test_adapters(memory):
    moe = test_adapters.loaded(UNPROBED | {"expert_memory": memory}, device=GPU)
    run = from_the_host(moe, adapter_ids=test_adapters.IDS)
    assert_gradients(run, test_adapters.expected, test_adapters.X, test_adapters.LOGITS)


def test_trainable_experts():
    gradients = []
    for device in ("cpu", GPU):
        (moe := create(bias=True, device=device)).load_weights(WEIGHTS)
        moe(X.to(device), LOGITS.to(device)).square().sum().backward()
        gradients.append([parameter.grad.cpu() for parameter in moe.parameters()])
    torch.testing.assert_close(*gradients)
