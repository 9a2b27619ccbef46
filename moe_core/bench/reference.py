"""The check that an output must pass before its time counts."""

from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from .candidate import Batch
from .weights import ExpertWeights, Tensors

_SAMPLED_ROWS = 16


def expected_rows(weights: ExpertWeights, batches: Iterable[Batch]) -> dict[Batch, Tensor]:
    """The fp32 output for a sample of each batch's rows. Each expert is dequantized once."""
    by_layer = defaultdict(list)
    for batch in batches:
        by_layer[batch.layer].append(batch)
    expected: dict[Batch, Tensor] = {}
    for layer, group in by_layer.items():
        x = torch.cat([_sample(batch.x) for batch in group]).float()
        ids = torch.cat([_sample(batch.ids) for batch in group])
        scores = torch.cat([_sample(batch.weights) for batch in group])
        y = torch.zeros_like(x)
        for expert in ids[ids >= 0].unique().tolist():
            rows, ks = torch.where(ids == expert)
            dense = {key: t.to(x.device) for key, t in weights.dense(layer, expert).items()}
            score = scores[rows, ks, None]
            if weights.problem.apply_router_weight_on_input:
                y.index_add_(0, rows, _expert(weights, dense, score * x[rows]))
            else:
                y.index_add_(0, rows, score * _expert(weights, dense, x[rows]))
        sizes = [min(len(batch.x), _SAMPLED_ROWS) for batch in group]
        expected.update(zip(group, y.split(sizes), strict=True))
    return expected


def check_output(
    output: Tensor, batch: Batch, expected: Tensor, tolerance: float
) -> tuple[float, str | None]:
    """The largest relative error of a sampled row, and what is wrong, if anything."""
    if output.shape != batch.x.shape:
        return torch.inf, f"its output is {list(output.shape)}, expected {list(batch.x.shape)}"
    if not output.isfinite().all():
        return torch.inf, "its output holds NaN or infinity"
    if zero_rows := int((output == 0).all(dim=1).sum()):
        return 1.0, f"{zero_rows} of its {len(output)} output rows are all zero"
    distance = (_sample(output).float() - expected).norm(dim=1)
    error = float((distance / expected.norm(dim=1)).max())
    if not error <= tolerance:
        return error, f"a row is {error:.1%} off the reference, and {tolerance:.1%} is allowed"
    return error, None


def _sample(rows: Tensor) -> Tensor:
    """Evenly spaced rows, with the first and the last."""
    if len(rows) <= _SAMPLED_ROWS:
        return rows
    steps = torch.arange(_SAMPLED_ROWS, device=rows.device)
    return rows[steps * (len(rows) - 1) // (_SAMPLED_ROWS - 1)]


def _expert(weights: ExpertWeights, dense: Tensors, x: Tensor) -> Tensor:
    def linear(rows: Tensor, name: str) -> Tensor:
        return F.linear(rows, dense[f"{name}.weight"], dense.get(f"{name}.bias"))

    activation = weights.problem.activation
    up = linear(x, "w3") if activation.is_gated else None
    return linear(activation.apply(linear(x, "w1"), up), "w2")
