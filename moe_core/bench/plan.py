"""From settings to what will run. Whatever cannot work is refused here, before any work."""

import math
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from moe_contracts import ActivationFormat, MoEProblem, UnquantizedFormat, WeightFormat

from ..config import Mapping, ModelConfig, MoeLoadBalancerConfig
from ..config.files import PLOT_SUFFIXES, check_output
from ..config.memory import free_memory
from ..resolution import MoEResolutionError, MoEResolutionReport
from ..resolution.resolve import AUTO, find_units
from .machine import flush_bytes
from .model import BenchModel, open_model, parse_format
from .ours import LayerRecipe
from .peers import DEFAULT_PEERS, has_format
from .report import Projection
from .routing import RoutingSource, routed_tokens
from .settings import BenchSettings, batch_shapes, eplb_modes, output_files
from .trace import RoutingTrace, recorded_layer
from .weights import expert_bytes, expert_parameters
from .world import World

_MOST_LAYERS = 24
_REPACKING_PEERS = ("vllm", "ggml", "kt_kernel", "flashinfer")  # the others share one copy
_Variant = tuple[str, ActivationFormat | None]  # a label for the weights, and the activations


@dataclass(frozen=True, kw_only=True)
class Case:
    batch_size: int
    seq_len: int
    balance_ratio: float | None = None
    projection: Projection | None = None

    @property
    def tokens(self) -> int:
        return self.batch_size * self.seq_len

    def __str__(self) -> str:
        is_plain = 1 in (self.batch_size, self.seq_len)
        text = f"{self.tokens if is_plain else f'{self.batch_size} x {self.seq_len}'} tokens"
        if self.balance_ratio is not None:
            text += f", balance {self.balance_ratio:g}"
        if job := self.projection:
            text += f", 1 of {job.ranks} ranks, EPLB {'on' if job.eplb else 'off'}"
        return text


@dataclass(frozen=True, kw_only=True)
class Group:
    """The candidates of one weight format. They are in memory together, and take turns."""

    problem: MoEProblem
    layers: tuple[int, ...]
    recipes: tuple[LayerRecipe, ...]
    peers: tuple[str, ...]


