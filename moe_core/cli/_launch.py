"""The options that commands share, and the device and ranks that they run on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import torch
import torch.distributed as dist
import typer

Format = Literal["int8", "int4", "fp8", "mxfp4", "nvfp4"]
DeviceOption = Annotated[str | None, typer.Option(help="Default: cuda if there is one.")]
DtypeOption = Annotated[
    str | None, typer.Option(help="float32, bfloat16 or float16. Default: the checkpoint's.")
]
BackendOption = Annotated[str | None, typer.Option(help="AUTO, a family or a unit.")]
QuantizeOption = Annotated[
    Format | None, typer.Option(help="Quantize the experts to this while loading.")
]
QuantizeDenseOption = Annotated[
    Format | None, typer.Option(help="On a CPU, quantize the other linear layers to this.")
]
Int8ActivationsOption = Annotated[
    bool, typer.Option("--int8-activations", help="Let quantized layers take int8 inputs.")
]
ExpertMemoryOption = Annotated[
    str | None, typer.Option(help="The most that the experts may take, such as 12GiB, or auto.")
]
ConfigOption = Annotated[
    Path | None, typer.Option(help="A ModelConfig in YAML. Flags win over it.")
]
GgufFileOption = Annotated[
    str | None, typer.Option(help="A GGUF file in that repository or folder.")
]
RevisionOption = Annotated[
    str | None, typer.Option(help="A branch, a tag or a commit of a model on the hub.")
]


def present_device(name: str | None) -> torch.device:
    """The device that `--device` names, if this machine has it. The default is a GPU, if any."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise ValueError(f"--device takes cpu, cuda or cuda:N, got {name!r}") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"--device {device}: torch finds {torch.cuda.device_count()} GPUs here")
    return device


def choose_device(name: str | None) -> torch.device:
    """As `present_device`. Under torchrun, "cuda" is the GPU of this rank."""
    device = present_device(name)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"--device takes cpu, cuda or cuda:N, got {name!r}")
    if device.type == "cuda":
        if device.index is None:
            device = present_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
        torch.cuda.set_device(device)
    return device


@contextmanager
def torchrun_ranks(device: torch.device) -> Iterator[tuple[int, int]]:
    """This rank and the number of ranks, as torchrun has set them."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield 0, 1
        return
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield dist.get_rank(), dist.get_world_size()
    finally:
        dist.destroy_process_group()
