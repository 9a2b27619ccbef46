"""`moe-core generate`: greedy text from a real model."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from moe_core.config import Mapping, ModelConfig, QuantConfig
from moe_core.config.dtypes import checked_dtype

from ._launch import (
    BackendOption,
    ConfigOption,
    DeviceOption,
    DtypeOption,
    ExpertMemoryOption,
    GgufFileOption,
    Int8ActivationsOption,
    QuantizeDenseOption,
    QuantizeOption,
    RevisionOption,
    choose_device,
    torchrun_ranks,
)

app = typer.Typer()


@app.command()
def generate(
    model: Annotated[str, typer.Argument(help="A hub name, a folder, a GGUF file or an adapter.")],
    prompt: Annotated[str, typer.Argument(help="A message, or with --raw, text to continue.")],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after this many.")] = 128,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the model's chat template.")] = False,
    dtype: DtypeOption = None,
    device: DeviceOption = None,
    backend: BackendOption = None,
    quantize: QuantizeOption = None,
    int8_activations: Int8ActivationsOption = False,
    config: ConfigOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one report at the end.")] = False,
    quantize_dense: QuantizeDenseOption = None,
    revision: RevisionOption = None,
    gguf_file: GgufFileOption = None,
    expert_memory: ExpertMemoryOption = None,
    expert_loads: Annotated[
        Path | None, typer.Option(help="Start with the experts that eplb record saw most.")
    ] = None,
) -> None:
    """Generate text greedily. Under torchrun, the ranks share the experts."""
    from moe_core.eplb.loads_file import read_loads
    from moe_core.hf.generation import generate_text

    chosen_device = choose_device(device)
    with torchrun_ranks(chosen_device) as (rank, world_size):
        model_config = read_model_config(
            config, backend, int8_activations, rank, world_size, expert_memory
        )
        if expert_loads is not None:
            if model_config.expert_memory is None:
                raise ValueError("--expert-loads needs --expert-memory")
            read_loads(expert_loads)  # so that a bad file is reported before the model loads
        report = generate_text(
            model,
            prompt,
            revision=revision,
            gguf_file=gguf_file,
            max_new_tokens=max_new_tokens,
            use_chat_template=not raw,
            dtype=None if dtype is None else checked_dtype(dtype),
            device=chosen_device,
            model_config=model_config,
            quantize=quantize,
            quantize_dense=quantize_dense,
            stream=rank == 0 and not as_json,
            loads=expert_loads,
        )
        if rank == 0:
            print(json.dumps(asdict(report), indent=2) if as_json else f"\n{report.summary()}")


def read_model_config(
    path: Path | None,
    backend: str | None,
    int8_activations: bool,
    rank: int,
    world_size: int,
    expert_memory: str | None = None,
) -> ModelConfig:
    config = ModelConfig() if path is None else ModelConfig.from_yaml(path)
    if expert_memory is not None:
        config = replace(config, expert_memory=expert_memory)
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
            enable_attention_dp=config.mapping.enable_attention_dp,
            gpus_per_node=config.mapping.gpus_per_node,
        )
        return replace(config, mapping=mapping)
    if config.mapping.world_size != world_size:
        raise ValueError(f"{path} maps {config.mapping.world_size} ranks, but {world_size} run")
    return config
