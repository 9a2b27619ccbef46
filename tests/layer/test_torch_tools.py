"""One test for each row of docs/pytorch.md that needs one process."""

import copy
import io
import multiprocessing
import os
import pickle
import subprocess
import sys
from pathlib import Path

import accelerate
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from moe_contracts import MoEBorrowedWeights
from moe_core import SwigluActivation
from moe_core.eplb import MoeLoadBalancer
from moe_core.layer import run_borrowed
from moe_core.routing import MiniMaxM2MoeRoutingMethod, RenormalizeMoeRoutingMethod
from tests.support.layers import (
    UNITS,
    E,
    H,
    K,
    assert_close,
    build,
    loop,
    randn,
    random_weights,
    routed_loop,
)

STORED = Path(__file__).parents[1] / "stored"
WEIGHTS, OTHER = random_weights(), random_weights(seed=1)
X, LOGITS = randn(5, H, seed=1), randn(5, E, seed=2)
X2, LOGITS2 = randn(5, H, seed=3), randn(5, E, seed=4)
EXPECTED, EXPECTED2 = routed_loop(WEIGHTS, X, LOGITS), routed_loop(WEIGHTS, X2, LOGITS2)
each_unit = pytest.mark.parametrize("unit", UNITS)


class Wrapper(torch.Tensor):
    """It has no memory of its own, like most subclasses that take over dispatch."""

    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        result = func(*tree_map_only(cls, lambda t: t.inner, args), **kwargs or {})
        return tree_map_only(torch.Tensor, cls, result)


class Tagged(torch.Tensor):
    pass


DISGUISES = {
    "wrapper": Wrapper,
    "tagged": lambda t: t.as_subclass(Tagged),
    "parameter": lambda t: nn.Parameter(t, requires_grad=False),
    "negated view": lambda t: torch._neg_view(-t),
}
each_disguise = pytest.mark.parametrize("disguise", DISGUISES.values(), ids=DISGUISES)


class Borrowing(nn.Module):
    def __init__(self, weights=WEIGHTS):
        super().__init__()
        for name in ("w1", "w3", "w2"):
            stack = torch.stack([weights[f"{e}.{name}.weight"] for e in range(E)])
            self.register_buffer(name, stack)

    def forward(self, x, logits):
        scores, ids = logits.topk(K)
        weights = MoEBorrowedWeights(w1=self.w1, w3=self.w3, w2=self.w2)
        return run_borrowed(weights, x, ids, scores.softmax(dim=1), SwigluActivation())


def in_a_new_process(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)


@each_unit
@each_disguise
def test_tensor_subclasses_and_lazy_views(unit, disguise):
    moe = build({key: disguise(t) for key, t in WEIGHTS.items()}, unit=unit)
    assert_close(moe(disguise(X), disguise(LOGITS)), EXPECTED)
    ids, weights = moe.routing_method.apply(LOGITS)
    assert_close(moe.forward_routed(X, disguise(ids), disguise(weights)), EXPECTED)
    with moe.register_routing_hook(lambda _, ids, weights: (disguise(ids), disguise(weights))):
        assert_close(moe(X, LOGITS), EXPECTED)


@each_disguise
def test_tensor_subclasses_and_lazy_views_as_a_bias_or_borrowed_weights(disguise):
    bias = torch.tensor([9.0, 0, 0, 0, 0, 9])
    moe = build(WEIGHTS, MiniMaxM2MoeRoutingMethod(K, E, lambda: disguise(bias)))
    ids, scores = torch.tensor([[0, 5]] * 5), LOGITS[:, [0, 5]].sigmoid()
    assert_close(moe(X, LOGITS), loop(WEIGHTS, X, ids, scores / scores.sum(dim=1, keepdim=True)))
    borrowing = Borrowing()
    borrowing.w2 = disguise(borrowing.w2)
    assert_close(borrowing(disguise(X), LOGITS), EXPECTED)


def test_a_zero_tensor_has_no_memory_to_read():
    weights = random_weights(bias=True)
    y = build(weights)(torch._efficientzerotensor(X.shape), LOGITS)
    assert_close(y, routed_loop(weights, torch.zeros_like(X), LOGITS))


