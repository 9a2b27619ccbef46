"""Where a layer's experts are: in a unit's slots, or in the caller's own tensors."""

from .base import BorrowedStore, Store
from .packed import ExpertOrigin, ExpertSource, PackedStore

__all__ = ["BorrowedStore", "ExpertOrigin", "ExpertSource", "PackedStore", "Store"]
