"""FlashInfer's mega layer with NVFP4 weights and bf16 rows, after moe_ep/modes/mega_layer.py."""

from dataclasses import KW_ONLY, dataclass

import torch
import torch.distributed as dist

from .boundary import expect, expect_multiple, not_modelled, recorded, require
from .exchange import route_over_ranks
from .numerics import FP8, alternate_runs, entry, nvfp4_matrix, round_up, swiglu
from .streams import with_one_workspace


@dataclass(frozen=True)
class BootstrapConfig:
    world_size: int
    rank: int
    stream: int = 0
    _: KW_ONLY
    device: int | None = None
    process_group: object = None


@dataclass(frozen=True)
class FleetParams:
    num_experts: int
    max_tokens_per_rank: int
    token_hidden_size: int


@dataclass
class MegaConfig:
    megakernel: object
    quantize_input: bool = True
    preprocess_weights: bool = True
    transformed_weights: object = None


@dataclass
class KernelConfig:
    intermediate_size: int
    top_k: int
    _: KW_ONLY
    gate_up_clamp: float | None = None
    knobs: dict | str | None = None


@dataclass
class MoEEpTensors:
    hidden_states: torch.Tensor
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor
    _: KW_ONLY
    fc1_alpha: torch.Tensor | None = None
    fc2_alpha: torch.Tensor | None = None
    output: torch.Tensor | None = None


def _check_weights(name, weights, experts, outputs, inputs):
    codes, scales = weights
    dtypes = (torch.uint8, torch.float4_e2m1fn_x2)
    expect(f"{name} weights, transposed", codes.mT, dtypes, (experts, outputs, inputs // 2))
    size = round_up(outputs, 128) * round_up(inputs // 16, 4)
    expect(f"{name} scales", scales, (FP8, torch.uint8), (experts, size))


def _product(x_MC, weights, alpha, expert):
    codes, scales = weights
    matrix_NC = nvfp4_matrix(codes.mT.view(torch.uint8)[expert], scales[expert])
    return x_MC.float() @ matrix_NC.T * entry(alpha, expert, 1)


class MegaLayer(torch.nn.Module):
    def __init__(self, bootstrap, fleet_params, weights, backend):
        super().__init__()
        not_modelled(preprocessing=backend.transformed_weights is None)
        self._group = bootstrap.process_group or dist.group.WORLD
        require(self._group is not None, "the layer needs a process group")
        require(
            (bootstrap.world_size, bootstrap.rank) == (self._group.size(), self._group.rank()),
            "the bootstrap's size and rank must be the group's",
        )
        self._fleet, self._kernel = fleet_params, backend.megakernel
        hidden, inner = fleet_params.token_hidden_size, self._kernel.intermediate_size
        expect_multiple(bootstrap.world_size, num_experts=fleet_params.num_experts)
        expect_multiple(32, token_hidden_size=hidden)
        expect_multiple(64, intermediate_size=inner)
        require(fleet_params.max_tokens_per_rank > 0, "max_tokens_per_rank must be positive")
        require(
            0 < self._kernel.top_k <= min(32, fleet_params.num_experts),
            "top_k is at most 32 and num_experts",
        )
        self._experts = fleet_params.num_experts // bootstrap.world_size
        self._fc1, self._fc2 = backend.transformed_weights
        _check_weights("fc1", self._fc1, self._experts, 2 * inner, hidden)
        _check_weights("fc2", self._fc2, self._experts, hidden, inner)

    def forward(self, t):
        require(self._group is not None, "the layer was destroyed")
        x, ids, weights = t.hidden_states, t.topk_ids, t.topk_weights
        hidden, top_k = self._fleet.token_hidden_size, self._kernel.top_k
        expect("hidden_states", x, torch.bfloat16, (None, hidden), contiguous=False)
        expect("topk_ids", ids, (torch.int32, torch.int64), (len(x), top_k), contiguous=False)
        expect("topk_weights", weights, torch.float32, ids.shape, contiguous=False)
        require(len(x) <= self._fleet.max_tokens_per_rank, "more tokens than max_tokens_per_rank")
        for alpha in (t.fc1_alpha, t.fc2_alpha):
            if alpha is not None:
                expect("each alpha", alpha, torch.float32, (self._experts,), contiguous=False)
        output = x.new_empty(x.shape) if t.output is None else t.output
        expect("output", output, torch.bfloat16, x.shape)

        def run_expert(expert, x_MH, weights_M1):
            gate, up = alternate_runs(_product(x_MH, self._fc1, t.fc1_alpha, expert), 16)
            inner_MI = swiglu(gate, up, limit=self._kernel.gate_up_clamp).bfloat16()
            return _product(inner_MI, self._fc2, t.fc2_alpha, expert).bfloat16() * weights_M1

        total = route_over_ranks(self._group, x, ids, weights, self._experts, run_expert)
        return output.copy_(total)

    def destroy(self):
        self._group = None


def _method(calls):
    return lambda f: recorded(calls, f"flashinfer.moe_ep.MoEEpMegaLayer.{f.__name__}", f)


def moe_ep_attributes(sm, calls, tuner):
    class RecordedLayer(MegaLayer):
        _winner = None

        @_method(calls)
        def warmup(self):
            if self._kernel.knobs == "auto" and tuner.is_tuning:
                self._winner = {"timed": True}

        @_method(calls)
        def get_tuned_knobs(self):
            require(self._winner is not None, "there is no completed tuning result")
            return self._winner

        @_method(calls)
        @with_one_workspace
        def forward(self, t):
            if self._winner is None and self._kernel.knobs != {"timed": True}:
                tuner.fallbacks.append(("mega", *t.topk_ids.shape))
            return super().forward(t)

        destroy = _method(calls)(MegaLayer.destroy)

    def make_layer(bootstrap, fleet_params, weights, backend):
        require(sm in (100, 103), "the NVFP4 mega kernel needs SM100 or SM103")
        return RecordedLayer(bootstrap, fleet_params, weights, backend)

    return {
        "BootstrapConfig": BootstrapConfig,
        "FleetParams": FleetParams,
        "MegaConfig": MegaConfig,
        "MoEEpMegaLayer": make_layer,
        "MoEEpTensors": MoEEpTensors,
        "Sm100_Bf16_Nvfp4_Bf16_Cutedsl_MegaMoeConfig": KernelConfig,
    }
