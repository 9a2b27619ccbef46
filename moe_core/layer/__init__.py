"""`ConfigurableMoE`, the one complete layer. `module.py` is the place to start reading."""

from .borrowed import BorrowedConfig, run_borrowed
from .module import ConfigurableMoE, store_of
from .ops import live_layers

__all__ = ["BorrowedConfig", "ConfigurableMoE", "live_layers", "run_borrowed", "store_of"]
