"""Our own layer as a candidate, driven through its public calls."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from moe_contracts import ActivationFormat, MoEProblem

from ..config import ModelConfig
from ..eplb import MoeLoadBalancer
from ..factory import arguments_of, create_moe
from ..layer import ConfigurableMoE
from ..routing import RenormalizeMoeRoutingMethod
from .candidate import Batch, Call, Candidate
from .machine import now
from .routing import MethodOfLayer
from .settings import BenchSettings, EplbMode
from .weights import ExpertWeights


@dataclass(frozen=True, kw_only=True)
class LayerRecipe:
    """How one candidate's layers are built."""

    settings: BenchSettings
    config: ModelConfig
    device: torch.device
    format_label: str
    routing_method: MethodOfLayer
    activation_format: ActivationFormat | None
    eplb: EplbMode

    def create(self, problem: MoEProblem, layer: int) -> ConfigurableMoE:
        # An imitated rank never routes, and has too few experts for the model's own method.
        share = RenormalizeMoeRoutingMethod(problem.top_k)
        return create_moe(
            share if self.settings.scaled_from else self.routing_method(layer).to(self.device),
            **arguments_of(replace(problem, activation_format=self.activation_format)),
            device=self.device,
            model_config=self.config,
            layer_idx=layer,
            communication_method=self.settings.communication_method,
            reduce_results=None if self.config.mapping.enable_attention_dp else True,
        )

    def build(self, weights: ExpertWeights, layer_indices: Sequence[int]) -> "OurCandidate":
        layers = {index: self.create(weights.problem, index) for index in layer_indices}
        for index, moe in layers.items():
            moe.load_experts(partial(weights.canonical, index))
        first = layers[layer_indices[0]]
        activations = first.resolution.activation_format
        low_precision = self.config.use_low_precision_moe_combine
        is_balanced, model = self.eplb != "off", nn.ModuleList(layers.values())
        return OurCandidate(
            name=type(first.backend).__name__ + (f" eplb {self.eplb}" if is_balanced else ""),
            weights=weights,
            format_label=self.format_label + (f":{activations}" if activations else ""),
            is_peer=False,
            activation_formats=(activations, "fp8" if low_precision else None),
            capturable=not first.backend.capabilities.syncs_host,
            recipe=self,
            layers=layers,
            balancer=MoeLoadBalancer(model, decay=0.0) if is_balanced else None,
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class OurCandidate(Candidate):
    recipe: LayerRecipe
    layers: dict[int, ConfigurableMoE]
    balancer: MoeLoadBalancer | None

    def prepare(self, batches: Sequence[Batch]) -> list[Call]:
        calls = [self._bind(batch, compiled=self.recipe.settings.compile) for batch in batches]
        if self.recipe.settings.compile:
            calls[0]()  # so that the compiler's memory is not taken for the layer's
        if self.balancer is not None and self.recipe.eplb == "on":
            self._rebalance(self.balancer, calls)
        return calls

    def phases(self, batches: Sequence[Batch]) -> dict[str, tuple[float, float]]:
        seconds: dict[str, float] = defaultdict(float)
        sent: dict[str, int] = defaultdict(int)
        device, start = self.recipe.device, 0.0

        def note(phase: str, bytes_sent: int) -> None:
            nonlocal start
            seconds[phase] += now(device) - start
            sent[phase] += bytes_sent
            start = now(device)

        with ExitStack() as hooks:
            for moe in self.layers.values():
                hooks.callback(moe.register_phase_hook(note).remove)
            for call in [self._bind(batch, compiled=False) for batch in batches]:
                start = now(device)
                call()
        return {name: (seconds[name] / len(batches), sent[name] / len(batches)) for name in seconds}

    def close(self) -> None:
        if self.balancer is not None:
            self.balancer.close()

    def _bind(self, batch: Batch, *, compiled: bool) -> Call:
        moe, is_routed = self.layers[batch.layer], batch.logits is None
        run: Callable[..., Tensor] = moe.forward_routed if is_routed else moe
        if compiled:
            run = torch.compile(run, fullgraph=True, dynamic=True)
        if is_routed:
            return partial(run, batch.x, batch.ids, batch.weights)
        call = partial(run, batch.x, batch.logits)
        counts = [len(batch.x)] * self.recipe.config.mapping.dp_size
        if len(counts) > 1:
            padded = self.recipe.settings.cuda_graph  # a graph needs an exchange of fixed shape
            call = partial(call, all_rank_num_tokens=counts, use_dp_padding=padded)
        if not batch.is_forced:
            return call
        input_ids = batch.ids.new_zeros(len(batch.x), dtype=torch.int64)  # for hashed routing

        def forced() -> Tensor:
            with moe.register_routing_hook(lambda *_: (batch.ids, batch.weights)):
                return call(input_ids=input_ids)

        return forced

    def _rebalance(self, balancer: MoeLoadBalancer, calls: Sequence[Call]) -> None:
        """Let the balancer see this case's load, and wait until its moves are done."""
        balancer.step(is_dummy=True)  # drops the counts of the case before
        balancer.wait()
        for call in calls:
            call()
        balancer.step()
        balancer.wait()
