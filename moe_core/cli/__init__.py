"""The `moe-core` command."""

import sys

import typer

from . import backends, bench, check, eplb, explain, generate, quantize, serve, tune

# Errors in the input or the installation. Anything else is a bug, and keeps its traceback.
_USER_ERRORS = (ValueError, OSError, ImportError, NotImplementedError)


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="A Mixture-of-Experts layer that needs no serving engine.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # rich's tables cut long flags short on 80 columns
    )
    for command in (generate, serve, quantize, backends, explain, check, bench, tune, eplb):
        app.add_typer(command.app)
    return app


def main() -> None:
    try:
        build_app()(prog_name="moe-core")
    except _USER_ERRORS as error:
        sys.exit(f"moe-core: {error}")
