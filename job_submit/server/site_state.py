"""The server's view of the site: the latest snapshot, and the switches that act on the very next submission."""

import os
from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from feature_store.request import Request
from feature_store.slurm.limits import SiteLimits, time_to_next
from feature_store.units import MINUTE
from job_submit.config.settings import Settings
from job_submit.policy.choice import Site
from job_submit.policy.engine import Engine
from job_submit.policy.in_flight import QueueListing
from job_submit.policy.trial import is_left_alone
from job_submit.server.feature_copy import FeatureCopy
from job_submit.server.protocol import HookRequest
from job_submit.server.snapshot import Snapshot, SnapshotFiles
from job_submit.state.directory import StateDir, Watched
from job_submit.state.pauses import ALL_JOBS, Pause, Selection, whole_job_id
from job_submit.state.problem_log import ProblemLog, log
from job_submit.state.status import LIMITS_VALID_S, Heartbeat
from trainer.model.forecast import Forecaster
from trainer.model.model import Model

# Two changes within this time may leave a directory with the same stamp.
_FILE_CLOCK_STEP_S = 0.02
# While the queue cannot be read, a cap counts as in flight for about this long.
UNWATCHED_S = 10 * MINUTE
# A job may reach the queue a moment after its decision.
QUEUE_LAG_S = 1
# Few enough that a long queue never holds up a request.
_SUBMISSIONS_AT_ONCE = 100


class SiteState:
    def __init__(self, state: StateDir, settings: Settings, problems: ProblemLog) -> None:
        self.features, self.engine = FeatureCopy(state.features), Engine(settings)
        self.snapshot, self.forecaster = Snapshot(), Forecaster(None)
        self._files, self._problems = SnapshotFiles(state), problems
        self._pause, self._heartbeat = Watched(state.pause, Pause), Watched(state.heartbeat, Heartbeat)
        self._directory = os.open(state.root, os.O_PATH)
        self._changed_at = 0.0
        self._site: Site | None = None
        self._paused: list[Selection] = []
        self._counting: list[Iterator[bool]] = []

    @property
    def model_version(self) -> int | None:
        return self.forecaster.model.stored.version if self.forecaster.model else None

    def load(self, now: float) -> tuple[Snapshot, Forecaster]:
        """Can be slow, and changes nothing that a request reads, so another thread may call it."""
        snapshot, forecaster = self._files.read(), self.forecaster
        if snapshot.model and snapshot.model != self.snapshot.model:
            with self._problems.catching("model"):
                forecaster = Forecaster(Model(snapshot.model))
                log.info("serving model %d", snapshot.model.version)
        if snapshot.queue.time < (unwatched := (now - UNWATCHED_S) // MINUTE * MINUTE):
            snapshot = replace(snapshot, queue=QueueListing(time=unwatched, submissions=[]))
        return snapshot, forecaster

    def adopt(self, snapshot: Snapshot, forecaster: Forecaster) -> None:
        if snapshot.queue.time != self.snapshot.queue.time or snapshot.ended is not self.snapshot.ended:
            self._counting.append(self._count_caps(snapshot, self.snapshot))
        self.snapshot, self.forecaster, self._site = snapshot, forecaster, None
        self.engine.outcomes = snapshot.outcomes
        self.engine.update(snapshot.store_summary.size_classes)

    def count_some_caps(self) -> bool:
        """Tells the engine a little of what the queue and accounting have shown. Returns whether there is more."""
        if self._counting and sum(islice(self._counting[0], _SUBMISSIONS_AT_ONCE)) < _SUBMISSIONS_AT_ONCE:
            del self._counting[0]
        return bool(self._counting)

    def _count_caps(self, snapshot: Snapshot, before: Snapshot) -> Iterator[bool]:
        in_flight, queue = self.engine.in_flight, snapshot.queue
        if queue.time != before.queue.time:
            for queued in queue.submissions:
                in_flight.observe(queued, queue.time)
                yield True
            in_flight.forget_unseen(queue.time - QUEUE_LAG_S)
        for token, job_id in snapshot.ended:
            in_flight.end(token, job_id)
            yield True

    def limits(self, now: float) -> SiteLimits | None:
        limits = self.snapshot.limits
        return limits if limits and now - limits.taken_at < LIMITS_VALID_S else None

    def site(self, settings: Settings, now: float) -> Site:
        # A pause or a guardian's stop acts on the very next submission. Publishing either touches the directory.
        changed_at = os.fstat(self._directory).st_mtime
        if self._site is None or changed_at != self._changed_at:
            self._site = self._read_site(settings, now)
            self._changed_at = changed_at if now - changed_at > _FILE_CLOCK_STEP_S else 0
        return self._site

    def site_for(self, job: Request, hook: HookRequest, settings: Settings, now: float) -> Site:
        """The site as this job meets it. Only a job that is already queued has an id."""
        site, reservations = self.site(settings, now), self.snapshot.limits.reservations if self.snapshot.limits else {}
        if reservations or hook.reservations:
            site = replace(site, reservation_in_s=time_to_next(reservations, job.partition, now, hook.reservations))
        ids = (whole_job_id(hook.job_id),) if hook.job_id else ()
        for selection in self._paused:
            if selection.selects(job_ids=ids, user=job.user, account=job.account, partition=job.partition):
                return replace(site, paused=True)
        if settings.trial.period and is_left_alone(settings.trial.period, now):
            return replace(site, in_control_period=True)
        return site

    def _read_site(self, settings: Settings, now: float) -> Site:
        self._pause.refresh()
        self._heartbeat.refresh()
        summary, limits, heartbeat = self.snapshot.store_summary, self.snapshot.limits, self._heartbeat.value
        pause = summary.pause.merged(self._pause.value)
        self._paused = [each.selection for each in pause.in_force]
        return Site(
            paused=ALL_JOBS in self._paused,
            guardian_alive=heartbeat is not None and now < heartbeat.fresh_until,
            epilog_installed=limits is not None and limits.epilog_installed,
            ingest_stale=now - summary.ingested_at > settings.ingest.stale_after,
            memory_scheduled=limits is None or limits.memory_scheduled,
            memory_enforced=limits is None or limits.memory_enforced,
            caps_kill=limits is None or not limits.against_caps,
            updates_refused=self.snapshot.last_round.updates_refused,
            extendable=heartbeat.extendable if heartbeat else None,
            time_min_is_soft=limits is not None and limits.time_min_is_soft,
            task_prolog_installed=limits is not None and limits.task_prolog_installed,
            federated=limits is not None and limits.federated,
            takes_frequency=limits is not None and limits.takes_frequency,
        )

    def command_line_traits(self, family: int) -> set[str]:
        """What the hook cannot see, but accounting has shown of the family's ended or queued jobs."""
        queued = self._heartbeat.value.traits_seen_at if self._heartbeat.value else {}
        known = (*self.snapshot.store_summary.families_by_trait.items(), *queued.items())
        return {trait for trait, families in known if family in families}

    def warn_of_budget_and_ingest(self, settings: Settings, now: float) -> None:
        if self.snapshot.outcomes.spent.passes_memory_budget(settings):
            problem = "kills or pauses have passed the budget, so memory is lowered less. See `slurmfit report`."
            self._problems.report("budget", problem)
        else:
            self._problems.clear("budget")
        if self.snapshot.store_summary.ingested_at and self.site(settings, now).ingest_stale:
            self._problems.report("ingest", "capping has stopped, because ingest is stale. Run `slurmfit ingest`.")
        else:
            self._problems.clear("ingest")
