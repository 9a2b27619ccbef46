"""Reads MoE blocks from published checkpoints, without transformers."""

from moe_core.dialects.experts import FusedLayout

from .description import describe_model
from .families import get_family, register_family
from .family import MoEFamily
from .loading import load_moe_block
from .stored_layer import open_layer

__all__ = [
    "FusedLayout",
    "MoEFamily",
    "describe_model",
    "get_family",
    "load_moe_block",
    "open_layer",
    "register_family",
]
