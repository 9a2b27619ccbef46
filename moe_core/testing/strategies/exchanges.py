"""One dispatch and combine, judged by arithmetic. Each rank can work out what all the others send.

Shapes: T tokens, H hidden size.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from moe_core.comm import Communication, TokenBatch
from moe_core.comm.wire import parts_of
from moe_core.row_ops import as_bytes

from ..case import Case
from ..catalog import DTYPES
from ..distributed import mapping_for
from ..inputs import make_batch
from ..trial import Refused, Trial, require, same_bits

# Rows as a unit may quantize them: the dtype of x and of x_sf, and how many values share a column.
QUANTIZED = {
    "fp8": ((torch.float8_e4m3fn, 1), (torch.float32, 128)),
    "nvfp4": ((torch.uint8, 2), (torch.uint8, 16)),
}


def strategy_for(trial: Trial) -> Communication:
    comm = trial.build(mapping=mapping_for(trial.case)).comm
    if comm is None:
        raise ValueError("the reference unit has no exchange of its own")
    return comm


class Exchange:
    """The steps are methods, so that a check can interleave those of several exchanges."""

    def __init__(self, comm: Communication, case: Case, call: int, counts: list[int]) -> None:
        self._comm, self._case, self._counts = comm, case, counts
        self._rank = comm.setup.mapping.tp_rank
        seeds = range(first := (case.seed % 2**20 * 32 + call) * 32, first + case.ranks)
        self._batches = [
            _batch(case.but(tokens=n, seed=s)) for n, s in zip(counts, seeds, strict=True)
        ]
        if comm.supports_adapter_ids and call % 2:
            self._batches = [
                replace(one, adapter_ids=torch.arange(len(one.x), dtype=torch.int32)[:, None] - 1)
                for one in self._batches
            ]
        self._sent = _copy(self._batches[self._rank])
        self._output_dtype = DTYPES[case.output_dtype or case.dtype]

    def run(self) -> Self:
        self.dispatch()
        self.await_rows()
        self.compute()
        self.combine()
        self.await_sums()
        return self

    def dispatch(self) -> None:
        try:
            counts, is_fixed = list(self._counts), self._case.dp_padding
            self._dispatched = self._comm.dispatch(self._sent, counts, is_fixed)
        except ValueError as error:
            if self._case.variant not in QUANTIZED:
                raise
            raise Refused(str(error)) from None  # only now could it know of these rows

    def await_rows(self) -> None:
        self._arrived = self._dispatched.wait()

    def compute(self) -> None:
        self._arrived = _copy(self._arrived)  # from now on, the strategy may overwrite them

    def combine(self) -> None:
        dtype = torch.bfloat16 if self._case.dtype == "bf16" else torch.float32
        rows = self._answers(self._arrived, self._is_here(self._arrived)).to(dtype)
        self._combining = self._comm.combine(self._dispatched, rows, self._output_dtype)

    def await_sums(self) -> None:
        self._sums = self._combining.wait()

    def verify(self) -> None:
        own, when = self._batches[self._rank], f"with token counts {self._counts}"
        sent, arrived = parts_of(self._sent), parts_of(self._arrived)
        require(arrived.keys() == sent.keys(), f"{when}, x_sf or adapter_ids was lost or invented")
        for name, part in parts_of(own).items():
            require(same_bits(sent[name], part), f"{when}, dispatch changed the caller's {name}")
            require(arrived[name].dtype == part.dtype, f"{name} arrived as {arrived[name].dtype}")

        due = sum(map(self._choices, self._batches), Counter[tuple[object, ...]]())
        found = self._choices(self._arrived)
        lost, extra = (due - found).total(), (found - due).total()
        require(
            found == due, f"{when}, {lost} choices are missing or changed, and {extra} are extra"
        )

        # Under tensor parallelism, several ranks answer for each slot.
        expected = (self._answers(own, own.slot_ids >= 0) * self._case.tp).to(self._output_dtype)
        sums, wanted = self._sums, f"{expected.dtype} {list(expected.shape)}"
        fits = (sums.dtype, sums.shape) == (expected.dtype, expected.shape)
        require(fits, f"{when}, the sums are {sums.dtype} {list(sums.shape)}, not {wanted}")
        wrong = int((sums != expected).any(dim=1).sum())
        require(not wrong, f"{when}, {wrong} of {len(sums)} sums are wrong")

    def _is_here(self, batch: TokenBatch) -> Tensor:
        setup = self._comm.setup
        holders = batch.slot_ids.div(setup.deployment.num_local_slots, rounding_mode="floor")
        return holders == setup.mapping.moe_ep_rank

    def _choices(self, batch: TokenBatch) -> Counter[tuple[object, ...]]:
        """Each choice of one of this rank's slots, with all that must come with it."""
        parts = batch.x, batch.x_sf, batch.adapter_ids
        payload = [as_bytes(part).numpy() for part in parts if part is not None]
        ids, weights = batch.slot_ids.tolist(), batch.weights.tolist()
        sums = defaultdict[tuple[int, int], float](float)  # a token's repeats of a slot may merge
        for row, k in self._is_here(batch).nonzero().tolist():
            sums[row, ids[row][k]] += weights[row][k]
        return Counter(
            (slot, weight, *(part[row].tobytes() for part in payload))
            for (row, slot), weight in sums.items()
        )

    def _answers(self, batch: TokenBatch, chosen: Tensor) -> Tensor:
        """[T, H], in place of experts: whole numbers so small that any sum of them is exact."""
        data = as_bytes(batch.x)
        marks = data[:, torch.arange(self._case.hidden) % data.shape[1]] % 3
        ids = batch.slot_ids
        is_repeat = (ids[:, :, None] == ids[:, None, :]).tril(-1).any(dim=2)
        return marks * torch.where(chosen & ~is_repeat, ids % 2 + 1, 0).sum(dim=1, keepdim=True)


def _batch(case: Case) -> TokenBatch:
    made = make_batch(case)
    weights = (made.weights * 2**16).round() / 2**16  # so that sums of them are exact
    batch = TokenBatch(x=made.x, x_sf=None, slot_ids=made.ids, weights=weights)
    if case.variant not in QUANTIZED:
        return batch
    x, x_sf = ((made.x[:, ::step].abs() * 9).to(dtype) for dtype, step in QUANTIZED[case.variant])
    return replace(batch, x=x.contiguous(), x_sf=x_sf.contiguous())


def _copy(batch: TokenBatch) -> TokenBatch:
    return replace(batch, **{name: part.clone() for name, part in parts_of(batch).items()})
