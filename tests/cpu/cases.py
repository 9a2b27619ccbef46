"""Small random layers for the CPU kernel, and their float64 answers."""

from dataclasses import dataclass

import torch

from moe_backends.cpu import CpuFusedMoE, binding
from moe_contracts import (
    MoEDeployment,
    MoEEnvironment,
    MoEEplbBinding,
    MoEProblem,
    MoERunContext,
    MoEUnitSetup,
    projection_tensors,
)
from moe_contracts.unit import build_unit
from moe_contracts.weight_owner import load_slots


@dataclass
class Layer:
    problem: MoEProblem
    unit: CpuFusedMoE
    experts: list  # each expert's canonical tensors

    def run(self, ctx, path=binding.BEST_PATH):
        return binding.PackedExperts(self.unit.setup, self.unit.weights, path).run(ctx)

    def load(self):
        load_slots(self.unit, self.experts.__getitem__)

    def expected(self, ctx, round_inputs=lambda rows, *_: rows):
        def linear(rows, expert, name):
            tensors = projection_tensors(expert, name)
            weight_format = self.problem.weight_format.of(name)
            matrix = weight_format.dequantize(tensors).double()
            return round_inputs(rows, tensors, weight_format) @ matrix.T + tensors.get("bias", 0)

        activation = self.problem.activation
        y = torch.zeros(ctx.x.shape, dtype=torch.float64)
        for slot, expert in enumerate(self.experts):
            tokens, choices = torch.where(ctx.slot_ids == slot)
            rows = ctx.x[tokens].double()
            up = linear(rows, expert, "w3") if activation.is_gated else None
            out = linear(activation.apply(linear(rows, expert, "w1"), up), expert, "w2")
            y.index_add_(0, tokens, ctx.weights[tokens, choices, None] * out)
        return y


def empty_unit(problem):
    slots = problem.num_experts
    deployment = MoEDeployment(
        env=MoEEnvironment(),
        num_local_slots=slots,
        local_intermediate_size=problem.intermediate_size,
    )
    setup = MoEUnitSetup(
        problem=problem,
        deployment=deployment,
        device=torch.device("cpu"),
        binding=MoEEplbBinding(
            layer_idx=0, num_experts=slots, num_slots=slots, slot_start=0, slot_end=slots
        ),
        activation_format=CpuFusedMoE.can_implement(problem, deployment).activation_format,
    )
    return build_unit(CpuFusedMoE, setup)


def random_expert(problem):
    expert = {}
    for name, (n, k) in problem.projections(problem.intermediate_size).items():
        # Sizes vary along both axes, so that a scale in the wrong place shows.
        matrix = torch.randn(n, k) * (torch.rand(n, 1) + 0.3) * (torch.rand(k) + 0.3) / k**0.5
        tensors = problem.weight_format.quantize(matrix.to(problem.dtype), name)
        extras = {
            "input_scale": torch.tensor(0.0),
            "input_order": torch.randperm(k, dtype=torch.int32),
            "pre_quant_scale": torch.rand(k) + 0.5,
            "bias": torch.randn(n).to(problem.dtype) / 4,
        }
        for suffix in problem.canonical_tensors(name):
            expert[f"{name}.{suffix}"] = (tensors | extras)[suffix]
    return expert


def random_layer(hidden_size, intermediate_size, dtype=torch.float32, num_experts=9, **options):
    torch.manual_seed(0)
    problem = MoEProblem(
        num_experts=num_experts,
        top_k=2,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        dtype=dtype,
        **options,
    )
    layer = Layer(
        problem, empty_unit(problem), [random_expert(problem) for _ in range(num_experts)]
    )
    layer.load()
    return layer


def call(x, ids, weights=None, output_dtype=torch.float32):
    return MoERunContext(
        x=x.contiguous(),
        x_sf=None,
        slot_ids=ids.int().contiguous(),
        weights=torch.ones(ids.shape) if weights is None else weights.contiguous(),
        output_dtype=output_dtype,
    )


def every_tile_height(problem):
    """A call whose nine experts get each number of rows that has a code path of its own."""
    counts = torch.tensor([1, 2, 3, 4, 5, 6, 7, 0, 101, 3])
    ids = torch.tensor([*range(9), -1]).repeat_interleave(counts)
    ids = ids[torch.randperm(len(ids))].view(-1, 2)
    x = torch.randn(len(ids), problem.hidden_size).to(problem.dtype)
    return call(x, ids, torch.rand(ids.shape) + 0.1)


def worst_row_error(got, expected):
    return ((got - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)).max().item()
