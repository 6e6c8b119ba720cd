"""The arguments of the commands that work on exports."""

import os
import signal
from collections.abc import Callable
from math import ceil
from pathlib import Path
from typing import Any, TypeVar

import click

from job_submit.replay.workers import Workers
from job_submit.reports.output import progress_bar

F = TypeVar("F", bound=Callable[..., Any])
OUTPUT = click.Path(path_type=Path, dir_okay=False)
_DATE_ORDER = "slurmfit.date_order"
# Replaying so many takes about as long as starting a process does.
_JOBS_WORTH_A_WORKER = 3000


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


def worker_options(command: F) -> F:
    """Adds `worker_count` and `on_slurm`, for `workers_for`."""
    text = "Processes, or Slurm jobs, at once.  [default: this machine's cores]"
    count = click.option("--workers", "worker_count", type=click.IntRange(1), metavar="N", help=text)
    text = "Run the tasks as Slurm jobs. Their nodes must see the working directory and this slurmfit."
    return count(click.option("--on-slurm", is_flag=True, help=text)(command))


def workers_for(count: int | None, on_slurm: bool, jobs: int) -> Workers:
    # These then act as Ctrl-C does, which ends the tasks and removes their files. nohup ignores the second.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    usual = min(len(os.sched_getaffinity(0)), ceil(jobs / _JOBS_WORTH_A_WORKER))
    return Workers(count or usual, on_slurm, progress_bar)
