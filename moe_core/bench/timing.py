"""Checking, then timing, the candidates of one case.

A pass is one call for each batch, back to back. Its mean time per call is one sample.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .candidate import Batch, Call, Candidate, CannotRunError
from .machine import now, with_peak_memory
from .reference import check_output
from .weights import ExpertWeights
from .world import World

_LEAST_PASSES = 3
# A shorter pass is repeated, or launching it and waiting for it would weigh on its time.
_LEAST_GPU_SECONDS = 0.005


class WrongOutputError(Exception):
    """A candidate's output failed the check, so it has no time."""


@dataclass(kw_only=True)
class Measurement:
    candidate: Candidate
    run_pass: Callable[[], list[Tensor]]
    error: float
    peak_bytes: int | None
    repeats: int = 1
    seconds: list[float] = field(default_factory=list)  # per call


@dataclass(frozen=True, kw_only=True)
class Timer:
    device: torch.device
    ranks: World
    cuda_graph: bool
    run_times: int
    max_seconds: float

    def check(
        self,
        candidate: Candidate,
        batches: Sequence[Batch],
        expected: Callable[[ExpertWeights], Mapping[Batch, Tensor]],
    ) -> Measurement:
        """Run one pass as it will be timed, which also warms up, and check all its outputs."""
        if self.cuda_graph and not candidate.capturable:
            raise CannotRunError("it waits for the device, so a CUDA graph cannot capture it")
        calls = candidate.prepare(batches)
        first, peak_bytes = with_peak_memory(calls[0], self.device)
        outputs = [first, *(call() for call in calls[1:])]
        run_pass = _captured(calls) if self.cuda_graph else lambda: [call() for call in calls]
        if self.cuda_graph:
            outputs = run_pass()
        rows = expected(candidate.weights)
        results = [
            check_output(output, batch, rows[batch], candidate.tolerance)
            for output, batch in zip(outputs, batches, strict=True)
        ]
        if fault := self.ranks.first_fault(next((f for _, f in results if f), None)):
            raise WrongOutputError(fault)
        return Measurement(
            candidate=candidate,
            run_pass=run_pass,
            error=max(self.ranks.gather(max(error for error, _ in results))),
            peak_bytes=peak_bytes,
        )

    def time(
        self,
        measurements: Sequence[Measurement],
        calls: int,
        after_round: Callable[[], None] = lambda: None,
    ) -> None:
        """Let the candidates take turns, so that a slow spell of the machine meets them all."""
        if self.device.type == "cuda":
            for measurement in measurements:
                measurement.repeats = math.ceil(_LEAST_GPU_SECONDS / self._seconds(measurement))
        for _ in range(self.run_times):
            due = [
                m
                for m in measurements
                if len(m.seconds) < _LEAST_PASSES or calls * sum(m.seconds) < self.max_seconds
            ]
            if not due:
                return
            for measurement in due:
                measurement.seconds.append(self._seconds(measurement) / calls)
            after_round()

    def _seconds(self, measurement: Measurement) -> float:
        """Of one pass, on the slowest rank."""
        self.ranks.barrier()
        start = now(self.device)
        for _ in range(measurement.repeats):
            measurement.run_pass()
        return max(self.ranks.gather(now(self.device) - start)) / measurement.repeats


def _captured(calls: Sequence[Call]) -> Callable[[], list[Tensor]]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [call() for call in calls]
    for output in outputs:
        output.zero_()  # so that what is checked comes from a replay

    # The graph holds only addresses. `inputs` keeps the tensors behind them alive.
    def replay(inputs: Sequence[Call] = calls) -> list[Tensor]:
        graph.replay()
        return outputs

    return replay
