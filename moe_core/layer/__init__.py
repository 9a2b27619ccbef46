"""`ConfigurableMoE`, the one complete layer. `module.py` is the place to start reading."""

from .handles import live_layers
from .module import ConfigurableMoE, store_of

__all__ = ["ConfigurableMoE", "live_layers", "store_of"]
