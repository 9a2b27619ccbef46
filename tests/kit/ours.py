"""Our units that run on a plain CPU. A new one is found here without any test being written."""

from moe_core.resolution import all_units
from scripts.support_page import accepted_formats

CPU_UNITS = [
    unit.__name__
    for unit in all_units()
    if unit.__module__.startswith("moe_backends.") and accepted_formats(unit, "cpu")
]
