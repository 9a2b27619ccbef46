"""Moving tokens between ranks. Subclass `Communication` to add a strategy."""

# Importing a strategy registers it. Among equals, AUTO prefers the earlier.
from . import shared_memory  # isort: skip  # noqa: F401
from . import all_gather, all_to_all, deep_ep, nvlink_one_sided  # noqa: F401
from .base import Communication, CommunicationSetup, TokenBatch, Transfer

__all__ = ["Communication", "CommunicationSetup", "TokenBatch", "Transfer"]
