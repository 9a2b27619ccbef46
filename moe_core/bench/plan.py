"""From settings to what will run. Whatever cannot work is refused here, before any work."""

import socket
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec

import torch

from moe_contracts import ActivationFormat, MoEProblem, UnquantizedFormat, WeightFormat

from ..config import Mapping, ModelConfig, MoeLoadBalancerConfig
from ..config.files import PLOT_SUFFIXES, check_output
from ..resolution import MoEResolutionError, MoEResolutionReport
from ..resolution.resolve import AUTO, find_units
from .machine import flush_bytes, free_memory
from .model import BenchModel, open_model, parse_format
from .ours import LayerRecipe
from .peers import DEFAULT_PEERS, has_format
from .projection import count_slots
from .routing import RoutingSource, routed_tokens
from .settings import BenchSettings, batch_shapes, eplb_modes, output_files
from .trace import RoutingTrace, recorded_layer
from .weights import expert_bytes, expert_parameters
from .workload import Case, choose_layers, list_cases
from .world import World


@dataclass(frozen=True, kw_only=True)
class Group:
    """The candidates of one weight format. They are in memory together, and take turns."""

    problem: MoEProblem
    layers: tuple[int, ...]
    recipes: tuple[LayerRecipe, ...]
    peers: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Plan:
    settings: BenchSettings
    ranks: World
    device: torch.device
    mapping: Mapping
    model: BenchModel  # its layers are those that the routing covers
    routing: RoutingSource
    cases: tuple[Case, ...]
    groups: tuple[Group, ...]
    cache_flush: int
    resolutions: tuple[MoEResolutionReport, ...]  # of all recipes
    skipped: dict[str, str]


def make_plan(settings: BenchSettings, *, held: int | None = None) -> Plan:
    """`held` is how many of our candidates are in memory at once, if not all."""
    ranks, device = World.current(), _device(settings)
    mapping = _mapping(settings, ranks)
    _check_options(settings, ranks, mapping.moe_ep_size, device)
    dtype, dummy = getattr(torch, settings.dtype), settings.load_format == "DUMMY"
    model = open_model(settings.model, settings.layer_indices, dtype, device, dummy=dummy)
    for path in output_files(settings):
        check_output(path, *(model.files.paths() if model.files else ()))
    if (settings.text_file or settings.record_file) and not model.has_real_weights:
        raise ValueError("text_file and record_file need a model with its weights")
    routing, layers = _routing(settings, model, mapping)
    cache_flush = max(ranks.gather(flush_bytes(device)))

    groups, resolutions, skipped = [], list[MoEResolutionReport](), dict[str, str]()
    for weight_format, variants in _formats(settings, model.weights.problem).items():
        problem = replace(model.weights.problem, weight_format=weight_format)
        local = _largest_share(settings, problem)
        layer_bytes = local.num_experts * expert_bytes(problem)
        chosen = tuple(settings.layer_indices or choose_layers(layers, layer_bytes, cache_flush))
        peers = DEFAULT_PEERS[device.type] if settings.peers is None else settings.peers
        is_alone = ranks.size == 1 and not settings.scaled_from
        group = Group(
            problem=problem,
            layers=chosen,
            recipes=_recipes(settings, variants, model, len(chosen), mapping, device),
            peers=tuple(p for p in peers if is_alone and has_format(p, weight_format.name)),
        )
        _check_memory(settings, group, local, held or len(group.recipes), ranks, device)
        resolved = _resolvable(group, local, skipped)
        groups.append(replace(group, recipes=tuple(recipe for recipe, _ in resolved)))
        resolutions += (report for _, report in resolved)
    if not any(group.recipes for group in groups):
        raise MoEResolutionError("\n".join(f"{name}: {why}" for name, why in skipped.items()))
    for peer in set(settings.peers or ()).difference(*(group.peers for group in groups)):
        skipped[peer] = "it is set up for none of these weight formats"
    return Plan(
        settings=settings,
        ranks=ranks,
        device=device,
        mapping=mapping,
        model=replace(model, layers=layers),
        routing=routing,
        cases=tuple(list_cases(settings)),
        groups=tuple(groups),
        cache_flush=cache_flush,
        resolutions=tuple(resolutions),
        skipped=skipped,
    )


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


def _check_options(
    settings: BenchSettings, ranks: World, ep_size: int, device: torch.device
) -> None:
    for backend in settings.backends:
        if backend.upper() != AUTO:
            find_units(backend)
    if settings.cuda_graph and device.type != "cuda":
        raise ValueError("cuda_graph needs a CUDA device")
    if ranks.size > 1 and (settings.peers or settings.scaled_from):
        raise ValueError("peers and scaled_from run in one process, without torchrun")
    if settings.balance_method == "ImbalancedRanks" and ep_size == 1 and not settings.scaled_from:
        raise ValueError("ImbalancedRanks needs experts on several ranks: torchrun or scaled_from")
    wants_plot = any(path.suffix.lower() in PLOT_SUFFIXES for path in settings.output)
    if wants_plot and find_spec("matplotlib") is None:
        raise ImportError('a plot needs matplotlib: pip install "moe-core[plot]"')


def _routing(
    settings: BenchSettings, model: BenchModel, mapping: Mapping
) -> tuple[RoutingSource, tuple[int, ...]]:
    """The source, so far without a model's own run, and the layers that it covers."""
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


