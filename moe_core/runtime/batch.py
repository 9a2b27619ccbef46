"""The one record that goes through the pipeline, and the one place that cuts it into chunks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

PhaseHook = Callable[[str, int], None]

_UNSET: Any = None  # typed as present, since it is from the stage that sets it onward


class Batch(NamedTuple):
    """One call on one rank.

    Every tensor has a row for each token. Chunking, repeating and the custom op treat them all
    alike, so a new per-token input needs only a field here, and the code that uses it.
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
    routing_hooks: Sequence[Callable[[Tensor, Tensor], tuple[Tensor, Tensor] | None]] = ()
    phase_hooks: Sequence[PhaseHook] = ()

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
