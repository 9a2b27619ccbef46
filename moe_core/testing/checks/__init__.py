"""Every check, by name, in the order in which they run."""

from . import (
    arithmetic,
    balancing,
    blocks,
    caching,
    driving,
    graphs,
    isolation,
    layouts,
    routing,
    sizes,
    storage,
    structure,
    training,
)

_MODULES = (
    structure,
    arithmetic,
    sizes,
    isolation,
    routing,
    blocks,
    storage,
    driving,
    training,
    graphs,
    balancing,
    caching,
    layouts,
)
CHECKS = {check.name: check for module in _MODULES for check in module.CHECKS}
