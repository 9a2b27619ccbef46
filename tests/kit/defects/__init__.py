"""Units that each have one realistic defect, beside the check that has to catch it."""

from . import (
    arithmetic,
    blocks,
    caches,
    driving,
    formats,
    isolation,
    routing,
    state,
    structure,
    training,
)
from .register import DEFECTS

__all__ = [
    "DEFECTS",
    "arithmetic",
    "blocks",
    "caches",
    "driving",
    "formats",
    "isolation",
    "routing",
    "state",
    "structure",
    "training",
]
