"""Growing or shrinking the ranks: new layers take their experts from the present holders."""

import functools
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moe_core.comm.ranks import Ranks
from moe_core.config import Mapping
from moe_core.layer import ConfigurableMoE, store_of
from moe_core.resolution.report import plain_fields
from moe_core.store.sharding import shard_expert

from .channel import HOST, Channel, Message, check_timeout
from .layers import layers_of

# What `_describe` gives on each rank.
_Descriptions = tuple[dict[str, Any] | None, ...]
# What a slot holds follows from these fields of the problem.
_SAME = ("num_experts", "hidden_size", "intermediate_size", "dtype", "weight_format", "bias")


def transfer_experts(
    old: nn.Module | None,
    new: nn.Module | None,
    *,
    group: ProcessGroup | None = None,
    timeout: float = 60.0,
) -> None:
    """Load the MoE layers of `new` from those of `old` with the same `layer_idx`, on any rank.

    Every rank of `group` (by default the world) calls it: one that joins with no `old`, and one
    that leaves with no `new`. Layouts, placements and units may differ. `old` is left as it was.
    """
    size, rank = dist.get_world_size(group), dist.get_rank(group)
    ranks = Ranks(Mapping(size, rank, tp_size=size, group=group))
    with ranks.all_or_none("finding the layers"):
        sources, targets = ({} if model is None else layers_of(model) for model in (old, new))
        if not sources and not targets:
            raise ValueError("a rank needs an old model or a new one")
        device = next(iter((targets or sources).values())).device
        ranks.use_device(device)
        check_timeout(timeout)
        for index, layer in sources.items():
            if not layer.backend.weights_loaded:
                raise ValueError(f"layer {index} of the old model has no weights")
    channel = Channel(ranks, timeout)
    on_gpus = all(ranks.gather("naming the devices", device.type == "cuda"))
    carrier = channel.carrier(device) if on_gpus else HOST
    channel.connect(carrier)
    listed = ranks.gather("listing the layers", list(targets))
    for index in sorted({i for indices in listed for i in indices}):
        source, target = sources.get(index), targets.get(index)
        fetch = functools.partial(_fetch, index, source, target, ranks, channel, carrier)
        with ranks.all_or_none(f"transferring layer {index}"):
            experts = fetch() if source is None else store_of(source).guard.exclusively(fetch)
        with ranks.all_or_none(f"loading layer {index}"):
            if target is not None:
                target.load_experts(experts.__getitem__)


def _describe(layer: ConfigurableMoE | None) -> dict[str, Any] | None:
    if layer is None:
        return None
    problem, store = plain_fields(layer.problem), store_of(layer)
    return {
        "problem": {key: problem[key] for key in _SAME}
        | {"gating": layer.problem.activation.is_gated},
        "experts": sorted(set(store.slots.local_experts) - {-1}),
        "span": [store.span.start, store.span.stop],
    }


def _routes(
    index: int, held: _Descriptions, wanted: _Descriptions
) -> list[tuple[int, range, int, int]]:
    """(expert, part of its width, from rank, to rank). Each rank gets whole experts."""
    first, *others = [layer["problem"] for layer in held + wanted if layer]
    for key, value in ((key, other[key]) for other in others for key in first):
        if value != first[key]:
            raise ValueError(f"layer {index} differs in {key}: {first[key]} and {value}")
    holders: dict[int, dict[range, list[int]]] = {}
    for rank, layer in enumerate(held):
        if layer is not None:
            span = range(*layer["span"])
            for expert in layer["experts"]:
                holders.setdefault(expert, {}).setdefault(span, []).append(rank)

    routes, sent = [], Counter[int]()
    for target, layer in enumerate(wanted):
        for expert in layer["experts"] if layer else ():
            parts = holders.get(expert, {})
            if sum(map(len, parts)) != first["intermediate_size"]:
                raise ValueError(f"layer {index}: the group does not hold all of expert {expert}")
            for span, ranks in parts.items():
                source = target if target in ranks else min(ranks, key=sent.__getitem__)
                sent[source] += source != target
                routes.append((expert, span, source, target))
    return routes


def _fetch(
    index: int,
    source: ConfigurableMoE | None,
    target: ConfigurableMoE | None,
    ranks: Ranks,
    channel: Channel,
    carrier: torch.device,
) -> dict[int, dict[str, Tensor]]:
    """The whole canonical tensors of the experts that this rank's new layer holds."""
    experts: dict[int, dict[str, Tensor]] = {}

    def allocate(layer: ConfigurableMoE, width: int) -> dict[str, Tensor]:
        specs = sorted(layer.problem.canonical_specs(width).items())
        return {k: torch.empty(s.shape, dtype=s.dtype, device=carrier) for k, s in specs}

    pairs = ranks.gather("describing a layer", [_describe(source), _describe(target)])
    for expert, span, sender, receiver in _routes(index, *zip(*pairs, strict=True)):
        part: dict[str, Tensor] = {}
        if source is not None and sender == channel.rank:
            stored = store_of(source).read_expert(expert)
            part = {key: stored[key].to(carrier).contiguous() for key in sorted(stored)}
            if receiver != sender:
                channel.exchange(Message(receiver, t, outgoing=True) for t in part.values())
        if target is not None and receiver == channel.rank:
            if receiver != sender:
                part = allocate(target, len(span))
                channel.exchange(Message(sender, t, outgoing=False) for t in part.values())
            if expert not in experts:
                experts[expert] = allocate(target, target.problem.intermediate_size)
            for key, view in shard_expert(target.problem, experts[expert], span).items():
                view.copy_(part[key])
    return experts
