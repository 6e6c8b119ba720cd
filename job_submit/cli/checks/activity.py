"""Says what is paused, how many recent tasks were changed, and what each way of lowering a request would free."""

import shlex
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import astuple

from feature_store.db.clusters import read_state
from feature_store.db.decision_queries import tasks_by_reason
from feature_store.db.schema import runs
from feature_store.errors import SlurmfitError
from feature_store.units import DAY, format_time
from job_submit.cli.checks.findings import OK, WARNING, Finding
from job_submit.cli.invocation import Invocation
from job_submit.reports.next_steps import IN_SHADOW
from job_submit.reports.reach import reach_of
from job_submit.server.stored_pauses import stored_pause
from job_submit.state.pauses import known_pauses

RECENT_DAYS = 7


def check_pauses(invocation: Invocation) -> Iterator[Finding]:
    pauses = known_pauses(invocation.config.state)
    # A store that is down has a finding of its own.
    with suppress(SlurmfitError):
        cluster = invocation.cluster
        with invocation.store.transaction() as connection:
            pauses = pauses.merged(stored_pause(read_state(connection, cluster)))
    for switch in pauses.in_force:
        named = zip(("-j", "-u", "-A", "-r"), astuple(switch.selection), strict=True)
        command = shlex.join(["slurmfit", "resume", *(word for pair in named if pair[1] for word in pair)])
        found = f"paused since {format_time(switch.at)[:19]}: {switch}"
        yield Finding("pause", WARNING, found, f"Run `{command}`.")


def check_changes(invocation: Invocation, now: float) -> Iterator[Finding]:
    try:
        invocation.catch_up()
        cluster = invocation.cluster
        with invocation.store.transaction() as connection:
            rows = tasks_by_reason(connection, cluster, now - RECENT_DAYS * DAY)
    except SlurmfitError:
        yield Finding("changed jobs", WARNING, "unknown without the store", "Mend the store first.")
        return
    if not rows:
        found = f"no job was submitted through the hook in the last {RECENT_DAYS} days"
        yield Finding("changed jobs", OK, found)
        return
    # As in a report, shadow mode counts only while nothing is enforced.
    enforced = any(row.changed and row.mode == "enforce" for row in rows)
    groups = []
    for row in rows:
        reason = (row.memory_reason or row.reason, row.tasks - row.changed, row.tasks_gib_hours - row.changed_gib_hours)
        groups += [
            reason,
            (IN_SHADOW if enforced and row.mode == "shadow" else None, row.changed, row.changed_gib_hours),
        ]
    in_shadow = not enforced and any(row.mode == "shadow" for row in rows)
    words = reach_of(groups).words("would, but for shadow mode, have changed" if in_shadow else "changed")
    yield Finding("changed jobs", OK, f"in the last {RECENT_DAYS} days, {words.removesuffix('.')}")


def check_ways(invocation: Invocation) -> Iterator[Finding]:
    from job_submit.replay.ways import NEEDS, TIME
    from job_submit.reports.estimates import estimate_gains
    from job_submit.reports.live import stored_limits
    from job_submit.reports.summary import node_size_mib

    # A store that is down has a finding of its own.
    with suppress(SlurmfitError):
        config, cluster = invocation.config, invocation.cluster
        with invocation.store.transaction() as connection:
            node_mib = node_size_mib(config.settings, stored_limits(connection, cluster))
            gains = estimate_gains(connection, [runs.c.cluster == cluster], config, node_mib)
        for way, needs in NEEDS.items():
            wasted = "time" if way == TIME else "memory"
            if gain := gains.by_way.get(way):
                found = (
                    f"would free an estimated {gain.share_freed:.0%} of the {wasted} that the latest "
                    f"{gains.estimated_from:,} jobs asked for and did not use"
                )
            else:
                found = f"what it would free is unknown until jobs with a forecast and measured {wasted} have ended"
            yield Finding(way.replace("_", " "), OK, f"{found}. It needs {needs}")
