"""Selects runs or decisions by job id, as sacct's -j does."""

from collections.abc import Sequence

import sqlalchemy as sa

from feature_store.records import submission_id


def has_job_id(table: sa.Table, job_ids: Sequence[str]) -> sa.ColumnElement[bool]:
    of_runs, ids = "end_time" in table.c, [each.partition(".")[0] for each in job_ids]
    # An array's or a heterogeneous job's id stands for all of its parts.
    parts = [table.c.job_id.startswith(f"{each}_", autoescape=True) for each in ids if of_runs]
    ids = [*(ids if of_runs else map(submission_id, ids)), *(f"{each}+{n}" for each in ids for n in range(8))]
    return sa.or_(table.c.job_id.in_(ids), *parts)