def test_a_subclass_that_is_not_one_tensor_is_refused():
    with pytest.raises(TypeError, match="TwoTensor"):
        build()(TwoTensor(X, X2), LOGITS)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "x", [X.to_sparse, X.to_sparse_csr, X.to_mkldnn, lambda: torch.nested.nested_tensor([X, X])]
)
def test_sparse_and_nested_tensors(x):
    with pytest.raises(ValueError, match="x must be dense"):
        build()(x(), LOGITS)


def test_meta_tensors():
    moe = build().to("meta")
    y = moe(X.to("meta"), LOGITS.to("meta"), output_dtype=torch.half)
    assert (y.shape, y.dtype, y.is_meta) == (X.shape, torch.half, True)
    assert Borrowing().to("meta")(X.to("meta"), LOGITS.to("meta")).shape == X.shape
    for layer, x in ((moe, X), (build(), X.to("meta")), (Borrowing().to("meta"), X)):
        with pytest.raises((ValueError, RuntimeError), match="meta"):
            layer(x, LOGITS)


@each_unit
def test_fake_tensors(unit):
    moe = build(unit=unit)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        y = moe(mode.from_tensor(X), mode.from_tensor(LOGITS))
        assert (y.shape, y.fake_mode) == (X.shape, mode)
        with pytest.raises(RuntimeError, match="cannot keep its weights in a FakeTensor"):
            build(WEIGHTS, unit=unit)
    with pytest.raises(TypeError, match="FakeTensor has no plain values"):
        moe(mode.from_tensor(X), LOGITS)


TRACERS = {
    "jit.trace": lambda module: torch.jit.trace(module, (X, LOGITS)),
    "make_fx": lambda module: make_fx(module)(X, LOGITS),
    "make_fx before dispatch": lambda module: make_fx(module, pre_dispatch=True)(X, LOGITS),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
@pytest.mark.parametrize("unit", [*UNITS, "borrowed"])
def test_jit_trace_and_make_fx(trace, unit):
    module = Borrowing() if unit == "borrowed" else build(WEIGHTS, unit=unit)
    assert_close(trace(module)(X2, LOGITS2), EXPECTED2)


@pytest.mark.filterwarnings("ignore")
def test_a_saved_trace_never_runs_another_layer(tmp_path):
    torch.jit.save(torch.jit.trace(moe := build(WEIGHTS), (X, LOGITS)), tmp_path / "a.pt")
    assert_close(torch.jit.load(tmp_path / "a.pt")(X2, LOGITS2), moe(X2, LOGITS2))
    child = in_a_new_process(
        "import torch; from tests.support.layers import *; layers = [build() for _ in range(9)]; "
        f"torch.jit.load({str(tmp_path / 'a.pt')!r})(randn(5, H), randn(5, E))"
    )
    assert "is in another process" in child.stderr


@pytest.mark.filterwarnings("ignore")
def test_jit_script_and_symbolic_trace():
    with pytest.raises(Exception, match=r"BaseMoeRoutingMethod|keyword-only"):
        torch.jit.script(build())
    with pytest.raises(TypeError, match="x must be a tensor, got Proxy"):
        torch.fx.symbolic_trace(Model(build()))


class Model(nn.Module):
    def __init__(self, moe):
        super().__init__()
        self.router, self.moe = nn.Linear(H, E, bias=False), moe

    def forward(self, x):
        return self.moe(x, self.router(x))

    def expected(self, x, weights=WEIGHTS):
        return routed_loop(weights, x, x @ self.router.weight.detach().T)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    with pytest.raises(Exception, match=r"torch\.export cannot save a ConfigurableMoE"):
        torch.export.export(build(), (X, LOGITS), strict=strict)


def test_an_export_of_borrowed_weights_runs_its_own_in_a_new_process(tmp_path):
    torch.export.save(torch.export.export(Borrowing(), (X, LOGITS)), tmp_path / "a.pt2")
    child = in_a_new_process(
        "import torch; from tests.support.layers import *; other = build(random_weights(seed=1)); "
        f"program = torch.export.load({str(tmp_path / 'a.pt2')!r}).module(); "
        "x, z = randn(5, H, seed=3), randn(5, E, seed=4); "
        "assert_close(program(x, z), routed_loop(random_weights(), x, z))"
    )
    assert child.returncode == 0, child.stderr


@each_unit
@pytest.mark.parametrize("compiled", [False, True])
def test_functional_call(unit, compiled):
    model, other = Model(build(WEIGHTS, unit=unit)), Model(build(OTHER, unit=unit))
    call = torch.func.functional_call
    if compiled:
        torch._dynamo.reset()
        call = torch.compile(call, backend="aot_eager")
    own_buffers = {name: buffer.detach() for name, buffer in model.named_buffers()}
    assert_close(call(model, (dict(other.named_parameters()), own_buffers), X), other.expected(X))
    with pytest.raises(RuntimeError, match=r"functional_call.*load_weights"):
        call(model, dict(other.named_buffers()), X)
    assert_close(model(X), model.expected(X))
    assert_close(
        call(Borrowing(), dict(Borrowing(OTHER).named_buffers()), (X, LOGITS)),
        routed_loop(OTHER, X, LOGITS),
    )


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.vmap(f)(X[None]),
        lambda f: torch.func.grad(lambda x: f(x).sum())(X),
        lambda f: torch.func.jvp(f, (X,), (X2,)),
        lambda f: torch.func.functionalize(f)(X),
    ],
)
def test_function_transforms(transform):
    moe = build()
    with pytest.raises(RuntimeError, match="transforms cannot follow CpuFusedMoE"):
        transform(lambda x: moe(x, LOGITS))


