"""`ConfigurableMoE`, the one complete layer. `module.py` is the place to start reading."""

from .borrowed import BorrowedConfig, run_borrowed
from .handles import live_layers
from .module import ConfigurableMoE, store_of

__all__ = ["BorrowedConfig", "ConfigurableMoE", "live_layers", "run_borrowed", "store_of"]
