"""Takes the journal to the store, and makes the server's snapshot from what the store and the journal hold."""

from collections.abc import Iterable

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from feature_store.db.clusters import ClusterState, local_cluster, read_limits, read_state, write_state
from feature_store.db.decision_log import deliver_journal
from feature_store.db.feature_table import read_summaries
from feature_store.db.schema import runs
from feature_store.db.store import Store
from feature_store.errors import SlurmfitError
from feature_store.journal.records import Event
from feature_store.journal.segments import events_since
from feature_store.slurm.limits import SiteLimits
from feature_store.units import DAY, HOUR, MINUTE
from job_submit.config.loading import Config
from job_submit.config.settings import Memory
from job_submit.guardian.history_queries import (
    accounted_endings,
    event_counts,
    families_by_trait,
    harm_events,
    window_start,
)
from job_submit.policy.outcomes import Outcomes
from job_submit.policy.size_classes import size_classes_for
from job_submit.server.feature_copy import MAX_KEYS, FeatureCopy
from job_submit.server.snapshot import Round, SnapshotFiles
from job_submit.server.stored_pauses import stored_pause
from job_submit.state.harm import refused_accounts
from job_submit.state.problem_log import ProblemLog
from trainer.energy.plans import decode_plans
from trainer.model.model import StoredModel
from trainer.training.held_out import HeldOut
from trainer.training.registry import checked_at, load_tested_model

COUNT_EVENTS_S = 15
# A run cannot be taken out of the budget's sums, so agents' late figures reach those by a new count, at most so often.
RECOUNT_S = HOUR


