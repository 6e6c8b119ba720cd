"""One look at the queue, and what follows from it."""

import time
from collections import defaultdict

from msgspec.structs import replace

from feature_store.journal.records import EventKind
from feature_store.journal.segments import Journal
from feature_store.marker import Marker
from feature_store.records import submission_id
from feature_store.slurm.commands import SlurmError
from feature_store.slurm.limits import SiteLimits
from feature_store.units import MINUTE, format_seconds
from job_submit.config.loading import Config
from job_submit.config.rules import Subject
from job_submit.config.settings import Guardian
from job_submit.guardian import remedies
from job_submit.guardian.actions import apply_remedies, record
from job_submit.guardian.command_lines import CommandLines
from job_submit.guardian.kills import caps_that_killed, may_be_stopping
from job_submit.guardian.queue import QueuedJob, read_queue
from job_submit.guardian.remedies import Remedy
from job_submit.guardian.rescue import rescue, start_without_delay
from job_submit.policy.in_flight import Queued, QueueListing
from job_submit.policy.reasons import Reason
from job_submit.state.directory import read_published
from job_submit.state.problem_log import log
from job_submit.state.status import Heartbeat, harm_times

# Pending jobs are restored a little before their own request would reach a reservation.
MAINTENANCE_MARGIN_S = 30 * MINUTE
# Heartbeats that may be missed before the server stops capping.
MISSED_BEATS = 3


def queue_listing(jobs: list[QueuedJob], seen_at: float) -> QueueListing:
    """For the server, whose engine counts the caps in flight."""
    unfinished: defaultdict[str, list[QueuedJob]] = defaultdict(list)
    for job in jobs:
        if job.waiting or job.active:
            unfinished[job.marker.token].append(job)
    submissions = [
        Queued(
            token=token,
            family=tasks[0].marker.family,
            time=seen_at,
            tasks=len(tasks),
            caps=(sum(map(remedies.has_our_memory_limit, tasks)), sum(map(remedies.has_our_time_limit, tasks))),
        )
        for token, tasks in unfinished.items()
    ]
    return QueueListing(time=seen_at, submissions=submissions)


