"""Dynamic FP8 quantization of activations, in plain torch."""

import torch
from torch import Tensor

from moe_contracts.formats.fp8 import FP8_MAX, round_to_fp8


def quantize_rows(rows: Tensor, group_size: int | None = None) -> tuple[Tensor, Tensor]:
    """[R, N] to e4m3 codes and fp32 scales [R, N / group_size], where real = code * scale.

    A group is a whole row by default. One that holds NaN or infinity gets a scale that is not
    finite, so the bad value reaches the output.
    """
    groups = rows.float().unflatten(1, (-1, group_size or rows.shape[1]))
    scales = (groups.abs().amax(dim=2) / FP8_MAX).clamp(min=torch.finfo(torch.float32).tiny)
    return round_to_fp8(groups / scales[:, :, None]).flatten(1), scales
