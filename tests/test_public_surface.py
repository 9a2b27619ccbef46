"""What users may rely on, against a snapshot. Lines may be added to it, and never taken away.

After adding a name or a flag: python -m tests.test_public_surface > tests/stored/public_surface.txt
"""

import ast
import contextlib
import dataclasses
import enum
import functools
import importlib
import inspect
import io
import json
import tempfile
import typing
from pathlib import Path
from unittest import mock

import typer
from torch import nn

import moe_contracts
from moe_core.bench import sweep
from moe_core.bench.limit import Limit
from moe_core.bench.report import CacheRow, Phase, Projection
from moe_core.bench.trace import LayerTrace
from moe_core.bench.tuning import Trial
from moe_core.checkpoint.family import LayerInfo
from moe_core.cli import build_app
from moe_core.config.tuning import TuningEntry
from moe_core.dialects.settings import Settings
from moe_core.eplb.offline import RecordingSummary
from moe_core.hf.generation import GenerationReport
from moe_core.hf.packed import PackedExperts
from moe_core.layer.block import MoEBlock
from moe_core.resolution import MoERejection, MoEResolutionReport, all_units
from moe_core.resolution.report import CommunicationReport
from moe_core.routing import BaseMoeRoutingMethod
from moe_core.store.cache import CacheStats
from moe_core.testing.report import Evidence
from tests.bench.small import LIMIT

STORED = Path(__file__).parent / "stored"
MODULES = [
    "moe_contracts",
    "moe_core",
    "moe_core.bench",
    "moe_core.checkpoint",
    "moe_core.comm",
    "moe_core.eplb",
    "moe_core.hf",
    "moe_core.routing",
    "moe_core.testing",
    "moe_core.testing.suite",
]
# Exported, but only moe-core calls their constructors.
NOT_CONSTRUCTED = {
    *("BalancerReport", "BenchReport", "BenchRow", "CaseResult", "IntFormat", "LayerBalance"),
    *("MoEEligibility", "MoEResolutionError", "RoutingTrace", "TuningReport", "UnitReport"),
}
# That a class descends from one of these is promised. Its other ancestry is not.
BASES = (
    *(ValueError, RuntimeError, nn.Module, BaseMoeRoutingMethod, moe_contracts.Activation),
    *(moe_contracts.WeightFormat, moe_contracts.IntFormat, moe_contracts.MoEQuantMethod),
    *(moe_contracts.MoEExecutionContractMixin, moe_contracts.MoEWeightOwnerMixin),
)
# Objects of classes that are not exported: where a user meets one, and its public members.
HANDED_OUT = [
    (
        "ConfigurableMoE.resolution",
        MoEResolutionReport,
        "winner selected_by requested eligible rejected activation_format notes communication "
        "problem deployment describe to_dict",
    ),
    ("ConfigurableMoE.resolution.rejected[]", MoERejection, "name reason detail"),
    ("ConfigurableMoE.resolution.communication", CommunicationReport, "strategy detail rejected"),
    ("ConfigurableMoE.cache_stats", CacheStats, "hits misses hit_rate bytes_read"),
    ("load_moe_block()", MoEBlock, "forward router experts shared_expert"),
    ("<the experts of a converted model>", PackedExperts, "layer"),
    ("<MoEFamily's layer>", LayerInfo, "config layer_idx num_experts top_k tensor"),
    ("<MoEFamily's config>", Settings, "has integer number flag text"),
    ("BenchReport.limit", Limit, "bytes_per_s flops int8_flops method"),
    (
        "BenchReport.cache_rows[]",
        CacheRow,
        "candidate format tokens slots hit_rate bytes_read ms gbps",
    ),
    ("BenchRow.phases[]", Phase, "ms bytes"),
    (
        "BenchRow.projection",
        Projection,
        "ranks eplb slots balance dispatch_bytes combine_bytes ms tokens_per_s",
    ),
    ("RoutingTrace.layers[]", LayerTrace, "num_experts ids weights call_sizes"),
    ("TuningReport.entry", TuningEntry, "layer unit choices"),
    ("TuningReport.trials[]", Trial, "unit choice tokens ms relative"),
    ("UnitReport.evidence", Evidence, "label claim architecture formats"),
]
SHAPE = "E=4,K=2,H=32,I=32"
JSON_RUNS = {
    "backends": "--device cpu",
    "explain": f"{SHAPE} --sm 90 --moe-ep-size 2 --enable-attention-dp",
    "check": "VANILLA --check values --format unquantized --dtype fp32",
    "bench": f"{SHAPE} --device cpu --layer-indices 0 --tokens 512 --run-times 1 --scaled-from 2",
    "tune": f"{SHAPE} --device cpu --tokens 1024 --backends VANILLA -o tuning.json",
    "eplb plan": "loads --ranks 2 -o placement.yaml",
    "eplb report": "loads placement.yaml --ranks 2",
}
JSON_RECORDS = {"generate": GenerationReport, "eplb record": RecordingSummary}  # they need a model
KEYED_BY_DATA = {"conditions", "failed", "passed", "phases", "ratios", "skipped", "versions"}
KEYED_BY_DATA |= {"settings"}  # the fields of BenchSettings


