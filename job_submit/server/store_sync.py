"""Brings the server what it needs from the store: files in the state directory, and updates for its engine."""

import time
from collections.abc import Callable, Iterable
from itertools import chain, filterfalse

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from feature_store.db.clusters import ClusterState, local_cluster, read_limits, read_state, write_state
from feature_store.db.decision_log import deliver_journal
from feature_store.db.feature_table import read_summaries
from feature_store.db.schema import runs
from feature_store.db.store import Store
from feature_store.errors import SlurmfitError
from feature_store.slurm.commands import SlurmError
from feature_store.slurm.limits import SiteLimits
from feature_store.units import DAY
from job_submit.config.loading import Config
from job_submit.policy.engine import Update
from job_submit.policy.outcomes import Ending, Outcomes
from job_submit.policy.size_classes import size_classes_for
from job_submit.server.feature_copy import MAX_KEYS, FeatureCopy
from job_submit.server.history_queries import (
    accounted_endings,
    event_counts,
    families_by_trait,
    reported_kills,
    window_start,
)
from job_submit.server.store_summary import StoreSummary
from job_submit.server.stored_pauses import stored_pause
from job_submit.state.directory import publish, read_published
from job_submit.state.problem_log import ProblemLog
from job_submit.state.status import LIMITS_VALID_S, refreshed_limits
from trainer.energy.plans import decode_plans
from trainer.training.held_out import HeldOut
from trainer.training.registry import checked_at, load_tested_model

COUNT_EVENTS_S = 15


