"""`moe-core bench`: time a few layers of a model. A flag that is left out is None."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

if TYPE_CHECKING:
    from moe_core.bench import BenchReport

app = typer.Typer()


def _flag(metavar: str | None, text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar=metavar)


_Text = str | None
_Switch = bool | None
MODEL_HELP = (
    "A hub name, a folder, a config.json, a built-in shape such as qwen3-30b-a3b, or sizes such as "
    "E=32,K=8,H=1024,I=512."
)
OPTIONAL_MODEL_HELP = f"{MODEL_HELP} Default: Granite 3.1 1B."


@app.command()
def bench(
    context: typer.Context,
    model: Annotated[_Text, typer.Argument(help=OPTIONAL_MODEL_HELP)] = None,
    config: Annotated[Path | None, typer.Option(help="These settings in YAML. Flags win.")] = None,
    layer_indices: Annotated[
        _Text, _flag("LIST", "Default: enough layers to outgrow the caches.")
    ] = None,
    load_format: Annotated[_Text, _flag("AUTO|DUMMY", "DUMMY reads no weights.")] = None,
    formats: Annotated[
        _Text, _flag("LIST", "Such as unquantized,int4,int4:int8. Default: as stored.")
    ] = None,
    dtype: Annotated[_Text, _flag("NAME", "bfloat16 (default), float16, float32.")] = None,
    device: Annotated[_Text, _flag("cpu|cuda", "Default: cuda if there is one.")] = None,
    threads: Annotated[_Text, _flag("N", "CPU threads. Default: torch's.")] = None,
    run_type: Annotated[
        _Text, _flag("CTX|GEN", "Tokens of one sequence (default), or one of each.")
    ] = None,
    tokens: Annotated[_Text, _flag("LIST", "On each rank. Default: 1,8,64,512.")] = None,
    batch_size: Annotated[_Text, _flag("LIST", "Sequences, in place of --tokens.")] = None,
    seq_len: Annotated[_Text, _flag("LIST", "New tokens in each sequence.")] = None,
    balance_method: Annotated[
        _Text, _flag("NAME", "NotModified, Balanced, ImbalancedRanks, ImbalancedExperts.")
    ] = None,
    balance_ratio: Annotated[_Text, _flag("LIST", "From 0 (all skewed) to 1.")] = None,
    replay_file: Annotated[_Text, _flag("FILE", "Run on this recorded routing.")] = None,
    record_file: Annotated[_Text, _flag("FILE", "Save the model's routing here.")] = None,
    text_file: Annotated[_Text, _flag("FILE", "The text to get the routing from.")] = None,
    backends: Annotated[_Text, _flag("LIST", "AUTO (default), families or units.")] = None,
    tuning_file: Annotated[_Text, _flag("FILE", "From moe-core tune.")] = None,
    moe_max_num_tokens: Annotated[_Text, _flag("N", "The chunk size.")] = None,
    cuda_graph: Annotated[_Switch, _flag(None, "Time replays of a CUDA graph.")] = None,
    compile: Annotated[_Switch, _flag(None, "Put our layers through torch.compile.")] = None,
    peers: Annotated[
        _Text,
        _flag(
            "LIST",
            "none, or of plugin, eager, grouped_mm, batched_mm, vllm, ggml, ggml_repacked, "
            "flashinfer, sonicmoe. Default: those for the device.",
        ),
    ] = None,
    vllm_library: Annotated[_Text, _flag("FILE", "vLLM's _C*.so for CPUs.")] = None,
    ggml_library: Annotated[_Text, _flag("FILE", "A native libggml-cpu.")] = None,
    moe_ep_size: Annotated[_Text, _flag("N", "Default: all of torchrun's ranks.")] = None,
    moe_tp_size: Annotated[_Text, _flag("N", "Ranks that split each expert.")] = None,
    enable_attention_dp: Annotated[_Switch, _flag(None, "Each rank has its own tokens.")] = None,
    communication_method: Annotated[_Text, _flag("NAME", "ALLGATHER, ALLTOALL.")] = None,
    use_low_precision_moe_combine: Annotated[_Switch, _flag(None, "Rows return in FP8.")] = None,
    eplb: Annotated[_Text, _flag("LIST", "Of off (default), count, on.")] = None,
    num_slots: Annotated[_Text, _flag("N", "With EPLB. Default: experts + 1/8.")] = None,
    scaled_from: Annotated[
        _Text, _flag("LIST", "Imitate the busiest rank of a job on this many.")
    ] = None,
    link_speed: Annotated[_Text, _flag("GB/S", "Project that job's time.")] = None,
    run_times: Annotated[_Text, _flag("N", "The most timed passes. Default: 20.")] = None,
    max_seconds: Annotated[
        _Text, _flag("S", "After 3 passes, a candidate stops at this. Default: 1.")
    ] = None,
    output: Annotated[
        list[str] | None,
        _flag("FILE", "A .json, .csv, .png, .svg or .pdf. May repeat.", "--output", "-o"),
    ] = None,
    profile: Annotated[_Text, _flag("FILE", "Write a profiler trace.")] = None,
    as_json: Annotated[bool, _flag(None, "Print JSON, not tables.", "--json")] = False,
) -> None:
    """Time MoE layers beside their peers and the machine's limit. A LIST has commas.

    Exits with 1 if a candidate gave a wrong output.
    """
    from moe_core.bench import run_benchmark
    from moe_core.bench.output import to_json
    from moe_core.bench.settings import read_settings
    from moe_core.bench.table import print_report

    from ._launch import choose_device, torchrun_ranks

    flags = {
        key: value for key, value in context.params.items() if key not in ("config", "as_json")
    }
    settings = read_settings(config, flags | {"output": output or None})
    print_out = (lambda report: print(to_json(report), end="")) if as_json else print_report
    latest: list[BenchReport] = []
    with torchrun_ranks(choose_device(settings.device)) as (rank, _), progress(rank) as show:

        def on_progress(report: "BenchReport", step: str) -> None:
            latest[:] = [report]
            show(step)

        try:
            latest[:] = [run_benchmark(settings, on_progress=on_progress)]
        except KeyboardInterrupt:
            if not latest:
                raise
        except Exception:
            if rank == 0 and latest and latest[0].rows:
                print_out(latest[0])
            raise
    (report,) = latest
    if rank == 0:
        print_out(report)
    if report.failed or not report.complete:
        raise typer.Exit(1 if report.complete else 128 + signal.SIGINT)


@contextmanager
def progress(rank: int) -> Iterator[Callable[[str], None]]:
    """One line on stderr, redrawn only between steps: a spinner's thread would disturb them."""
    from rich.live import Live

    console = Console(stderr=True, markup=False, highlight=False, quiet=rank != 0)
    if not sys.stderr.isatty():
        yield console.print
        return
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        yield lambda step: live.update(step, refresh=True)
