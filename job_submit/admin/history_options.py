"""The arguments of the commands that work on exports."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])
OUTPUT = click.Path(path_type=Path, dir_okay=False)


def export_options(required: bool = False) -> Callable[[F], F]:
    """Adds `files` and `columns`."""
    exports = click.Path(path_type=Path, exists=True, dir_okay=False, allow_dash=True)
    files = click.argument("files", nargs=-1, required=required, type=exports)
    text = "The columns of an export that has no header, as given to sacct -o."
    return lambda command: files(click.option("--columns", metavar="LIST", help=text)(command))
