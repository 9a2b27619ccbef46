"""`ConfigurableMoE`, the one complete layer. `module.py` is the place to start reading."""

from .borrowed import run_borrowed
from .module import ConfigurableMoE
from .registry import live_layers

__all__ = ["ConfigurableMoE", "live_layers", "run_borrowed"]
