"""Learns from the store which decision each unchanged job in the queue had, since it carries no marker."""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from msgspec.structs import replace

from feature_store.db.clusters import local_cluster
from feature_store.db.decision_log import decisions_of_unmarked, deliver_journal
from feature_store.db.store import Store
from feature_store.db.unmarked import UnmarkedJob
from feature_store.marker import PLAIN_LENGTH, Marker, find_marker
from feature_store.records import submission_id
from feature_store.units import MINUTE
from job_submit.guardian.late_requests import read_labels
from job_submit.guardian.queue import QueuedJob

# A slower answer is used in a later cycle, so that the store cannot delay an extension.
ANSWER_WAIT_S = 1


class UnmarkedJobs:
    def __init__(self, store: Store, journal: Path) -> None:
        self._store, self._journal = store, journal
        # By the id that sbatch printed. None is a job with no decision.
        self._markers: dict[str, Marker | None] = {}
        self._thread = ThreadPoolExecutor(1)
        self._query: Future[dict[str, Marker | None]] | None = None

    def look_up(self, jobs: list[QueuedJob], seen_at: float, cluster_name: str | None) -> None:
        queued = {submission_id(job.job_id): job for job in sorted(jobs, key=lambda job: -job.submit_time)}
        self._markers = {job_id: marker for job_id, marker in self._markers.items() if job_id in queued}
        # Jobs of one second are told apart by their order, so all of them must be in this look.
        settled = {job_id: job for job_id, job in queued.items() if job.submit_time + 1 < seen_at}
        unknown = {job_id: job for job_id, job in settled.items() if job_id not in self._markers}
        if unknown and not self._query:
            self._query = self._thread.submit(self._ask, unknown, cluster_name)
        if self._query and wait([self._query], ANSWER_WAIT_S).done:
            answered, self._query = self._query, None
            self._markers |= answered.result()

    def with_markers(self, jobs: list[QueuedJob]) -> list[QueuedJob]:
        return [replace(job, marker=marker) for job in jobs if (marker := self._markers.get(submission_id(job.job_id)))]

    def _ask(self, queued: dict[str, QueuedJob], cluster_name: str | None) -> dict[str, Marker | None]:
        # A component of a heterogeneous job has a label only under its raw id.
        ids = {job.raw_id if "+" in job_id else job_id: job_id for job_id, job in queued.items()}
        names = {ids[raw_id]: name.strip() for raw_id, (name, _) in read_labels(ids).items()}
        jobs = [
            UnmarkedJob(job_id, job.submit_time, job.user, names[job_id], job.minutes and job.minutes * MINUTE)
            for job_id, job in queued.items()
            if job_id in names
        ]
        with self._store.transaction() as connection:
            cluster = local_cluster(connection, cluster_name)
        deliver_journal(self._store, self._journal, cluster, peek=True)
        with self._store.transaction() as connection:
            found = decisions_of_unmarked(connection, cluster, jobs)
        plain = {job_id: find_marker(row.marker) for job_id, row in found.items() if len(row.marker) == PLAIN_LENGTH}
        return {job.job_id: plain.get(job.job_id) for job in jobs}
