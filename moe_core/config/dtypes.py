"""The dtypes that a layer computes in, and their names."""

import torch

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def checked_dtype(dtype: torch.dtype | str) -> torch.dtype:
    for known, short in zip(FLOAT_DTYPES, ("fp32", "bf16", "fp16"), strict=True):
        if dtype in (known, short, str(known).removeprefix("torch.")):
            return known
    raise ValueError(f"a MoE layer computes in float32, bfloat16 or float16, not {dtype}")
