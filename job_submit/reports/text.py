"""A summary on the terminal."""

import textwrap
from collections.abc import Iterable

from job_submit.config.settings import Settings
from job_submit.reports import tables
from job_submit.reports.output import print_table, say
from job_submit.reports.summary import Summary


def print_tables(listed: Iterable[tables.Table]) -> None:
    for table in listed:
        if table.rows:
            say()
            say(table.title)
            print_table(table.header, table.rows, "  ")


def print_summary(summary: Summary, settings: Settings) -> None:
    say(f"Cluster {summary.cluster}: {summary.jobs:,} jobs")
    print_tables([tables.harm_table(summary, settings), tables.victims_table(summary)])
    print_tables([*tables.score_tables(summary), tables.reasons_table(summary)])
    if summary.caveat:
        for line in ("", *textwrap.wrap(summary.caveat, 100)):
            say(line)
