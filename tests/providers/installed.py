"""Reading an installed provider that cannot be imported without CUDA."""

import ast
import contextlib
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import numpy
import torch


def installed_file(distribution, path):
    return Path(metadata.distribution(distribution).locate_file(path))


def functions_of(distribution, *paths, **names):
    """The functions of some source files, without running their imports. `names` stand in."""
    namespace = {"torch": torch, "numpy": numpy, "np": numpy, **names}
    postponed_annotations = ast.parse("from __future__ import annotations").body
    for path in paths:
        file = installed_file(distribution, path)
        statements = ast.parse(file.read_text()).body
        statements += [inner for s in statements if isinstance(s, ast.Try) for inner in s.body]
        for function in (s for s in statements if isinstance(s, ast.FunctionDef)):
            function.decorator_list = []
            module = ast.Module([*postponed_annotations, function], type_ignores=[])
            with contextlib.suppress(NameError):  # a default value needs an import: leave it out
                exec(compile(module, file, "exec"), namespace)
    return SimpleNamespace(**namespace)
