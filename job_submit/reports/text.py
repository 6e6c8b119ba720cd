"""A summary on the terminal."""

import textwrap
from collections.abc import Iterable

from job_submit.config.settings import Settings
from job_submit.reports import tables
from job_submit.reports.answer import answer, answer_tables
from job_submit.reports.headline import figures
from job_submit.reports.output import print_table, say
from job_submit.reports.summary import Summary


def _print_wrapped(text: str, indent: str = "") -> None:
    for line in textwrap.wrap(text, 100, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False):
        say(line)


def print_tables(listed: Iterable[tables.Table]) -> None:
    for table in listed:
        if table.rows or table.note:
            say()
            say(table.title)
            _print_wrapped(table.note, "  ")
        if table.rows:
            print_table(table.header, table.rows, "  ")


def print_summary(summary: Summary, settings: Settings) -> None:
    say(f"Cluster {summary.cluster}: {summary.jobs:,} jobs")
    say()
    if summary.headline.basis == "replay":
        _print_wrapped(answer(summary.bottleneck))
        print_tables(answer_tables(summary.bottleneck))
        say()
    for figure in figures(summary.headline):
        say(f"{figure.label}: {figure.value}")
        _print_wrapped(figure.detail, "  ")
    print_tables([tables.ways_table(summary)])
    print_tables([tables.harm_table(summary, settings), tables.victims_table(summary), tables.changes_table(summary)])
    print_tables([tables.energy_table(summary)])
    print_tables([*tables.waste_tables(summary), *tables.score_tables(summary), tables.reasons_table(summary)])
    if summary.caveat:
        say()
        _print_wrapped(summary.caveat)
