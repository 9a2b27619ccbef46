"""Running a plan: every format, case and candidate in turn."""

import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import Any, TypeGuard

import torch
from torch.profiler import profile, record_function

from moe_contracts import UnquantizedFormat

from ..comm.ranks import Ranks
from ..config.files import PLOT_SUFFIXES, write_whole
from ..config.hardware import describe_hardware
from . import caching, output, recording
from .candidate import Batch, Candidate, CannotRunError
from .limit import Limit, limit_meter, median_limit
from .peers import build_peer
from .peers.base import PeerInput
from .plan import Case, Group, Plan, count_slots
from .projection import RankShare, imitate
from .report import BenchReport
from .rows import make_rows
from .settings import BenchSettings, eplb_modes, output_files
from .timing import Measurement, Timer, WrongOutputError
from .trace import RoutingTrace
from .weights import ExpertWeights
from .workload import make_batches

OnProgress = Callable[[BenchReport, str], None]


def run_benchmark(settings: BenchSettings, *, on_progress: OnProgress | None = None) -> BenchReport:
    """Time a few layers. Within a process group, all ranks call this and get the same times.

    `on_progress(report so far, next step)` is called before each step. New files of
    `settings.output` are rewritten after each case, so an interruption loses only that case. A
    file that existed before is replaced only by a finished run.
    """
    with using_threads(settings.threads), torch.no_grad():
        sweep = _Sweep(Plan(settings), on_progress)
        try:
            sweep.run()
        finally:
            sweep.save(is_last=True)
    return sweep.report


@contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class _Sweep:
    def __init__(self, plan: Plan, on_progress: OnProgress | None) -> None:
        self._plan, self._on_progress = plan, on_progress
        self._settings = settings = plan.settings
        self._profile_events: list[Any] = []
        self._recorded: RoutingTrace | None = None
        self._earlier_files = {path for path in output_files(settings) if path.is_file()}
        self._cases_done = 0
        self._layer_lists: dict[str, None] = {}
        self._read_limit = limit_meter(plan.device, plan.model.weights.problem.dtype, plan.ranks)
        self._limits: list[Limit] = []
        self.report = BenchReport(
            settings=json.loads(json.dumps(asdict(settings), default=str)),
            conditions=_conditions(plan),
            limit=self._read_limit(),
            skipped=dict(plan.skipped),
        )

    def run(self) -> None:
        plan = self._plan
        self._choose_routing()
        for group in plan.groups:
            weights = plan.model.weights.in_format(group.problem.weight_format)
            if self._settings.scaled_from:
                self._imitate(group, weights)
            elif (amount := self._settings.expert_memory) is not None:
                self._announce(label := f"Replaying {group.problem.weight_format.name}")
                self.report.conditions["layers"] = " ".join(map(str, group.layers))
                with self._reporting_errors(label, is_peer=False):
                    self.report.cache_rows += caching.replay(plan, group, weights, amount)
            else:
                cases = {case: make_batches(plan, group, case) for case in plan.cases}
                self._measure(group, weights, cases)
        self.report.complete = True

    def save(self, *, is_last: bool) -> None:
        settings, report = self._settings, self.report
        if is_last and self._recorded and self._may_write(settings.record_file):
            self._recorded.save(settings.record_file)
        if not (report.rows or report.cache_rows or report.complete):
            return
        for path in filter(self._may_write, settings.output):
            if is_last or path.suffix.lower() not in PLOT_SUFFIXES:
                output.save(report, path)
        if is_last and self._may_write(settings.profile):
            trace = json.dumps({"traceEvents": self._profile_events})
            write_whole(settings.profile, trace.encode())

    def _may_write(self, path: Path | None) -> TypeGuard[Path]:
        if path is None or self._plan.ranks.rank != 0:
            return False
        has_rows = bool(self.report.rows or self.report.cache_rows)
        return path not in self._earlier_files or (self.report.complete and has_rows)

    def _choose_routing(self) -> None:
        plan, settings = self._plan, self._settings
        trace, origin = plan.routing.trace, f"replayed from {settings.replay_file}"
        if trace is None:
            # One rank runs the model, and shares what it got.
            with Ranks(plan.mapping).all_or_none("getting the routing"):
                first = self._own_routing() if plan.ranks.rank == 0 else (None, "")
            trace, origin = plan.ranks.gather(first)[0]
        if settings.balance_method != "NotModified":
            origin = f"{settings.balance_method} ids; their weights are {origin}"
        self.report.conditions["routing"] = origin
        plan.routing = replace(plan.routing, trace=trace)

    def _own_routing(self) -> tuple[RoutingTrace | None, str]:
        model, settings = self._plan.model, self._settings
        if model.files is None or not model.has_real_weights:
            return None, "synthetic and skewed"
        text_file = settings.text_file
        text = recording.routing_text(text_file)
        if (cached := recording.cache_path(model.files, text)).exists():
            trace = RoutingTrace.load(cached)
        elif obstacle := recording.obstacle(model.files, self._plan.device):
            if text_file or settings.record_file:
                raise ValueError(f"the routing cannot be recorded: {obstacle}")
            return None, f"synthetic and skewed, since {obstacle}"
        else:
            self._announce("Running the model once for its routing")
            trace = recording.record(model.files, text, self._plan.device)
        self._recorded = trace
        return trace, f"the model's own, on {text_file or 'built-in text'}"

    def _imitate(self, group: Group, weights: ExpertWeights) -> None:
        plan, settings, experts = self._plan, self._settings, group.problem.num_experts
        for ranks, mode in product(settings.scaled_from or (), eplb_modes(settings)):
            # A smaller share needs more layers to outgrow the caches.
            layers = plan.layers_for(-(-experts // ranks) * weights.expert_bytes)
            share, eplb = replace(group, layers=layers), mode == "on"
            slots = count_slots(experts, ranks, eplb, settings.num_slots)
            cases = dict(
                imitate(plan, share, case, ranks=ranks, slots=slots, eplb=eplb)
                for case in plan.cases
            )
            self._measure(share, RankShare(weights, slots // ranks), cases)

    def _measure(
        self, group: Group, weights: ExpertWeights, cases: Mapping[Case, Sequence[Batch]]
    ) -> None:
        every_batch = [batch for batches in cases.values() for batch in batches]
        layers = tuple(dict.fromkeys(batch.layer for batch in every_batch))
        self._layer_lists[" ".join(map(str, layers))] = None
        self.report.conditions["layers"] = "; ".join(self._layer_lists)
        if self._settings.backward:
            self.report.conditions["method"] = "routed already; forward and backward together"
        elif not self._settings.scaled_from:
            self._note_method(every_batch)
        timer = Timer(self._plan, cases.values(), self._settings.max_seconds)
        with ExitStack() as built:
            candidates = []
            for candidate in self._candidates(group, weights, layers):
                built.callback(candidate.close)
                candidates.append(candidate)
            for case, batches in cases.items():
                self._announce(f"Timing {group.problem.weight_format.name}, {case}")
                measurements = []
                for candidate in candidates:
                    name = f"{candidate.name}, {candidate.format_label}, {case}"
                    with self._reporting_errors(name, is_peer=candidate.is_peer):
                        measurements.append(timer.check(candidate, batches))
                limit = self._time(timer, measurements, len(batches))
                self.report.rows += make_rows(self._plan, limit, case, batches, measurements)
                if self._settings.profile:
                    self._profile_events += trace_events(measurements, str(case))
                self._cases_done += 1
                self.save(is_last=False)

    def _time(self, timer: Timer, measurements: Sequence[Measurement], calls: int) -> Limit:
        """Time one case, and return the limit that held meanwhile."""
        limits = [self._read_limit()]
        timer.time(measurements, calls, lambda: limits.append(self._read_limit()))
        self._limits += limits
        self.report.limit = median_limit(self._limits)
        return median_limit(limits)

    def _note_method(self, batches: Sequence[Batch]) -> None:
        methods = (self._plan.model.routing_method(batch.layer) for batch in batches)
        text = ", ".join({type(method).__name__: None for method in methods})
        if any(self._plan.ranks.gather(any(batch.is_forced for batch in batches))):
            text += "; a hook puts in the ids that it would not choose"
        self.report.conditions["method"] = text

    def _candidates(
        self, group: Group, weights: ExpertWeights, layers: tuple[int, ...]
    ) -> Iterator[Candidate]:
        for recipe in group.recipes:
            self._announce(f"Loading {recipe.config.moe_backend}, {recipe.format_label}")
            yield recipe.build(weights, layers)
        is_unquantized = group.problem.weight_format == UnquantizedFormat()
        model_weights = self._plan.model.weights
        source = PeerInput(
            weights=weights if is_unquantized else model_weights.in_format(UnquantizedFormat()),
            layers=layers,
            device=self._plan.device,
            max_tokens=max(case.tokens for case in self._plan.cases),
            vllm_library=self._settings.vllm_library,
            ggml_library=self._settings.ggml_library,
            kt_library=self._settings.kt_library,
        )
        for name in group.peers:
            self._announce(f"Loading {name}")
            peer, kind = None, group.problem.weight_format.name
            label = name if is_unquantized else f"{name}, {kind}"
            with self._reporting_errors(label, is_peer=True):
                peer = build_peer(name, group.problem.weight_format, source)
            if peer:
                yield peer

    @contextmanager
    def _reporting_errors(self, name: str, *, is_peer: bool) -> Iterator[None]:
        try:
            yield
        except CannotRunError as reason:
            self.report.skipped[name] = str(reason)
        except WrongOutputError as error:
            self.report.failed[name] = str(error)
        except Exception as error:
            if not is_peer:
                raise
            self.report.skipped[name] = f"it raised {type(error).__name__}: {error}"

    def _announce(self, step: str) -> None:
        plan, settings = self._plan, self._settings
        jobs = len(settings.scaled_from) * len(eplb_modes(settings)) if settings.scaled_from else 1
        total = len(plan.groups) * len(plan.cases) * jobs
        if self._on_progress:
            self._on_progress(self.report, f"[{self._cases_done}/{total}] {step}")


def trace_events(measurements: Sequence[Measurement], case: str) -> list[Any]:
    """A profile of one more pass of every candidate, for Perfetto or chrome://tracing."""
    with profile(acc_events=True) as profiler:
        for measurement in measurements:
            candidate = measurement.candidate
            with record_function(f"{candidate.name}, {candidate.format_label}, {case}"):
                measurement.run_pass()
            candidate.settle()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        return list(json.loads(path.read_bytes())["traceEvents"])


def _conditions(plan: Plan) -> dict[str, str]:
    problem, mapping = plan.model.weights.problem, plan.mapping
    threads = f", {torch.get_num_threads()} threads" if plan.device.type == "cpu" else ""
    conditions = {
        "model": (
            f"{plan.model.name} (E={problem.num_experts} K={problem.top_k} "
            f"H={problem.hidden_size} I={problem.intermediate_size}), "
            f"{'real' if plan.model.has_real_weights else 'dummy'} weights"
        ),
        "hardware": f"{describe_hardware(plan.device)}{threads}, torch {torch.__version__}",
    }
    if mapping.world_size > 1:
        tokens = "its own tokens" if mapping.enable_attention_dp else "the same tokens"
        sizes = f"EP {mapping.moe_ep_size} x TP {mapping.moe_tp_size}"
        conditions["layout"] = f"{sizes}, each rank with {tokens}"
    exchanges = {r.communication.strategy: None for r in plan.resolutions if r.communication}
    if mapping.world_size > 1 or exchanges.keys() - {"LOCAL"}:
        conditions["exchange"] = ", ".join(exchanges)
    # The notes say, for one, whether a tuning file was followed.
    if notes := {note: None for report in plan.resolutions for note in report.notes}:
        conditions["notes"] = "; ".join(notes)
    return conditions
