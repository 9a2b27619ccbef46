"""Running a provider's autotuner, without which its kernels use a fallback tactic."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from moe_contracts import MoERunContext

from .streams import is_capturing

Autotune = Callable[[], AbstractContextManager[object]]

# A provider's tuning mode is a setting of the whole process.
_TUNING_LOCK = threading.Lock()


@contextmanager
def tuning_mode(autotune: Autotune, device: torch.device) -> Iterator[None]:
    """Tuners draw random inputs, which must not move the caller's generator."""
    devices = [device] if device.type == "cuda" else []
    with _TUNING_LOCK, torch.random.fork_rng(devices), autotune():
        yield


class Autotuner:
    """Remembers what one unit has tuned. The provider keeps the tactics, for all units."""

    def __init__(self) -> None:
        self._tuned_top_ks: set[int] = set()

    def tune_once(self, ctx: MoERunContext, autotune: Autotune, call: Callable[[], object]) -> None:
        """One `call` in tuning mode covers every token count, but only the K of `ctx`."""
        top_k = ctx.slot_ids.shape[1]
        if top_k in self._tuned_top_ks or is_capturing():  # timing waits for the device
            return
        with tuning_mode(autotune, ctx.x.device):
            call()
        self._tuned_top_ks.add(top_k)
