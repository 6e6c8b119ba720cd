"""The server's view of the site, kept in memory and refreshed from the state directory between requests."""

import os
from collections import Counter, deque
from contextlib import suppress
from math import inf

from feature_store._files import modified_at
from feature_store.limits import SiteLimits
from feature_store.units import MINUTE
from job_submit.bulletins import LIMITS_VALID_S, Heartbeat, Pause, harm_times
from job_submit.complaints import Complaints, log
from job_submit.policy.decide import Site
from job_submit.policy.ledger import Ledger
from job_submit.policy.settings import Settings
from job_submit.server.briefing import Briefing
from job_submit.server.feature_copy import FeatureCopy
from job_submit.state_dir import StateDir, Watched
from trainer.model import Model, StoredModel

# With no guardian to report on the queue, a cap counts as in flight for this long, or until so many follow.
UNWATCHED_FLIGHT_S, UNWATCHED_CAPS = 10 * MINUTE, 20_000
# A job may reach the queue a moment after its decision.
_QUEUE_LAG_S = 1
# Two changes within this time may leave a directory with the same stamp.
_FILE_CLOCK_STEP_S = 0.02


class Knowledge:
    def __init__(self, state: StateDir, complaints: Complaints) -> None:
        self.features = FeatureCopy(state.features)
        self.ledger = Ledger()
        self.model: Model | None = None
        self.briefing = Briefing()
        self._state, self._complaints = state, complaints
        self._model_file = Watched(state.model, StoredModel)
        self._briefing_file = Watched(state.briefing, Briefing)
        self._limits = Watched(state.limits, SiteLimits)
        self._pause = Watched(state.pause, Pause)
        self._heartbeat = Watched(state.heartbeat, Heartbeat)
        self._directory = os.open(state.root, os.O_PATH)
        self._changed_at = 0.0
        self._site: Site | None = None
        self._harm_stamp = 0
        self._recent_caps: deque[tuple[float, int, int, int]] = deque()
        self._counted: Heartbeat | None = None

    def limits(self, now: float) -> SiteLimits | None:
        limits = self._limits.value
        return limits if limits and now - limits.taken_at < LIMITS_VALID_S else None

    def site(self, settings: Settings, now: float) -> Site:
        # A pause or a guardian's stop acts on the very next submission. Publishing either touches the directory.
        changed_at = modified_at(self._directory)
        if self._site is None or changed_at != self._changed_at:
            self._site = self._read_site(settings, now)
            self._changed_at = changed_at if now - changed_at > _FILE_CLOCK_STEP_S else 0
        return self._site

    def _read_site(self, settings: Settings, now: float) -> Site:
        self._pause.refresh()
        self._heartbeat.refresh()
        briefing, limits, heartbeat, pause = self.briefing, self._limits.value, self._heartbeat.value, self._pause.value
        starts = (limits.maintenance if limits else ()) + (heartbeat.maintenance if heartbeat else ())
        return Site(
            briefing.prices,
            (pause if pause and pause.at >= briefing.pause.at else briefing.pause).paused,
            heartbeat is not None and now < heartbeat.fresh_until,
            limits is not None and limits.epilog_installed,
            now - briefing.ingested_at > settings.ingest.stale_after,
            limits is None or limits.memory_scheduled,
            limits is None or limits.memory_enforced,
            min((start - now for start in starts if start > now), default=inf) if starts else inf,
        )

    def command_line_traits(self, family: int) -> set[str]:
        """What the hook cannot see, but accounting has shown of the family's ended or queued jobs."""
        queued = self._heartbeat.value.traits_seen_at if self._heartbeat.value else {}
        known = (*self.briefing.families_by_trait.items(), *queued.items())
        return {trait for trait, families in known if family in families}

    def note_caps(self, family: int, memory_caps: int, time_caps: int, now: float) -> None:
        self.ledger.count_caps(family, memory_caps, time_caps)
        self._recent_caps.append((now, family, memory_caps, time_caps))

    def refresh(self, settings: Settings, now: float) -> None:
        # If a step below fails, the next request reads the site for itself.
        self._site = None
        self.features.look_for_rewrite()
        self._limits.refresh()
        if self._model_file.refresh():
            self._load_model()
        briefed = self._briefing_file.refresh()
        self.briefing = self._briefing_file.value or self.briefing
        if self._harm_changed() or briefed:
            harmed = [*self.briefing.harmed_at.items(), *harm_times(self._state).items()]
            self.ledger.backed_off_until = {family: at + settings.guardian.backoff for family, at in sorted(harmed)}
        self._recount_caps(now)
        self._site = self._read_site(settings, now)

    def _load_model(self) -> None:
        stored = self._model_file.value
        if stored and not (self.model and self.model.stored == stored):
            with self._complaints.surviving("model"):
                self.model = Model(stored)
                log.info("serving model %d", stored.version)

    def _harm_changed(self) -> bool:
        before = self._harm_stamp
        with suppress(OSError):
            self._harm_stamp = self._state.harm.stat().st_mtime_ns
        return self._harm_stamp != before

    def _recount_caps(self, now: float) -> None:
        """Caps in flight are those that the guardian last saw in the queue, and those made since."""
        self._heartbeat.refresh()
        heartbeat = self._heartbeat.value
        if heartbeat and now - heartbeat.time > UNWATCHED_FLIGHT_S:
            heartbeat = None
        counted_through = heartbeat.time - _QUEUE_LAG_S if heartbeat else now - UNWATCHED_FLIGHT_S
        recent = self._recent_caps
        while recent and (recent[0][0] < counted_through or len(recent) > UNWATCHED_CAPS):
            _, family, memory_caps, time_caps = recent.popleft()
            self.ledger.count_caps(family, -memory_caps, -time_caps)
        if heartbeat is not self._counted:
            self._counted = heartbeat
            self.ledger.memory_caps = Counter(heartbeat.memory_caps if heartbeat else {})
            self.ledger.time_caps = Counter(heartbeat.time_caps if heartbeat else {})
            for _, family, memory_caps, time_caps in self._recent_caps:
                self.ledger.count_caps(family, memory_caps, time_caps)
