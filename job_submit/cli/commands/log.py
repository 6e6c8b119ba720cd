from collections.abc import Callable
from typing import Any

import click

from feature_store.units import format_mib, format_seconds
from job_submit.cli.filters import conditions, filter_options
from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.reports.output import format_options, print_records, warn


def _change(before: float | None, after: float | None, show: Callable[[float | None], str]) -> str:
    return show(before) if before == after else f"{show(before)} -> {show(after)}"


@click.command()
@filter_options
@click.option("--changed", is_flag=True, help="Only decisions to cap or raise.")
@format_options
@pass_invocation
def command(invocation: Invocation, /, style: str | None, changed: bool, **filters: Any) -> None:
    """List decisions, oldest first. In shadow mode the limits are those that would have been applied."""
    from feature_store.db import schema
    from feature_store.db.decision_queries import CHANGES_JOB, read_log

    invocation.catch_up()
    filters["cluster"] = filters["cluster"] or invocation.cluster_name
    table = {
        "JobID": lambda entry: entry["job_id"],
        "Time": lambda entry: entry["time"][:19],
        "User": lambda entry: entry["user"],
        "JobName": lambda entry: entry["name"],
        "Mode": lambda entry: entry["mode"],
        "Memory": lambda entry: _change(entry["requested_memory_mib"], entry["memory_mib"], format_mib),
        "Timelimit": lambda entry: _change(entry["requested_time_limit_s"], entry["time_limit_s"], format_seconds),
        "Applied": lambda entry: entry["applied"],
        "Outcome": lambda entry: entry["outcome"],
        "Reason": lambda entry: entry["reason"],
    }
    with invocation.store.transaction() as connection:
        entries = read_log(connection, *conditions(schema.decisions, filters), *[CHANGES_JOB] * changed)
        if not print_records(style, entries, table):
            warn("there are no such decisions. Widen the filters, or check the hook with `slurmfit doctor`.")
