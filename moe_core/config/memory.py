"""Amounts of memory: as users write them, and as the machine has them."""

import math
import re
from pathlib import Path

import psutil
import torch

AUTO = "auto"
_AUTO_SHARE = 0.8  # of what is free; activations and the KV cache need the rest
_AMOUNT = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) *(?:([kmgt])(i?)b|b?)", re.IGNORECASE)


def checked_amount(name: str, value: float | str) -> int | str:
    """Bytes, or AUTO.

    >>> [checked_amount("", text) for text in ("1.5KiB", "2 MB", "64", "Auto")]
    [1536, 2000000, 64, 'auto']
    """
    if (text := str(value).strip().lower()) == AUTO:
        return AUTO
    if not (match := _AMOUNT.fullmatch(text)) or (not match[2] and float(match[1]) % 1):
        raise ValueError(
            f'{name} must be bytes, text such as "12GiB", or "auto"; got {value!r:.60}'
        )
    number, prefix, is_binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if is_binary else 1000) ** power)


def budget_bytes(
    amount: float | str, device: torch.device, sharers: int = 1, reserved: int = 0
) -> int:
    """For AUTO, `sharers` processes divide what is free, apart from `reserved` bytes."""
    if isinstance(size := checked_amount("expert_memory", amount), int):
        return size
    return int(max(free_memory(device) - reserved, 0) * _AUTO_SHARE / sharers)


def show_bytes(size: float) -> str:
    scale, unit = _unit_for(size)
    return f"{size / scale:,.1f} {unit}"


def check_budget(budget: int, least: int, needs: str) -> None:
    """The error names an amount that can be given as it is."""
    if budget < least:
        scale, unit = _unit_for(least)
        raise ValueError(
            f"expert_memory is too small at {budget:,} bytes: one token needs {needs}. "
            f'The least that works is "{math.ceil(least * 10 / scale) / 10}{unit}"'
        )


def _unit_for(size: float) -> tuple[int, str]:
    power = min(max((int(size).bit_length() - 1) // 10, 1), 3)
    return 1024**power, f"{'KMG'[power - 1]}iB"


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    available = int(psutil.virtual_memory().available)
    if most := _container_limit():
        own = psutil.Process().memory_info()
        return min(available, most - int(own.rss - own.shared))
    return available


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    total = int(psutil.virtual_memory().total)
    return min(total, _container_limit() or total)


def _container_limit() -> int | None:
    path = Path("/sys/fs/cgroup/memory.max")
    return int(most) if path.exists() and (most := path.read_text().strip()).isdigit() else None
