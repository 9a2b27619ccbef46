"""One test for each row of docs/pytorch.md that needs several ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.support.layers import (
    UNITS,
    E,
    H,
    assert_close,
    build,
    randn,
    random_weights,
    routed_loop,
)
from tests.support.ranks import mapping

WEIGHTS = random_weights()
LAYOUTS = {
    "whole": dict,
    "expert parallel": lambda: {"mapping": mapping()},
    "tensor parallel": lambda: {"mapping": mapping(1)},
    "shared tokens": lambda: {"mapping": mapping(dp=False)},
}
OWN_TOKENS = ["whole", "expert parallel", "tensor parallel"]


def linear(outputs, seed):
    module = nn.Linear(H, outputs, bias=False)
    module.weight.data = randn(outputs, H, seed=seed) / 5
    return module


class Model(nn.Module):
    """Only its head learns, since the layer has no backward pass."""

    def __init__(self, layout, unit="AUTO"):
        super().__init__()
        self.up, self.down, self.router = linear(H, 1), linear(H, 2), linear(E, 3)
        self.moe = build(WEIGHTS, unit=unit, config=LAYOUTS[layout](), reduce_results=True)
        self.requires_grad_(False)
        self.head = linear(1, 4)

    def forward(self, x):
        x = self.down(self.up(x))
        return self.head(self.moe(x, self.router(x)))


def experts_output(x):
    x = linear(H, 2)(linear(H, 1)(x)).detach()
    return routed_loop(WEIGHTS, x, linear(E, 3)(x).detach())


def check_training_step(wrapped, head):
    batches = [randn(4, H, seed=rank) for rank in range(2)]
    for _ in range(2):
        head.zero_grad()
        y = wrapped(batches[dist.get_rank()])
        y.sum().backward()
        assert_close(y, experts_output(batches[dist.get_rank()]) @ linear(1, 4).weight.T.double())
    gradient = head.weight.grad
    gradient = gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
    assert_close(gradient[0], experts_output(torch.cat(batches)).sum(dim=0) / 2)


def data_parallel(layout, unit):
    model = Model(layout, unit)
    check_training_step(DistributedDataParallel(model), model.head)


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("layout", OWN_TOKENS)
def test_distributed_data_parallel(ranks, layout, unit):
    ranks(2).run(data_parallel, layout, unit)


def fully_sharded(layout):
    model, mesh = Model(layout), init_device_mesh("cpu", (2,))
    fully_shard(model.moe, mesh=mesh)
    check_training_step(fully_shard(model, mesh=mesh), model.head)


@pytest.mark.parametrize("layout", OWN_TOKENS)
def test_fsdp2(ranks, layout):
    ranks(2).run(fully_sharded, layout)


def tensor_parallel(layout, compiled):
    model, x = Model(layout), randn(4, H)
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    torch._dynamo.reset()
    with torch.no_grad():
        pending = model.down(model.up(x))
        assert type(pending).__name__ == "AsyncCollectiveTensor"
        logits = linear(E, 3)(linear(H, 2)(linear(H, 1)(x)))
        assert_close(model.moe(pending, logits), experts_output(x))
        y = (torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model)(x)
    assert_close(y, experts_output(x) @ linear(1, 4).weight.T.double())


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("layout", ["whole", "shared tokens"])
def test_tensor_parallelism(ranks, layout, compiled):
    ranks(2).run(tensor_parallel, layout, compiled)


def dtensors(layout):
    mesh, x, logits = init_device_mesh("cpu", (2,)), randn(5, H), randn(5, E)
    moe, expected = Model(layout).moe, routed_loop(WEIGHTS, x, logits)
    spread = [distribute_tensor(x, mesh, [p]) for p in (Replicate(), Shard(0), Shard(1))]
    for given in (*spread, DTensor.from_local(x / 2, mesh, [Partial()])):
        for scores in (logits, distribute_tensor(logits, mesh, [Shard(0)])):
            assert_close(moe(given, scores).full_tensor(), expected)
    rows, weights = moe.forward_unfinalized(spread[1], logits)
    assert_close((rows * weights[..., None]).sum(dim=1).full_tensor(), expected)
    with pytest.raises((TypeError, ValueError), match="DTensor"):
        moe(x, distribute_tensor(logits, mesh, [Shard(0)]))
    with pytest.raises(ValueError, match=r"DTensor.*reduce_results=True"):
        build(config=LAYOUTS["shared tokens"](), reduce_results=False)(spread[0], logits)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dtensors(ranks, layout):
    ranks(2).run(dtensors, layout)


def distributed_checkpoint(layout, folder):
    dcp.save(Model(layout).moe.state_dict(), checkpoint_id=folder)
    moe = build(random_weights(seed=1), config=LAYOUTS[layout]())
    dcp.load(state := moe.state_dict(), checkpoint_id=folder)
    if layout == "tensor parallel":
        with pytest.raises(RuntimeError, match="shard"):
            moe.load_state_dict(state)
        return
    moe.load_state_dict(state)
    assert_close(moe(randn(3, H), randn(3, E)), routed_loop(WEIGHTS, randn(3, H), randn(3, E)))


@pytest.mark.parametrize("layout", OWN_TOKENS)
def test_distributed_checkpoints(ranks, layout, tmp_path):
    ranks(2).run(distributed_checkpoint, layout, tmp_path)
