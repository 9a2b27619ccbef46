"""Every check, by name, in the order in which they run."""

from . import arithmetic, driving, graphs, isolation, routing, storage, structure

_MODULES = (structure, arithmetic, isolation, routing, storage, driving, graphs)
CHECKS = {check.name: check for module in _MODULES for check in module.CHECKS}