_Variant = tuple[str, ActivationFormat | None]  # a label for the weights, and the activations


def _formats(settings: BenchSettings, stored: MoEProblem) -> dict[WeightFormat, list[_Variant]]:
    formats: dict[WeightFormat, list[_Variant]] = {}
    for text in settings.formats or (None,):
        as_stored = (stored.weight_format, stored.activation_format)
        weights, activations = as_stored if text is None else parse_format(text)
        label = text.partition(":")[0] if text else weights.name
        label = settings.dtype if weights == UnquantizedFormat() else label
        formats.setdefault(weights, []).append((label, activations))
    return formats


def _recipes(
    settings: BenchSettings,
    variants: list[_Variant],
    model: BenchModel,
    num_layers: int,
    mapping: Mapping,
    device: torch.device,
) -> tuple[LayerRecipe, ...]:
    experts = model.weights.problem.num_experts
    slots = settings.num_slots or count_slots(experts, mapping.moe_ep_size, eplb=True)
    balancer = partial(MoeLoadBalancerConfig, slots, layer_updates_per_iter=num_layers)
    return tuple(
        LayerRecipe(
            config=ModelConfig(
                moe_backend=backend,
                mapping=mapping,
                moe_max_num_tokens=settings.moe_max_num_tokens,
                moe_load_balancer=balancer() if eplb == "on" else None,
                # An imitated job's exchange is counted, not run.
                use_low_precision_moe_combine=(
                    settings.use_low_precision_moe_combine and not settings.scaled_from
                ),
                tuning_file=settings.tuning_file,
            ),
            device=device,
            format_label=label,
            routing_method=model.routing_method,
            activation_format=activations,
            communication_method=settings.communication_method,
            eplb=eplb,
            compile=settings.compile,
            cuda_graph=settings.cuda_graph,
            routed=bool(settings.scaled_from),
        )
        for label, activations in variants
        for backend in settings.backends
        for eplb in (("off",) if settings.scaled_from else eplb_modes(settings))
    )


def _largest_share(settings: BenchSettings, problem: MoEProblem) -> MoEProblem:
    """The layer to build: the whole, or the largest share that an imitated rank holds."""
    if not settings.scaled_from:
        return problem
    if settings.num_slots and settings.num_slots < problem.num_experts:
        raise ValueError(f"{settings.num_slots} slots cannot hold {problem.num_experts} experts")
    ranks, eplb = min(settings.scaled_from), "on" in eplb_modes(settings)
    slots = count_slots(problem.num_experts, ranks, eplb, settings.num_slots) // ranks
    return replace(problem, num_experts=slots, top_k=min(problem.top_k, slots))


def _resolvable(
    group: Group, local: MoEProblem, skipped: dict[str, str]
) -> list[tuple[LayerRecipe, MoEResolutionReport]]:
    """The recipes that lead to a unit, each unit once. The layers built here are never loaded."""
    found: dict[object, tuple[LayerRecipe, MoEResolutionReport]] = {}
    for recipe in group.recipes:
        asked = recipe.format_label + (f":{a}" if (a := recipe.activation_format) else "")
        name = f"{recipe.config.moe_backend}, {asked}"
        try:
            report = recipe.create(local, group.layers[0]).resolution
        except MoEResolutionError as error:
            refusals = error.report.rejected if error.report else ()
            skipped[name] = "; ".join(refusal.describe() for refusal in refusals) or str(error)
            continue
        key = (report.winner, report.activation_format, recipe.eplb)
        if found.setdefault(key, (recipe, report))[0] is not recipe:
            skipped[name] = f"it leads to {report.winner} again, with the same activations"
    return list(found.values())


def _check_memory(
    settings: BenchSettings,
    group: Group,
    local: MoEProblem,
    held: int,
    ranks: World,
    device: torch.device,
) -> None:
    experts = len(group.layers) * local.num_experts
    own_copies = [p for p in group.peers if local.bias or p.startswith(("vllm", "ggml", "flash"))]
    copies = held / ranks.size + len(own_copies) + (len(own_copies) < len(group.peers))
    if (
        group.problem.weight_format != UnquantizedFormat()
    ):  # the output check keeps a quantized copy
        copies += 1 + bool(own_copies)
    weights = experts * expert_bytes(local) * copies + 16 * expert_parameters(local)

    tokens = max(size * length for size, length in batch_shapes(settings))
    senders = max(settings.scaled_from or (ranks.size,))
    row_values = 3 * local.hidden_size * (senders if settings.scaled_from else 1)
    row_values += 3 * group.problem.num_experts * senders
    if group.peers:
        row_values += local.top_k * (2 * local.hidden_size + 2 * local.intermediate_size)
    activations = 4 * tokens * row_values

    host = socket.gethostname() if device.type == "cpu" else ranks.rank
    sharing = ranks.gather(host).count(host)
    needed, free = sharing * (weights + activations), free_memory(device)
    fault = (
        f"this needs about {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB are free: "
        f"{sharing * weights / 1e9:.1f} GB for {len(group.layers)} layer(s) in each candidate, and "
        f"{sharing * activations / 1e9:.1f} GB for {tokens} tokens. Take fewer layers, tokens, "
        "backends or peers, or one rank's share with --scaled-from"
    )
    if agreed := ranks.first_fault(fault if needed > free else None):
        raise ValueError(agreed)
