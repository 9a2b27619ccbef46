"""A unit with fewer slots than its rank has experts. The others are on disk, or in host memory."""

from .base import CachedStore, CacheStats
from .disk import DiskCachedStore
from .host import HostCachedStore

__all__ = ["CacheStats", "CachedStore", "DiskCachedStore", "HostCachedStore"]