class StoreSync:
    def __init__(self, config: Config, features: FeatureCopy, send: Callable[[Update], None]) -> None:
        self.config, self.problems = config, ProblemLog()
        state, self._features, self._send = config.state, features, send
        self.summary = read_published(state.store_summary, StoreSummary) or StoreSummary(
            cluster=config.settings.cluster or ""
        )
        self.outcomes = read_published(state.outcomes, Outcomes) or Outcomes()
        self._store = Store(config.database_url)
        self._limits = read_published(state.limits, SiteLimits)
        self._limits_stored_at = self._counted_at = 0.0
        # The store's state when features and endings were last read from it.
        self._followed: ClusterState | None = None
        self._model_seen: tuple[str, int, float | None] | None = None
        self._held_out: HeldOut | None = None
        self._classes_for: Config | None = None

    def read_limits(self, max_age_s: float) -> bool:
        """Returns whether Slurm answered."""
        try:
            self._limits = refreshed_limits(self.config.state.limits, time.time(), max_age_s)
        except SlurmError as error:
            known = self._limits and time.time() - self._limits.taken_at < LIMITS_VALID_S
            effect = "the last snapshot stands" if known else "no job is changed without a snapshot in the store"
            self.problems.report("limits", f"cannot read the site's limits, so {effect}: {error}")
            return False
        self.problems.clear("limits")
        return True

    def deliver_journal(self) -> None:
        with self.problems.catching("delivery"):
            deliver_journal(self._store, self.config.state.journal, self.summary.cluster)

    def refresh(self, now: float) -> None:
        published, files = self.summary, self.config.state
        with self.problems.catching("store"):
            with self._store.transaction() as connection:
                state = self._identify_cluster(connection)
            with self._store.transaction() as connection:
                self._follow_history(connection, state, now)
                self._follow_model(connection, state)
                self._follow_state(connection, state, now)
        with self.problems.catching("publishing"):
            if self._held_out is not None and self._classes_for is not self.config:
                node_mib = self._limits.commonest_node_mib if self._limits else None
                classes, self._classes_for = (
                    size_classes_for(self._held_out, self.config.settings.memory, node_mib),
                    self.config,
                )
                self._send(classes)
                publish(files.size_classes, classes)
            if self.summary != published or not files.store_summary.exists():
                publish(files.store_summary, self.summary)
        self._warn_of_budget_and_ingest(now)

    def _identify_cluster(self, connection: sa.Connection) -> ClusterState:
        limits = self._limits
        cluster = local_cluster(connection, self.config.settings.cluster or (limits.cluster if limits else None))
        if limits and limits.taken_at > self._limits_stored_at:
            write_state(connection, cluster, limits=msgspec.json.encode(limits))
            self._limits_stored_at = limits.taken_at
        elif "limits" in self.problems.current and (stored := read_limits(connection, cluster)):
            # Slurm cannot be asked from here, but another controller may have stored a snapshot.
            theirs = msgspec.json.decode(stored, type=SiteLimits)
            if theirs.taken_at > self._limits_stored_at:
                publish(self.config.state.limits, theirs)
                self._limits, self._limits_stored_at = theirs, theirs.taken_at
        self.summary = replace(self.summary, cluster=cluster)
        return read_state(connection, cluster)

    def _follow_history(self, connection: sa.Connection, state: ClusterState, now: float) -> None:
        # If this fails midway, the next round starts afresh.
        before, self._followed, cluster = self._followed, None, state.cluster
        ours = (runs.c.cluster == cluster, runs.c.revision <= state.features_revision)
        if (
            not before
            or (before.cluster, before.features_generation) != (cluster, state.features_generation)
            or before.features_revision > state.features_revision
            or len(self._features) > 2 * MAX_KEYS
        ):
            since, outcomes = window_start(connection, cluster), Outcomes()
            self._features.write(read_summaries(connection, cluster, -1, MAX_KEYS), afresh=True)
            kills = filterfalse(outcomes.has_kill_of, reported_kills(connection, cluster, since))
            for ending in chain(accounted_endings(connection, *ours, runs.c.end_time >= since), kills):
                outcomes.add(ending)
            self.outcomes = outcomes
            self._send(outcomes)
            publish(self.config.state.outcomes, outcomes)
        elif before.features_revision < state.features_revision:
            self._features.write(read_summaries(connection, cluster, before.features_revision, MAX_KEYS), afresh=False)
            recent = runs.c.end_time >= window_start(connection, cluster)
            self._tell(accounted_endings(connection, *ours, runs.c.revision > before.features_revision, recent))
        if not before or before.features_revision != state.features_revision:
            self.summary = replace(self.summary, families_by_trait=families_by_trait(connection, cluster))
        self._tell(filterfalse(self.outcomes.has_kill_of, reported_kills(connection, cluster, now - DAY)))
        self._followed = state

    def _tell(self, endings: Iterable[Ending]) -> None:
        spent = self.outcomes.spent
        for ending in endings:
            self.outcomes.add(ending)
            self._send(ending)
        if self.outcomes.spent != spent:
            publish(self.config.state.outcomes, self.outcomes)

    def _follow_model(self, connection: sa.Connection, state: ClusterState) -> None:
        if state.model is None:
            fix = "Run `slurmfit ingest`, then `slurmfit train`."
            return self.problems.report("model", f"cluster {state.cluster} has no model, so no job is changed. {fix}")
        seen = (state.cluster, state.model, checked_at(connection, state.cluster, state.model))
        if seen == self._model_seen:
            return
        try:
            model, held_out = load_tested_model(connection, state.cluster, state.model)
        except SlurmfitError as error:
            self.problems.report("model", f"keeping the last good model: {error}")
        else:
            publish(self.config.state.model, model.stored)
            self._held_out, self._classes_for = held_out, None
            self.summary = replace(self.summary, model_checked_at=seen[2] or 0)
            self.problems.clear("model")
        self._model_seen = seen

    def _follow_state(self, connection: sa.Connection, state: ClusterState, now: float) -> None:
        if abs(now - self._counted_at) >= COUNT_EVENTS_S:
            self._counted_at, since = now, min(self.outcomes.spent_by_day, default=0) * DAY
            self.summary = replace(self.summary, events=event_counts(connection, state.cluster, since))
        self.summary = replace(
            self.summary,
            ingested_at=state.ingested_at or 0,
            pause=stored_pause(state),
            frequency_plans=decode_plans(state.frequency_plans),
        )

    def _warn_of_budget_and_ingest(self, now: float) -> None:
        settings, ingested_at = self.config.settings, self.summary.ingested_at
        if self.outcomes.spent.passes_memory_budget(settings):
            problem = "kills or pauses have passed the budget, so memory is lowered less. See `slurmfit report`."
            self.problems.report("budget", problem)
        else:
            self.problems.clear("budget")
        if ingested_at and now - ingested_at > settings.ingest.stale_after:
            self.problems.report("ingest", "capping has stopped, because ingest is stale. Run `slurmfit ingest`.")
        else:
            self.problems.clear("ingest")
