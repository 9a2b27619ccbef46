"""A linear layer with a packed weight, beside an ordinary one that holds the same values."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from accelerate.utils import set_module_tensor_to_device
from torch import nn
from torch.nn.utils import prune
from torch.utils.flop_counter import FlopCounterMode

from moe_backends.cpu import dense
from moe_contracts import Int4Format
from moe_core.dense.linear import KernelLinear
from moe_core.dense.packed_weight import PackedWeight, packed_weight

FORMAT = Int4Format(group_size=32)
X = torch.randn(2, 3, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def twins():
    return build_twins()


def build_twins():
    torch.manual_seed(0)
    packed, plain = KernelLinear(64, 48), nn.Linear(64, 48)
    tensors = FORMAT.quantize(plain.weight.detach(), "w1")
    matrix = dense.pack(tensors, (48, 64), FORMAT, None)
    packed.weight = nn.Parameter(packed_weight(matrix, torch.float32))
    plain.load_state_dict({"weight": FORMAT.dequantize(tensors), "bias": packed.bias})
    return packed, plain


def is_packed(linear):
    weight = linear.weight
    return isinstance(weight, PackedWeight) and not isinstance(weight.source.matrix, torch.Tensor)


def gradients(linear):
    x = X.clone().requires_grad_()
    return torch.autograd.grad(linear(x).square().sum(), (x, linear.weight, linear.bias))


def under(context):
    def run(linear):
        with context(), torch.no_grad():
            return linear(X)

    return run


def compiled(linear):
    torch._dynamo.reset()
    return torch.compile(linear, fullgraph=True, backend="aot_eager")


USES = {
    "inference": under(torch.inference_mode),
    "a default device": under(lambda: torch.device("cpu")),
    "a dispatch mode": under(lambda: FlopCounterMode(display=False)),
    "strided rows": lambda linear: linear(X.transpose(0, 1)),
    "no rows": lambda linear: linear(X[:0]),
    "gradients": gradients,
    "vmap": lambda linear: torch.vmap(linear)(X),
    "jvp": lambda linear: torch.func.jvp(linear, (X,), (X,)),
    "compiled": lambda linear: under(torch.no_grad)(compiled(linear)),
    "compiled, frozen": lambda linear: compiled(linear.requires_grad_(False))(X),
    "compiled with gradients": lambda linear: gradients(compiled(linear)),
    "arithmetic": lambda linear: (linear.weight.norm(dim=1), 2 * linear.weight.data),
    "embedding": lambda linear: nn.functional.embedding(torch.tensor([[47, 3]]), linear.weight),
    "as lists": lambda linear: linear.weight.tolist(),
    "a cast copy": torch.inference_mode()(lambda linear: linear.weight.half().contiguous()),
    "a move that changes nothing": lambda linear: linear.to("cpu").float()(X),
    "its own state": lambda linear: linear.load_state_dict(linear.state_dict()) and linear(X),
    "a copy": lambda linear: copy.deepcopy(linear)(X),
    "a pickle": lambda linear: pickle.loads(pickle.dumps(linear))(X),
}


@pytest.mark.parametrize("use", USES)
def test_reading_leaves_it_packed(twins, use):
    packed, plain = twins
    torch.testing.assert_close(USES[use](packed), USES[use](plain), rtol=1e-5, atol=1e-5)
    assert is_packed(packed)


def train(linear):
    optimizer = torch.optim.AdamW(linear.parameters(), lr=0.1)
    for _ in range(2):
        linear(X).square().sum().backward()
        optimizer.step()


def add_to_data(linear):
    linear.weight.data += 1


def cast_with_a_graph_and_gradients(linear):
    (y := linear(X)).sum().backward(retain_graph=True)
    linear.weight.note = "kept"
    linear.half().float()
    linear.weight.data -= linear.weight.grad
    assert y.grad_fn and linear.weight.note == "kept"


EDITS = {
    "training": train,
    "through data": add_to_data,
    "through a view": lambda linear: linear.weight.data.T[3].zero_(),
    "through numpy": lambda linear: linear.weight.detach().numpy().fill(1),
    "as an output": lambda linear: torch.ones(48, 64, out=linear.weight.data),
    "new data": lambda linear: setattr(linear.weight, "data", torch.ones(48, 64)),
    "another state": lambda linear: linear.load_state_dict({"weight": torch.ones(48, 64)}, False),
    "initialising": lambda linear: nn.init.constant_(linear.weight, 2),
    "pruning": lambda linear: prune.custom_from_mask(linear, "weight", torch.eye(48, 64)),
    "through a state dict": lambda linear: linear.state_dict()["weight"].zero_(),
    "by accelerate": lambda linear: set_module_tensor_to_device(
        linear, "weight", "cpu", torch.ones(48, 64)
    ),
    "in shared memory": lambda linear: linear.share_memory().weight.data.add_(1),
    "a cast after a backward pass": cast_with_a_graph_and_gradients,
    "a cast": lambda linear: linear.half().float(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_no_edit_is_lost(twins, edit):
    (packed, plain), copied = twins, copy.deepcopy(twins[0])
    before = plain(X)
    EDITS[edit](packed), EDITS[edit](plain)
    assert not torch.equal(plain(X), before)
    torch.testing.assert_close(packed(X), plain(X), rtol=1e-4, atol=1e-4)
    with torch.no_grad():
        torch.testing.assert_close(packed(X), plain(X), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(copied(X), before)


def _summed_over_ranks():
    twins = build_twins()
    for linear in twins:
        dist.all_reduce(linear.weight.data)
    return [linear(X).detach() for linear in twins]


def test_a_collective_writes_to_it(ranks):
    for outputs in ranks(2).run(_summed_over_ranks):
        torch.testing.assert_close(*outputs)


def test_the_jit_tracer_is_refused(twins):
    with pytest.raises(RuntimeError, match="cannot hold a packed weight"):
        torch.jit.trace(twins[0], X)


def test_autocast_gives_its_dtype_and_gradients(twins):
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = ((linear(X), *gradients(linear)) for linear in twins)
    for found, expected in zip(ours, theirs, strict=True):
        assert found.dtype == expected.dtype
        assert (found - expected).norm() < 2**-7 * expected.norm()
    assert is_packed(twins[0])


def test_bad_input_gets_torchs_own_error(twins):
    for x in (X.half(), X[..., :5]):
        for context in (torch.no_grad, torch.enable_grad):
            with context(), pytest.raises(RuntimeError, match=r"same dtype|cannot be multiplied"):
                twins[0](x)
    with pytest.raises(IndexError):
        nn.functional.embedding(torch.tensor([48]), twins[0].weight)
    assert is_packed(twins[0])
