"""The dtypes that a layer computes in, and their names."""

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FLOAT_DTYPES = tuple(DTYPES.values())


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


def checked_dtype(dtype: torch.dtype | str) -> torch.dtype:
    """A dtype, or its long or short name in any letter case."""
    for short, known in DTYPES.items():
        if dtype_name(dtype).lower() in (short, dtype_name(known)):
            return known
    raise ValueError(f"a MoE layer computes in float32, bfloat16 or float16, not {dtype}")
