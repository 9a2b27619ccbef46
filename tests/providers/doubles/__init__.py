"""CPU stand-ins for the kernel providers, written from their sources and not from our adapters.

Each provider's module has `installed(sm)`, a context manager that makes the double importable under
the provider's name and yields the list of calls made to it.

A double raises ProviderError for what the provider rejects or leaves undefined, and
NotImplementedError for options that it does not model. Memory that the kernel may leave unwritten
holds NaN. A wrong layout of the right shape gives wrong numbers, as it would on a GPU.

Shape letters: T tokens, K choices per token, E experts, H hidden size, I intermediate size;
in one product, M rows, N outputs and C inputs.
"""

from .boundary import Call, ProviderError

__all__ = ["Call", "ProviderError"]
