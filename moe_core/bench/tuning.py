"""Finding the fastest unit for a layer, and its fastest way to run at each token count."""

import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from statistics import geometric_mean, median
from time import monotonic
from typing import Any

import torch

from moe_contracts import MoEImplBase

from ..config.files import FilePath, check_output
from ..config.hardware import describe_hardware
from ..config.tuning import TuningEntry, TuningFile, describe_layer
from ..resolution import MoEResolutionError, MoEResolutionReport, all_units
from ..resolution.eligibility import judge
from ..resolution.resolve import AUTO, find_units, winner_of
from .candidate import CannotRunError
from .ours import LayerRecipe
from .plan import Plan
from .settings import BenchSettings, changed_settings
from .sweep import using_threads
from .timing import Measurement, Timer, WrongOutputError
from .workload import make_batches

_OWN_CHOICE = ""
_LEAST_GAIN = 0.03  # less than this is taken for noise
_HOPELESS = 4  # a unit this many times slower at any token count is not timed further
_PASSES = 4  # the fewest in a trial: one is checked, and three are timed
_TUNING_SETTINGS = {
    *("model", "layer_indices", "formats", "dtype", "device", "threads", "backends"),
    *("tokens", "replay_file", "cuda_graph", "moe_ep_size", "moe_tp_size", "enable_attention_dp"),
    *("moe_max_num_tokens", "revision", "gguf_file"),
}


@dataclass(frozen=True, kw_only=True)
class Trial:
    unit: str
    choice: str  # empty for the unit's own
    tokens: int
    ms: float
    relative: float  # to the untuned layer, with which it took turns


@dataclass(kw_only=True)
class TuningReport:
    hardware: str
    entry: TuningEntry
    trials: list[Trial] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # what was not timed, and why
    failed: dict[str, str] = field(default_factory=dict)  # what gave a wrong output, and how

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def tune(
    settings: BenchSettings,
    path: FilePath,
    *,
    seconds: float = 100.0,
    on_progress: Callable[[str], None] | None = None,
) -> TuningReport:
    """Time the units of `settings.backends`, or all that can run, and add the best to `path`.

    What would not end within `seconds` is left out, and listed in the report.
    """
    deadline, path = monotonic() + seconds, Path(path)
    check_output(path)
    if unused := sorted(changed_settings(settings) - _TUNING_SETTINGS):
        raise ValueError(f"tuning has no use for {', '.join(unused)}")
    if len(settings.formats or ()) > 1:
        raise ValueError("tune one format at a time; the file keeps an entry for each")
    with using_threads(settings.threads), torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        plan = Plan(replace(settings, peers=(), load_format="DUMMY"), held=2)
        hardware = describe_hardware(plan.device)
        saved = TuningFile.load(path) if path.exists() else TuningFile(hardware=hardware)
        if saved.hardware != hardware:
            raise ValueError(f"{path} holds the results of {saved.hardware}; name another file")
        report = _Tuner(plan, Path(folder), deadline, on_progress).run()
    if plan.ranks.rank == 0:
        saved.with_entry(report.entry).save(path)
    plan.ranks.barrier()
    return report


def decide(layer: str, trials: Sequence[Trial]) -> TuningEntry:
    """The first trial's unit is the untuned one. It, and a unit's own choice, win a near tie."""
    counts = sorted({trial.tokens for trial in trials})
    best: dict[str, dict[int, Trial]] = {}
    for trial in sorted(trials, key=lambda t: t.relative + _LEAST_GAIN * bool(t.choice)):
        best.setdefault(trial.unit, {}).setdefault(trial.tokens, trial)

    def score(unit: str) -> float:
        handicap = 0 if unit == trials[0].unit else _LEAST_GAIN
        return geometric_mean(trial.relative for trial in best[unit].values()) + handicap

    unit = min((unit for unit in best if len(best[unit]) == len(counts)), key=score)
    # A choice reaches halfway to its neighbours on a log scale, and not beyond what was timed.
    bounds = [*(math.isqrt(low * high) for low, high in pairwise(counts)), counts[-1]]
    steps = [(counts[0] - 1, _OWN_CHOICE)] if counts[0] > 1 else []
    steps += [(most, best[unit][count].choice) for most, count in zip(bounds, counts, strict=True)]
    following = [*(choice for _, choice in steps[1:]), _OWN_CHOICE]
    choices = tuple(step for step, after in zip(steps, following, strict=True) if step[1] != after)
    return TuningEntry(layer=layer, unit=unit, choices=choices)


