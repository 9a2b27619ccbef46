"""`moe-core explain`: which unit a model or a shape gets, and why each other was refused."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from moe_contracts import MoEEnvironment, MoEProblem, SimpleActivation, SwigluActivation
from moe_core.checkpoint.files import ModelFiles
from moe_core.config import Mapping
from moe_core.config.dtypes import checked_dtype
from moe_core.config.memory import show_bytes, total_memory
from moe_core.layer.arguments import check_problem
from moe_core.resolution import detect_environment
from moe_core.resolution.plan import LayerSpec, SimulatedConfig, plan
from moe_core.store.sharding import width_span

from ._launch import DeviceOption, GgufFileOption, RevisionOption, present_device
from .bench import MODEL_HELP

app = typer.Typer()

# A100, RTX A6000, L40S, H200, GB200, B300 and RTX PRO 6000.
_LARGEST_GPU_GIB = {80: 80, 86: 48, 89: 48, 90: 141, 100: 186, 103: 288, 120: 96}


@app.command()
def explain(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    activation: Annotated[
        str | None, typer.Option(help="In place of the model's: Swiglu, Geglu, Relu2, ...")
    ] = None,
    bias: Annotated[bool, typer.Option("--bias", help="Give the experts biases.")] = False,
    dtype: Annotated[str | None, typer.Option(help="Default: the model's, or bfloat16.")] = None,
    format_name: Annotated[
        str | None, typer.Option("--format", help="As for bench, such as int4 or W4A16_NVFP4.")
    ] = None,
    backend: Annotated[str, typer.Option(help="AUTO, a family or a unit.")] = "AUTO",
    device: DeviceOption = None,
    sm: Annotated[
        int | None,
        typer.Option(min=10, help="Answer for this GPU (80, 90, 100, 120), all providers assumed."),
    ] = None,
    moe_ep_size: Annotated[int, typer.Option(min=1, help="Expert-parallel ranks.")] = 1,
    moe_tp_size: Annotated[int, typer.Option(min=1, help="MoE tensor-parallel ranks.")] = 1,
    attention_dp: Annotated[
        bool, typer.Option("--enable-attention-dp", help="Each rank has its own tokens.")
    ] = False,
    tuning_file: Annotated[Path | None, typer.Option(help="From `moe-core tune`.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    revision: RevisionOption = None,
    gguf_file: GgufFileOption = None,
) -> None:
    """Say which unit a model or a shape gets and why, and the memory on each rank.

    Exits with 1 if no unit can run it.
    """
    from moe_core.bench.description import describe_layers
    from moe_core.bench.model import parse_format, shape_in_place_of_files

    changes: dict[str, Any] = {"bias": True} if bias else {}
    if activation is not None:
        is_swiglu = activation.lower() == "swiglu"
        changes["activation"] = SwigluActivation() if is_swiglu else SimpleActivation(activation)
    if dtype is not None:
        changes["dtype"] = checked_dtype(dtype)
    if format_name is not None:
        changes["weight_format"], changes["activation_format"] = parse_format(format_name)
    if shape := shape_in_place_of_files(model, torch.bfloat16, revision, gguf_file):
        problems, left_out = [replace(shape, **changes)], ""
    else:
        layers = describe_layers(ModelFiles(model, revision=revision, gguf_file=gguf_file))
        problems = [replace(layers.problem(index, None), **changes) for index in layers.indices]
        left_out = layers.left_out
    problem = problems[0]
    check_problem(problem)
    if sm is None:
        target = present_device(device)
        environment = detect_environment(target)
    elif device not in (None, "cuda") or tuning_file is not None:
        raise ValueError("--sm describes a GPU that is not here: drop --device and --tuning-file")
    else:
        target, environment = torch.device("cuda"), MoEEnvironment(device_type="cuda", sm=sm)

    ranks = moe_ep_size * moe_tp_size
    mapping = Mapping(
        ranks, tp_size=ranks, moe_ep_size=moe_ep_size, enable_attention_dp=attention_dp
    )
    config = SimulatedConfig(
        moe_backend=backend, mapping=mapping, tuning_file=tuning_file, environment=environment
    )
    spec = LayerSpec(problem=problem, config=config, span=width_span(problem, moe_tp_size, 0))
    _, report = plan(spec, -(-problem.num_experts // moe_ep_size), target, {})
    needed = sum(_bytes_on_a_rank(one, moe_ep_size, moe_tp_size) for one in problems)
    present = _memory_of(target) if sm is None else _LARGEST_GPU_GIB.get(sm, 0) * 2**30 or None
    memory = {
        "layers": len(problems),
        "expert_bytes_per_rank": needed,
        "device_bytes": present,
    }
    architecture = f"sm_{environment.sm}" if environment.sm else environment.device_type
    has_run = report.winner and _has_run(report.winner, architecture)
    if as_json:
        print(json.dumps(report.to_dict() | {"memory": memory, "has_run": has_run}, indent=2))
    else:
        count = f"{len(problems)} layers" if len(problems) > 1 else "1 layer"
        lines = [
            report.describe(),
            f"memory: {show_bytes(needed)} on each rank for the experts of {count}; "
            f"{left_out and f'{left_out}, '}other weights and the KV cache come on top",
        ]
        if present is not None and needed > present:
            owner = "this device" if sm is None else f"the largest {architecture} GPU"
            lines.append(
                f"that exceeds the {show_bytes(present)} of {owner}: "
                "raise --moe-ep-size, or choose a smaller --format"
            )
        if has_run is False:
            lines.append(
                f"{report.winner} has no record of a run on {architecture}: "
                f"try it with `moe-core check {report.winner}`"
            )
        print("\n  ".join(lines))
    if report.winner is None:
        raise typer.Exit(1)


def _bytes_on_a_rank(problem: MoEProblem, ep_size: int, tp_size: int) -> int:
    """Of the rank that has the most, in the canonical layout. A unit's padding may add a little."""
    from moe_core.bench.weights import expert_bytes

    each = expert_bytes(replace(problem, intermediate_size=len(width_span(problem, tp_size, 0))))
    return -(-problem.num_experts // ep_size) * each


def _memory_of(device: torch.device) -> int | None:
    return total_memory(device) if device.type in ("cpu", "cuda") else None


def _has_run(unit: str, architecture: str) -> bool:
    """On the real device, and not only interpreted, compiled or against a stand-in."""
    from moe_core.testing.records import shipped_records

    runs = (r for r in shipped_records() if r.label == "ran" and r.formats)
    return any((run.unit, run.architecture) == (unit, architecture) for run in runs)
