"""Which unit runs a problem, and why no other does."""

from .discovery import all_units
from .environment import detect_environment
from .report import MoERejection, MoEResolutionError, MoEResolutionReport
from .resolve import resolve

__all__ = [
    "MoERejection",
    "MoEResolutionError",
    "MoEResolutionReport",
    "all_units",
    "detect_environment",
    "resolve",
]
