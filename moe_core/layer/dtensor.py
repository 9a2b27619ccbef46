"""Inputs that torch's tensor parallelism has spread over ranks."""

from collections.abc import Callable
from typing import cast

from moe_core.runtime.batch import Batch
from moe_core.runtime.pipeline import Pipeline, Result


def is_dtensor(x: object) -> bool:
    from torch.distributed.tensor import DTensor  # importing it takes a second

    return isinstance(x, DTensor)


def call_with_dtensors(call: Callable[[Batch], Result], batch: Batch, pipeline: Pipeline) -> Result:
    """Every rank calls the layer on whole tensors, and the result is replicated."""
    from torch.distributed.tensor import DTensor

    if not (pipeline.ranks.size == 1 or pipeline.setup.deployment.use_dp or pipeline.reduces):
        raise ValueError("a DTensor stands for whole values, so it needs reduce_results=True")
    mesh = cast(DTensor, batch.x).device_mesh
    y, weights = call(batch.map_rows(lambda t: t.full_tensor() if isinstance(t, DTensor) else t))
    weights = None if weights is None else DTensor.from_local(weights, mesh)
    return DTensor.from_local(y, mesh), weights
