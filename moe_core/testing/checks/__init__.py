"""Every check, by name, in the order in which they run."""

from .. import eplb_checks
from . import arithmetic, driving, graphs, isolation, layouts, routing, storage, structure

_MODULES = (
    structure,
    arithmetic,
    isolation,
    routing,
    storage,
    driving,
    graphs,
    eplb_checks,
    layouts,
)
CHECKS = {check.name: check for module in _MODULES for check in module.CHECKS}
