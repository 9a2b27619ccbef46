"""Checking, then timing, the candidates of one case.

A pass is one call for each batch, back to back. Its mean time per call is one sample.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .candidate import Batch, Call, Candidate, CannotRunError
from .machine import now, with_peak_memory
from .plan import Plan
from .reference import check_output, expected_rows

_LEAST_PASSES = 3
# A shorter pass is repeated, so that launch and sync overhead does not dominate its time.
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


class Timer:
    """Checks and times candidates on any of `cases`, each a list of batches."""

    def __init__(self, plan: Plan, cases: Iterable[Sequence[Batch]], max_seconds: float) -> None:
        self._device, self._ranks, self._max_seconds = plan.device, plan.ranks, max_seconds
        self._cuda_graph, self._run_times = plan.settings.cuda_graph, plan.settings.run_times
        every_batch = [batch for batches in cases for batch in batches]
        self._expected = functools.cache(lambda weights: expected_rows(weights, every_batch))

    def check(self, candidate: Candidate, batches: Sequence[Batch]) -> Measurement:
        """Run one pass as it will be timed, which also warms up, and check all its outputs."""
        if self._cuda_graph and not candidate.capturable:
            raise CannotRunError("it waits for the device, so a CUDA graph cannot capture it")
        calls = candidate.prepare(batches)
        if batches[0].x.requires_grad:
            calls = [
                functools.partial(_with_backward, *pair)
                for pair in zip(calls, batches, strict=True)
            ]
        first, peak_bytes = with_peak_memory(calls[0], self._device)
        outputs = [first, *(call() for call in calls[1:])]
        run_pass = _captured(calls) if self._cuda_graph else lambda: [call() for call in calls]
        if self._cuda_graph:
            outputs = run_pass()
        candidate.settle()
        rows = self._expected(candidate.weights)
        results = [
            check_output(output, batch, rows[batch], candidate.tolerance)
            for output, batch in zip(outputs, batches, strict=True)
        ]
        if wrong := self._ranks.first_error(next((why for _, why in results if why), None)):
            raise WrongOutputError(wrong)
        return Measurement(
            candidate=candidate,
            run_pass=run_pass,
            error=max(self._ranks.gather(max(error for error, _ in results))),
            peak_bytes=peak_bytes,
        )

    def time(
        self,
        measurements: Sequence[Measurement],
        calls: int,
        after_round: Callable[[], None] = lambda: None,
    ) -> None:
        """Interleave the candidates' passes, so that noise on the machine affects them alike."""
        if self._device.type == "cuda":
            for measurement in measurements:
                measurement.repeats = math.ceil(_LEAST_GPU_SECONDS / self._seconds(measurement))
        for _ in range(self._run_times):
            due = [
                m
                for m in measurements
                if len(m.seconds) < _LEAST_PASSES or calls * sum(m.seconds) < self._max_seconds
            ]
            if not due:
                return
            for measurement in due:
                measurement.seconds.append(self._seconds(measurement) / calls)
                measurement.candidate.settle()
            after_round()

    def _seconds(self, measurement: Measurement) -> float:
        """Of one pass, on the slowest rank."""
        self._ranks.barrier()
        start = now(self._device)
        for _ in range(measurement.repeats):
            measurement.run_pass()
        return max(self._ranks.gather(now(self._device) - start)) / measurement.repeats


def _with_backward(call: Call, batch: Batch) -> Tensor:
    with torch.enable_grad():
        if not (y := call()).requires_grad:
            raise CannotRunError("it has no backward pass")
    torch.autograd.grad(y, (batch.x, batch.weights), batch.x.detach())
    return y.detach()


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
