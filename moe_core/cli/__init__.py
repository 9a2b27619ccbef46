"""The `moe-core` command."""

import importlib
import pkgutil
import sys

import typer

from moe_core.resolution import MoEResolutionError

# Faults of the input or the installation. Anything else is a bug, and keeps its traceback.
_USER_ERRORS = (ValueError, OSError, ImportError, MoEResolutionError)


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="A Mixture-of-Experts inference layer that needs no serving engine.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    app.callback()(lambda: None)
    names = [found.name for found in pkgutil.iter_modules(__path__) if found.name[0] != "_"]
    for name in [n for n in names if n in sys.argv[1:2]] or names:
        app.add_typer(importlib.import_module(f"{__name__}.{name}").app)
    return app


def main() -> None:
    try:
        build_app()(prog_name="moe-core")
    except _USER_ERRORS as error:
        sys.exit(f"moe-core: {error}")
