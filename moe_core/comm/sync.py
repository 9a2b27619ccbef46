"""Keeping the ranks in step through one call, and telling each how many tokens the others have.

The ranks exchange a message before each collective. A rank that has failed sends its error instead,
so that all raise, and none waits for rows that will never come.
"""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, TypeVarTuple

import torch
from torch import Tensor

from .base import Communication
from .errors import MoERankError
from .ranks import Ranks

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")

_ACTION = "calling a layer"
_SAMPLED_TOKENS, _SAMPLED_VALUES = 5, 8


class CallSync:
    """For one call. If not `is_active` it sends nothing, and trusts the counts that it is given."""

    def __init__(self, ranks: Ranks, comm: Communication, use_dp: bool, is_active: bool) -> None:
        self._ranks, self._comm, self._use_dp, self._is_active = ranks, comm, use_dp, is_active
        self._header: tuple[dict[str, Any], dict[str, Any]] | None = None  # until it is sent
        self._in_collective = self._some_rank_has_hooks = False
        self._is_one_call = False

    def begin(
        self, x: Tensor, ids: Tensor, given: Any, padded: bool, hooks: bool, same: dict[str, Any]
    ) -> list[int]:
        """The rows, padding included, of each rank that has its own. All must agree on `same`."""
        rows = len(x)
        counts = None if given is None else [*map(int, given)]
        if counts is not None:
            self._check_own_count(counts, padded, rows)
        is_even = padded or not self._use_dp
        if self._is_active:
            own: dict[str, Any] = {"rows": rows, "counts": counts, "hooks": hooks}
            same = same | {"use_dp_padding": padded, "number of tokens": rows if is_even else None}
            self._header = own | {"sample": None if self._use_dp else _sample(x, ids)}, same
        if is_even:
            return [rows] * (self._ranks.size if self._use_dp else 1)
        return self.check() or counts or [rows]

    def all_took_one_call(self) -> bool:
        """Called after `begin` by a rank that ran its block in one call.

        If any rank ran it step by step, all must: the two ways may break a near tie differently.
        """
        self._is_one_call = True
        self.check()
        return self._is_active

    def collective(
        self, start: Callable[[*_Arguments], _Result], *arguments: *_Arguments
    ) -> _Result:
        """`start(*arguments)`, once it is certain that every rank will do the same."""
        self.check()
        return self._start(start, *arguments)

    def exchange(self, start: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        """As `collective`, for a method of the strategy."""
        if self._header is not None or not self._comm._hears_errors:
            self.check()
        return self._start(start, *arguments)

    def _start(self, start: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        self._in_collective = True
        result = start(*arguments)
        self._in_collective = False
        return result

    def after_last_collective(self) -> None:
        """A message costs as much as a collective, so only a phase hook's failure earns another."""
        self._is_active = self._is_active and self._some_rank_has_hooks

    def fail(self, error: Exception) -> NoReturn:
        """Raise, and have the other ranks raise too if they can still be told."""
        if not self._is_active or self._in_collective:
            raise error
        self._ranks.report_failure(_ACTION, error, self._comm.all_gather_bytes)
        raise MoERankError(
            f"rank {self._ranks.index} failed at {_ACTION}: {type(error).__name__}: {error}"
        ) from error

    def check(self) -> list[int] | None:
        """Raises if any rank has failed. The first also compares the calls, and gives counts."""
        if not self._is_active:
            return None
        (own, same), self._header = self._header or ({}, {}), None
        self._in_collective = True  # whatever is raised here is raised on every rank
        own = own and own | {"one call": self._is_one_call}
        headers = self._ranks.gather(_ACTION, own, same, self._comm.all_gather_bytes)
        if own and len({header["one call"] for header in headers}) > 1:
            if self._is_one_call:
                self._is_active = self._in_collective = False
                return None
            # The one-call ranks start again step by step, and send a new header.
            headers = self._ranks.gather(_ACTION, own, same, self._comm.all_gather_bytes)
        all_rows = None
        if own:
            all_rows = [header["rows"] for header in headers]
            self._some_rank_has_hooks = any(header["hooks"] for header in headers)
            if self._use_dp:
                _check_claims(headers, [] if same["use_dp_padding"] else all_rows)
            else:
                _check_same_tokens([header["sample"] for header in headers])
        self._in_collective = False
        return all_rows

    def _check_own_count(self, counts: list[int], padded: bool, rows: int) -> None:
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


def _check_claims(headers: list[dict[str, Any]], true_counts: list[int]) -> None:
    """The counts that callers gave must agree with each other, and with the true ones if known."""
    claims = [claim for claim in (true_counts, *(header["counts"] for header in headers)) if claim]
    if other := next((claim for claim in claims if claim != claims[0]), None):
        raise MoERankError(f"the ranks differ in all_rank_num_tokens: {claims[0]} and {other}")


def _sample(x: Tensor, expert_ids: Tensor) -> list[list[float]]:
    """A few values of a few tokens. Those of a token without an expert do not matter."""
    rows = slice(None, None, len(x) // _SAMPLED_TOKENS + 1)
    pairs = zip(x[rows, :_SAMPLED_VALUES].tolist(), expert_ids[rows].tolist(), strict=True)
    return [values if max(ids) >= 0 else [0] * len(values) for values, ids in pairs]


def _check_same_tokens(samples: list[list[list[float]]]) -> None:
    """Ranks may differ by rounding, or in a row of rubbish. Most rows must plainly differ."""
    if all(sample == samples[0] for sample in samples):
        return
    values = torch.tensor(samples, dtype=torch.float64, device="cpu")
    sizes, distances = values.norm(dim=2), (values - values[0]).norm(dim=2)
    differs = distances > (sizes + sizes[0]) / 4
    is_other = 2 * differs.sum(dim=1) > (sizes[0] > 0).sum()
    if is_other.any():
        raise MoERankError(
            f"ranks 0 and {int(is_other.int().argmax())} were given different tokens. If each rank "
            "has its own, set enable_attention_dp=True in the Mapping"
        )
