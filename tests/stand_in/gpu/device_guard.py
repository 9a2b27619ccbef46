"""The object through which torch's C++ gets and sets the current device. A CPU build has none.

This one is a copy of meta's, which does nothing, with the first five of the virtual methods of
`c10::impl::DeviceGuardImplInterface` replaced. A `c10::Device` is two bytes: type and index.
"""

import ctypes
from ctypes import CFUNCTYPE, c_int8, c_uint16, c_void_p
from pathlib import Path

import torch

from .streams import current

_REGISTRY = "_ZN3c104impl26device_guard_impl_registryE"
_CUDA, _META = (int(getattr(torch._C._autograd.DeviceType, name)) for name in ("CUDA", "Meta"))
_MOST_METHODS = 32


def _get(guard):
    return _CUDA | current.device << 8


def _exchange(guard, device):
    before, current.device = _get(guard), device >> 8
    return before


_set = CFUNCTYPE(c_uint16, c_void_p, c_uint16)(_exchange)
_methods = (
    CFUNCTYPE(c_int8, c_void_p)(lambda guard: _CUDA),  # type
    _set,  # exchangeDevice
    CFUNCTYPE(c_uint16, c_void_p)(_get),  # getDevice
    _set,  # setDevice
    _set,  # uncheckedSetDevice
)
_table = (c_void_p * _MOST_METHODS)()
_guard = c_void_p(ctypes.addressof(_table))


def register():
    (library,) = (Path(torch.__file__).parent / "lib").glob("libc10.*")
    guards = (c_void_p * (_META + 1)).in_dll(ctypes.CDLL(library), _REGISTRY)
    ctypes.memmove(_table, c_void_p.from_address(guards[_META]), ctypes.sizeof(_table))
    _table[: len(_methods)] = [ctypes.cast(method, c_void_p) for method in _methods]
    guards[_CUDA] = ctypes.addressof(_guard)
