"""One case through the whole layer, with every feature that it names. Each rank runs this."""

import contextlib
import itertools
import random
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from moe_core.config import MoeLoadBalancerConfig, MoeLoraConfig
from moe_core.eplb import MoeLoadBalancer
from moe_core.layer import ConfigurableMoE
from moe_core.layer.block import MoEBlock, Router
from moe_core.layer.caching import footprint

from .adapters import RANK, Adapters
from .case import Case
from .distributed import mapping_for
from .inputs import Batch, make_logits, make_router, make_routing_spec
from .oracle import Expectation
from .routing_oracle import expected_routing
from .slopes import Slopes
from .trial import Trial, require

# With this variant the layer returns partial sums, and the caller adds them up.
PARTIAL = "partial"


class _Call(NamedTuple):
    counts: list[int]
    rows: range  # this rank's
    result: Tensor
    gradients: tuple[Tensor, ...]


class _Model:
    """The layer as the case calls it, and the oracle's answer. Both take `inputs`."""

    def __init__(self, trial: Trial, layer: ConfigurableMoE) -> None:
        self._trial, self._layer, case = trial, layer, trial.case
        self._experts, batch = trial.load(layer), trial.batch
        self._router = make_router(case)
        self._block = MoEBlock(Router(self._router).to(trial.device), layer)
        self._adapters = Adapters(trial, self._experts) if case.adapters else None
        self.inputs = [batch.x]
        if not case.block:
            self.inputs.append(make_logits(case) if case.routing else batch.weights)
        self.ids = {} if case.routing else {"expert_ids": batch.ids.to(trial.device)}
        if self._adapters:
            for index in range(len(self._adapters.factors)):
                layer.load_adapter(index, *self._adapters.stacks(index))
            if not case.block:  # a block takes no ids, and must apply no adapter
                self.ids["adapter_ids"] = self._adapters.ids
        self.undecided: set[int] = set()  # rows whose routing hangs on rounding

    def run(self, x: Tensor, *routing: Tensor, **options: Any) -> Tensor:
        case, layer = self._trial.case, self._layer
        if case.block:
            return self._block.forward(x, **options)
        options["output_dtype"] = self._trial.output_dtype
        if case.routing:
            return layer.forward(x, *routing, **options)
        return layer.forward_routed(x, options.pop("expert_ids"), *routing, **options)

    def expect(self, x: Tensor, *routing: Tensor) -> Expectation:
        trial = self._trial
        if trial.case.routing:
            logits = routing[0] if routing else x.double() @ self._router.double().T
            chosen = expected_routing(make_routing_spec(trial.case), logits)
            self.undecided |= {*range(len(x))} - {*chosen.decided}
            batch = Batch(x, chosen.ids, chosen.weights)
        else:
            batch = Batch(x, trial.batch.ids, *routing)
        if self._adapters and "adapter_ids" in self.ids:
            return self._adapters.expect(batch)
        return trial.expect(batch, self._experts)


def whole_layer(trial: Trial) -> None:
    case, rng = trial.case, random.Random(str(trial.case))
    with tempfile.TemporaryDirectory() as folder:
        layer = _build(trial, folder, rng)
        model = _Model(trial, layer)
        slopes = Slopes(case, model.inputs)
        with _rebalancing(layer, rng) as move:
            calls = [*_calls(trial, model, slopes.upstream, move, rng)]

    expected = model.expect(*model.inputs)
    right = slopes.expected(model.expect) if case.backward else None
    for counts, rows, result, gradients in calls:
        require(len(result) == len(rows), f"{len(result)} rows came back for {len(rows)}")
        judged = [row for row in rows if row not in model.undecided]
        own_rows = [row - rows.start for row in judged]
        trial.verify(result[own_rows], expected[judged], f"with token counts {counts}")
        if right is not None:
            slopes.verify([gradient[own_rows] for gradient in gradients], judged, right)


