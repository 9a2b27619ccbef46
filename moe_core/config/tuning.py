"""Tuning files: what `moe-core tune` measured, for AUTO to follow."""

import json
from dataclasses import asdict, dataclass
from itertools import pairwise

from moe_contracts import MoEDeployment, MoEProblem

from .dtypes import dtype_name
from .files import FilePath, read_record, write_whole

_FORMAT = "moe-core tuning"
_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class TuningEntry:
    """The fastest unit for one kind of layer, and its fastest way to run by token count."""

    layer: str  # see `describe_layer`
    unit: str
    choices: tuple[tuple[int, str], ...] = ()  # as `MoEUnitSetup.tuning`

    def __post_init__(self) -> None:
        bounds = [0, *(most for most, _ in self.choices)]
        if any(low >= high for low, high in pairwise(bounds)):
            raise ValueError(f"token counts must be positive and ascend, got {bounds[1:]}")


@dataclass(frozen=True, kw_only=True)
class TuningFile:
    hardware: str  # see `describe_hardware`
    entries: tuple[TuningEntry, ...] = ()

    def lookup(
        self, problem: MoEProblem, deployment: MoEDeployment, hardware: str
    ) -> tuple[TuningEntry | None, str]:
        """The entry to follow, if any, and a sentence for the report."""
        if hardware != self.hardware:
            cause = f"it was measured on {self.hardware}, and this is {hardware}"
            return None, f"the tuning file is not followed: {cause}"
        layer = describe_layer(problem, deployment)
        for entry in self.entries:
            if entry.layer == layer:
                return entry, f"the tuning file is followed: {entry.unit} was the fastest here"
        return None, f"the tuning file is not followed: it has no entry for {layer}"

    def with_entry(self, entry: TuningEntry) -> "TuningFile":
        others = tuple(other for other in self.entries if other.layer != entry.layer)
        return TuningFile(hardware=self.hardware, entries=(*others, entry))

    def save(self, path: FilePath) -> None:
        record = {"format": _FORMAT, "version": _VERSION} | asdict(self)
        write_whole(path, f"{json.dumps(record, indent=1)}\n".encode())

    @classmethod
    def load(cls, path: FilePath) -> "TuningFile":
        return read_record(path, cls, _FORMAT, _VERSION)


def describe_layer(problem: MoEProblem, deployment: MoEDeployment) -> str:
    """What decides a layer's speed. It is the same on every rank, even with uneven shards."""
    dtype = dtype_name(problem.dtype)
    return (
        f"E={problem.num_experts} K={problem.top_k} H={problem.hidden_size} "
        f"I={problem.intermediate_size} {dtype} "
        f"weights={'+'.join(sorted(problem.weight_format.features))} "
        f"activations={problem.activation_format or dtype} "
        f"{'gated' if problem.activation.is_gated else 'ungated'} "
        f"ep={deployment.ep_size} tp={deployment.tp_size}"
    )
