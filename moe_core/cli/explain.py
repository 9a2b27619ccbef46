"""`moe-core explain`: which unit a model or a shape gets, and why each other was refused."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import torch
import typer

from moe_contracts import MoEEnvironment, SimpleActivation, SwigluActivation
from moe_core.checkpoint.description import describe_model
from moe_core.config import Mapping
from moe_core.config.dtypes import checked_dtype
from moe_core.layer.arguments import check_problem
from moe_core.resolution import detect_environment
from moe_core.resolution.plan import LayerSpec, SimulatedConfig, plan
from moe_core.store.sharding import width_span

from ._launch import DeviceOption, present_device
from .bench import MODEL_HELP

app = typer.Typer()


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
) -> None:
    """Say which unit a model or a shape gets, and why.

    Exits with 1 if no unit can run it.
    """
    from moe_core.bench.model import named_shape, parse_format

    shape = None if Path(model).exists() else named_shape(model, torch.bfloat16)
    problem = shape or describe_model(model).problem()
    if activation is not None:
        is_swiglu = activation.lower() == "swiglu"
        function = SwigluActivation() if is_swiglu else SimpleActivation(activation)
        problem = replace(problem, activation=function)
    if bias:
        problem = replace(problem, bias=True)
    if dtype is not None:
        problem = replace(problem, dtype=checked_dtype(dtype))
    if format_name is not None:
        weights, activations = parse_format(format_name)
        problem = replace(problem, weight_format=weights, activation_format=activations)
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
    print(json.dumps(report.to_dict(), indent=2) if as_json else report.describe())
    if report.winner is None:
        raise typer.Exit(1)
