"""Reads MoE blocks from published checkpoints, without transformers."""

from moe_core.dialects.experts import FusedLayout

from .families import get_family, register_family
from .family import MoEFamily
from .loading import load_moe_block

__all__ = [
    "FusedLayout",
    "MoEFamily",
    "get_family",
    "load_moe_block",
    "register_family",
]
