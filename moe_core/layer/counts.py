"""How many tokens each rank has. A rank that guessed would strand or corrupt the others."""

import zlib
from typing import NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_core.comm.ranks import MoERankError, Ranks

from .call import Call

_FAILED = -1
_SAMPLED_TOKENS, _SAMPLED_VALUES = 5, 8
_SAMPLES = _SAMPLED_TOKENS * _SAMPLED_VALUES
_MANNER = (
    "the layer that they call",
    "experts per token",
    "use_dp_padding",
    "forward_unfinalized",
    "output_dtype",
    "number of tokens",
)


class TokenCounts:
    """Settles the counts of one call with one small exchange, which also spreads any error."""

    def __init__(
        self, ranks: Ranks, layer: int, use_dp: bool, exchanges: bool, on_host: bool
    ) -> None:
        """`layer` is the same on all ranks; `exchanges` says if a call has any collective."""
        self._ranks, self._layer, self._use_dp = ranks, layer, use_dp
        self._exchanges, self._on_host = exchanges, on_host
        self.own = ranks.index if use_dp else 0  # this rank's place in all_rank_num_tokens

    def check(self, counts: list[int], padded: bool, rows: int) -> None:
        """What a rank can see for itself."""
        ranks = self._ranks
        if not self._use_dp:
            if len(counts) not in (1, ranks.size) or set(counts) != {rows}:
                raise ValueError(f"all_rank_num_tokens is {counts}, but x has {rows} tokens")
        elif len(counts) != ranks.size or min(counts) < 0:
            raise ValueError(f"all_rank_num_tokens is {counts}, for {ranks.size} ranks")
        elif rows != (expected := max(counts) if padded else counts[ranks.index]):
            raise ValueError(
                f"x has {rows} tokens on rank {ranks.index}, but all_rank_num_tokens={counts} "
                f"with use_dp_padding={padded} means {expected}"
            )

    def settle(self, call: Call, x: Tensor, ids: Tensor) -> list[int]:
        """The rows of each rank that has its own, padding included."""
        rows, columns = ids.shape
        if not self._confers(call):
            if not self._use_dp:
                return [rows]
            return [rows] * self._ranks.size if call.padded else [*map(int, call.counts or ())]
        given = _digest([*map(int, call.counts)]) if call.counts and self._use_dp else 0
        manner = (
            self._layer,
            columns,
            int(call.padded),
            call.unfinalized_columns,
            0 if self._use_dp else _digest(call.output_dtype),
            rows if call.padded or not self._use_dp else 0,
        )
        headers = self._ranks.gather_ints([rows, given, *manner, *self._sample(x, ids)])
        all_rows = [header[0] for header in headers]
        if _FAILED in all_rows:
            rank = all_rows.index(_FAILED)
            cause = self._ranks.gather_json("failing in forward", None)[rank]
            raise MoERankError(f"rank {rank} failed in forward: {cause}")
        for position, name in enumerate(_MANNER, start=2):
            if len({header[position] for header in headers}) > 1:
                raise MoERankError(f"the ranks differ in {name}; they have {all_rows} tokens")
        # Padded rows say nothing of the real counts; each rank has checked that its own fit.
        claims = {header[1] for header in headers} | {0 if call.padded else _digest(all_rows)}
        if len(claims - {0}) > 1:
            raise MoERankError(
                f"the ranks differ in all_rank_num_tokens; they have {all_rows} tokens"
            )
        if self._use_dp:
            return all_rows
        _check_same_tokens([header[-_SAMPLES:] for header in headers])
        return [rows]

    def mask_padding(self, call: Call, ids: Tensor) -> Tensor:
        """`ids`, with no expert for the rows that only pad."""
        if call.padded and call.counts is not None:
            ids = ids.clone()
            ids[call.counts[self.own] :] = -1
        return ids

    def fail(self, call: Call, error: Exception) -> NoReturn:
        """Raise `error`, and have the other ranks raise too."""
        if self._confers(call):
            self._ranks.gather_ints([_FAILED] * (2 + len(_MANNER) + _SAMPLES))
            self._ranks.gather_json("failing in forward", f"{type(error).__name__}: {error}")
        raise error

    def _confers(self, call: Call) -> bool:
        # On a GPU the exchange would make the host wait, so counts that are known are trusted.
        is_known = not self._use_dp or call.padded or call.counts is not None
        return self._exchanges and (self._on_host or not is_known)

    def _sample(self, x: Tensor, ids: Tensor) -> list[int]:
        """The bits of a few values of a few tokens, where every rank should have the same."""
        if self._use_dp:
            return [0] * _SAMPLES
        rows = slice(None, None, len(x) // _SAMPLED_TOKENS + 1)
        has_expert = ids[rows].amax(dim=1, keepdim=True) >= 0
        values = x[rows, :_SAMPLED_VALUES].float().where(has_expert, 0)
        padding = (0, _SAMPLED_VALUES - values.shape[1], 0, _SAMPLED_TOKENS - len(values))
        return F.pad(values, padding).view(torch.int32).flatten().tolist()


def _check_same_tokens(samples: list[list[int]]) -> None:
    """Ranks may differ by rounding, or in a row of rubbish. Most rows must plainly differ."""
    if all(sample == samples[0] for sample in samples):
        return
    bits = torch.tensor(samples, dtype=torch.int32, device="cpu")
    values = bits.view(torch.float32).view(len(samples), _SAMPLED_TOKENS, -1).double()
    sizes, distances = values.norm(dim=2), (values - values[0]).norm(dim=2)
    differs = distances > (sizes + sizes[0]) / 4
    is_other = 2 * differs.sum(dim=1) > (sizes[0] > 0).sum()
    if is_other.any():
        raise MoERankError(
            f"ranks 0 and {int(is_other.int().argmax())} were given different tokens. If each rank "
            "has its own, set enable_attention_dp=True in the Mapping"
        )


def _digest(value: object) -> int:
    return zlib.crc32(repr(value).encode()) + 1
