"""The trivial strategy."""

import torch
from torch import Tensor

from .base import Communication, TokenBatch, Transfer


class LocalCommunication(Communication):
    """Tokens stay where they are: there is one rank, or every rank has them all already."""

    name = "LOCAL"

    def dispatch(
        self, batch: TokenBatch, counts: list[int], fixed_shape: bool
    ) -> Transfer[TokenBatch]:
        return Transfer(wait=lambda: batch)

    def combine(
        self, dispatched: Transfer[TokenBatch], rows: Tensor, output_dtype: torch.dtype
    ) -> Transfer[Tensor]:
        return Transfer(wait=lambda: rows)