class StoreSync:
    def __init__(self, config: Config, problems: ProblemLog, features: FeatureCopy | None = None) -> None:
        self.config, self.memory_settings = config, config.settings.memory
        self.store, self.files = Store(config.database_url), SnapshotFiles(config.state)
        self._problems = problems
        # Opened at its first use, so that no trouble with it keeps the guardian from starting.
        self._features = features
        # What the last background process knew, in case Slurm or the store is down now.
        last = self.files.read()
        self.limits, self.outcomes, self._refreshed_at = last.limits, last.outcomes, last.last_round.began_at
        self.summary = replace(last.store_summary, cluster=config.settings.cluster or last.store_summary.cluster)
        # The snapshot's large parts, until they are written.
        self._unwritten: dict[str, StoredModel | SiteLimits | list[tuple[str, str]]] = {}
        self._limits_stored_at = self._limits_written_at = self._counted_at = 0.0
        # The store's state when features and endings were last read from it.
        self._followed: ClusterState | None = None
        self._outcomes_counted_at, self._has_late_figures = 0.0, False
        self._model_seen: tuple[str, int, float | None] | None = None
        self._held_out: HeldOut | None = None
        self._classes_for: Memory | None = None

    def deliver_journal(self) -> None:
        deliver_journal(self.store, self.config.state.journal, self.summary.cluster)

    def refresh(self, now: float) -> None:
        # These reach the store below, and other controllers through it. A kill must count while it is down too.
        with self._problems.catching("journal"):
            self._add_events(events_since(self.config.state.journal, self._refreshed_at - MINUTE))
        self._refreshed_at = now
        with self._problems.catching("store"):
            with self.store.transaction() as connection:
                state = self._identify_cluster(connection)
            with self._problems.catching("delivery"):
                self.deliver_journal()
            with self.store.transaction() as connection:
                self._follow_history(connection, state, now)
                self._follow_model(connection, state)
                self._follow_state(connection, state, now)
        with self._problems.catching("snapshot"):
            self._publish(now)

    def _publish(self, now: float) -> None:
        limits, memory = self.limits, self.memory_settings
        if self._held_out is not None and self._classes_for != memory:
            classes = size_classes_for(self._held_out, memory, limits.commonest_node_mib if limits else None)
            self.summary, self._classes_for = replace(self.summary, size_classes=classes), memory
        if limits and limits.taken_at != self._limits_written_at:
            self._unwritten["limits"], self._limits_written_at = limits, limits.taken_at
        store_up, refused = "store" not in self._problems.current, bool(refused_accounts(self.config.state))
        last_round = Round(began_at=now, store_up=store_up, updates_refused=refused)
        self.files.write(outcomes=self.outcomes, store_summary=self.summary, **self._unwritten, last_round=last_round)
        self._unwritten = {}

    def _identify_cluster(self, connection: sa.Connection) -> ClusterState:
        limits = self.limits
        cluster = local_cluster(connection, self.config.settings.cluster or (limits.cluster if limits else None))
        if limits and limits.taken_at > self._limits_stored_at:
            write_state(connection, cluster, limits=msgspec.json.encode(limits))
            self._limits_stored_at = limits.taken_at
        elif "limits" in self._problems.current and (stored := read_limits(connection, cluster)):
            # Slurm cannot be asked from here, but another controller may have stored them.
            theirs = msgspec.json.decode(stored, type=SiteLimits)
            if theirs.taken_at > self._limits_stored_at:
                self.limits, self._limits_stored_at = theirs, theirs.taken_at
        self.summary = replace(self.summary, cluster=cluster)
        return read_state(connection, cluster)

    def _follow_history(self, connection: sa.Connection, state: ClusterState, now: float) -> None:
        # If this fails midway, the next round starts afresh.
        before, self._followed, cluster = self._followed, None, state.cluster
        if self._features is None:
            self._features = FeatureCopy(self.config.state.features)
        if (
            not before
            or (before.cluster, before.features_generation) != (cluster, state.features_generation)
            or before.features_revision > state.features_revision
            or len(self._features) > 2 * MAX_KEYS
        ):
            self._features.write(read_summaries(connection, cluster, -1, MAX_KEYS), afresh=True)
            self._count_outcomes(connection, state, now)
        elif before.features_revision < state.features_revision:
            self._features.write(read_summaries(connection, cluster, before.features_revision, MAX_KEYS), afresh=False)
            recent = runs.c.end_time >= window_start(connection, cluster)
            changed = (*_folded(state), runs.c.revision > before.features_revision, recent)
            is_new = sa.func.coalesce(runs.c.first_revision, runs.c.revision) > before.features_revision
            endings = list(accounted_endings(connection, *changed, is_new))
            for ending in endings:
                self.outcomes.add(ending)
            self._unwritten["ended"] = [(each.token, each.job_id) for each in endings if each.capped]
            self._has_late_figures |= bool(connection.scalar(sa.select(sa.exists().where(*changed, ~is_new))))
        if self._has_late_figures and abs(now - self._outcomes_counted_at) >= RECOUNT_S:
            self._count_outcomes(connection, state, now)
        if not before or before.features_revision != state.features_revision:
            self.summary = replace(self.summary, families_by_trait=families_by_trait(connection, cluster))
        self._add_events(harm_events(connection, cluster, now - DAY))
        self._followed = state

    def _count_outcomes(self, connection: sa.Connection, state: ClusterState, now: float) -> None:
        since, outcomes = window_start(connection, state.cluster), Outcomes()
        for ending in accounted_endings(connection, *_folded(state), runs.c.end_time >= since):
            outcomes.add(ending)
        for event in harm_events(connection, state.cluster, since):
            outcomes.add_event(event)
        self.outcomes, self._outcomes_counted_at, self._has_late_figures = outcomes, now, False

    def _add_events(self, events: Iterable[Event]) -> None:
        for event in events:
            self.outcomes.add_event(event)

    def _follow_model(self, connection: sa.Connection, state: ClusterState) -> None:
        if state.model is None:
            fix = "Run `slurmfit ingest`, then `slurmfit train`."
            return self._problems.report("model", f"cluster {state.cluster} has no model, so no job is changed. {fix}")
        seen = (state.cluster, state.model, checked_at(connection, state.cluster, state.model))
        if seen == self._model_seen:
            return
        try:
            model, held_out = load_tested_model(connection, state.cluster, state.model)
        except SlurmfitError as error:
            self._problems.report("model", f"keeping the last good model: {error}")
        else:
            self._unwritten["model"], self._held_out, self._classes_for = model.stored, held_out, None
            self.summary = replace(self.summary, model_checked_at=seen[2] or 0)
            self._problems.clear("model")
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


def _folded(state: ClusterState) -> tuple[sa.ColumnElement[bool], ...]:
    return runs.c.cluster == state.cluster, runs.c.revision <= state.features_revision
