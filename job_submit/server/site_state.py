"""The server's view of the site, kept in memory and refreshed from the state directory between requests."""

import os
from contextlib import suppress

from msgspec.structs import replace

from feature_store.slurm.limits import SiteLimits, time_to_next
from job_submit.config.rules import Subject
from job_submit.config.settings import Settings
from job_submit.policy.choice import Site
from job_submit.policy.engine import Engine
from job_submit.policy.outcomes import Outcomes
from job_submit.policy.size_classes import SizeClasses
from job_submit.policy.trial import is_left_alone
from job_submit.server.feature_copy import FeatureCopy
from job_submit.server.protocol import HookRequest
from job_submit.server.store_summary import StoreSummary
from job_submit.state.directory import StateDir, Watched, read_published
from job_submit.state.harm import harm_times, refused_accounts
from job_submit.state.pauses import Pause, Selection, whole_job_id
from job_submit.state.problem_log import ProblemLog, log
from job_submit.state.status import LIMITS_VALID_S, Heartbeat
from trainer.model.forecast import Forecaster
from trainer.model.model import Model, StoredModel

# Two changes within this time may leave a directory with the same stamp.
_FILE_CLOCK_STEP_S = 0.02


class SiteState:
    def __init__(self, state: StateDir, settings: Settings, problems: ProblemLog) -> None:
        self.features = FeatureCopy(state.features)
        self.forecaster = Forecaster(None)
        self.summary = StoreSummary()
        self.engine = Engine(settings)
        # What the last worker knew, in case the store is down now.
        self.engine.update(read_published(state.outcomes, Outcomes) or Outcomes())
        self.engine.update(read_published(state.size_classes, SizeClasses) or SizeClasses())
        self._state, self._problems = state, problems
        self._model = Watched(state.model, StoredModel)
        self._summary = Watched(state.store_summary, StoreSummary)
        self._limits = Watched(state.limits, SiteLimits)
        self._pause = Watched(state.pause, Pause)
        self._heartbeat = Watched(state.heartbeat, Heartbeat)
        self._directory = os.open(state.root, os.O_PATH)
        self._changed_at = 0.0
        self._site: Site | None = None
        self._paused: list[Selection] = []
        self._harm_stamp, self._updates_refused = 0, False

    @property
    def model_version(self) -> int | None:
        return self.forecaster.model.stored.version if self.forecaster.model else None

    def limits(self, now: float) -> SiteLimits | None:
        limits = self._limits.value
        return limits if limits and now - limits.taken_at < LIMITS_VALID_S else None

    def site(self, settings: Settings, now: float) -> Site:
        # A pause or a guardian's stop acts on the very next submission. Publishing either touches the directory.
        changed_at = os.fstat(self._directory).st_mtime
        if self._site is None or changed_at != self._changed_at:
            self._site = self._read_site(settings, now)
            self._changed_at = changed_at if now - changed_at > _FILE_CLOCK_STEP_S else 0
        return self._site

    def site_for(self, job: Subject, hook: HookRequest, settings: Settings, now: float) -> Site:
        """The site as this job meets it. Only a job that is already queued has an id."""
        site, reservations = self.site(settings, now), self._limits.value.reservations if self._limits.value else {}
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
        summary, limits, heartbeat = self.summary, self._limits.value, self._heartbeat.value
        pause = summary.pause.merged(self._pause.value)
        self._paused = [each.selection for each in pause.switches if each.paused]
        return Site(
            paused=pause.paused,
            guardian_alive=heartbeat is not None and now < heartbeat.fresh_until,
            epilog_installed=limits is not None and limits.epilog_installed,
            ingest_stale=now - summary.ingested_at > settings.ingest.stale_after,
            memory_scheduled=limits is None or limits.memory_scheduled,
            memory_enforced=limits is None or limits.memory_enforced,
            caps_kill=limits is None or not limits.against_caps,
            updates_refused=self._updates_refused,
            extendable=heartbeat.extendable if heartbeat else None,
            time_min_is_soft=limits is not None and limits.time_min_is_soft,
            task_prolog_installed=limits is not None and limits.task_prolog_installed,
            federated=limits is not None and limits.federated,
            takes_frequency=limits is not None and limits.takes_frequency,
        )

    def command_line_traits(self, family: int) -> set[str]:
        """What the hook cannot see, but accounting has shown of the family's ended or queued jobs."""
        queued = self._heartbeat.value.traits_seen_at if self._heartbeat.value else {}
        known = (*self.summary.families_by_trait.items(), *queued.items())
        return {trait for trait, families in known if family in families}

    def refresh(self, settings: Settings, now: float) -> None:
        # If a step below fails, the next request reads the site for itself.
        self._site = None
        self._limits.refresh()
        self._summary.refresh()
        self.summary = self._summary.value or self.summary
        self._load_model()
        self._read_harm()
        self._site = self._read_site(settings, now)

    def _load_model(self) -> None:
        serving = self.forecaster.model
        if self._model.refresh() and (stored := self._model.value) and not (serving and serving.stored == stored):
            with self._problems.catching("model"):
                self.forecaster = Forecaster(Model(stored))
                log.info("serving model %d", stored.version)

    def _read_harm(self) -> None:
        """The epilog and the guardian report harm here too, since this needs no store."""
        before = self._harm_stamp
        with suppress(OSError):
            self._harm_stamp = self._state.harm.stat().st_mtime_ns
        if self._harm_stamp != before:
            self._updates_refused = bool(refused_accounts(self._state))
            for family, time in harm_times(self._state).items():
                self.engine.outcomes.note_harm(family, time)
