"""Options that several commands take."""

import torch


def present_device(name: str | None) -> torch.device:
    """The device that `--device` names, if this machine has it. The default is a GPU, if any."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise ValueError(f"--device takes cpu, cuda or cuda:N, got {name!r}") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"--device {device}: torch finds {torch.cuda.device_count()} GPUs here")
    return device