class QueueMonitor:
    def __init__(self, config: Config, journal: Journal) -> None:
        self.config = config
        self._state, self._journal = config.state, journal
        last = read_published(self._state.heartbeat, Heartbeat) or Heartbeat(time=0, fresh_until=0)
        self.command_lines = CommandLines(last.traits_seen_at)
        self._left_as_set = set(last.left_as_set)
        self._extensions_behind = False
        self._markers: dict[str, Marker] = {}
        self._sighted: set[str] = set()
        # The time limits that a job may have unless a person has changed it.
        self._expected: dict[str, tuple[int | None, ...]] = {}
        self._ended: set[tuple[str, int]] = set()

    @property
    def settings(self) -> Guardian:
        return self.config.settings.guardian

    def look(self) -> list[QueuedJob]:
        jobs = read_queue(remembered=self._markers)
        self._markers = {submission_id(job.job_id): job.marker for job in jobs}
        return jobs

    def heartbeat(self, jobs: list[QueuedJob], seen_at: float, acting: bool, maintenance: tuple[int, ...]) -> Heartbeat:
        return Heartbeat(
            time=seen_at,
            fresh_until=time.time() + MISSED_BEATS * self.settings.interval + 5,
            acting=acting,
            maintenance=maintenance,
            left_as_set=tuple(self._left_as_set),
            traits_seen_at=self.command_lines.traits_seen_at,
        )

    def stand_by(self) -> None:
        self._expected = {}

    def extend(self, jobs: list[QueuedJob], limits: SiteLimits | None) -> list[SlurmError]:
        """Returns what Slurm refused, which the next cycle tries again."""
        capped = [job for job in jobs if job.marker.time_cap]
        self._note_changes_by_people(capped)
        due = [
            (job, remedies.extension(job, limits))
            for job in capped
            if remedies.needs_extension(job, self.settings.interval)
            and remedies.has_our_time_limit(job, self._left_as_set)
        ]
        slowed = [
            (job, remedies.time_for_frequency(job, limits))
            for job in jobs
            if (lower := job.marker.frequency)
            and job.minutes == lower.own_minutes
            and remedies.needs_extension(job, self.settings.interval)
        ]
        started = time.monotonic()
        refusals = self._apply(due, EventKind.EXTENDED)
        refusals += self._apply(slowed, EventKind.EXTENDED, "it runs at a lower CPU frequency")
        self._extensions_behind = time.monotonic() - started > self.settings.interval
        return refusals

    def _apply(self, due: list[tuple[QueuedJob, Remedy]], kind: EventKind, why: str = "") -> list[SlurmError]:
        # Noted first: a command that times out may still have worked.
        for job, remedy in due:
            self._expected[job.job_id] = (*self._expected.get(job.job_id, ()), remedy.minutes)
        until = time.monotonic() + self.settings.interval
        return apply_remedies(due, kind, why and f", because {why}", self._journal, until)[1]

    def _time_back(self, job: QueuedJob, limits: SiteLimits | None) -> tuple[QueuedJob, Remedy]:
        return job, replace(remedies.restoration(job, limits, self._left_as_set), memory_mib=None)

    def heed_command_lines(self, jobs: list[QueuedJob], limits: SiteLimits | None) -> list[SlurmError]:
        """Undoes the changes that the server would not have made, had the hook seen the command line."""
        cluster = self.config.settings.cluster or (limits.cluster if limits else "")
        signalled, with_deadline = [], []
        for job, line in self.command_lines.with_traits([job for job in jobs if job.waiting or job.active]):
            subject = Subject(
                cluster=cluster,
                partition=job.partition,
                account=job.account,
                qos=job.qos,
                user=job.user,
                name=line.job_name,
            )
            keeps_time = Reason.SIGNAL in line.traits and self.config.rule_set.resolve(subject)[0].exempt.signal
            # A signal cannot be taken back, and the epilog reruns the job only while its limit is ours.
            can_rerun = job.can_requeue and limits and limits.epilog_installed
            is_affected = (job.marker.time_cap and keeps_time) or (
                job.marker.frequency and Reason.SIGNAL in line.traits
            )
            if is_affected and not (can_rerun and may_be_stopping(job, line.signal_lead_s, self.settings.interval)):
                signalled.append(self._time_back(job, limits))
            if Reason.DEADLINE in line.traits:
                with_deadline.append((job, remedies.without_time_raise(job) or remedies.without_plan(job)))
                with_deadline.append((job, remedies.without_frequency(job)))
        return [
            *self._apply(signalled, EventKind.RESTORED, "it uses --signal"),
            *self._apply(with_deadline, EventKind.RESTORED, "it has a --deadline"),
        ]

    def _note_changes_by_people(self, capped: list[QueuedJob]) -> None:
        self._left_as_set &= {job.job_id for job in capped}
        for job in capped:
            requested = job.marker.minutes.requested if job.marker.minutes else None
            longest = job.marker.frequency.longest_minutes if job.marker.frequency else requested
            if job.minutes in (requested, longest) or job.job_id in self._left_as_set:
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
                record(self._journal, job.sighting(job.marker))
        self._sighted = {job.marker.token for job in jobs}

    def review_ended(self, jobs: list[QueuedJob], limits: SiteLimits | None) -> None:
        ended = [job for job in jobs if job.has_ended]
        self._ended &= {(job.job_id, job.restarts) for job in ended}
        caps = caps_that_killed(
            [job for job in ended if (job.job_id, job.restarts) not in self._ended], self._left_as_set
        )
        for job in sorted(ended, key=lambda job: int(job.raw_id)):
            if job.job_id not in caps:
                continue
            # The epilog did not get to it. Its dependents have moved on, but the job itself can be saved.
            if (cap := caps[job.job_id]) and rescue(job, cap, self._state, limits, self._left_as_set, self._journal):
                log.warning("rescued job %s late; check that slurmfit-epilog is installed", job.job_id)
                start_without_delay(job, wait_s=2)
            self._ended.add((job.job_id, job.restarts))

    def harmed_families(self) -> set[int]:
        since = time.time() - self.settings.backoff
        return {family for family, at in harm_times(self._state).items() if at > since}

    def drop_plans(self, jobs: list[QueuedJob], limits: SiteLimits | None) -> list[SlurmError]:
        """For when the site has turned time_min_as_soft_limit off."""
        due = [(job, remedies.uncut_limit(job, limits) or remedies.without_plan(job)) for job in jobs]
        return self._apply(due, EventKind.RESTORED, "time_min_as_soft_limit is off")

    def restore_pending(
        self, jobs: list[QueuedJob], limits: SiteLimits | None, maintenance: tuple[int, ...]
    ) -> list[SlurmError]:
        # Both draw on one rate limit, and a waiting job can wait.
        if self._extensions_behind:
            return []
        now, harmed = time.time(), self.harmed_families()
        clear_s = min(maintenance, default=float("inf")) - now - MAINTENANCE_MARGIN_S
        of_harmed, near_maintenance = [], []
        for job in jobs:
            lowered = job.marker.time_cap or job.marker.planned_minutes
            longest = lowered.requested if lowered else None
            if job.marker.frequency:
                longest = job.marker.frequency.longest_minutes
            if job.waiting and job.marker.family in harmed:
                of_harmed.append((job, remedies.restoration(job, limits, self._left_as_set)))
            elif job.waiting and longest and longest * MINUTE > clear_s:
                near_maintenance.append(self._time_back(job, limits))
        return [
            *self._apply(near_maintenance, EventKind.RESTORED, "maintenance is near"),
            *self._apply(of_harmed, EventKind.RESTORED, "a cap harmed its family"),
        ]
