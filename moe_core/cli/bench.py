"""`moe-core bench`: time a few layers of a model. A flag that is left out is None."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from ._launch import GgufFileOption, RevisionOption, choose_device, torchrun_ranks

if TYPE_CHECKING:
    from moe_core.bench import BenchReport

app = typer.Typer()


def _flag(metavar: str | None, text: str) -> Any:
    return typer.Option(None, help=text, metavar=metavar)


MODEL_HELP = (
    "A hub name, a folder, a GGUF file, a config.json, a built-in shape such as qwen3-30b-a3b, or "
    "sizes such as E=32,K=8,H=1024,I=512."
)
OPTIONAL_MODEL_HELP = f"{MODEL_HELP} Default: Granite 3.1 1B."


@app.command()
def bench(
    context: typer.Context,
    model: Annotated[str | None, typer.Argument(help=OPTIONAL_MODEL_HELP)] = None,
    config: Annotated[Path | None, typer.Option(help="These settings in YAML. Flags win.")] = None,
    layer_indices: str | None = _flag("LIST", "Default: enough layers to outgrow the caches."),
    load_format: str | None = _flag("AUTO|DUMMY", "DUMMY reads no weights."),
    formats: str | None = _flag("LIST", "Such as unquantized,int4,int4:int8. Default: as stored."),
    dtype: str | None = _flag("NAME", "bfloat16 (default), float16, float32."),
    device: str | None = _flag("cpu|cuda", "Default: cuda if there is one."),
    threads: str | None = _flag("N", "CPU threads. Default: torch's."),
    run_type: str | None = _flag("CTX|GEN", "Tokens of one sequence (default), or one of each."),
    tokens: str | None = _flag("LIST", "On each rank. Default: 1,8,64,512."),
    batch_size: str | None = _flag("LIST", "Sequences, in place of --tokens."),
    seq_len: str | None = _flag("LIST", "New tokens in each sequence."),
    balance_method: str | None = _flag(
        "NAME", "NotModified, Balanced, ImbalancedRanks, ImbalancedExperts."
    ),
    balance_ratio: str | None = _flag("LIST", "From 0 (all skewed) to 1."),
    replay_file: str | None = _flag("FILE", "Run on this recorded routing."),
    record_file: str | None = _flag("FILE", "Save the model's routing here."),
    text_file: str | None = _flag("FILE", "The text to get the routing from."),
    backends: str | None = _flag("LIST", "AUTO (default), families or units."),
    tuning_file: str | None = _flag("FILE", "From moe-core tune."),
    moe_max_num_tokens: str | None = _flag("N", "The chunk size."),
    expert_memory: str | None = _flag("SIZE", "Replay the routing in order within this budget."),
    cuda_graph: bool | None = _flag(None, "Time replays of a CUDA graph."),
    compile: bool | None = _flag(None, "Put our layers through torch.compile."),
    backward: bool | None = _flag(None, "Time forward and backward together."),
    peers: str | None = _flag(
        "LIST",
        "none, or of plugin, eager, grouped_mm, batched_mm, vllm, ggml, ggml_repacked, "
        "kt_kernel, flashinfer, sonicmoe. Default: those for the device, but for kt_kernel.",
    ),
    vllm_library: str | None = _flag("FILE", "vLLM's _C*.so for CPUs."),
    ggml_library: str | None = _flag("FILE", "A native libggml-cpu."),
    kt_library: str | None = _flag("FILE", "kt-kernel's _kt_kernel_ext*.so for this CPU."),
    moe_ep_size: str | None = _flag("N", "Default: all of torchrun's ranks."),
    moe_tp_size: str | None = _flag("N", "Ranks that split each expert."),
    enable_attention_dp: bool | None = _flag(None, "Each rank has its own tokens."),
    communication_method: str | None = _flag("NAME", "SHARED_MEMORY, ALLTOALL, or another."),
    use_low_precision_moe_combine: bool | None = _flag(None, "Rows return in FP8."),
    eplb: str | None = _flag("LIST", "Of off (default), count, on."),
    num_slots: str | None = _flag("N", "With EPLB. Default: experts + 1/8."),
    scaled_from: str | None = _flag("LIST", "Imitate the busiest rank of a job on this many."),
    link_speed: str | None = _flag("GB/S", "Project that job's time."),
    run_times: str | None = _flag("N", "The most timed passes. Default: 20."),
    max_seconds: str | None = _flag("S", "After 3 passes, a candidate stops at this. Default: 1."),
    output: Annotated[
        list[str] | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="A .json, .csv, .png, .svg or .pdf. May repeat."
        ),
    ] = None,
    profile: str | None = _flag("FILE", "Write a profiler trace."),
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False,
    revision: RevisionOption = None,
    gguf_file: GgufFileOption = None,
) -> None:
    """Time MoE layers beside their peers and the machine's limit. A LIST has commas.

    Exits with 1 if a candidate gave a wrong output.
    """
    from moe_core.bench import run_benchmark
    from moe_core.bench.output import to_json
    from moe_core.bench.settings import read_settings
    from moe_core.bench.table import print_report

    flags = {k: v for k, v in context.params.items() if k not in ("config", "as_json")}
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
            if rank == 0 and latest and (latest[0].rows or latest[0].cache_rows):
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
