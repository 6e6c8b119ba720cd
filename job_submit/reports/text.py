"""A summary on the terminal: harm first, then savings."""

import textwrap
from collections.abc import Iterable

from job_submit.config.settings import Settings
from job_submit.replay.scores import MemoryScore, TimeScore
from job_submit.replay.simulator import QueueScore
from job_submit.replay.summary import Summary
from job_submit.reports import tables
from job_submit.reports.output import print_table, say


def _print(listed: Iterable[tables.Table]) -> None:
    for table in listed:
        if table.rows:
            say()
            say(table.title)
            print_table(table.header, table.rows, "  ")


def print_scores(memory: dict[str, MemoryScore], time: dict[str, TimeScore], queue: dict[str, QueueScore]) -> None:
    _print(tables.score_tables(memory, time, queue))


def print_summary(summary: Summary, settings: Settings) -> None:
    say(f"Cluster {summary.cluster}: {summary.jobs:,} jobs")
    _print([tables.harm_table(summary, settings), tables.victims_table(summary)])
    print_scores(summary.memory, summary.time, summary.queue)
    _print([tables.reasons_table(summary)])
    if summary.caveat:
        for line in ("", *textwrap.wrap(summary.caveat, 100)):
            say(line)
