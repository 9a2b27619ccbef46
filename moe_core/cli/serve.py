"""`moe-core serve`: `transformers serve` on a packed model."""

from pathlib import Path
from typing import Annotated

import typer

from ._launch import Format
from .generate import read_model_config

app = typer.Typer()


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def serve(
    context: typer.Context,
    backend: Annotated[str | None, typer.Option(help="AUTO, a family or a unit.")] = None,
    quantize: Annotated[
        Format | None, typer.Option(help="Quantize the experts to this while loading.")
    ] = None,
    quantize_dense: Annotated[
        Format | None, typer.Option(help="On a CPU, quantize the other linear layers to this.")
    ] = None,
    int8_activations: Annotated[
        bool, typer.Option("--int8-activations", help="Let quantized layers take int8 inputs.")
    ] = False,
    expert_memory: Annotated[
        str | None, typer.Option(help="The most that the experts may take, such as 12GiB, or auto.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="A ModelConfig in YAML. Flags win over it.")
    ] = None,
) -> None:
    """Run transformers serve, with packed experts. The model and any other option go to it."""
    from moe_core.hf.serving import serve

    model_config = read_model_config(
        config, backend, int8_activations, rank=0, world_size=1, expert_memory=expert_memory
    )
    settings = {"model_config": model_config, "quantize": quantize}
    serve(context.args, settings | {"quantize_dense": quantize_dense})
