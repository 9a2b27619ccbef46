"""Calls whose K is not the unit's, recast as calls whose K is.

Shapes: T tokens, H hidden size, K experts per token.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_contracts import MoEImplBase

from .schedulers import Scheduler
from .work import Work, joined


class ColumnFitter:
    """A unit takes up to `top_k` columns, and one row of input for all of them."""

    def __init__(self, scheduler: Scheduler, unit: MoEImplBase) -> None:
        problem = unit.setup.problem
        self._scheduler = scheduler
        self._weights_on_input = problem.apply_router_weight_on_input
        self._most_columns = problem.top_k
        self._least_columns = problem.top_k if unit.input_requirement.fixed_top_k else 1
        self._max_rows = unit.setup.deployment.max_num_tokens

    def weighted_sum(self, work: Work) -> Tensor:
        """[T, H]"""
        columns = work.slot_ids.shape[1]
        width = 1 if self._weights_on_input else self._most_columns
        if columns <= width:
            return self._run(work)
        groups = -(-columns // width)
        sums = (
            self._run_in_groups(_padded(chunk, groups * width), groups, torch.float32)
            .sum(dim=1)
            .to(work.output_dtype)
            for chunk in work.chunks(max(self._max_rows // groups, 1)) or [work]
        )
        return joined(sums, work.x.shape[0])

    def separate_rows(self, work: Work) -> tuple[Tensor, Tensor]:
        """Each expert's output [T, K, H], and the weights [T, K] that are still to be applied."""
        remaining = torch.ones_like(work.weights)
        if not self._weights_on_input:
            work.weights, remaining = remaining, work.weights
        rows = self._run_in_groups(work, work.slot_ids.shape[1], work.output_dtype)
        return rows, torch.where(work.slot_ids >= 0, remaining, 0)

    def _run_in_groups(self, work: Work, groups: int, dtype: torch.dtype) -> Tensor:
        """[T, groups, H]: each token is repeated, once for each group of its columns."""
        (tokens, hidden), width = work.x.shape, work.slot_ids.shape[1] // groups
        repeated = Work(
            work.x.repeat_interleave(groups, dim=0),
            work.slot_ids.view(tokens * groups, width),
            work.weights.view(tokens * groups, width),
            [count * groups for count in work.counts],
            work.fixed_shape,
            dtype,
            work.hooks,
        )
        return self._run(repeated).view(tokens, groups, hidden)

    def _run(self, work: Work) -> Tensor:
        if self._weights_on_input:
            work.x = (work.x * work.weights).to(work.x.dtype)
            work.weights = torch.ones_like(work.weights)
        return self._scheduler.run(_padded(work, self._least_columns))


def _padded(work: Work, columns: int) -> Work:
    if (extra := columns - work.slot_ids.shape[1]) > 0:
        work.slot_ids = F.pad(work.slot_ids, (0, extra), value=-1)
        work.weights = F.pad(work.weights, (0, extra))
    return work
