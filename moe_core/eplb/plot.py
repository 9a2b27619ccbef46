"""A picture of load by expert and by rank."""

import io
from collections.abc import Sequence

import numpy as np

from .offline import LayerComparison


def draw_loads(layers: Sequence[LayerComparison], file_format: str) -> bytes:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError('drawing needs matplotlib: pip install "moe-core[plot]"') from error

    before, after = np.mean([(layer.before, layer.after) for layer in layers], axis=0)
    panels = (
        ("Load by expert", "expert", [x.expert_loads for x in layers]),
        (f"Before: balance {before:.3f}", "rank", [x.rank_loads_before for x in layers]),
        (f"After: balance {after:.3f}", "rank", [x.rank_loads_after for x in layers]),
    )
    figure = Figure(figsize=(11, 5), layout="constrained")
    all_axes = figure.subplots(1, 3, sharey=True, width_ratios=(2, 1, 1))
    for axes, (title, unit, values) in zip(all_axes, panels, strict=True):
        loads = np.array(values)
        relative = loads / loads.mean(axis=1, keepdims=True).clip(1e-12)
        image = axes.imshow(relative, cmap="RdBu_r", vmin=0, vmax=2, aspect="auto")
        axes.set(title=title, xlabel=unit)
        axes.locator_params(axis="x", integer=True)
    rows = range(0, len(layers), -(-len(layers) // 16))
    all_axes[0].set(ylabel="layer", yticks=rows, yticklabels=[layers[r].layer_idx for r in rows])
    figure.colorbar(image, ax=all_axes, label="load / the layer's mean", extend="max")
    content = io.BytesIO()
    figure.savefig(content, format=file_format, dpi=120)
    return content.getvalue()
