"""What a digest says to one user. The template gets these records, in which users' text is already one safe line."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from feature_store.db.run_table import latest_runs
from feature_store.db.schema import runs
from feature_store.units import format_mib, format_seconds, format_time
from job_submit.reports.output import printable
from job_submit.reports.sbatch_lines import MARGIN, rounded_memory_mib, rounded_time_s, sbatch_lines

FAMILIES_SHOWN = 5
LONGEST_NAME = 80


class Family(Struct, frozen=True, kw_only=True):
    # The name and the request are those of its latest job.
    name: str
    job_id: str
    asked_memory: str
    asked_time: str
    runs: int
    unused_gib_hours: float
    largest_peak: str
    longest_run: str
    cpu_efficiency: float | None
    sbatch: list[str]


class Contents(Struct, frozen=True, kw_only=True):
    user: str
    cluster: str
    first_day: str
    last_day: str
    runs: int
    unused_gib_hours: float
    # The same, in days of all the memory of the cluster's commonest node.
    node_days: float | None
    families: list[Family]


def by_user(families: Sequence[sa.Row[Any]]) -> Iterator[tuple[str, list[sa.Row[Any]]]]:
    grouped = defaultdict(list)
    for family in families:
        grouped[family.user].append(family)
    yield from sorted(grouped.items())


def unused_gib_hours(families: Sequence[sa.Row[Any]]) -> float:
    return float(sum(family.unused_gib_hours for family in families))


def contents_of(
    connection: sa.Connection, cluster: str, families: Sequence[sa.Row[Any]], node_mib: int | None
) -> Contents:
    """`families` are one user's rows from `use_by_family`."""
    worst = sorted(families, key=lambda family: -family.unused_gib_hours)[:FAMILIES_SHOWN]
    unused = unused_gib_hours(families)
    return Contents(
        user=printable(families[0].user),
        cluster=printable(cluster),
        first_day=format_time(min(family.first_end_time for family in families))[:10],
        last_day=format_time(max(family.last_end_time for family in families))[:10],
        runs=sum(family.runs for family in families),
        unused_gib_hours=unused,
        node_days=unused * 1024 / node_mib / 24 if node_mib else None,
        families=[_family(connection, cluster, family) for family in worst if family.unused_gib_hours >= 1],
    )


def _family(connection: sa.Connection, cluster: str, use: sa.Row[Any]) -> Family:
    own = (runs.c.cluster == cluster, runs.c.user == use.user, runs.c.family == use.family)
    (latest,) = latest_runs(connection, *own, runs.c.end_time == use.last_end_time, limit=1)
    needed_mib = max(use.peak_memory_mib or 0, use.killed_at_mib or 0)
    memory_mib, time_s = rounded_memory_mib(MARGIN * needed_mib), rounded_time_s(MARGIN * use.elapsed_s)
    # Nothing is suggested that is no smaller than the request, or of which a run had too little.
    less_memory = not use.short_of_memory and memory_mib < (latest.requested_memory_mib or 0)
    less_time = not use.short_of_time and time_s < (latest.time_limit_s or float("inf"))
    return Family(
        name=printable(latest.name[:LONGEST_NAME]),
        job_id=printable(latest.job_id),
        asked_memory=format_mib(latest.requested_memory_mib) or "unknown memory",
        asked_time=format_seconds(latest.time_limit_s) or "no time limit",
        runs=use.runs,
        unused_gib_hours=use.unused_gib_hours,
        largest_peak=format_mib(needed_mib),
        longest_run=format_seconds(use.elapsed_s),
        cpu_efficiency=use.cpu_time_s / use.core_s if use.core_s else None,
        sbatch=sbatch_lines(MARGIN * needed_mib if less_memory else None, time_s if less_time else None),
    )
