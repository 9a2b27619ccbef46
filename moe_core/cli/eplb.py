"""`moe-core eplb`: record loads, plan a placement from them, and see what it gains."""

import json
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Annotated

import torch
import typer

from moe_core.config.dtypes import checked_dtype
from moe_core.config.files import PLOT_SUFFIXES, check_output, read_text, write_whole
from moe_core.config.limits import MAX_RANKS, MAX_YAML_VALUES

from ._launch import DeviceOption, DtypeOption, RevisionOption, present_device

app = typer.Typer()
_commands = typer.Typer(help="Record expert loads, and plan placements.", no_args_is_help=True)
app.add_typer(_commands, name="eplb")

_Loads = Annotated[
    Path, typer.Argument(help="A file from `record`, or a folder of TensorRT-LLM's statistics.")
]
_Ranks = Annotated[int, typer.Option(min=1, max=MAX_RANKS, help="Expert-parallel ranks.")]
_Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_CHARACTERS_PER_TOKEN = 32  # at most, on average; this bounds how much of a file is read
_COLUMNS = ("before", "after", "batch_before", "batch_after", "batch_split")


@_commands.command()
def record(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    texts: Annotated[list[Path], typer.Argument(help="UTF-8 text files, like the real traffic.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The loads file to write.")],
    batch_tokens: Annotated[int, typer.Option(min=1, help="Tokens in one batch.")] = 256,
    max_batches: Annotated[int, typer.Option(min=1, help="The most batches from a file.")] = 32,
    dtype: DtypeOption = None,
    device: DeviceOption = None,
    as_json: _Json = False,
    revision: RevisionOption = None,
) -> None:
    """Run a model over text, and save each expert's load."""
    from moe_core.checkpoint.files import ModelFiles
    from moe_core.eplb.offline import RecordingSummary, record_loads
    from moe_core.hf import load_model
    from moe_core.hf.tokenizer import tokenizer_of

    files = ModelFiles(model, revision=revision)
    check_output(output, *texts, *files.paths())
    place, precision = present_device(device), None if dtype is None else checked_dtype(dtype)
    most = batch_tokens * max_batches
    contents = [read_text(path, most * _CHARACTERS_PER_TOKEN) for path in texts]
    tokenizer = tokenizer_of(files)
    batches = []
    for content in contents:
        ids = tokenizer(content, verbose=False)["input_ids"][:most]
        batches += torch.tensor([ids], device=place).split(batch_tokens, dim=1)

    loaded = load_model(model, dtype=precision, device=place, **files.hub_options)
    with torch.inference_mode():
        runs = (partial(loaded.base_model, input_ids=ids, use_cache=False) for ids in batches)
        loads = record_loads(loaded, runs)
    write_whole(output, loads.to_bytes())
    _, layers, experts = loads.counts.shape
    tokens = sum(ids.numel() for ids in batches)
    summary = RecordingSummary(tokens=tokens, batches=len(batches), layers=layers, experts=experts)
    text = f"{tokens} tokens in {len(batches)} batches; {layers} layers, {experts} experts"
    typer.echo(json.dumps(asdict(summary)) if as_json else f"{output}: {text}")


