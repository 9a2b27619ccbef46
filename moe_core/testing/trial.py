"""A check, and one attempt at one of its cases."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_contracts import MoEImplBase, MoERejectReason, MoERunContext
from moe_core.factory import arguments_of
from moe_core.layer import ConfigurableMoE
from moe_core.resolution import MoEResolutionError
from moe_core.resolution.plan import SimulatedConfig

from .case import Case
from .catalog import DTYPES
from .inputs import Batch, make_batch, make_routing_spec, routing_method_for
from .oracle import Expectation, Oracle
from .ranks import RankPool
from .subject import Subject
from .weights import Experts, experts_for


class Broken(Exception):
    """The unit broke the check's rule."""


class Refused(Exception):
    """The unit declined the case, with a reason. That is no failure."""


class Skipped(Exception):
    """The case could not run here, so it is no evidence."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Broken(complaint)


@contextlib.contextmanager
def must_raise(
    kinds: type[Exception] | tuple[type[Exception], ...], what: str, *words: str
) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        for word in words:
            require(word in str(error), f"the error for {what} does not name {word}: {error}")
    else:
        raise Broken(f"{what} raised no error")


def same_bits(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    ours, theirs = (
        t.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        for t in (first, second)
    )
    return not first.numel() or torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))


@dataclass(frozen=True)
class Check:
    name: str
    rule: str
    cases: Callable[[Subject], Iterable[Case]]
    run: Callable[["Trial"], None]


def check(
    name: str, cases: Callable[[Subject], Iterable[Case]]
) -> Callable[[Callable[["Trial"], None]], Check]:
    """Makes a check of a function. Its docstring is the rule that a failure quotes."""
    return lambda run: Check(name, run.__doc__ or "", cases, run)


class Trial:
    def __init__(self, subject: Subject, case: Case, pool: RankPool | None = None) -> None:
        self.subject = subject
        self.case = case
        self.pool = pool
        self.device = subject.device
        self.problem = case.problem
        self.output_dtype = DTYPES.get(case.output_dtype)

    @functools.cached_property
    def _pinned_layer(self) -> type[ConfigurableMoE]:
        class PinnedMoE(ConfigurableMoE):
            pinned_backend = self.subject.unit

        return PinnedMoE

    def build(self, **options: Any) -> ConfigurableMoE:
        """A layer without weights. `options` are the layer's, or else `ModelConfig`'s."""
        layer_class = ConfigurableMoE if "moe_backend" in options else self._pinned_layer
        case, problem = self.case, self.problem
        arguments: dict[str, Any] = {
            "device": self.device,
            "communication_method": case.strategy or None,
            "reduce_results": None,
        }
        arguments |= {name: options.pop(name) for name in arguments.keys() & options.keys()}
        config = SimulatedConfig(
            environment=self.subject.environment,
            moe_max_num_tokens=case.chunk or None,
            use_low_precision_moe_combine=case.fp8_combine,
            probe_backends=False,
            **options,
        )
        routing = routing_method_for(make_routing_spec(case))
        with refusals():
            return layer_class(routing, **arguments_of(problem), model_config=config, **arguments)

    def load(self, layer: ConfigurableMoE, seed_offset: int = 0) -> Experts:
        """Varied scales if the unit takes them, and plain ones otherwise."""
        settings = (self.problem, self.case.seed + seed_offset, self.case.magnitude)
        try:
            layer.load_experts((experts := experts_for(*settings, "varied")).read)
        except ValueError:
            layer.load_experts((experts := experts_for(*settings, "plain")).read)
        return experts

    def reload(self, change: Callable[[int, str, Tensor], Tensor]) -> None:
        """Load `change(expert, key, tensor)` into `layer`. The unit may refuse that."""
        layer, experts = self._loaded
        try:
            layer.load_experts(lambda e: {k: change(e, k, t) for k, t in experts.read(e).items()})
        except ValueError as error:
            raise Refused(f"on loading: {error}") from None

    @functools.cached_property
    def _loaded(self) -> tuple[ConfigurableMoE, Experts]:
        layer = self.build()
        return layer, self.load(layer)

    @property
    def layer(self) -> ConfigurableMoE:
        return self._loaded[0]

    @property
    def experts(self) -> Experts:
        return self._loaded[1]

    @functools.cached_property
    def batch(self) -> Batch:
        return make_batch(self.case)

    @functools.cached_property
    def expected(self) -> Expectation:
        return self.expect(self.batch)

    def expect(self, batch: Batch, experts: Experts | None = None) -> Expectation:
        return self.ask((experts or self.experts).oracle, batch)

    def ask(self, oracle: Oracle, batch: Batch) -> Expectation:
        return oracle(
            batch.x,
            batch.ids,
            batch.weights,
            output_dtype=self.output_dtype,
            activation_format=self.case.activation_format,
            fp8_combine=self.case.fp8_combine,
        )

    def run(self, batch: Batch, layer: ConfigurableMoE | None = None) -> Tensor:
        layer = self.layer if layer is None else layer
        return layer.forward_routed(*batch.on(self.device), output_dtype=self.output_dtype)

    def warm_up(self, call: Callable[[], object]) -> None:
        for _ in range(self.case.warm_up):
            call()

    def context(self, unit: MoEImplBase | None, batch: Batch) -> MoERunContext:
        """What the layer would pass to `run_moe`. With no unit, x is not quantized."""
        x, ids, weights = (tensor.contiguous() for tensor in batch.on(self.device))
        rows, scales = (x, None) if unit is None else unit.quantize_input(x)
        dtype = self.output_dtype or self.problem.dtype
        return MoERunContext(x=rows, x_sf=scales, slot_ids=ids, weights=weights, output_dtype=dtype)

    def verify(self, result: Tensor, expected: Expectation, when: str = "") -> None:
        dtype = self.output_dtype or self.problem.dtype
        complaint = expected.mismatch(result)
        if result.dtype != dtype:
            complaint = f"the result is {result.dtype}, expected {dtype}"
        require(complaint is None, f"{when}: {complaint}" if when else str(complaint))


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except MoEResolutionError as error:
        if error.report is None:  # such as a name that two units have
            raise Broken(str(error)) from None
        report, comm = error.report, error.report.communication
        rejection = (comm if comm and report.winner else report).rejected[0]
        raise declined(rejection.reason, rejection.detail) from None


def declined(reason: MoERejectReason | None, detail: str) -> Broken | Refused:
    """A refusal is no failure, unless `can_implement` raised, or accepted what cannot be built."""
    is_fault = reason in (MoERejectReason.PLUGIN_BROKEN, MoERejectReason.PROBE_FAILED)
    return Broken(detail) if is_fault else Refused(detail)
