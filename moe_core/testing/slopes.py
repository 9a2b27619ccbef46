"""Gradients, held to the oracle's slope along one direction for each token."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from . import tolerance
from .case import Case
from .catalog import DTYPES
from .decoding import Array, to_float64
from .inputs import make_batch
from .oracle import Expectation
from .trial import Broken

_STEP, _WIDE_STEP = 1e-6, 1e-5


class Slopes:
    """Of `expect(*inputs)`, whose inputs are [T, any], against a seeded `upstream` gradient."""

    def __init__(self, case: Case, inputs: Sequence[Tensor]) -> None:
        self._case, self._inputs = case, [tensor.double() for tensor in inputs]
        self.upstream = make_batch(case.but(seed=case.seed + 1)).x.to(
            DTYPES[case.output_dtype or case.dtype]
        )
        # Equal logits move alike, so that a tie stays one.
        self._along = [(50 * tensor.nan_to_num() + 1).sin() for tensor in self._inputs]

    def expected(self, expect: Callable[..., Expectation]) -> Array:
        """NaN for a row that lies so near a clamp's or a ReLU's corner that it has two slopes."""
        near, wide = (self._slopes(expect, step) for step in (_STEP, _WIDE_STEP))
        return np.where(np.isclose(near, wide, rtol=1e-6, atol=1e-6), near, np.nan)

    def _slopes(self, expect: Callable[..., Expectation], size: float) -> Array:
        ahead, behind = (
            expect(*(t + step * along for t, along in zip(self._inputs, self._along, strict=True)))
            for step in (size, -size)
        )
        change = (ahead.values - behind.values) / (2 * size)
        return np.asarray((change * to_float64(self.upstream)).sum(axis=1))

    def verify(self, gradients: Sequence[Tensor], rows: list[int], right: Array) -> None:
        """`gradients` are those of `rows` alone, and `right` is `expected` of all rows."""
        case = self._case
        roundoff = tolerance.dtype_rounding(
            case.problem.dtype, max(case.hidden, case.width)
        ).roundoff
        if case.activation_format:  # the unit may compute its rows again as it did at first
            roundoff += tolerance.quantized_rounding(case.activation_format).roundoff
        found = torch.cat([gradient.cpu().double() for gradient in gradients], dim=1)
        if not found.isfinite().all():
            raise Broken("the slopes are wrong: a gradient is not finite")
        terms = to_float64(found * torch.cat(self._along, dim=1)[rows])
        allowed = tolerance.GRADIENT_MARGIN * roundoff * np.linalg.norm(terms, axis=1)
        got = terms.sum(axis=1)
        for index in np.flatnonzero(
            ~(np.abs(got - right[rows]) <= allowed) & ~np.isnan(right[rows])
        ):
            row = rows[index]
            raise Broken(f"the slopes are wrong: row {row} has {got[index]}, expected {right[row]}")
