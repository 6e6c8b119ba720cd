"""Writes the decision log. Every write can be repeated, and they can come in any order."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import sqlalchemy as sa
from msgspec.structs import astuple, replace

from feature_store.db.clusters import lock_state
from feature_store.db.failed_runs import correct_failed_runs
from feature_store.db.forgotten import Forgotten, lock_forgotten
from feature_store.db.refusal import write_acceptable
from feature_store.db.schema import decisions, events, policies
from feature_store.db.store import Store, copy_of, rows_among, upsert
from feature_store.db.unmarked import UnmarkedJob, link_unmarked
from feature_store.journal.records import REBUILT, DecisionRecord, Event, EventKind, LogRecord, PolicyRecord, Sighting
from feature_store.journal.segments import drain
from feature_store.marker import Marker, find_marker, token_time
from feature_store.original_request import marker_of, with_original_request
from feature_store.records import Run, submission_id
from feature_store.units import DAY, MINUTE

_DECIDED = DecisionRecord.__struct_fields__
_SEEN = ("job_id", "outcome", "outcome_time")
# Job ids wrap around, so an old decision with the same id may be another job's.
_LONGEST_STAY_S = 90 * DAY
_Known = sa.Row[tuple[str, str, float, str, str | None, int]]


def deliver_journal(store: Store, directory: Path, cluster: str, peek: bool = False) -> None:
    """Records that name no cluster, as the epilog's do not, are this one's."""

    def write(records: Sequence[LogRecord]) -> None:
        with store.transaction() as connection:
            write_records(connection, [each if each.cluster else replace(each, cluster=cluster) for each in records])

    def deliver(records: Sequence[LogRecord]) -> dict[int, str]:
        if not (refused := write_acceptable(records, write)):
            return refused
        with store.transaction() as connection:
            forgotten = lock_forgotten(connection)
        return {index: cause for index, cause in refused.items() if not _is_forgotten(records[index], forgotten)}

    drain(directory, deliver, peek)


def _is_forgotten(record: LogRecord, forgotten: Forgotten) -> bool:
    match record:
        case DecisionRecord():
            return forgotten.covers(record.user, record.time, record.follows)
        case Event():
            return forgotten.covers(record.user, record.time, record.token)
        case Sighting():
            marker = find_marker(record.marker)
            return forgotten.covers(record.user, token_time(marker.token) if marker else 0)
    return False


def write_records(connection: sa.Connection, records: Sequence[LogRecord]) -> None:
    forgotten = lock_forgotten(connection)
    records = [record for record in records if not _is_forgotten(record, forgotten)]
    reruns = [record for record in records if isinstance(record, Event) and record.kind == EventKind.RERUN]
    # Before any decision, as ingest does, so that one of the two sees both a rerun's event and its runs.
    clusters = [lock_state(connection, name).cluster for name in sorted({event.cluster for event in reruns})]
    # Sorted, so that two writers lock rows in the same order.
    decided = {record.token: record for record in records if isinstance(record, DecisionRecord)}
    rows = [astuple(_compressed(decided[token])) for token in sorted(decided)]
    upsert(connection, decisions, _DECIDED, rows, copy_of(_DECIDED[1:]), lambda _: decisions.c.reason == REBUILT)
    write_sightings(connection, (record for record in records if isinstance(record, Sighting)))
    for kind, table in ((Event, events), (PolicyRecord, policies)):
        rows = [astuple(record) for record in records if isinstance(record, kind)]
        upsert(connection, table, kind.__struct_fields__, rows)
    for cluster in clusters:
        correct_failed_runs(connection, cluster, (event.token for event in reruns))


def _compressed(record: DecisionRecord) -> DecisionRecord:
    """Done here, and not while a submission waits."""
    return replace(record, evidence=zlib.compress(record.evidence, 1)) if record.evidence else record


def write_sightings(connection: sa.Connection, sightings: Iterable[Sighting]) -> None:
    """Give decisions their job id and latest outcome. One that is missing is rebuilt from its marker."""
    rows = {}
    for seen in sorted(sightings, key=lambda seen: (seen.marker, seen.outcome_time or 0, seen.outcome or "")):
        if marker := find_marker(seen.marker):
            job_id = submission_id(seen.job_id)
            rows[marker.token] = (*astuple(_rebuilt(seen, marker)), job_id, seen.outcome, seen.outcome_time)
    upsert(
        connection,
        decisions,
        _DECIDED + _SEEN,
        list(rows.values()),
        copy_of(_SEEN),
        lambda new: decisions.c.job_id.is_(None) | (new.outcome_time > sa.func.coalesce(decisions.c.outcome_time, 0)),
    )


def _rebuilt(seen: Sighting, marker: Marker) -> DecisionRecord:
    memory, minutes, planned = marker.memory_mib, marker.minutes, marker.planned_minutes
    own_s = planned.requested * MINUTE if planned else None
    per_node = seen.cpus_per_node if marker.per_cpu else 1
    return DecisionRecord(
        token=marker.token,
        cluster=seen.cluster,
        time=float(token_time(marker.token)),
        user=seen.user,
        account=seen.account,
        partition=seen.partition,
        name=seen.name,
        family=marker.family,
        mode="enforce" if memory or minutes or planned or marker.frequency else "",
        reason=REBUILT,
        requested_memory_mib=round(memory.requested * per_node) if memory else None,
        memory_mib=round(memory.applied * per_node) if memory else None,
        requested_time_limit_s=minutes.requested * MINUTE if minutes else own_s,
        time_limit_s=minutes.applied * MINUTE if minutes else own_s,
        marker=str(marker),
        lent=marker.lent and bool(marker.memory_mib),
        planned_time_s=planned.applied * MINUTE if planned else None,
        energy_mode="enforce" if marker.frequency else None,
        energy_reason=REBUILT if marker.frequency else None,
        frequency_mhz=marker.frequency.mhz if marker.frequency else None,
    )


def link_runs(connection: sa.Connection, cluster: str, batch: list[Run]) -> list[Run]:
    """Tie runs and decisions together: decisions learn their outcome, runs their original request."""
    if not any(run.token for run in batch) and not connection.scalar(sa.select(decisions.c.token).limit(1)):
        return batch
    by_token = _lookup(connection, cluster, decisions.c.token, {run.token for run in batch if run.token})
    # A requeue stamps a job anew, so its first run stands for it.
    first = {submission_id(run.job_id): run for run in sorted(batch, key=lambda run: -run.submit_time) if not run.token}
    unmarked = [UnmarkedJob(key, run.submit_time, run.user, run.name, run.time_limit_s) for key, run in first.items()]
    by_job = decisions_of_unmarked(connection, cluster, unmarked)
    late = _late_markers(connection, cluster, [row.key for row in by_job.values() if ":l" in row.marker])
    linked, sightings = [], []
    for run in batch:
        known = by_token.get(run.token) if run.token else by_job.get(submission_id(run.job_id))
        marker = find_marker(known.marker) if known else None
        if not run.token and marker and _is_same_job(run, known):
            # A decision that was found by its time may be a neighbour's, so accounting's family counts if it has one.
            own = replace(marker, family=run.family) if run.program else marker
            run = with_original_request(run, _with_late_size(own, run, late[marker.token]))
        if run.token:
            if known and marker and marker.family == run.family:
                run = replace(run, size_hints=run.size_hints or known.size_hints, script=run.script or known.script)
            sightings.append(_sighting(cluster, run, marker))
        linked.append(run)
    write_sightings(connection, sightings)
    return linked


def _late_markers(connection: sa.Connection, cluster: str, job_ids: list[str]) -> defaultdict[str, list[Marker]]:
    """By the token of the submission, those of the decisions that sized its waiting tasks."""
    query = sa.select(*decisions.c["follows", "marker"]).where(decisions.c.cluster == cluster)
    found = defaultdict[str, list[Marker]](list)
    for follows, text in rows_among(connection, query, decisions.c.job_id, job_ids):
        if follows and (marker := find_marker(text)):
            found[follows].append(marker)
    return found


def _with_late_size(marker: Marker, run: Run, late: list[Marker]) -> Marker:
    """The marker as the guardian left it on this task."""
    mib = round((run.requested_memory_mib or 0) / (run.cpus / run.nodes if marker.per_cpu else 1))
    sizes = [each.memory_mib for each in late if each.memory_mib and each.memory_mib.applied == mib]
    return replace(marker, memory_mib=sizes[0]) if sizes else marker


def _is_same_job(job: Run | UnmarkedJob, known: _Known | None) -> bool:
    return known is not None and job.user == known.user and -MINUTE < job.submit_time - known.time < _LONGEST_STAY_S


def decisions_of_unmarked(connection: sa.Connection, cluster: str, jobs: Sequence[UnmarkedJob]) -> dict[str, _Known]:
    """By job id. Such a job was left as it was, or another tool has overwritten its AdminComment."""
    known = _lookup(connection, cluster, decisions.c.job_id, {job.job_id for job in jobs})
    unknown = [job for job in jobs if not _is_same_job(job, known.get(job.job_id))]
    known |= _lookup(connection, cluster, decisions.c.job_id, link_unmarked(connection, cluster, unknown))
    return {job.job_id: known[job.job_id] for job in jobs if _is_same_job(job, known.get(job.job_id))}


def _lookup(connection: sa.Connection, cluster: str, column: sa.Column[str], values: set[str]) -> dict[str, _Known]:
    query = sa.select(column.label("key"), *decisions.c["user", "time", "marker", "size_hints", "script"]).where(
        decisions.c.cluster == cluster, decisions.c.follows.is_(None)
    )
    rows = rows_among(connection, query, column, list(values))
    # The latest wins. Asked to sort, SQLite would walk through every decision for each batch of runs.
    return {row.key: row for row in sorted(rows, key=lambda row: row.time)}


def _sighting(cluster: str, run: Run, marker: Marker | None) -> Sighting:
    return Sighting(
        cluster,
        run.job_id,
        run.user,
        str(marker or marker_of(run)),
        run.cpus / run.nodes,
        run.account,
        run.partition,
        run.name,
        outcome="OUT_OF_MEMORY" if run.out_of_memory else run.state,
        outcome_time=run.end_time,
    )
