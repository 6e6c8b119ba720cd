"""The arguments of the commands that work on exports."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])
OUTPUT = click.Path(path_type=Path, dir_okay=False)
_DATE_ORDER = "slurmfit.date_order"


def export_options(required: bool = False) -> Callable[[F], F]:
    """Adds `files`, `columns` and the option behind `given_date_order`."""
    exports = click.Path(path_type=Path, exists=True, dir_okay=False, allow_dash=True)
    files = click.argument("files", nargs=-1, required=required, type=exports)
    text = "The columns of an export that has no header, as given to sacct -o."
    columns = click.option("--columns", metavar="LIST", help=text)
    date_order = click.option(
        "--date-order",
        type=click.Choice(["dmy", "mdy", "ymd"], case_sensitive=False),
        expose_value=False,
        callback=lambda context, _, value: context.meta.setdefault(_DATE_ORDER, value),
        help="The order of day, month and year in dates such as 07/04/2025, if the export does not show it.",
    )
    return lambda command: files(columns(date_order(command)))


def given_date_order() -> str | None:
    context = click.get_current_context(silent=True)
    return context.meta.get(_DATE_ORDER) if context else None
