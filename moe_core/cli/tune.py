"""`moe-core tune`: find the fastest unit and tile choices for a model, and write them down."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ._launch import RevisionOption, choose_device, torchrun_ranks
from .bench import OPTIONAL_MODEL_HELP, progress

app = typer.Typer()
_Text = str | None


@app.command()
def tune(
    context: typer.Context,
    model: Annotated[_Text, typer.Argument(help=OPTIONAL_MODEL_HELP)] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="Other entries in it are kept.")
    ] = Path("moe-tuning.json"),
    tokens: Annotated[_Text, typer.Option(metavar="LIST", help="Default: 1,8,64,512.")] = None,
    formats: Annotated[
        _Text, typer.Option("--format", help="As for bench. Default: as stored.")
    ] = None,
    backends: Annotated[_Text, typer.Option(metavar="LIST", help="Default: all that run.")] = None,
    dtype: Annotated[_Text, typer.Option(help="bfloat16 (default), float16, float32.")] = None,
    device: Annotated[_Text, typer.Option(help="cpu or cuda. Default: cuda if any.")] = None,
    threads: Annotated[int | None, typer.Option(help="CPU threads. Default: torch's.")] = None,
    replay_file: Annotated[_Text, typer.Option(help="Tune on this recorded routing.")] = None,
    cuda_graph: Annotated[
        bool, typer.Option("--cuda-graph", help="Time replays of a CUDA graph.")
    ] = False,
    moe_ep_size: Annotated[int | None, typer.Option(help="Default: all ranks.")] = None,
    moe_tp_size: Annotated[int | None, typer.Option(help="Ranks that split each expert.")] = None,
    enable_attention_dp: Annotated[
        bool, typer.Option("--enable-attention-dp", help="Each rank has its own tokens.")
    ] = False,
    seconds: Annotated[float, typer.Option(min=0, help="Start nothing that ends later.")] = 100,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    revision: RevisionOption = None,
) -> None:
    """Time the units that can run a model. ModelConfig(tuning_file=...) follows the result.

    Exits with 1 if a unit gave a wrong output. The file is written all the same, without it.
    """
    from moe_core import bench
    from moe_core.bench.settings import read_settings
    from moe_core.bench.table import print_tuning

    own = ("output", "seconds", "as_json")
    settings = read_settings(None, {k: v for k, v in context.params.items() if k not in own})
    with torchrun_ranks(choose_device(settings.device)) as (rank, _), progress(rank) as show:
        report = bench.tune(settings, output, seconds=seconds, on_progress=show)
    if rank == 0:
        print(json.dumps(report.to_dict(), indent=1)) if as_json else print_tuning(report, output)
    if report.failed:
        raise typer.Exit(1)
