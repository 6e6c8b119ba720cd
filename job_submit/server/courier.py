"""The server's child: carries the journal to the store, and features, models and prices from it.

It reads its configuration from standard input, a line for each reload, and ends when that does.
"""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from feature_store.clusters import ClusterState, local_cluster, read_limits, read_state, write_state
from feature_store.decision_log import deliver_journal
from feature_store.errors import SlurmfitError
from feature_store.feature_table import read_summaries
from feature_store.limits import SiteLimits
from feature_store.slurm import SlurmError
from feature_store.store import Store
from job_submit.bulletins import LIMITS_REFRESH_S, LIMITS_VALID_S, Pause, refreshed_limits
from job_submit.complaints import Complaints, log_to_stderr
from job_submit.policy.budget import PriceList, Spending
from job_submit.policy.config import Config, parse_config
from job_submit.policy.pricing import Prices
from job_submit.policy.spending import (
    accounted_spending,
    event_totals,
    families_by_trait,
    harmed_families,
    window_start,
    with_reported_kills,
)
from job_submit.server.briefing import Briefing
from job_submit.server.feature_copy import APPENDED_BEFORE_REWRITE, MAX_KEYS, append_to_copy, write_copy
from job_submit.server.metrics import serve_metrics
from job_submit.state_dir import publish, read_published
from trainer.registry import checked_at, load_champion
from trainer.trials import Trials

ROUND_S = 1
COUNT_EVENTS_S = 15
SURVEY_RETRY_S = 5
# How long the first round waits for Slurm before it goes on with the last snapshot.
FIRST_SURVEY_S = 3


class Courier:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.complaints = Complaints()
        self.briefing = read_published(config.state.briefing, Briefing) or Briefing(config.settings.cluster or "")
        self._store = Store(config.database_url)
        self._limits = read_published(config.state.limits, SiteLimits)
        self._limits_stored_at = 0.0
        self._copied: ClusterState | None = None
        self._keys_in_copy = self._keys_appended = 0
        self._model_seen: tuple[str, int, float | None] | None = None
        self._trials: Trials | None = None
        self._priced: tuple[Config, Trials, PriceList] | None = None
        self._counted_at = 0.0
        self._totals: dict[str, tuple[int, int]] = {}
        self._accounted: tuple[int, int, Spending] | None = None

    def survey(self, max_age_s: float) -> bool:
        try:
            self._limits = refreshed_limits(self.config.state.limits, time.time(), max_age_s)
        except SlurmError as error:
            known = self._limits and time.time() - self._limits.taken_at < LIMITS_VALID_S
            effect = "the last snapshot stands" if known else "no job is changed without a snapshot in the store"
            self.complaints.report("limits", f"cannot read the site's limits, so {effect}: {error}")
            return False
        self.complaints.clear("limits")
        return True

    def deliver(self) -> None:
        with self.complaints.surviving("delivery"):
            deliver_journal(self._store, self.config.state.journal, self.briefing.cluster)

    def round(self, now: float) -> None:
        published = self.briefing
        with self.complaints.surviving("store"):
            with self._store.transaction() as connection:
                state = self._identify(connection)
            with self._store.transaction() as connection:
                self._copy_features(connection, state)
                self._follow_model(connection, state)
                self._follow_state(connection, state, now)
        with self.complaints.surviving("prices"):
            self._set_prices()
            if self.briefing != published or not self.config.state.briefing.exists():
                publish(self.config.state.briefing, self.briefing)
        self._say_why_capping_stopped(now)

    def carry_forever(self) -> None:
        while True:
            if "store" not in self.complaints.current:
                self.deliver()
            time.sleep(ROUND_S)
            self.round(time.time())

    def _identify(self, connection: sa.Connection) -> ClusterState:
        limits = self._limits
        cluster = local_cluster(connection, self.config.settings.cluster or (limits.cluster if limits else None))
        if limits and limits.taken_at > self._limits_stored_at:
            write_state(connection, cluster, limits=msgspec.json.encode(limits))
            self._limits_stored_at = limits.taken_at
        elif "limits" in self.complaints.current and (stored := read_limits(connection, cluster)):
            # Slurm cannot be asked from here, but another controller may have stored a snapshot.
            theirs = msgspec.json.decode(stored, type=SiteLimits)
            if theirs.taken_at > self._limits_stored_at:
                publish(self.config.state.limits, theirs)
                self._limits, self._limits_stored_at = theirs, theirs.taken_at
        self.briefing = replace(self.briefing, cluster=cluster)
        return read_state(connection, cluster)

    def _copy_features(self, connection: sa.Connection, state: ClusterState) -> None:
        path, copied, self._copied = self.config.state.features, self._copied, None
        same_source = copied and (copied.cluster, copied.features_generation) == (
            state.cluster,
            state.features_generation,
        )
        # Writing the copy afresh also drops the old keys that would otherwise pile up in the server.
        overgrown = self._keys_appended > min(self._keys_in_copy + 10_000, APPENDED_BEFORE_REWRITE)
        if (
            not copied
            or not same_source
            or overgrown
            or state.features_revision < copied.features_revision
            or not path.exists()
        ):
            self._keys_in_copy = write_copy(path, read_summaries(connection, state.cluster, -1, MAX_KEYS))
            self._keys_appended = 0
        elif state.features_revision != copied.features_revision:
            changed = read_summaries(connection, state.cluster, copied.features_revision, APPENDED_BEFORE_REWRITE + 1)
            self._keys_appended += append_to_copy(path, changed)
        self._copied = state

    def _follow_model(self, connection: sa.Connection, state: ClusterState) -> None:
        if state.model is None:
            fix = "Run `slurmfit ingest`, then `slurmfit train`."
            problem = f"cluster {state.cluster} has no model, so no job is changed. {fix}"
            return self.complaints.report("model", problem)
        seen = (state.cluster, state.model, checked_at(connection, state.cluster, state.model))
        if seen == self._model_seen:
            return
        try:
            model, trials = load_champion(connection, state.cluster, state.model)
        except SlurmfitError as error:
            self.complaints.report("model", f"keeping the last good model: {error}")
        else:
            publish(self.config.state.model, model.stored)
            self._trials = trials
            self.briefing = replace(self.briefing, model_checked_at=seen[2] or 0)
            self.complaints.clear("model")
        self._model_seen = seen

    def _follow_state(self, connection: sa.Connection, state: ClusterState, now: float) -> None:
        if not self._accounted or self._accounted[0] != state.features_revision:
            self.briefing = replace(self.briefing, families_by_trait=families_by_trait(connection, state.cluster))
            since = window_start(connection, state.cluster, now)
            self._accounted = (state.features_revision, since, accounted_spending(connection, state.cluster, since))
        _, since, accounted = self._accounted
        harmed_at = harmed_families(connection, state.cluster, now - self.config.settings.guardian.backoff)
        if abs(now - self._counted_at) >= COUNT_EVENTS_S or harmed_at != self.briefing.harmed_at:
            self._counted_at, self._totals = now, event_totals(connection, state.cluster, since)
        self.briefing = replace(
            self.briefing,
            spending=with_reported_kills(accounted, self._totals),
            events={kind: count for kind, (count, _) in self._totals.items()},
            ingested_at=state.ingested_at or 0,
            pause=Pause(bool(state.paused), state.paused_at or 0),
            harmed_at=harmed_at,
        )

    def _set_prices(self) -> None:
        config, trials, settings = self.config, self._trials, self.config.settings
        budget = (settings.memory.max_killed, settings.memory.max_core_hours_lost, settings.time.max_extended)
        if trials is not None:
            if not self._priced or self._priced[0] is not config or self._priced[1] is not trials:
                node_mib = self._limits.commonest_node_mib if self._limits else None
                self._priced = (config, trials, PriceList(trials, settings, node_mib))
            self.briefing = replace(self.briefing, prices=self._priced[2].prices(self.briefing.spending), budget=budget)
        elif budget != self.briefing.budget:
            # Prices left by an earlier run were for another budget.
            self.briefing = replace(self.briefing, prices=Prices(), budget=budget)

    def _say_why_capping_stopped(self, now: float) -> None:
        settings, briefing = self.config.settings, self.briefing
        if briefing.spending.passes_memory_budget(settings):
            problem = "capping has stopped, because kills have passed the budget. See `slurmfit report`."
            self.complaints.report("budget", problem)
        else:
            self.complaints.clear("budget")
        if briefing.ingested_at and now - briefing.ingested_at > settings.ingest.stale_after:
            self.complaints.report("ingest", "capping has stopped, because ingest is stale. Run `slurmfit ingest`.")
        else:
            self.complaints.clear("ingest")


