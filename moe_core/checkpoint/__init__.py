"""Reads MoE blocks from published checkpoints, without transformers."""

from moe_core.dialects.experts import FusedLayout

from .description import describe_model
from .families import get_family, register_family
from .family import MoEFamily
from .loading import load_moe_block

__all__ = [
    "FusedLayout",
    "MoEFamily",
    "describe_model",
    "get_family",
    "load_moe_block",
    "register_family",
]
