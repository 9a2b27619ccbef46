"""Moving tokens between ranks. Subclass `Communication` to add a strategy."""

from .all_gather import AllGatherReduceScatter
from .all_to_all import AllToAll
from .base import Communication, CommunicationSetup, TokenBatch, Transfer
from .ranks import MoERankError

__all__ = [
    "AllGatherReduceScatter",
    "AllToAll",
    "Communication",
    "CommunicationSetup",
    "MoERankError",
    "TokenBatch",
    "Transfer",
]