def _read_config() -> Config | None:
    line = sys.stdin.buffer.readline()
    if not line:
        return None
    values, path = msgspec.json.decode(line)
    return parse_config(values, Path(path) if path else None)


def main() -> None:
    log_to_stderr()
    # The server decides when this process ends, and has first call on the processor.
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    os.nice(10)
    config = _read_config()
    if config is None:
        return
    courier, reloaded, surveyed = Courier(config), threading.Event(), threading.Event()

    def keep_surveying() -> None:
        max_age_s = 0.0
        while True:
            worked = False
            with courier.complaints.surviving("survey"):
                worked = courier.survey(max_age_s)
            surveyed.set()
            max_age_s = 0 if reloaded.wait(LIMITS_REFRESH_S / 4 if worked else SURVEY_RETRY_S) else LIMITS_REFRESH_S
            reloaded.clear()

    def keep_carrying() -> None:
        surveyed.wait(FIRST_SURVEY_S)
        courier.round(time.time())
        with suppress(OSError):
            os.write(sys.stdout.fileno(), b"ready\n")
        courier.carry_forever()

    for work in (keep_surveying, keep_carrying):
        threading.Thread(target=work, daemon=True).start()
    if config.settings.metrics_port:
        with courier.complaints.surviving("metrics"):
            serve_metrics(
                config.settings.metrics_port, lambda: (courier.config, courier.briefing, courier.complaints.current)
            )
    while config := _read_config():
        courier.config = config
        reloaded.set()
    last_delivery = threading.Thread(target=courier.deliver, daemon=True)
    last_delivery.start()
    last_delivery.join(2)
    os._exit(0)


if __name__ == "__main__":
    main()
