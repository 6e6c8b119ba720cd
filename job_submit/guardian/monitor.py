"""One look at the queue, and what follows from it."""

import os
import pwd
import time
from collections import defaultdict

from msgspec.structs import replace

from feature_store.journal.records import EventKind
from feature_store.journal.segments import Journal
from feature_store.marker import Marker
from feature_store.records import submission_id
from feature_store.slurm.commands import SlurmError
from feature_store.slurm.limits import Reservations, SiteLimits, time_to_next
from feature_store.units import MINUTE, format_seconds
from job_submit.config.loading import Config
from job_submit.config.settings import Guardian
from job_submit.guardian import remedies
from job_submit.guardian.actions import UpdateRefused, apply_remedies, record
from job_submit.guardian.command_lines import CommandLines, may_be_stopping
from job_submit.guardian.endings import cap_reached
from job_submit.guardian.queue import QueuedJob, read_queue
from job_submit.guardian.rate_limit import extendable_jobs
from job_submit.guardian.remedies import Remedy
from job_submit.state import harm
from job_submit.state.directory import read_published
from job_submit.state.problem_log import log
from job_submit.state.status import Heartbeat

# Pending jobs are restored a little before their own request would reach a reservation.
RESERVATION_MARGIN_S = 30 * MINUTE
# Heartbeats that may be missed before the server stops capping.
MISSED_BEATS = 3


