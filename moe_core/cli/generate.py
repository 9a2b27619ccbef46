"""`moe-core generate`: greedy text from a real model."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    import torch

    from moe_core.config import ModelConfig

app = typer.Typer()


@app.command()
def generate(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    prompt: Annotated[str, typer.Argument(help="A message, or with --raw, text to continue.")],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after this many.")] = 128,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the model's chat template.")] = False,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        typer.Option(help="Default: the checkpoint's."),
    ] = None,
    device: Annotated[str | None, typer.Option(help="Default: cuda if there is one.")] = None,
    backend: Annotated[str | None, typer.Option(help="AUTO, a family or a unit.")] = None,
    quantize: Annotated[
        Literal["int8", "int4", "fp8", "mxfp4", "nvfp4"] | None,
        typer.Option(help="Round the experts to this while loading."),
    ] = None,
    int8_activations: Annotated[
        bool,
        typer.Option("--int8-activations", help="Let quantized experts round their inputs too."),
    ] = False,
    config: Annotated[
        Path | None, typer.Option(help="A ModelConfig in YAML. Flags win over it.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one report at the end.")] = False,
) -> None:
    """Generate text greedily. Under torchrun, the ranks share the experts."""
    import torch

    from moe_core.hf.generation import generate_text

    chosen_device = _device(device)
    with _ranks(chosen_device) as (rank, world_size):
        model_config = _model_config(config, backend, int8_activations, rank, world_size)
        report = generate_text(
            model,
            prompt,
            max_new_tokens=max_new_tokens,
            use_chat_template=not raw,
            dtype=None if dtype is None else getattr(torch, dtype),
            device=chosen_device,
            model_config=model_config,
            quantize=quantize,
            stream=rank == 0 and not as_json,
        )
        if rank == 0:
            print(json.dumps(asdict(report), indent=2) if as_json else f"\n{report.summary()}")


def _device(name: str | None) -> "torch.device":
    import torch

    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f"--device takes cpu, cuda or cuda:N, not {name!r}")
    if device.type == "cpu":
        return device
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if index >= (count := torch.cuda.device_count()):
        raise ValueError(f"there is no CUDA device {index}: torch finds {count}")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextmanager
def _ranks(device: "torch.device") -> Iterator[tuple[int, int]]:
    """This rank and the number of ranks, as torchrun has set them."""
    import torch.distributed as dist

    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield 0, 1
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield dist.get_rank(), dist.get_world_size()
    finally:
        dist.destroy_process_group()


def _model_config(
    path: Path | None, backend: str | None, int8_activations: bool, rank: int, world_size: int
) -> "ModelConfig":
    from moe_core.config import Mapping, ModelConfig, QuantConfig

    config = ModelConfig() if path is None else ModelConfig.from_yaml(path)
    if backend is not None:
        config = replace(config, moe_backend=backend)
    if int8_activations:
        quant = replace(config.quant_config or QuantConfig(), activation_format="int8")
        config = replace(config, quant_config=quant)
    if config.mapping.world_size == 1:
        mapping = Mapping(
            world_size,
            rank,
            tp_size=world_size,
            moe_ep_size=world_size,
            gpus_per_node=config.mapping.gpus_per_node,
        )
        return replace(config, mapping=mapping)
    if config.mapping.world_size != world_size:
        raise ValueError(f"{path} maps {config.mapping.world_size} ranks, but {world_size} run")
    return config
