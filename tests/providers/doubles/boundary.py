"""Puts a double where the provider would be, records its calls and checks its arguments."""

import functools
import sys
from contextlib import ExitStack, contextmanager
from enum import EnumMeta
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import NamedTuple

import pytest
import torch


class ProviderError(RuntimeError):
    """The provider would reject this call, or its result would be undefined."""


class Call(NamedTuple):
    name: str
    args: tuple
    kwargs: dict


def require(condition, message):
    if not condition:
        raise ProviderError(message)


def expect(name, tensor, dtypes, shape, *, contiguous=True):
    """Checks one tensor argument and returns its shape. None in `shape` allows any size."""
    dtypes = dtypes if isinstance(dtypes, tuple) else (dtypes,)
    require(isinstance(tensor, torch.Tensor), f"{name} must be a tensor, not {type(tensor)}")
    require(tensor.dtype in dtypes, f"{name} must have a dtype in {dtypes}, not {tensor.dtype}")
    fits = tensor.dim() == len(shape) and all(
        wanted in (None, size) for wanted, size in zip(shape, tensor.shape, strict=True)
    )
    require(fits, f"{name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}")
    require(not contiguous or tensor.is_contiguous(), f"{name} must be contiguous")
    return tensor.shape


def expect_multiple(step, **sizes):
    for name, size in sizes.items():
        require(size % step == 0, f"{name} must be a multiple of {step}, not {size}")


def expect_aligned(**tensors):
    """Vector loads and TMA descriptors need a base address on a 16-byte boundary."""
    for name, tensor in tensors.items():
        require(tensor.data_ptr() % 16 == 0, f"{name} must start on a 16-byte boundary")


def not_modelled(**used):
    """Refuses each option that is set, so that none is ever accepted and then ignored."""
    names = [name for name, value in used.items() if value is not None and value is not False]
    if names:
        raise NotImplementedError(f"the double does not model {', '.join(names)}")


def methods_of(double):
    return {name: getattr(double, name) for name in dir(double) if not name.startswith("_")}


def recorded(calls, name, function):
    @functools.wraps(function, updated=())
    def record(*args, **kwargs):
        calls.append(Call(name, args, kwargs))
        return function(*args, **kwargs)

    return record


@contextmanager
def standing_in(calls, modules, operators=None):
    """Installs `modules` and `operators` until exit, logging every function call in `calls`.

    `modules` maps a dotted name to its attributes, parents first. `operators` maps a torch.ops
    namespace to {schema: function}.
    """
    with pytest.MonkeyPatch.context() as patch, ExitStack() as libraries:
        for path, attributes in modules.items():
            module = module_from_spec(ModuleSpec(path, loader=None, is_package=True))
            del module.__file__  # None, which breaks inspect once it has seen the real package
            for name, value in attributes.items():
                is_function = callable(value) and not isinstance(value, EnumMeta)
                logged = recorded(calls, f"{path}.{name}", value) if is_function else value
                setattr(module, name, logged)
            patch.setitem(sys.modules, path, module)
            parent, _, leaf = path.rpartition(".")
            if parent:
                setattr(sys.modules[parent], leaf, module)
        for namespace, functions in (operators or {}).items():
            library = libraries.enter_context(torch.library._scoped_library(namespace, "FRAGMENT"))
            for schema, function in functions.items():
                name = library.define(schema)
                library.impl(name, recorded(calls, f"{namespace}.{name}", function), "CPU")
        yield calls
