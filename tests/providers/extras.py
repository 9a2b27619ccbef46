"""The providers' extras, as pyproject.toml states them."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"


def requirement_of(provider):
    """The provider's distribution, in the extra that its refusal says to install."""
    extra = provider.install.partition("[")[2].partition("]")[0]
    lines = tomllib.loads(PYPROJECT.read_text())["project"]["optional-dependencies"][extra]
    (requirement,) = (r for r in map(Requirement, lines) if r.name in provider.distributions)
    return requirement
