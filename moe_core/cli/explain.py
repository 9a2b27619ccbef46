"""`moe-core explain`: which unit a model or a shape gets, and why each other was refused."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import torch
import typer

from moe_contracts import MoEEnvironment, MoEProblem, SimpleActivation, SwigluActivation
from moe_core.checkpoint import describe_model
from moe_core.config import Mapping, ModelConfig, QuantConfig
from moe_core.layer.assembly import plan
from moe_core.layer.blueprint import Blueprint, check_problem, checked_dtype
from moe_core.layer.sharding import width_span
from moe_core.resolution import detect_environment

from ._launch import present_device

app = typer.Typer()
_SHAPE = "A shape, in place of MODEL"


@app.command()
def explain(
    model: Annotated[str | None, typer.Argument(help="Hub name, folder or config.json.")] = None,
    num_experts: Annotated[int | None, typer.Option(rich_help_panel=_SHAPE)] = None,
    top_k: Annotated[int | None, typer.Option(rich_help_panel=_SHAPE)] = None,
    hidden_size: Annotated[int | None, typer.Option(rich_help_panel=_SHAPE)] = None,
    intermediate_size: Annotated[int | None, typer.Option(rich_help_panel=_SHAPE)] = None,
    activation: Annotated[
        str | None, typer.Option(help="Swiglu, Geglu, Relu2, ...", rich_help_panel=_SHAPE)
    ] = None,
    bias: Annotated[bool, typer.Option("--bias", rich_help_panel=_SHAPE)] = False,
    dtype: Annotated[str | None, typer.Option(help="Default: the model's, or bfloat16.")] = None,
    quant_algo: Annotated[str | None, typer.Option(help="Such as W4A16_NVFP4.")] = None,
    backend: Annotated[str, typer.Option(help="AUTO, a family or a unit.")] = "AUTO",
    device: Annotated[str | None, typer.Option(help="Default: a GPU if there is one.")] = None,
    sm: Annotated[
        int | None,
        typer.Option(min=10, help="Answer for this GPU (80, 90, 100, 120), all providers assumed."),
    ] = None,
    ep_size: Annotated[int, typer.Option(min=1, help="Expert-parallel ranks.")] = 1,
    tp_size: Annotated[int, typer.Option(min=1, help="MoE tensor-parallel ranks.")] = 1,
    attention_dp: Annotated[
        bool, typer.Option("--attention-dp", help="Each rank has its own tokens.")
    ] = False,
    tuning_file: Annotated[Path | None, typer.Option(help="From `moe-core tune`.")] = None,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    """Say which unit a model or a shape gets, and why each other was refused."""
    sizes = {
        "num_experts": num_experts,
        "top_k": top_k,
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
    }
    problem = _problem(model, sizes, activation, bias)
    if dtype is not None:
        problem = replace(problem, dtype=checked_dtype(dtype))
    if quant_algo is not None:
        weights, activations = QuantConfig(quant_algo).formats()
        problem = replace(problem, weight_format=weights, activation_format=activations)
    check_problem(problem)
    if sm is None:
        target = present_device(device)
        environment = detect_environment(target)
    elif device not in (None, "cuda") or tuning_file is not None:
        raise ValueError("--sm describes a GPU that is not here: drop --device and --tuning-file")
    else:
        target, environment = torch.device("cuda"), MoEEnvironment(device_type="cuda", sm=sm)

    ranks = ep_size * tp_size
    mapping = Mapping(ranks, tp_size=ranks, moe_ep_size=ep_size, enable_attention_dp=attention_dp)
    blueprint = Blueprint(
        problem=problem,
        config=ModelConfig(moe_backend=backend, mapping=mapping, tuning_file=tuning_file),
        requested=backend,
        span=width_span(problem, tp_size, 0),
        environment=environment,
    )
    _, report = plan(blueprint, -(-problem.num_experts // ep_size), target, {})
    print(json.dumps(report.to_dict(), indent=2) if as_json else report.describe())
    if report.winner is None:
        raise typer.Exit(1)


def _problem(
    model: str | None, sizes: dict[str, int | None], activation: str | None, bias: bool
) -> MoEProblem:
    given = {name: size for name, size in sizes.items() if size is not None}
    if model is not None:
        if given or activation or bias:
            raise ValueError("give a MODEL or a shape, not both")
        return describe_model(model).problem()
    if missing := [f"--{name.replace('_', '-')}" for name in sizes if name not in given]:
        raise ValueError(f"give a MODEL, or a shape: it lacks {', '.join(missing)}")
    if not 1 <= given["top_k"] <= given["num_experts"]:
        raise ValueError(f"--top-k must be from 1 to --num-experts, got {given['top_k']}")
    kind = activation or "swiglu"
    return MoEProblem(
        num_experts=given["num_experts"],
        top_k=given["top_k"],
        hidden_size=given["hidden_size"],
        intermediate_size=given["intermediate_size"],
        dtype=torch.bfloat16,
        activation=SwigluActivation() if kind.lower() == "swiglu" else SimpleActivation(kind),
        bias=bias,
    )
