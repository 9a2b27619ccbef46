"""`expert_memory` around a unit: it has fewer slots than experts, and they are refilled."""

import functools
import tempfile

import torch

from moe_core.tensors import bytes_per_slot

from ..case import Case
from ..subject import Subject
from ..trial import Refused, Trial, check, require, same_bits


def _cases(subject: Subject) -> list[Case]:
    return subject.biased(subject.each_kernel, eplb=True)


@check("cache", _cases)
def _cache(trial: Trial) -> None:
    """the answer is the same with fewer slots than experts, whichever expert is in which"""
    each = bytes_per_slot(trial.layer.backend.weights)
    with tempfile.TemporaryDirectory() as folder:
        try:
            layer = trial.build(
                expert_memory=(trial.case.experts - 1) * each, expert_cache_dir=folder
            )
        except ValueError as error:
            raise Refused(str(error)) from None
        experts = trial.load(layer)
        for rows in (slice(1), slice(1, 2), slice(None), slice(-1, None), slice(1)):
            batch = trial.batch[rows]
            trial.verify(trial.run(batch, layer), trial.expect(batch, experts), f"for rows {rows}")


@check("sum_order", lambda subject: subject.each_kernel)
def _sum_order(trial: Trial) -> None:
    """sums_in_order: a token's bits are those of its choices' fp32 results, added in turn"""
    if not trial.subject.unit.capabilities.sums_in_order:
        raise Refused("it does not declare sums_in_order")
    run = functools.partial(trial.layer.forward_routed, output_dtype=torch.float32)
    x, ids, weights = trial.batch.on(trial.device)
    pairs = x.repeat_interleave(ids.shape[1], dim=0), ids.reshape(-1, 1), weights.reshape(-1, 1)
    total = functools.reduce(torch.add, run(*pairs).view(*ids.shape, -1).unbind(1))
    require(same_bits(run(x, ids, weights), total), "adding the choices' results gave other bits")


CHECKS = (_cache, _sum_order)
