"""The products of backward passes and adapters, where the kit's small cases do not reach."""

import pytest
import torch

from moe_contracts import projection_tensors
from moe_core.testing.guards import GuardedAllocations
from tests.gpu.cases import trial_of

pytest.importorskip("triton")
from moe_backends.triton_fused import products

pytestmark = pytest.mark.kernels


def check_products(trial, counts, magnitude=1.0):
    problem, multiply = trial.problem, trial.layer.backend.bind_products()
    generator = torch.Generator().manual_seed(0)
    for name, shape in problem.projections(problem.intermediate_size).items():
        own = [projection_tensors(trial.experts.read(slot), name) for slot in counts]
        for transposed in (False, True):
            size = sum(counts.values()), shape[not transposed]
            rows, expected = magnitude * torch.randn(size, generator=generator), []
            for tensors, x in zip(own, rows.double().split([*counts.values()]), strict=True):
                w = problem.weight_format.of(name).dequantize(tensors).double()
                expected.append(x @ w if transposed else x @ w.T + tensors.get("bias", 0))
            with GuardedAllocations() as memory:
                y = multiply(name, rows.to(trial.device), counts, transposed)
            assert memory.overrun() is None
            right = torch.cat(expected)
            errors = (y.cpu() - right).norm(dim=1) / right.norm(dim=1)
            assert errors.max() < 2 * torch.finfo(problem.dtype).eps, (name, transposed)


@pytest.mark.parametrize("count", [3, 65, 129])
@pytest.mark.parametrize("kind", ["hidden=48,width=16", "hidden=33,width=17,dtype=fp16"])
def test_each_tile_with_slots_out_of_order(device, kind, count):
    trial = trial_of("TritonFusedMoE", device, kind, experts=3, top_k=1, bias=True)
    check_products(trial, {2: count, 0: 2})


@pytest.mark.parametrize(
    "kind",
    [
        "format=fp8_block,activation_format=fp8",
        "format=nvfp4",
        "dtype=fp16,format=int4-g32-zero-order-prescale",
    ],
)
def test_slots_take_turns_in_the_scratch(device, monkeypatch, kind):
    trial = trial_of("TritonFusedMoE", device, kind, experts=4, bias=True, hidden=144, width=144)
    monkeypatch.setattr(products, "_MOST_EXPANDED", 2 * 144 * 144 * 2)  # two matrices
    check_products(trial, {3: 2, 0: 1, 2: 3})


@pytest.mark.parametrize("magnitude", [1e-12, 1e12])
def test_fp16_layers_take_rows_beyond_their_range(device, magnitude):
    trial = trial_of("TritonFusedMoE", device, "dtype=fp16,hidden=32,width=16")
    check_products(trial, {1: 2}, magnitude)


@pytest.mark.parametrize("counts", [{0: 3}, {4: 2}, {-1: 2}, {0: 3, 1: -1}])
def test_counts_must_fit_the_rows_and_the_slots(device, counts):
    trial = trial_of("TritonFusedMoE", device, "experts=4,hidden=32,width=16")
    with pytest.raises(ValueError, match="w1 cannot take rows"):
        trial.layer.backend.bind_products()("w1", torch.ones(2, 32, device=device), counts, False)
