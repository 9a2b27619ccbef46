"""Moving tokens between ranks. Subclass `Communication` to add a strategy."""

from . import all_gather, all_to_all  # noqa: F401  (importing a strategy registers it)
from .base import Communication, CommunicationSetup, TokenBatch, Transfer

__all__ = ["Communication", "CommunicationSetup", "TokenBatch", "Transfer"]
