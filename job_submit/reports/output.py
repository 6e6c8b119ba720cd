"""Prints rows as a table, -P, CSV or JSON Lines. Users' text stays text in each."""

import csv
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import IO, Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])
_ROWS_MEASURED = 1000


def printable(text: str) -> str:
    """Escape what a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def say(text: str = "") -> None:
    click.echo(printable(text))


def warn(text: str) -> None:
    click.echo(f"slurmfit: {printable(text)}", err=True)


def percent(share: float | None, digits: int = 1) -> str:
    return "" if share is None else f"{share:.{digits}%}"


def _text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None else str(value)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> None:
    lines = ([printable(_text(value)) for value in row] for row in rows)
    first = [list(header), *islice(lines, _ROWS_MEASURED)]
    widths = [min(48, max(map(len, column))) for column in zip(*first, strict=True)]
    for line in chain(first, lines):
        print(indent + "  ".join(map(str.ljust, line, widths)).rstrip())


def print_parsable(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in chain([header], rows):
        print("|".join(printable(_text(value)).replace("|", r"\x7c") for value in row))


def write_csv(file: IO[str], header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    def cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        # A spreadsheet would run the cell as a formula.
        text = printable(value)
        return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text

    csv.writer(file, lineterminator="\n").writerows([cell(value) for value in row] for row in chain([header], rows))


def print_json(value: object) -> None:
    print(json.dumps(value))


def format_options(command: F) -> F:
    for names, value, text in (
        (["--json"], "json", "Print JSON Lines."),
        (["--csv"], "csv", "Print CSV."),
        (["-P", "--parsable2"], "parsable", "Print cells separated by |."),
    ):
        command = click.option(*names, "style", flag_value=value, help=text)(command)
    return command


def print_records(
    style: str | None, records: Iterable[dict[str, Any]], table: dict[str, Callable[[dict[str, Any]], object]]
) -> bool:
    """`table` gives the columns for people; the other styles have every field. Returns whether there was any."""
    remaining = iter(records)
    first = next(remaining, None)
    if first is None:
        return False
    remaining = chain([first], remaining)
    if style == "json":
        for record in remaining:
            print_json(record)
    elif style == "csv":
        write_csv(sys.stdout, list(first), (list(record.values()) for record in remaining))
    elif style == "parsable":
        print_parsable(list(first), (list(record.values()) for record in remaining))
    else:
        print_table(list(table), ([cell(record) for cell in table.values()] for record in remaining))
    return True


@contextmanager
def progress_bar(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Gives a function that advances the bar. Nothing is drawn unless standard error is a terminal."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(escape(printable(label)), total=total)
        yield lambda amount: progress.advance(task, amount)