class QueueMonitor:
    def __init__(self, config: Config, journal: Journal) -> None:
        self.config = config
        self._state, self._journal = config.state, journal
        last = read_published(self._state.heartbeat, Heartbeat) or Heartbeat(time=0, fresh_until=0)
        self.command_lines = CommandLines(last.traits_seen_at)
        self.unmarked: list[QueuedJob] = []
        self._left_as_set = set(last.left_as_set)
        self._extensions_behind = False
        self._markers: dict[str, Marker] = {}
        self._sighted: set[str] = set()
        # The time limits that a job may have unless a person has changed it.
        self._expected: dict[str, tuple[int | None, ...]] = {}
        self._ended: set[str] = set()

    @property
    def settings(self) -> Guardian:
        return self.config.settings.guardian

    def look(self) -> list[QueuedJob]:
        listed = read_queue(remembered=self._markers, every=True)
        jobs = [job for job in listed if job.marker.token]
        self.unmarked = [job for job in listed if not job.marker.token]
        self._markers = {job.job_id: job.marker for job in jobs}
        return jobs

    @property
    def _fresh_s(self) -> int:
        return MISSED_BEATS * self.settings.interval + 5

    def heartbeat(self, seen_at: float, acting: bool, limits: SiteLimits | None) -> Heartbeat:
        return Heartbeat(
            time=seen_at,
            fresh_until=time.time() + self._fresh_s,
            acting=acting,
            extendable=extendable_jobs(self.config.settings, limits, pwd.getpwuid(os.geteuid()).pw_name),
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

    def _apply(self, due: list[tuple[QueuedJob, Remedy]], kind: EventKind | None, why: str = "") -> list[SlurmError]:
        # Noted first: a command that times out may still have worked.
        for job, remedy in due:
            self._expected[job.job_id] = (*self._expected.get(job.job_id, ()), remedy.minutes)
        until = time.monotonic() + self.settings.interval
        done, refusals = apply_remedies(due, kind, why and f", because {why}", self._journal, until)
        if done or refusals:
            harm.note_updates(self._state, done, [each.job_id for each in refusals if isinstance(each, UpdateRefused)])
        return refusals

    def _time_back(self, job: QueuedJob, limits: SiteLimits | None) -> tuple[QueuedJob, Remedy]:
        return job, replace(remedies.restoration(job, limits, self._left_as_set), memory_mib=None)

    def heed_signals(self, jobs: list[QueuedJob], limits: SiteLimits | None) -> list[SlurmError]:
        """Undoes the changes that the server would not have made, had the hook seen the command line."""
        cluster, signalled = self.config.settings.cluster or (limits.cluster if limits else ""), []
        for job, line in self.command_lines.with_signal([job for job in jobs if job.waiting or job.active]):
            request = replace(job.request, cluster=cluster, name=line.job_name)
            keeps_time = job.marker.time_cap and self.config.rule_set.resolve(request)[0].exempt.signal
            # A signal cannot be taken back, and the epilog reruns the job only while its limit is ours.
            can_rerun = job.can_requeue and limits and limits.epilog_installed
            is_stopping = can_rerun and may_be_stopping(job, line.signal_lead_s or 0, self.settings.interval)
            if (keeps_time or job.marker.frequency) and not is_stopping:
                signalled.append(self._time_back(job, limits))
        return self._apply(signalled, EventKind.RESTORED, "it uses --signal")

    def heed_deadlines(self, jobs: list[QueuedJob], limits: SiteLimits | None) -> list[SlurmError]:
        now, unfinished = time.time(), [job for job in jobs if job.waiting or job.active]
        due = [(job, remedies.for_deadline(job, limits, self._left_as_set, now)) for job in unfinished if job.deadline]
        raised = [(job, remedies.whole_raise(job)) for job in unfinished if job.min_minutes]
        return [*self._apply(due, EventKind.RESTORED, "it has a --deadline"), *self._apply(raised, None)]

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

    def note_missed_kills(self, jobs: list[QueuedJob]) -> None:
        """A rerun would now come after the job's dependents, and maybe after a scancel that Slurm has dropped."""
        missed = [job for job in jobs if job.has_ended and job.can_requeue and not job.restarts]
        self._ended &= {job.job_id for job in missed}
        for job in missed:
            if job.job_id not in self._ended and (cap := cap_reached(job, self._left_as_set)):
                self._ended.add(job.job_id)
                log.warning("job %s was not rerun; check that slurmfit-epilog is installed", job.job_id)
                detail = f"killed by its {cap} cap; the epilog did not rerun it"
                record(self._journal, job.event(EventKind.KILLED, detail, time.time()))

    def tell_epilog(self, jobs: list[QueuedJob], seen_at: float) -> None:
        """Lists the jobs whose ending may be a time-out, so that the others need cost it no call."""
        # A job that has yet to start has at least a minute.
        ahead_s = min(MINUTE, self._fresh_s)
        capped = [job for job in jobs if job.marker.time_cap]
        near = [job.job_id for job in capped if job.left_s <= ahead_s or job.state == "COMPLETING"]
        harm.list_near_limit(self._state, near, seen_at + ahead_s)
        harm.forget_arrays(self._state, {submission_id(job.job_id) for job in jobs}, seen_at)

    def drop_plans(self, jobs: list[QueuedJob], limits: SiteLimits | None) -> list[SlurmError]:
        """For when the site has turned time_min_as_soft_limit off."""
        due = [(job, remedies.uncut_limit(job, limits) or remedies.without_plan(job)) for job in jobs]
        return self._apply(due, EventKind.RESTORED, "time_min_as_soft_limit is off")

    def restore_pending(
        self, jobs: list[QueuedJob], limits: SiteLimits | None, reservations: Reservations, harmed: set[int]
    ) -> list[SlurmError]:
        # Both draw on one rate limit, and a waiting job can wait.
        if self._extensions_behind:
            return []
        now, refused = time.time(), harm.refused_accounts(self._state)
        due: defaultdict[str, list[tuple[QueuedJob, Remedy]]] = defaultdict(list)
        for job in (job for job in jobs if job.waiting):
            is_capped = remedies.has_hard_cap(job) or remedies.has_our_time_limit(job)
            causes = {
                "a cap harmed its family": job.marker.family in harmed,
                "it was requeued": is_capped and job.restarts,
                "it cannot be requeued": remedies.has_hard_cap(job) and not job.can_requeue,
                "Slurm refuses the updates that a rerun needs": is_capped and refused,
            }
            if cause := next((cause for cause, holds in causes.items() if holds), None):
                due[cause].append((job, remedies.without_caps(job, limits, self._left_as_set)))
            elif reservations and _reaches_reservation(job, reservations, now):
                due["a reservation is near"].append(self._time_back(job, limits))
        return [refusal for cause in due for refusal in self._apply(due[cause], EventKind.RESTORED, cause)]


def _reaches_reservation(job: QueuedJob, reservations: Reservations, now: float) -> bool:
    """Whether the job could run for longer than Slurm knows, and so into one."""
    lowered, slowed = job.marker.time_cap or job.marker.planned_minutes, job.marker.frequency
    longest = slowed.longest_minutes if slowed else lowered and lowered.requested
    return bool(longest and longest * MINUTE + RESERVATION_MARGIN_S > time_to_next(reservations, job.partition, now))
