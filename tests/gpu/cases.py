"""A layer, a batch and the oracle's answer, from one of the kit's cases."""

from moe_core.resolution import detect_environment
from moe_core.testing.case import Case
from moe_core.testing.runner import units_named
from moe_core.testing.subject import Subject
from moe_core.testing.trial import Trial


def trial_of(unit, device, case, **changes):
    (unit_class,) = units_named(unit)
    subject = Subject(unit=unit_class, device=device, environment=detect_environment(device))
    return Trial(subject, Case.parse(case).but(**changes))