class Plan:
    """What a run will time. `held` is how many of our candidates are in memory, if not all."""

    def __init__(self, settings: BenchSettings, *, held: int | None = None) -> None:
        self.settings, self.ranks, self.device = settings, World.current(), _device(settings)
        self.mapping = _mapping(settings, self.ranks)
        _check_options(settings, self.mapping, self.device)
        dtype, dummy = getattr(torch, settings.dtype), settings.load_format == "DUMMY"
        model = open_model(
            settings.model,
            settings.layer_indices,
            dtype,
            self.device,
            dummy=dummy,
            revision=settings.revision,
            gguf_file=settings.gguf_file,
        )
        for path in output_files(settings):
            check_output(path, *(model.files.paths() if model.files else ()))
        if (settings.text_file or settings.record_file) and not model.has_real_weights:
            raise ValueError("text_file and record_file need a model with its weights")
        self.routing, layers = _routing(settings, model, self.mapping)
        self.model = replace(model, layers=layers)
        if settings.expert_memory is not None and self.ranks.size > 1:
            raise ValueError("expert_memory replays one rank: leave out torchrun")
        self.cache_flush = max(self.ranks.gather(flush_bytes(self.device)))
        self.cases = [
            Case(batch_size=batch_size, seq_len=seq_len, balance_ratio=ratio)
            for batch_size, seq_len in batch_shapes(settings)
            for ratio in settings.balance_ratio or (None,)
        ]

        self.resolutions: list[MoEResolutionReport] = []  # of all recipes
        self.skipped: dict[str, str] = {}
        formats = _formats(settings, model.weights.problem)
        self.groups = [self._group(each, variants, held) for each, variants in formats.items()]
        if not self.resolutions:
            raise MoEResolutionError("\n".join(f"{n}: {why}" for n, why in self.skipped.items()))
        for peer in set(settings.peers or ()).difference(*(group.peers for group in self.groups)):
            self.skipped[peer] = "it is set up for none of these weight formats"

    def layers_for(self, layer_bytes: int) -> tuple[int, ...]:
        """The layers to time, if each has this size."""
        asked = self.settings.layer_indices
        return tuple(asked or choose_layers(self.model.layers, layer_bytes, self.cache_flush))

    def draw(
        self, case: Case, layer: int, seed: int, token_ranks: int, ep_size: int
    ) -> tuple[Tensor, Tensor]:
        """The ids and weights of one call, for the tokens of all ranks."""
        return self.routing.draw(
            layer,
            sequences=case.batch_size,
            seq_len=case.seq_len,
            seed=seed,
            ratio=case.balance_ratio,
            token_ranks=token_ranks,
            ep_size=ep_size,
        )

    def _group(
        self, weight_format: WeightFormat, variants: list[_Variant], held: int | None
    ) -> Group:
        settings = self.settings
        problem = replace(self.model.weights.problem, weight_format=weight_format)
        local = _largest_share(settings, problem)
        layers = self.layers_for(local.num_experts * expert_bytes(problem))
        peers = DEFAULT_PEERS[self.device.type] if settings.peers is None else settings.peers
        is_alone = (
            self.ranks.size == 1 and not settings.scaled_from and settings.expert_memory is None
        )
        group = Group(
            problem=problem,
            layers=layers,
            recipes=self._recipes(variants, len(layers)),
            peers=tuple(p for p in peers if is_alone and has_format(p, weight_format)),
        )
        self._check_memory(group, local, held or len(group.recipes))
        return replace(group, recipes=self._resolvable(group, local))

    def _recipes(self, variants: list[_Variant], num_layers: int) -> tuple[LayerRecipe, ...]:
        settings, experts = self.settings, self.model.weights.problem.num_experts
        slots = settings.num_slots or count_slots(experts, self.mapping.moe_ep_size, eplb=True)
        balancer = partial(MoeLoadBalancerConfig, slots, layer_updates_per_iter=num_layers)
        # An imitated job's exchange is counted, not run.
        low_precision = settings.use_low_precision_moe_combine and not settings.scaled_from
        return tuple(
            LayerRecipe(
                settings=settings,
                config=ModelConfig(
                    moe_backend=backend,
                    mapping=self.mapping,
                    moe_max_num_tokens=settings.moe_max_num_tokens,
                    moe_load_balancer=balancer() if eplb == "on" else None,
                    use_low_precision_moe_combine=low_precision,
                    tuning_file=settings.tuning_file,
                ),
                device=self.device,
                format_label=label,
                routing_method=self.model.routing_method,
                activation_format=activations,
                eplb=eplb,
            )
            for label, activations in variants
            for backend in settings.backends
            for eplb in (("off",) if settings.scaled_from else eplb_modes(settings))
        )

    def _resolvable(self, group: Group, local: MoEProblem) -> tuple[LayerRecipe, ...]:
        """The recipes that lead to a unit, each unit once. The layers built here stay empty."""
        found: dict[object, LayerRecipe] = {}
        for recipe in group.recipes:
            asked = recipe.format_label + (f":{a}" if (a := recipe.activation_format) else "")
            name = f"{recipe.config.moe_backend}, {asked}"
            try:
                report = recipe.create(local, group.layers[0]).resolution
            except MoEResolutionError as error:
                refusals = error.report.rejected if error.report and not error.report.winner else ()
                self.skipped[name] = "; ".join(each.describe() for each in refusals) or str(error)
                continue
            if (key := (report.winner, report.activation_format, recipe.eplb)) in found:
                self.skipped[name] = f"it leads to {report.winner} again, with the same activations"
            else:
                found[key] = recipe
                self.resolutions.append(report)
        return tuple(found.values())

    def _check_memory(self, group: Group, local: MoEProblem, held: int) -> None:
        settings, ranks, device = self.settings, self.ranks, self.device
        experts = len(group.layers) * local.num_experts
        own_copies = [p for p in group.peers if local.bias or p.startswith(_REPACKING_PEERS)]
        copies = held / ranks.size + len(own_copies) + (len(own_copies) < len(group.peers))
        if local.weight_format != UnquantizedFormat():  # the check keeps a quantized copy
            copies += 1 + bool(own_copies)
        weights = experts * expert_bytes(local) * copies + 16 * expert_parameters(local)

        tokens = max(case.tokens for case in self.cases)
        senders = max(settings.scaled_from or (ranks.size,))
        row_values = 3 * local.hidden_size * (senders if settings.scaled_from else 1)
        row_values += 3 * group.problem.num_experts * senders
        if group.peers:
            row_values += local.top_k * (2 * local.hidden_size + 2 * local.intermediate_size)
        activations = 4 * tokens * row_values

        host = socket.gethostname() if device.type == "cpu" else ranks.rank
        sharing = ranks.gather(host).count(host)
        needed, free = sharing * (weights + activations), free_memory(device)
        shortage = (
            f"this needs about {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB are free: "
            f"{sharing * weights / 1e9:.1f} GB for {len(group.layers)} layer(s) in each candidate, "
            f"and {sharing * activations / 1e9:.1f} GB for {tokens} tokens. Take fewer layers, "
            "tokens, backends or peers, or one rank's share with --scaled-from"
        )
        if error := ranks.first_error(shortage if needed > free else None):
            raise ValueError(error)


