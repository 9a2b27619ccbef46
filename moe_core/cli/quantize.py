"""`moe-core quantize`: quantize a model once, and keep the result."""

from pathlib import Path
from typing import Annotated

import typer

from moe_core.checkpoint.files import ModelFiles
from moe_core.config.quant import QUANTIZE_FORMATS

from ._launch import Format, RevisionOption

app = typer.Typer()


@app.command()
def quantize(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")],
    format_name: Annotated[Format, typer.Option("--format", help="Of the experts.")] = "int8",
    quantize_dense: Annotated[
        Format | None, typer.Option(help="Quantize the other linear layers to this.")
    ] = None,
    revision: RevisionOption = None,
) -> None:
    """Write a model as a compressed-tensors checkpoint, an expert at a time."""
    from moe_core.hf.quantizing import quantize_files

    report = quantize_files(
        ModelFiles(model, revision=revision),
        output,
        QUANTIZE_FORMATS[format_name],
        None if quantize_dense is None else QUANTIZE_FORMATS[quantize_dense],
    )
    before, after = report.bytes_before / 2**20, report.bytes_after / 2**20
    print(f"{output}: {before:,.1f} MiB of weights became {after:,.1f} MiB ({after / before:.0%}).")
