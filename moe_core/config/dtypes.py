"""The dtypes that a layer computes in, and their names."""

import torch

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


def checked_dtype(dtype: torch.dtype | str) -> torch.dtype:
    """A dtype, or its long or short name in any letter case."""
    for known, short in zip(FLOAT_DTYPES, ("fp32", "bf16", "fp16"), strict=True):
        if dtype_name(dtype).lower() in (short, dtype_name(known)):
            return known
    raise ValueError(f"a MoE layer computes in float32, bfloat16 or float16, not {dtype}")