def choose_layers(available: Sequence[int], layer_bytes: int, cache_flush: int) -> tuple[int, ...]:
    """Evenly spaced layers, enough of them that going round empties the caches."""
    wanted = min(math.ceil(3 * cache_flush / layer_bytes), len(available), _MOST_LAYERS)
    return tuple(available[(2 * i + 1) * len(available) // (2 * wanted)] for i in range(wanted))


def count_slots(num_experts: int, ranks: int, eplb: bool, asked: int | None = None) -> int:
    """With EPLB, an eighth more than the experts unless `asked`; rounded up to fill all ranks."""
    least = (asked or num_experts + max(num_experts // 8, 1)) if eplb else num_experts
    return least + -least % ranks


def _device(settings: BenchSettings) -> torch.device:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("device cuda was asked for, but torch finds no CUDA device")
    if settings.device == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def _mapping(settings: BenchSettings, ranks: World) -> Mapping:
    tp, ep = settings.moe_tp_size, settings.moe_ep_size
    try:
        return Mapping(
            ranks.size,
            ranks.rank,
            tp_size=ranks.size,
            moe_tp_size=tp or -1,
            moe_ep_size=ep or (-1 if tp else ranks.size),
            enable_attention_dp=settings.enable_attention_dp,
        )
    except ValueError as error:
        raise ValueError(f"{error}, the number of ranks that torchrun started") from None


def _check_options(settings: BenchSettings, mapping: Mapping, device: torch.device) -> None:
    for backend in settings.backends:
        if backend.upper() != AUTO:
            find_units(backend)
    if settings.cuda_graph and device.type != "cuda":
        raise ValueError("cuda_graph needs a CUDA device")
    if mapping.world_size > 1 and (settings.peers or settings.scaled_from):
        raise ValueError("peers and scaled_from run in one process, without torchrun")
    has_ep = mapping.moe_ep_size > 1 or settings.scaled_from
    if settings.balance_method == "ImbalancedRanks" and not has_ep:
        raise ValueError("ImbalancedRanks needs experts on several ranks: torchrun or scaled_from")
    wants_plot = any(path.suffix.lower() in PLOT_SUFFIXES for path in settings.output)
    if wants_plot and find_spec("matplotlib") is None:
        raise ImportError('a plot needs matplotlib: pip install "moe-core[plot]"')


def _routing(
    settings: BenchSettings, model: BenchModel, mapping: Mapping
) -> tuple[RoutingSource, tuple[int, ...]]:
    """Replayed or synthetic routing, and the layers it covers. The sweep may record its own."""
    problem, layers, trace = model.weights.problem, model.layers, None
    if settings.replay_file:
        trace = RoutingTrace.load(settings.replay_file)
        if not settings.layer_indices:
            layers = tuple(layer for layer in layers if layer in trace.layers) or layers
        trace = RoutingTrace({i: routed_tokens(recorded_layer(trace, i, problem)) for i in layers})
    source = RoutingSource(
        num_experts=problem.num_experts,
        top_k=problem.top_k,
        routing_method=model.routing_method,
        trace=trace,
        method=settings.balance_method,
    )
    for ep_size in settings.scaled_from or (mapping.moe_ep_size,):
        source.draw(layers[0], sequences=1, seq_len=1, seed=0, ep_size=ep_size)  # it may refuse
    return source, layers


def _formats(settings: BenchSettings, stored: MoEProblem) -> dict[WeightFormat, list[_Variant]]:
    formats: dict[WeightFormat, list[_Variant]] = {}
    for text in settings.formats or (None,):
        as_stored = (stored.weight_format, stored.activation_format)
        weights, activations = as_stored if text is None else parse_format(text)
        label = text.partition(":")[0] if text else weights.name
        label = settings.dtype if weights == UnquantizedFormat() else label
        formats.setdefault(weights, []).append((label, activations))
    return formats


def _largest_share(settings: BenchSettings, problem: MoEProblem) -> MoEProblem:
    """The layer to build: the whole, or the largest share that an imitated rank holds."""
    if not settings.scaled_from:
        return problem
    if settings.num_slots and settings.num_slots < problem.num_experts:
        raise ValueError(f"{settings.num_slots} slots cannot hold {problem.num_experts} experts")
    ranks, eplb = min(settings.scaled_from), "on" in eplb_modes(settings)
    slots = count_slots(problem.num_experts, ranks, eplb, settings.num_slots) // ranks
    return replace(problem, num_experts=slots, top_k=min(problem.top_k, slots))
