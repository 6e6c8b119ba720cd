"""Corrects a run that failed under a hard memory cap for no known cause, once its rerun shows whose fault that was.

If the rerun completes, the stored run becomes a kill at its cap, so that no reader needs a rule of its own.
"""

from collections.abc import Iterable, Sequence

import sqlalchemy as sa
from msgspec.structs import replace

from feature_store.db.clusters import next_revision
from feature_store.db.run_table import read_runs
from feature_store.db.schema import events, runs
from feature_store.db.store import rows_among
from feature_store.journal.records import EventKind
from feature_store.records import Run

# Slurm starts such a run again, so it says nothing of how the job fares. 22.05 calls every one of them REQUEUED.
_INTERRUPTED = frozenset({"REQUEUED", "PREEMPTED", "NODE_FAIL"})
_CORRECTED = ("killed_at_mib", "peak_trusted", "timed_out")


def correct_failed_runs(connection: sa.Connection, cluster: str, tokens: Iterable[str | None]) -> None:
    """Call it when runs or reruns with these tokens are written, with the cluster's row locked. It can be repeated."""
    reruns = sa.select(*events.c["token", "job_id", "time"]).where(events.c.kind == EventKind.RERUN)
    listed = rows_among(connection, reruns, events.c.token, sorted(set(filter(None, tokens))))
    for token, job_id, rerun_at in list(listed):
        own = list(read_runs(connection, runs.c.cluster == cluster, runs.c.job_id == job_id, runs.c.token == token))
        suspects = [run for run in own if run.start_time <= rerun_at and run.memory_capped]
        if not suspects or (failed := suspects[-1]).out_of_memory:
            continue
        if _rerun_completed(own[own.index(failed) + 1 :]):
            judged = replace(failed, killed_at_mib=failed.applied_memory_mib, peak_trusted=False, timed_out=False)
        else:
            # A requeued run that passed its time cap is read as stopped by it, but this one was extended.
            judged = replace(failed, timed_out=failed.state == "TIMEOUT")
        if judged != failed:
            _write(connection, judged)


def _rerun_completed(later: Sequence[Run]) -> bool:
    rerun = next((run for run in later if run.state not in _INTERRUPTED), None)
    return rerun is not None and rerun.state == "COMPLETED" and not (rerun.out_of_memory or rerun.memory_capped)


def _write(connection: sa.Connection, run: Run) -> None:
    revision = next_revision(connection, run.cluster).revision
    is_run = (column == getattr(run, column.name) for column in runs.primary_key)
    values = {name: getattr(run, name) for name in _CORRECTED}
    connection.execute(sa.update(runs).where(*is_run).values(revision=revision, corrected=True, **values))
