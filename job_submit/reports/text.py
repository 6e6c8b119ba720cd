"""A report on the terminal."""

import textwrap
from collections.abc import Iterable

from job_submit.config.settings import Settings
from job_submit.reports import tables
from job_submit.reports.answer import answer, answer_tables, opening_figures
from job_submit.reports.output import print_table, say
from job_submit.reports.summary import Overview


def print_wrapped(text: str, indent: str = "") -> None:
    for line in textwrap.wrap(text, 100, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False):
        say(line)


def print_tables(listed: Iterable[tables.Table]) -> None:
    for table in listed:
        if table.rows or table.note:
            say()
            say(table.title)
            print_wrapped(table.note, "  ")
        if table.rows:
            print_table(table.header, table.rows, "  ")


def print_summary(summary: Overview, settings: Settings) -> None:
    say(f"Cluster {summary.cluster}: {summary.headline.covers}")
    if summary.headline.basis == "replay":
        say()
        print_wrapped(answer(summary.bottleneck))
    for figure in (opening := opening_figures(summary, settings)):
        say()
        say(f"{figure.label}: {figure.value}")
        print_wrapped(figure.detail, "  ")
    print_tables(answer_tables(summary.bottleneck))
    print_tables(table for listed in tables.details(summary, settings, opening).values() for table in listed)
