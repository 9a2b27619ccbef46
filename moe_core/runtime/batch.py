"""The one record that goes through the pipeline, and the one place that cuts it into chunks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from moe_contracts import MoEBorrowedWeights, MoELoraFactors
from moe_core.store.adapters import Adapter

PhaseHook = Callable[[str, int], None]
BoundHook = Callable[[Tensor, Tensor], tuple[Tensor, Tensor] | None]  # sees ids and weights

_PROJECTIONS = ("w1", "w3", "w2")
_UNSET: Any = None  # typed as present, since it is from the stage that sets it onward


class Batch(NamedTuple):
    """One call on one rank.

    Every tensor field has a row for each token. Chunking, repeating and the custom op treat them
    all alike, so a new per-token input needs only a field here, and the code that uses it.
    """

    x: Tensor  # [..., H] from the caller, and [T, H] once it is checked
    counts: Any = None  # T on each rank that has tokens of its own; the caller's may be None
    padded: bool | None = False  # every rank has as many rows as the one with the most tokens
    output_dtype: Any = None  # None stands for the dtype of `x`, until the call is routed
    router_logits: Tensor | None = None  # [..., E]
    input_ids: Tensor | None = None
    expert_ids: Tensor = _UNSET  # [..., K]
    weights: Tensor = _UNSET  # [..., K]
    slot_ids: Tensor = _UNSET  # int32 [T, K]
    x_sf: Tensor | None = None  # the scales of `x`, once the unit has quantized it
    unfinalized: bool = False  # the result is each expert's row, not their weighted sum
    routing_hooks: Sequence[BoundHook] = ()
    phase_hooks: Sequence[PhaseHook] = ()
    adapter_ids: Tensor | None = None  # int32 [T, 1] once it is checked
    # The call's own, in place of the loaded ones, with an entry for each expert. Without
    # `adapter_ids`, every token takes the first.
    adapters: Sequence[Adapter] = ()
    borrowed: MoEBorrowedWeights | None = None
    dy: Tensor = _UNSET  # the result's gradient, in a backward pass
    routes_in_torch: bool = False  # so that a backward op finds the same bits
    is_replay: bool = False  # a backward op wants only the call's graph

    def has_adapters(self) -> bool:
        return self.adapter_ids is not None or len(self.adapters) > 0

    def flatten(self) -> tuple[dict[str, Tensor], list[float]]:
        """All of its tensors by name, and three scales for each adapter."""
        tensors, scales = self.tensors(), []
        if self.borrowed is not None:
            w = self.borrowed
            own = {"w1": w.w1, "w3": w.w3, "w2": w.w2, "b1": w.b1, "b3": w.b3, "b2": w.b2}
            tensors |= {f"borrowed.{name}": t for name, t in own.items() if t is not None}
        for index, adapter in enumerate(self.adapters):
            scales += [adapter[name].scale if name in adapter else 0 for name in _PROJECTIONS]
            for name, f in adapter.items():
                tensors |= {f"adapter.{index}.{name}.a": f.a, f"adapter.{index}.{name}.b": f.b}
        return tensors, scales

    @staticmethod
    def unflatten(tensors: Mapping[str, Tensor], scales: Sequence[float]) -> "Batch":
        fields: dict[str, Any] = {name: t for name, t in tensors.items() if "." not in name}
        if "borrowed.w1" in tensors:
            names = "w1", "w3", "w2", "b1", "b3", "b2"
            weights: dict[str, Any] = {name: tensors.get(f"borrowed.{name}") for name in names}
            fields["borrowed"] = MoEBorrowedWeights(**weights)
        adapters: list[dict[str, MoELoraFactors]] = [{} for _ in scales[::3]]
        for place, scale in enumerate(scales):
            index, name = place // 3, _PROJECTIONS[place % 3]
            if (a := tensors.get(f"adapter.{index}.{name}.a")) is not None:
                adapters[index][name] = MoELoraFactors(
                    a, tensors[f"adapter.{index}.{name}.b"], scale
                )
        return Batch(**fields, adapters=adapters)

    def but(self, **changes: Any) -> "Batch":
        return self._replace(**changes)

    def tensors(self) -> dict[str, Tensor]:
        fields = zip(self._fields, self, strict=True)
        return {name: t for name, t in fields if isinstance(t, Tensor)}

    def map_rows(self, change: Callable[[Tensor], Tensor], **changes: Any) -> "Batch":
        return self.but(**{name: change(t) for name, t in self.tensors().items()} | changes)

    def run_phase_hooks(self, phase: str, bytes_sent: int = 0) -> None:
        for hook in self.phase_hooks:
            hook(phase, bytes_sent)


def in_chunks(
    batch: Batch, size: int, run: Callable[[Iterator[Batch]], Iterator[Tensor]]
) -> Tensor:
    """Give `run` chunks of at most `size` rows, and join its results.

    Every rank gets the same number of chunks, so some may be empty. `run` may start on a chunk
    before it yields the result of the one before.
    """

    def chunk(start: int) -> Batch:
        counts = [min(max(count - start, 0), size) for count in batch.counts]
        return batch.map_rows(lambda rows: rows[start : start + size], counts=counts)

    most = max(batch.counts)
    results = run(iter([batch]) if most <= size else map(chunk, range(0, most, size)))
    y = next(results)  # not torch.cat: each result is freed once it is copied
    filled = len(y)
    if filled < len(batch.x):
        y = F.pad(y, (0, 0, 0, len(batch.x) - filled))
    for rows in results:
        y[filled : filled + len(rows)] = rows
        filled += len(rows)
    return y
