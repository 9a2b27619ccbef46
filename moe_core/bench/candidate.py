"""Something that is timed: one of our units, or a peer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .weights import ExpertWeights

Call = Callable[[], Tensor]

# The relative error that a row may have, by the dtype or format of the activations.
_TOLERANCES: dict[torch.dtype | str | None, float] = {
    None: 0.0,
    torch.float32: 0.002,
    torch.float16: 0.005,
    torch.bfloat16: 0.03,
    "int8": 0.05,
    "fp8": 0.12,
    "mxfp8": 0.12,
    "nvfp4": 0.35,
    "mxfp4": 0.35,
}


class CannotRunError(Exception):
    """A candidate does not cover this case. The report lists it as not run, with the reason."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    """The input of one call on this rank, and one rank's mean share of the work that it causes."""

    layer: int
    x: Tensor  # [T, H]
    ids: Tensor  # int32 [T, K]; -1 only in an imitated rank's share
    weights: Tensor  # fp32 [T, K]
    pairs: float  # (token, expert) pairs to compute
    experts: float  # experts to read
    logits: Tensor | None = None  # fp32 [T, E]; an imitated rank's rows arrive routed
    is_forced: bool = False  # the model's method does not choose `ids` on these logits


@dataclass(frozen=True, kw_only=True, eq=False)
class Candidate(ABC):
    name: str
    weights: ExpertWeights  # its output is checked against these
    format_label: str
    is_peer: bool = True
    activation_formats: tuple[str | None, ...] = ()  # that it quantizes activations to
    capturable: bool = True

    @abstractmethod
    def prepare(self, batches: Sequence[Batch]) -> list[Call]:
        """One call for each batch, all of one shape. What is done here is not timed."""

    def phases(self, batches: Sequence[Batch]) -> dict[str, tuple[float, float]]:
        """Seconds and bytes sent, per call and phase, if it has phases."""
        return {}

    def settle(self) -> None:  # noqa: B027
        """Wait, after a pass, until its own threads have left the cores. This is not timed."""

    def close(self) -> None:  # noqa: B027
        """Release what must not wait for the garbage collector."""

    @property
    def tolerance(self) -> float:
        formats = (self.weights.problem.dtype, *self.activation_formats)
        return sum(_TOLERANCES[each] for each in formats)
