from collections.abc import Callable
from typing import Any

import click

from feature_store.units import format_mib, format_seconds
from job_submit.cli.filters import conditions, filter_options
from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.reports.output import format_options, print_records, warn


def _change(before: float | None, after: float | None, show: Callable[[float | None], str]) -> str:
    return show(before) if before == after else f"{show(before)} -> {show(after)}"


def _memory(entry: dict[str, Any]) -> str:
    kind = " (loan)" if entry["lent"] else " (late)" if entry["follows"] else ""
    return _change(entry["requested_memory_mib"], entry["memory_mib"], format_mib) + kind


def _time(entry: dict[str, Any]) -> str:
    asked, planned = entry["requested_time_limit_s"], entry["planned_time_s"]
    return _change(asked, planned or entry["time_limit_s"], format_seconds) + (" (soft)" if planned else "")


def _frequency(entry: dict[str, Any]) -> str:
    in_shadow = entry["energy_mode"] != entry["mode"]
    return f"{entry['frequency_mhz']}{' (shadow)' * in_shadow}" if entry["frequency_mhz"] else ""


@click.command()
@filter_options
@click.option("--changed", is_flag=True, help="Only decisions to cap, to raise or to lower the CPU frequency.")
@click.option("--harmed", is_flag=True, help="Only jobs that a cap killed or made fail.")
@format_options
@pass_invocation
def command(invocation: Invocation, /, style: str | None, changed: bool, harmed: bool, **filters: Any) -> None:
    """List decisions, oldest first. In shadow mode the limits are those that would have been applied."""
    from feature_store.db import schema
    from feature_store.db.decision_queries import CHANGES_JOB, HARMED, read_log

    invocation.catch_up()
    filters["cluster"] = filters["cluster"] or invocation.cluster_name
    table = {
        "JobID": lambda entry: entry["job_id"],
        "Time": lambda entry: entry["time"][:19],
        "User": lambda entry: entry["user"],
        "JobName": lambda entry: entry["name"],
        "Mode": lambda entry: entry["mode"],
        "Memory": _memory,
        "Timelimit": _time,
        "MHz": _frequency,
        "Applied": lambda entry: entry["applied"],
        "Outcome": lambda entry: entry["outcome"],
        "Reruns": lambda entry: entry["reruns"],
        "Reason": lambda entry: entry["reason"],
    }
    with invocation.store.transaction() as connection:
        only = [*[CHANGES_JOB | schema.decisions.c.frequency_mhz.is_not(None)] * changed, *[HARMED] * harmed]
        entries = read_log(connection, *conditions(schema.decisions, filters), *only)
        if not print_records(style, entries, table):
            nothing = "there are no such decisions. Widen the filters, or check the hook with `slurmfit doctor`."
            warn("no such job was harmed." if harmed else nothing)