def test_forward_mode_derivatives():
    with forward_ad.dual_level():
        assert_close(build()(X, LOGITS), EXPECTED)
        with pytest.raises(RuntimeError, match="no forward-mode derivative"):
            build()(forward_ad.make_dual(X, X2), LOGITS)
        slope = forward_ad.unpack_dual(build(unit="VANILLA")(forward_ad.make_dual(X, X2), LOGITS))[
            1
        ]
    moved = routed_loop(WEIGHTS, X.double() + 1e-7 * X2.double(), LOGITS)
    assert_close(slope, (moved - EXPECTED) / 1e-7)


class Tempered(RenormalizeMoeRoutingMethod):
    def __init__(self, source):
        super().__init__(K)
        self.hold("temperature", source)

    def select(self, logits, input_ids):
        return super().select(logits * self.held("temperature", logits.device), input_ids)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("give", [lambda p: p, lambda p: lambda: p], ids=["tensor", "callable"])
def test_a_held_parameter_gets_its_gradient(give, compiled):
    temperature = nn.Parameter(torch.ones(()))
    moe = build(WEIGHTS, Tempered(give(temperature)))
    torch._dynamo.reset()
    y = (torch.compile(moe, backend="aot_eager", fullgraph=True) if compiled else moe)(X, LOGITS)
    y.sum().backward()
    change = routed_loop(WEIGHTS, X, LOGITS.double() * (1 + 1e-7)) - EXPECTED
    assert temperature.grad.item() == pytest.approx(change.sum().item() / 1e-7, rel=1e-4)


def test_a_parameter_in_a_routing_hook_gets_its_gradient():
    moe, scale = build(), nn.Parameter(torch.ones(()))
    moe.register_routing_hook(lambda _, ids, weights: (ids, weights * scale))
    moe(X, LOGITS).add_(1).sum().backward()
    assert_close(scale.grad, EXPECTED.sum())


def test_activation_checkpointing():
    moe, head = build(), nn.Linear(H, 1, bias=False)
    checkpoint(lambda x: head(moe(x, LOGITS)), X, use_reentrant=False).sum().backward()
    assert_close(head.weight.grad[0], EXPECTED.sum(dim=0))