@_commands.command()
def plan(
    loads: _Loads,
    ranks: _Ranks,
    output: Annotated[Path, typer.Option("--output", "-o", help="The placement YAML to write.")],
    num_slots: Annotated[
        int | None,
        typer.Option(min=1, help="Over all ranks. Default: those of --current, or the fewest."),
    ] = None,
    current: Annotated[
        Path | None,
        typer.Option(help="The placement in use, to move little from. Its settings are kept."),
    ] = None,
    groups: Annotated[int, typer.Option(min=1, help="Expert groups, each kept in a node.")] = 1,
    nodes: Annotated[int, typer.Option(min=1, help="Nodes that the ranks are on.")] = 1,
    layer_updates_per_iter: Annotated[
        int | None, typer.Option(min=0, help="Above 0, the file also turns on online rebalancing.")
    ] = None,
    as_json: _Json = False,
) -> None:
    """Write a placement for these loads. TensorRT-LLM reads the YAML too."""
    from moe_core.eplb import MoeLoadBalancerConfig, plan_placement
    from moe_core.eplb.loads_file import loads_paths, read_loads
    from moe_core.eplb.metrics import balance, moved_share, rank_loads
    from moe_core.eplb.offline import placement_of, placement_yaml

    check_output(output, *loads_paths(loads))  # --current may be updated in place
    if nodes > 1 and groups == 1:
        raise ValueError("--nodes keeps groups of experts within a node, so it needs --groups")
    recorded = read_loads(loads)
    in_use = None if current is None else MoeLoadBalancerConfig.from_yaml(current)
    old = placement_of(in_use, recorded, ranks)
    if in_use is not None and num_slots not in (None, in_use.num_slots):
        raise ValueError(f"--num-slots is {num_slots}, but {current} has {in_use.num_slots}")
    new = plan_placement(
        recorded.totals,
        num_slots or old.shape[1],
        ranks,
        current=None if in_use is None else old,
        num_groups=groups,
        num_nodes=nodes,
    ).numpy()
    config = in_use or MoeLoadBalancerConfig(new.shape[1])
    assignments = dict(config.initial_global_assignments or {})  # unrecorded layers keep theirs
    assignments.update(zip(recorded.layer_indices, new.tolist(), strict=True))
    config = replace(config, initial_global_assignments=assignments)
    if layer_updates_per_iter is not None:
        config = replace(config, layer_updates_per_iter=layer_updates_per_iter)
    # A layer's key and its list count as values too, as do up to nine for the other settings.
    if len(assignments) * (config.num_slots + 2) + 9 > MAX_YAML_VALUES:
        raise ValueError(f"the placement is over a YAML file's limit of {MAX_YAML_VALUES} values")
    write_whole(output, placement_yaml(config, ranks).encode())

    before, after = (balance(rank_loads(recorded.totals, p, ranks)).mean() for p in (old, new))
    moved = None if in_use is None else moved_share(old, new, ranks).mean()
    summary = {"num_slots": config.num_slots, "before": before, "after": after, "moved": moved}
    text = f"{config.num_slots} slots on {ranks} ranks, balance {before:.3f} -> {after:.3f}"
    if moved is not None:
        text += f", {moved:.0%} of the slots move"
    typer.echo(json.dumps(summary) if as_json else f"{output}: {text}")


@_commands.command()
def report(
    loads: _Loads,
    placement: Annotated[Path, typer.Argument(help="A placement YAML.")],
    ranks: _Ranks,
    plot: Annotated[
        Path | None, typer.Option(help="Draw load by expert and rank in a .png, .svg or .pdf.")
    ] = None,
    as_json: _Json = False,
) -> None:
    """Print each layer's balance. Before is with no balancer, and after with the placement."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    from moe_core.eplb import MoeLoadBalancerConfig
    from moe_core.eplb.loads_file import loads_paths, read_loads
    from moe_core.eplb.offline import compare, placement_of
    from moe_core.eplb.plot import draw_loads

    if plot is not None and plot.suffix.lower() not in PLOT_SUFFIXES:
        raise ValueError(f"--plot takes a file ending in {', '.join(PLOT_SUFFIXES)}, got {plot}")
    recorded, config = read_loads(loads), MoeLoadBalancerConfig.from_yaml(placement)
    layers = compare(recorded, placement_of(config, recorded, ranks), ranks)
    if plot is not None:
        check_output(plot, placement, *loads_paths(loads))
        write_whole(plot, draw_loads(layers, plot.suffix.lower()[1:]))
    rows = [asdict(layer) for layer in layers]
    means = {name: fmean(row[name] for row in rows) for name in _COLUMNS}
    if as_json:
        typer.echo(json.dumps({"ranks": ranks, "mean": means, "layers": rows}))
        return
    table = Table("layer", *(name.replace("_", " ") for name in _COLUMNS), box=box.SIMPLE_HEAD)
    for row in [*rows, {"layer_idx": "mean"} | means]:
        table.add_row(str(row["layer_idx"]), *(f"{row[name]:.3f}" for name in _COLUMNS))
    Console().print(table)
    typer.echo(
        "Balance is mean rank load / highest rank load: of all the loads together, then of one\n"
        "batch at a time. The last column divides each batch with split_tokens."
    )
