"""Dynamic FP8 quantization of activations, in plain torch."""

import torch
from torch import Tensor

_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


def quantize_rows(rows: Tensor, group_size: int | None = None) -> tuple[Tensor, Tensor]:
    """[R, N] to e4m3 codes and fp32 scales [R, N / group_size], where real = code * scale.

    A group is a whole row by default. One that holds NaN or infinity gets a scale that is not
    finite, and so stays spoilt.
    """
    groups = rows.float().unflatten(1, (-1, group_size or rows.shape[1]))
    scales = (groups.abs().amax(dim=2) / _FP8_MAX).clamp(min=torch.finfo(torch.float32).tiny)
    codes = (groups / scales[:, :, None]).clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn)
    return codes.flatten(1), scales