@functools.cache
def exported():
    modules = map(importlib.import_module, MODULES)
    return {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in sorted(m.__all__)}


def shown(default):
    if dataclasses.is_dataclass(default):  # its repr would change with a new field
        return f"{type(default).__name__}()"
    return "a function" if inspect.isfunction(default) else repr(default)


def arguments(path, function):
    """A line for each argument, so that a new one is an added line."""
    yield f"{path}()"
    parameters = inspect.signature(function).parameters.values()
    public = [p for p in parameters if p.name not in ("self", "cls") and p.name[0] != "_"]
    for position, p in enumerate(public):
        places = {p.KEYWORD_ONLY: "keyword", p.VAR_POSITIONAL: "any number"}
        default = "required" if p.default is p.empty else shown(p.default)
        yield f"{path}({p.name}): {places.get(p.kind, f'position {position}')}, {default}"


@functools.cache
def defined_by(cls):
    """The names that a class itself defines, declares or assigns on its instances."""
    assigned = {
        node.attr
        for node in ast.walk(ast.parse(inspect.getsource(cls)))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if ast.unparse(node.value) == "self"
    }
    names = {*vars(cls), *inspect.get_annotations(cls), *assigned}
    return {name for name in names if name[0] != "_" or name == "_get_quant_method"}


def member(path, cls, name):
    value = getattr(cls, name, None)
    is_method = inspect.isroutine(value) and name not in inspect.get_annotations(cls)
    return arguments(f"{path}.{name}", value) if is_method else [f"{path}.{name}"]


def members(path, cls):
    yield path
    if issubclass(cls, enum.Enum):
        yield from (f"{path}.{choice.name} = {choice.value}" for choice in cls)
        return
    yield from (f"{path} extends {base.__name__}" for base in cls.__mro__[1:] if base in BASES)
    ours = [base for base in cls.__mro__ if base.__module__.startswith("moe_")]
    # What it inherits from another exported class is listed there.
    elsewhere = [base for base in ours[1:] if base in exported().values()]
    own = set().union(*map(defined_by, ours)).difference(*map(defined_by, elsewhere))
    if cls.__name__ not in NOT_CONSTRUCTED and any("__init__" in vars(base) for base in ours):
        yield from arguments(path, cls.__init__)
        if dataclasses.is_dataclass(cls):  # each argument is a field too
            own -= inspect.signature(cls).parameters.keys()
    if issubclass(cls, moe_contracts.WeightFormat) and "name" in vars(cls):
        yield f"{path}.name = {cls.name}"
    for name in sorted(own - {"extra_repr", "state_dict"}):
        yield from member(path, cls, name)


def names():
    seen = {}
    for path, value in exported().items():
        if seen.setdefault(id(value), path) != path:
            yield f"{path} is {seen[id(value)]}"
        elif inspect.isclass(value):
            yield from members(path, value)
        elif inspect.isfunction(value):
            yield from arguments(path, value)
        else:
            yield from [path, *(f"{path} takes {choice}" for choice in typing.get_args(value))]
    for path, cls, public in HANDED_OUT:
        for name in public.split():
            if name in defined_by(cls):
                yield from member(path, cls, name)
    for unit in sorted(all_units(), key=lambda unit: unit.__name__):
        if unit.__module__.startswith("moe_backends."):
            yield f"moe_backend {unit.__name__}, of the family {unit.family}"


def flags(path, command):
    for parameter in command.params:
        yield from (f"{path} {flag}" for flag in parameter.opts + parameter.secondary_opts)
    for name, child in sorted(getattr(command, "commands", {}).items()):
        yield from flags(f"{path} {name}", child)


def keys(path, value):
    if isinstance(value, list):
        for item in value:
            yield from keys(f"{path}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            if key not in KEYED_BY_DATA:
                yield from keys(f"{path}.{key}", item)


def json_keys(command):
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        mock.patch.object(sweep, "limit_meter", lambda *_: lambda: LIMIT),
    ):
        Path("loads").symlink_to(STORED / "loads_v1.safetensors")
        for name, options in JSON_RUNS.items():
            with contextlib.redirect_stdout(io.StringIO()) as output:
                command(f"{name} {options} --json".split(), standalone_mode=False)
            yield from keys(f"moe-core {name} --json: ", json.loads(output.getvalue()))
    for name, record in JSON_RECORDS.items():
        yield from (f"moe-core {name} --json: .{f.name}" for f in dataclasses.fields(record))


def surface():
    command = typer.main.get_command(build_app())
    return dict.fromkeys([*names(), *flags("moe-core", command), *json_keys(command)])


def test_the_public_surface_is_the_recorded_one():
    recorded = set((STORED / "public_surface.txt").read_text().splitlines())
    present = set(surface())
    assert sorted(recorded - present) == [], "programs written against these would break"
    assert sorted(present - recorded) == [], "these would have to be kept for ever"


if __name__ == "__main__":
    print("\n".join(surface()))
