"""Running a trial on several ranks."""

from collections.abc import Callable
from dataclasses import replace

import torch.distributed as dist

from moe_core.config import Mapping

from .case import Case
from .subject import Subject
from .trial import Broken, Refused, Skipped, Trial


def mapping_for(case: Case) -> Mapping:
    """The case's layout, as this process sees it."""
    return Mapping(
        case.ranks,
        dist.get_rank() if case.ranks > 1 else 0,
        tp_size=case.ranks,
        moe_tp_size=case.tp,
        moe_ep_size=case.ranks // case.tp,
        enable_attention_dp=case.dp,
    )


def on_each_rank(trial: Trial, run: Callable[[Trial], None]) -> None:
    """`run` is a module-level function. To leave no rank waiting, it verifies results last."""
    if trial.pool is None:
        return run(trial)
    if trial.device.type != "cpu":
        raise Skipped("the kit's ranks are CPU processes")
    # `replace` leaves the subject's cached searches behind, which no rank needs.
    outcomes = trial.pool.run(_outcome, run, replace(trial.subject), trial.case)
    for rank, outcome in enumerate(outcomes):
        if isinstance(outcome, Broken):
            raise Broken(f"on rank {rank}, {outcome}")
    if any(outcomes) and not all(outcomes):
        raise Broken(f"only some ranks declined the case: {outcomes}")
    if outcomes[0] is not None:
        raise outcomes[0]


def _outcome(run: Callable[[Trial], None], subject: Subject, case: Case) -> Exception | None:
    try:
        run(Trial(subject, case))
    except (Broken, Refused, Skipped) as outcome:
        return outcome
    return None
