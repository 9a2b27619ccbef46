"""`moe-core serve`: `transformers serve` on a packed model."""

import typer

from ._launch import (
    BackendOption,
    ConfigOption,
    ExpertMemoryOption,
    Int8ActivationsOption,
    QuantizeDenseOption,
    QuantizeOption,
)
from .generate import read_model_config

app = typer.Typer()


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def serve(
    context: typer.Context,
    backend: BackendOption = None,
    quantize: QuantizeOption = None,
    quantize_dense: QuantizeDenseOption = None,
    int8_activations: Int8ActivationsOption = False,
    expert_memory: ExpertMemoryOption = None,
    config: ConfigOption = None,
) -> None:
    """Run transformers serve, with packed experts: moe-core serve MODEL.

    MODEL is a hub name, a folder, a GGUF file or an adapter. Options that are not listed here, such
    as --host, --port and --continuous-batching, go to transformers serve: see its --help.
    """
    from moe_core.hf.serving import serve

    model_config = read_model_config(
        config, backend, int8_activations, rank=0, world_size=1, expert_memory=expert_memory
    )
    settings = {"model_config": model_config, "quantize": quantize}
    serve(context.args, settings | {"quantize_dense": quantize_dense})