@each_unit
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast(unit, dtype, compiled):
    expected = build(WEIGHTS, unit=unit, dtype=dtype)(X.bfloat16().to(dtype), LOGITS)
    torch._dynamo.reset()
    with torch.autocast("cpu", torch.bfloat16):
        moe = copy.deepcopy(build(WEIGHTS, unit=unit).to(dtype))
        modules = moe, Borrowing().to(dtype)
        for module in modules:
            run = torch.compile(module, backend="aot_eager", fullgraph=True) if compiled else module
            y = run(X.bfloat16(), LOGITS)
            assert y.dtype == torch.bfloat16
            torch.testing.assert_close(y, expected.bfloat16())


def in_a_fork(run, before=lambda: None):
    """`run()` in a child, after the parent has gone on to do `before()`."""
    ours, theirs = multiprocessing.Pipe()

    def child():
        theirs.recv()
        theirs.send_bytes(pickle.dumps(run()))

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    try:
        before()
        ours.send(None)
        assert ours.poll(60), "the child hangs"
        return pickle.loads(ours.recv_bytes())
    finally:
        process.kill()


@each_unit
def test_share_memory(unit):
    moe = build(OTHER, unit=unit).share_memory()
    assert_close(in_a_fork(lambda: moe(X, LOGITS), lambda: moe.load_weights(WEIGHTS)), EXPECTED)
    with pytest.raises(RuntimeError, match="moe_load_balancer cannot share memory"):
        build(config={"moe_load_balancer": {"num_slots": E}}).share_memory()


def test_share_memory_takes_in_the_selection_bias():
    def layer(weights, bias):
        return build(weights, MiniMaxM2MoeRoutingMethod(K, e_score_correction_bias=bias))

    given = torch.zeros(E)
    moe, source = layer(OTHER, given).share_memory(), layer(WEIGHTS, 3 * randn(E))
    y = in_a_fork(
        lambda: moe(X, LOGITS), lambda: moe.share_memory().load_state_dict(source.state_dict())
    )
    assert torch.equal(y, source(X, LOGITS))
    assert not given.any()


def test_moving_the_memory_under_a_unit():
    weights, x = random_weights(E, 512, 512), randn(5, 512)
    moe = build(weights)
    for buffer in moe.buffers():
        buffer.share_memory_()
    assert_close(moe(x, LOGITS), routed_loop(weights, x, LOGITS))
    for tensor in moe.backend.weights.values():
        tensor.share_memory_()
    with pytest.raises(RuntimeError, match=r"moved to other memory.*share_memory"):
        moe(x, LOGITS)
    assert_close(moe.share_memory()(x, LOGITS), routed_loop(weights, x, LOGITS))


def test_fork():
    weights, x, logits = random_weights(E, 256, 256), randn(64, 256), randn(64, E)
    moe, threads = build(weights), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = moe(x, logits)  # which starts the threads that a child will not have
        assert torch.equal(in_a_fork(lambda: moe(x, logits)), expected)
        assert torch.equal(moe(x, logits), expected)
    finally:
        torch.set_num_threads(threads)
    assert_close(expected, routed_loop(weights, x, logits))


def test_pickling_and_copying(tmp_path):
    tuning = tmp_path / "tuning.json"
    tuning.write_bytes((STORED / "tuning_v1.json").read_bytes())
    config = {"tuning_file": tuning, "moe_load_balancer": {"num_slots": E}}
    moe = build(WEIGHTS, config=config)
    os.remove(tuning)
    torch.save(moe, file := io.BytesIO())
    twins = copy.copy(moe), copy.deepcopy(moe), pickle.loads(pickle.dumps(moe))
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    with MoeLoadBalancer(moe.half().float()) as balancer:
        balancer.apply_placement({0: moe.placement[::-1]})
    for twin in (*twins, saved):
        assert_close(twin(X, LOGITS), EXPECTED)


@pytest.mark.parametrize("buffers", [False, True])
def test_accelerates_hooks(buffers, tmp_path):
    model = Model(build(WEIGHTS))
    expected = model.expected(X)
    accelerate.disk_offload(model, tmp_path, "cpu", offload_buffers=buffers)
    assert model.router.weight.is_meta
    assert_close(model(X), expected)


def test_borrowed_weights_whose_memory_is_freed():
    borrowing = Borrowing()
    borrowing.w2.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="no memory"):
        borrowing(X, LOGITS)