class _Tuner:
    """Each candidate takes turns with the untuned layer, so only two are ever in memory."""

    def __init__(
        self, plan: Plan, folder: Path, deadline: float, on_progress: Callable[[str], None] | None
    ) -> None:
        self._plan, self._folder, self._deadline = plan, folder, deadline
        self._on_progress = on_progress
        self._group = plan.groups[0]
        self._weights = plan.model.weights.in_format(self._group.problem.weight_format)
        cases = sorted(plan.cases, key=lambda case: case.tokens)
        self._batches = {case.tokens: make_batches(plan, self._group, case) for case in cases}
        self._timer = Timer(plan, self._batches.values(), max_seconds=0.2)
        self._baselines: dict[int, Measurement] = {}  # of the untuned layer, by token count
        self._skipped = dict(plan.skipped)
        self._failed: dict[str, str] = {}

    def run(self) -> TuningReport:
        recipe = self._group.recipes[0]
        untuned = recipe.create(self._group.problem, self._group.layers[0]).resolution
        problem, deployment, first = untuned.problem, untuned.deployment, winner_of(untuned)
        layer, hardware = describe_layer(problem, deployment), describe_hardware(self._plan.device)
        trials = self._try(recipe, first.__name__, _OWN_CHOICE)
        if not trials:
            causes = self._failed | self._skipped
            raise ValueError("; ".join(f"{name}: {why}" for name, why in causes.items()))

        for unit in dict.fromkeys([first, *self._units(untuned)]):
            for choice in (_OWN_CHOICE, *unit.tuning_choices(problem, deployment)):
                if unit is first and not choice:
                    continue
                # The choice is forced in the way that a user's file would force it.
                steps = ((2**31, choice),) if choice else ()
                entry = TuningEntry(layer=layer, unit=unit.__name__, choices=steps)
                path = self._folder / f"{len(trials)}.json"
                TuningFile(hardware=hardware, entries=(entry,)).save(path)
                config = replace(recipe.config, moe_backend=unit.__name__, tuning_file=path)
                found = self._try(replace(recipe, config=config), unit.__name__, choice)
                trials += found
                if not choice and len(found) < len(self._baselines):
                    break
        return TuningReport(
            hardware=hardware,
            entry=decide(layer, trials),
            trials=trials,
            skipped=self._skipped,
            failed=self._failed,
        )

    def _units(self, untuned: MoEResolutionReport) -> list[type[MoEImplBase]]:
        units: list[type[MoEImplBase]] = []
        for backend in self._plan.settings.backends:
            is_named = backend.upper() != AUTO
            for unit in find_units(backend) if is_named else all_units():
                verdict = judge(unit, untuned.problem, untuned.deployment)
                if all(self._plan.ranks.gather(verdict and (is_named or not verdict.by_name_only))):
                    units.append(unit)
        return units

    def _try(self, recipe: LayerRecipe, unit: str, choice: str) -> list[Trial]:
        """Time a candidate at each token count. The first one that is tried is the baseline."""
        baselines, is_baseline = self._baselines, not self._baselines
        name, trials = f"{unit} {choice}".strip(), list[Trial]()
        if self._on_progress:
            self._on_progress(f"Timing {name}")
        try:
            self._need_time(0.0)
            candidate = recipe.build(self._weights, self._group.layers)
            for tokens in list(self._batches if is_baseline else baselines):
                batches = self._batches[tokens]
                if trials:
                    self._need_time(_PASSES * len(batches) * self._estimate(trials[-1], tokens))
                own = self._timer.check(candidate, batches)
                baseline = own if is_baseline else replace(baselines[tokens], seconds=[])
                self._timer.time([own] if is_baseline else [own, baseline], len(batches))
                baselines[tokens] = baseline
                ms = 1e3 * median(own.seconds)
                relative = median(own.seconds) / median(baseline.seconds)
                trial = Trial(unit=unit, choice=choice, tokens=tokens, ms=ms, relative=relative)
                trials.append(trial)
                if not choice and relative > _HOPELESS and tokens < max(baselines):
                    raise CannotRunError(f"it was {relative:.0f} times slower")
        except (CannotRunError, MoEResolutionError) as reason:
            reached = f", over {trials[-1].tokens} tokens" if trials else ""
            self._skipped[name + reached] = str(reason)
        except WrongOutputError as error:
            self._failed[name] = str(error)
            return []
        return trials

    def _need_time(self, seconds: float) -> None:
        if any(self._plan.ranks.gather(monotonic() + seconds > self._deadline)):
            raise CannotRunError("the time allowed would not have been enough")

    def _estimate(self, last: Trial, tokens: int) -> float:
        """Seconds for one call of the candidate and one of the untuned layer."""
        if tokens in self._baselines:
            return (1 + last.relative) * median(self._baselines[tokens].seconds)
        return last.ms / 1e3 * tokens / last.tokens
