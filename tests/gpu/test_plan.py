"""A plan's direct launches against Triton's own, and what plans allocate. Nothing is computed."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from moe_contracts import MoEBorrowedWeights, MoERunContext
from moe_core.testing.case import Case

triton = pytest.importorskip("triton")

from moe_backends.triton_fused import unit  # noqa: E402
from moe_backends.triton_fused.experts import borrowed_experts  # noqa: E402
from moe_backends.triton_fused.forward import run_experts  # noqa: E402
from tests.gpu import reachable  # noqa: E402
from tests.gpu.stub_driver import H100, StubDriver  # noqa: E402

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(
        triton.knobs.runtime.interpret or torch.cuda.is_available(),
        reason="it compiles, and leaves Triton with a stub for a driver",
    ),
]
PROBLEM = Case.parse("experts=4,top_k=2,hidden=64,width=32,dtype=bf16").problem
LAUNCHES = []


class Allocations(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.tensors = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.Tensor.new_empty:
            self.tensors.append(result)
        return result


@pytest.fixture
def h100():
    """A new one has no plans yet."""
    triton.runtime.driver.set_active(StubDriver(lambda *args: LAUNCHES.append(args)))
    return replace(H100)


def call(device, tokens, offset=0, choice="decode", most_scratch=None):
    """With new tensors: the launcher's arguments, those tensors, and the ones that it allocated."""
    w1, w3 = torch.empty(4, 64, 64, dtype=torch.bfloat16).chunk(2, dim=1)
    w2 = torch.empty(4, 64, 32, dtype=torch.bfloat16)
    x = torch.empty(offset + tokens * 64, dtype=torch.bfloat16)[offset:].view(tokens, 64)
    ids, weights = torch.empty(tokens, 2, dtype=torch.int32), torch.empty(tokens, 2)
    ctx = MoERunContext(x=x, x_sf=None, slot_ids=ids, weights=weights, output_dtype=x.dtype)
    experts = borrowed_experts(PROBLEM, MoEBorrowedWeights(w1=w1, w3=w3, w2=w2))
    LAUNCHES.clear()
    with Allocations() as made:
        y = run_experts(experts, ctx, choice, most_scratch, device)
    # The metadata for hooks is a new object each time.
    arguments = [argument for launch in LAUNCHES for argument in (*launch[:6], *launch[7:])]
    return arguments, [x, ids, weights, w1, w2, y], [t for t in made.tensors if t is not y]


@pytest.mark.parametrize(("tokens", "most_scratch"), [(1, None), (9, 2000)])
def test_a_later_call_gives_the_launcher_what_triton_would(h100, tokens, most_scratch):
    first, given, scratches = call(h100, tokens, most_scratch=most_scratch)
    later, given_later, (arena,) = call(h100, tokens, most_scratch=most_scratch)
    addresses = {a.data_ptr(): b.data_ptr() for a, b in zip(given, given_later, strict=True)}
    assert len(first) > 80
    for theirs, ours in zip(first, later, strict=True):
        if isinstance(theirs, torch.Tensor):
            assert ours == addresses.setdefault(theirs.data_ptr(), ours)
        else:
            assert ours == theirs
    spans = sorted((addresses[t.data_ptr()] - arena.data_ptr(), t.nbytes) for t in scratches)
    assert spans[0][0] >= 0 and all(start % 16 == 0 for start, _ in spans)
    for (start, size), (following, _) in itertools.pairwise([*spans, (arena.nbytes, 0)]):
        assert start + size <= following


def test_a_misaligned_tensor_gets_its_own_kernel_and_leaves_the_plan_alone(h100):
    def first_kernel(offset):
        return call(h100, 1, offset)[0][4]

    misaligned, aligned = first_kernel(1), first_kernel(0)
    assert misaligned != aligned
    assert [*map(first_kernel, (0, 1, 0))] == [aligned, misaligned, aligned]


def test_descriptors_follow_each_calls_tensors(h100):
    for _ in range(2):
        arguments, (*_, w2, _), scratches = call(h100, 2, choice="prefill")
        rows, codes = (a.base for a in arguments if type(a).__name__ == "TensorDescriptor")
        assert codes is w2 and any(rows is scratch for scratch in scratches)


@pytest.mark.parametrize("variant", ["bf16", "fp8 x fp8 block", "int4 act-order, pre-scaled"])
def test_a_rank_of_deepseek_v3_at_ep_8_needs_under_one_and_a_half_gigabytes(variant):
    problem = replace(reachable.model(32, 8, 7168, 2048), **reachable.VARIANTS[variant])
    experts, tokens = reachable.stored(problem, 90), 8 * 8192
    launches = reachable.call_launches(90, problem, experts, tokens, "prefill", unit.MOST_SCRATCH)
    tensors = {id(a): a for _, args, _ in launches for a in args if isinstance(a, torch.Tensor)}
    weights = set(map(id, experts.tensors))
    scratch = [t for key, t in tensors.items() if key not in weights and len(t) != tokens]
    assert 1e9 < sum(t.nbytes for t in scratch) < 1.5e9
