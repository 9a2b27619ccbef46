"""The unit under test, and the cases that follow from what it accepts."""

import functools
import inspect
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from moe_contracts import (
    MoEDeployment,
    MoEEligibility,
    MoEEnvironment,
    MoEImplBase,
    MoEProblem,
    MoERejectReason,
)
from moe_core.comm import Communication
from moe_core.resolution.eligibility import judge

from .case import Case
from .catalog import ACTIVATION_FORMATS, ACTIVATIONS, DTYPES, FORMATS, base_name

Size = Literal["small", "normal", "large"]

_SHAPE_REASONS = (MoERejectReason.SHAPE_UNALIGNED, MoERejectReason.SHAPE_UNSUPPORTED)
_EXPERTS_AND_TOP_K = ((5, 3), (8, 2), (8, 1), (32, 4), (128, 8))


@dataclass(frozen=True, kw_only=True)
class Subject:
    unit: type[MoEImplBase]
    device: torch.device
    environment: MoEEnvironment
    size: Size = "normal"
    formats: Collection[str] = ()  # empty: all
    dtypes: Collection[torch.dtype] = ()
    ranks: int = 1
    seed: int = 0
    strategy: type[Communication] | None = None  # if set, this is under test, and not the unit

    @property
    def tested(self) -> type[MoEImplBase] | type[Communication]:
        return self.strategy or self.unit

    @property
    def is_small(self) -> bool:
        return self.size == "small"

    def deployment(self, problem: MoEProblem) -> MoEDeployment:
        return MoEDeployment(
            env=self.environment,
            num_local_slots=problem.num_experts,
            local_intermediate_size=problem.intermediate_size,
        )

    def verdict(self, problem: MoEProblem) -> MoEEligibility:
        """Whether the unit accepts the problem on a single rank."""
        if inspect.isabstract(self.unit):
            return MoEEligibility.refuse(MoERejectReason.PLUGIN_BROKEN, "it is abstract")
        return judge(self.unit, problem, self.deployment(problem))

    def vary(self, case: Case, **changes: Any) -> Case:
        """`case` with each of the changes that the unit accepts."""
        for name, value in changes.items():
            if self.verdict((changed := case.but(**{name: value})).problem):
                case = changed
        return case

    def biased(self, cases: Iterable[Case], **changes: Any) -> list[Case]:
        """`cases` with these changes, and with expert biases where the unit accepts them."""
        return [self.vary(case, bias=True).but(**changes) for case in cases]

    def warmed(self, cases: Sequence[Case]) -> Iterator[Case]:
        """Cases for a cache that starts late: after many decode or prefill calls, or on big layers.

        All tokens choose the same experts, so each of those is used in every call.
        """
        for case in (self.vary(case, top_k=2).but(ids="skewed") for case in cases):
            yield case.but(tokens=1, warm_up=20 if self.is_small else 300)
            if not self.is_small:
                yield case.but(tokens=300, warm_up=20)
        for case in () if self.is_small else cases[:1]:
            case = case.but(ids="skewed", tokens=8)
            yield case.but(warm_up=300)
            yield self.vary(case, top_k=2, experts=2, hidden=1024, width=1024).but(warm_up=20)

    @functools.cached_property
    def searches(self) -> list[tuple[Case, MoEEligibility]]:
        """For each format, activation format and dtype: a small accepted case, or a refusal."""
        found = []
        for name, x_format, dtype in itertools.product(FORMATS, ("", *ACTIVATION_FORMATS), DTYPES):
            start = Case(dtype=dtype, format=name, activation_format=x_format, seed=self.seed)
            if self.formats and not {name, base_name(name), start.format_label} & set(self.formats):
                continue
            if self.dtypes and DTYPES[dtype] not in self.dtypes:
                continue
            case, verdict = self._search(start)
            if not x_format or verdict.activation_format:
                found.append((case, verdict))
        return found

    def _search(self, start: Case) -> tuple[Case, MoEEligibility]:
        refusals = []
        for activation in ACTIVATIONS:
            for case in _shapes(start.but(activation=activation)):
                verdict = self.verdict(case.problem)
                if verdict.reason not in _SHAPE_REASONS:
                    break
            if verdict.reason is not MoERejectReason.ACTIVATION_UNSUPPORTED:
                return case, verdict
            refusals.append((case, verdict))
        return refusals[0]

    @functools.cached_property
    def accepted(self) -> list[Case]:
        return [case for case, verdict in self.searches if verdict]

    @property
    def refusal(self) -> str:
        """Why the unit accepts nothing here, or "" if it does."""
        details = [verdict.detail for _, verdict in self.searches]
        missing = [v.detail for _, v in self.searches if v.reason is MoERejectReason.DEP_MISSING]
        unasked = "it quantizes activations to none of the formats that were asked for"
        return "" if self.accepted else next(iter(missing + details), unasked)

    @property
    def first(self) -> list[Case]:
        return self.accepted[:1]

    @functools.cached_property
    def each_dtype(self) -> list[Case]:
        first = {case.dtype: case for case in reversed(self.accepted)}
        return [first[dtype] for dtype in DTYPES if dtype in first]

    @functools.cached_property
    def each_format(self) -> list[Case]:
        """One case for each variant of each format, cycling through the dtypes."""
        groups = itertools.groupby(self.accepted, lambda c: (c.format, c.activation_format))
        variants = [list(group) for _, group in groups]
        return [cases[index % len(cases)] for index, cases in enumerate(variants)]

    @functools.cached_property
    def each_kernel(self) -> list[Case]:
        """One case for each format: its last variant, which has the most optional tensors."""
        cases = list({case.format_label: case for case in self.each_format}.values())
        return self.first if self.is_small else cases

    @property
    def is_interpreted(self) -> bool:
        """Whether the unit runs here only because Triton's interpreter is on."""
        compiled = replace(self, environment=replace(self.environment, triton_interpreter=False))
        return any(not compiled.verdict(case.problem) for case in self.first)


def _shapes(case: Case) -> Iterator[Case]:
    """Smallest first. H and I differ, and each spans several of the format's blocks."""
    block = FORMATS[case.format].shard_multiple
    for experts, top_k in _EXPERTS_AND_TOP_K:
        for step in (step for step in (32, 64, 128, 256, 512) if step >= block):
            for hidden, width in ((2 * step, 3 * step), (4 * step, 2 * step)):
                yield case.but(experts=experts, top_k=top_k, hidden=hidden, width=width)
