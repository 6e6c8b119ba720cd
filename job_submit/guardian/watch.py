"""One look at the queue, and what follows from it."""

import time
from collections import Counter
from contextlib import suppress

from feature_store.journal import Journal
from feature_store.limits import SiteLimits
from feature_store.log_records import EventKind, Sighting
from feature_store.marker import Marker
from feature_store.records import submission_id
from feature_store.units import MINUTE, format_seconds
from job_submit.bulletins import Heartbeat, harm_times, note_harm
from job_submit.complaints import log
from job_submit.guardian import remedies
from job_submit.guardian.actions import apply_remedies, record
from job_submit.guardian.queue import QueuedJob, read_queue
from job_submit.guardian.rescue import cap_that_killed, rescue, start_without_delay
from job_submit.policy.ledger import FailureWatch
from job_submit.policy.settings import Guardian
from job_submit.state_dir import StateDir, read_published

# Pending jobs are restored a little before their own request would reach a reservation.
MAINTENANCE_MARGIN_S = 30 * MINUTE
# Heartbeats that may be missed before the server stops capping.
MISSED_BEATS = 3


class Watch:
    def __init__(self, state: StateDir, settings: Guardian, journal: Journal) -> None:
        self.settings = settings
        self._state, self._journal = state, journal
        last = read_published(state.heartbeat, Heartbeat)
        self._left_as_set = set(last.left_as_set if last else ())
        self._markers: dict[str, Marker] = {}
        self._sighted: set[str] = set()
        # The time limits that a job may have unless a person has changed it.
        self._expected: dict[str, tuple[int | None, ...]] = {}
        self._ended: set[tuple[str, int]] = set()
        self._failures = FailureWatch()

    def look(self) -> list[QueuedJob]:
        jobs = read_queue(remembered=self._markers)
        self._markers = {submission_id(job.job_id): job.marker for job in jobs}
        return jobs

    def heartbeat(self, jobs: list[QueuedJob], seen_at: float, acting: bool, maintenance: tuple[int, ...]) -> Heartbeat:
        unfinished = [job for job in jobs if job.waiting or job.active]
        return Heartbeat(
            seen_at,
            time.time() + MISSED_BEATS * self.settings.interval + 5,
            acting,
            dict(Counter(job.marker.family for job in unfinished if remedies.has_our_memory_limit(job))),
            dict(Counter(job.marker.family for job in unfinished if remedies.has_our_time_limit(job))),
            maintenance,
            tuple(self._left_as_set),
        )

    def stand_by(self) -> None:
        self._expected = {}

    def extend(self, jobs: list[QueuedJob], limits: SiteLimits | None) -> list[str]:
        """Returns what Slurm refused, which the next cycle tries again."""
        capped = [job for job in jobs if job.marker.time_cap]
        self._note_changes_by_people(capped)
        due = [
            (job, remedies.extension(job, limits))
            for job in sorted(capped, key=lambda job: (job.minutes or 0) * MINUTE - job.used_s)
            if remedies.needs_extension(job, self.settings.interval)
            and remedies.has_our_time_limit(job, self._left_as_set)
        ]
        # Noted first: a command that times out may still have worked.
        for job, remedy in due:
            self._expected[job.job_id] = (job.minutes, remedy.minutes)
        return apply_remedies(due, EventKind.EXTENDED, "", self._journal, self._deadline())[1]

    def _deadline(self) -> float:
        return time.monotonic() + self.settings.interval

    def _note_changes_by_people(self, capped: list[QueuedJob]) -> None:
        self._left_as_set &= {job.job_id for job in capped}
        for job in capped:
            requested = job.marker.minutes.requested if job.marker.minutes else None
            if job.minutes == requested or job.job_id in self._left_as_set:
                continue
            expected = self._expected.get(job.job_id)
            if job.minutes not in expected if expected else not remedies.has_our_time_limit(job):
                self._left_as_set.add(job.job_id)
                limit = format_seconds(job.minutes and job.minutes * MINUTE) or "UNLIMITED"
                record(self._journal, job.event(EventKind.LEFT_AS_SET, f"time limit {limit}", time.time()))
        self._expected = {job.job_id: (job.minutes,) for job in capped}

    def record_sightings(self, jobs: list[QueuedJob]) -> None:
        for job in jobs:
            if job.marker.token not in self._sighted:
                self._sighted.add(job.marker.token)
                sighting = Sighting(
                    "", job.job_id, job.user, str(job.marker), job.cpus / job.nodes, job.account, job.partition
                )
                record(self._journal, sighting)
        self._sighted = {job.marker.token for job in jobs}

    def review_ended(self, jobs: list[QueuedJob], limits: SiteLimits | None) -> None:
        ended = [job for job in jobs if job.state in ("COMPLETED", "FAILED", "OUT_OF_MEMORY", "TIMEOUT")]
        self._ended &= {(job.job_id, job.restarts) for job in ended}
        for job in sorted(ended, key=lambda job: int(job.raw_id)):
            if (job.job_id, job.restarts) in self._ended:
                continue
            if cap := cap_that_killed(job, self._left_as_set):
                # The epilog did not get to it. Its dependents have moved on, but the job itself can be saved.
                if rescue(job, cap, self._state, limits, self._left_as_set, self._journal):
                    log.warning("rescued job %s late; check that slurmfit-epilog is installed", job.job_id)
                    start_without_delay(job, wait_s=2)
            elif (
                remedies.has_our_memory_limit(job) or remedies.has_our_time_limit(job)
            ) and self._failures.blames_caps(job.marker.family, job.state == "FAILED"):
                with suppress(OSError):
                    note_harm(self._state, job.marker.family)
                record(
                    self._journal, job.event(EventKind.FAILING, "capped jobs of its family keep failing", time.time())
                )
            self._ended.add((job.job_id, job.restarts))

    def restore_pending(
        self, jobs: list[QueuedJob], limits: SiteLimits | None, maintenance: tuple[int, ...]
    ) -> list[str]:
        now = time.time()
        harmed = {family for family, at in harm_times(self._state).items() if now - at < self.settings.backoff}
        clear_s = min(maintenance, default=float("inf")) - now - MAINTENANCE_MARGIN_S
        of_harmed, near_maintenance = [], []
        for job in jobs:
            if job.waiting and job.marker.family in harmed:
                of_harmed.append((job, remedies.restoration(job, limits, self._left_as_set)))
            elif job.waiting and job.marker.time_cap and job.marker.time_cap.requested * MINUTE > clear_s:
                near_maintenance.append(
                    (job, remedies.Remedy(remedies.restoration(job, limits, self._left_as_set).minutes))
                )
        refusals = []
        for due, why in ((near_maintenance, "maintenance is near"), (of_harmed, "a cap harmed its family")):
            for job, remedy in due:
                self._expected[job.job_id] = (job.minutes, remedy.minutes)
            refusals += apply_remedies(due, EventKind.RESTORED, f", because {why}", self._journal, self._deadline())[1]
        return refusals