def _build(trial: Trial, folder: str, rng: random.Random) -> ConfigurableMoE:
    case, mapping = trial.case, mapping_for(trial.case)
    slots = mapping.moe_ep_size * min(case.experts // mapping.moe_ep_size + 1, case.experts)
    options = {
        "mapping": mapping,
        "reduce_results": case.variant != PARTIAL,
        "moe_load_balancer": MoeLoadBalancerConfig(slots) if case.eplb else None,
        "lora": MoeLoraConfig(max_adapters=2, max_rank=RANK) if case.adapters else None,
    }
    layer = trial.build(**options)
    if not case.cached:
        return layer
    # Between the fewest slots that the layer takes, and one short of all.
    each, least, whole = footprint(trial.subject.unit, layer.backend.setup)
    kept = rng.randint(least // each, max(whole - each, least) // each)
    return trial.build(**options, expert_memory=kept * each, expert_cache_dir=folder)


def _calls(
    trial: Trial, model: _Model, upstream: Tensor, move: Callable[[], None], rng: random.Random
) -> Iterator[_Call]:
    case, run = trial.case, model.run
    if case.compiled:
        torch.compiler.reset()
        run = torch.compile(run, backend="aot_eager", fullgraph=True)
    splits = [*_splits(case, rng)] if case.dp else [[case.tokens], [case.tokens], [0]]
    rank = mapping_for(case).rank if case.dp else 0
    for call, counts in enumerate(splits):
        rows = range(start := sum(counts[:rank]), start + counts[rank])
        length = max(counts) if case.dp_padding else len(rows)
        inputs = [_share(t, rows, length).to(trial.device) for t in model.inputs]
        with torch.set_grad_enabled(case.backward):
            result = run(
                *(tensor.requires_grad_(case.backward) for tensor in inputs),
                **{name: _share(ids, rows, length) for name, ids in model.ids.items()},
                all_rank_num_tokens=counts if case.dp_padding or call != 1 else None,
                use_dp_padding=case.dp_padding,
            )
        gradients: tuple[Tensor, ...] = ()
        if case.backward:
            dy = upstream[rows.start : rows.stop].to(result)
            gradients = torch.autograd.grad(result, inputs, dy, materialize_grads=True)
        if case.variant == PARTIAL and case.ranks > 1 and not case.dp and len(rows):
            dist.all_reduce(result)
        yield _Call(counts, rows, result.detach(), gradients)
        move()


def _splits(case: Case, rng: random.Random) -> Iterator[list[int]]:
    """Each rank's tokens in three calls: uneven, then with one rank idle, then with all idle."""
    for busy in (case.ranks, case.ranks - 1):
        cuts = sorted(rng.randint(0, case.tokens) for _ in range(busy - 1))
        counts = [end - start for start, end in itertools.pairwise([0, *cuts, case.tokens])]
        if busy < case.ranks:
            counts.insert(rng.randrange(case.ranks), 0)
        yield counts
    yield [0] * case.ranks


def _share(tensor: Tensor, rows: range, length: int) -> Tensor:
    """A copy of those rows, padded to `length` with NaN or with ids of 0."""
    padding = (0, 0) * (tensor.ndim - 1) + (0, length - len(rows))
    filler = torch.nan if tensor.is_floating_point() else 0
    return F.pad(tensor[rows.start : rows.stop], padding, value=filler)


@contextlib.contextmanager
def _rebalancing(layer: ConfigurableMoE, rng: random.Random) -> Iterator[Callable[[], None]]:
    """Gives a function that moves the experts to other slots, if the layer lets them move."""
    config = layer.model_config
    if config.moe_load_balancer is None or config.expert_memory is not None:
        yield lambda: None
        return

    def move() -> None:
        size, placement = layer.backend.setup.deployment.num_local_slots, layer.placement
        ranks = [rng.sample(placement[i : i + size], size) for i in range(0, len(placement), size)]
        balancer.apply_placement({layer.layer_idx: list(itertools.chain(*ranks[1:], ranks[0]))})

    with MoeLoadBalancer(layer) as balancer:
        yield move
