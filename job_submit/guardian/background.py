"""Reads the site's limits and the store for the server. Each has a thread, so that neither can delay an extension."""

import socket
import threading
import time
from collections import defaultdict
from contextlib import suppress

from feature_store.db.clusters import claim_guardianship
from feature_store.errors import SlurmfitError
from feature_store.slurm.commands import SlurmError
from feature_store.slurm.limits import SiteLimits
from feature_store.slurm.limits_reader import AssociationDump, read_site_limits
from feature_store.slurm.load import read_load
from job_submit.config.loading import Config, load_config
from job_submit.guardian import remedies
from job_submit.guardian.queue import QueuedJob
from job_submit.guardian.store_sync import StoreSync
from job_submit.guardian.unmarked import UnmarkedJobs
from job_submit.policy.in_flight import Queued, QueueListing
from job_submit.state.directory import publish, read_published
from job_submit.state.problem_log import ProblemLog
from job_submit.state.status import LIMITS_REFRESH_S, LIMITS_VALID_S, LOAD_REFRESH_S, ServerStatus

ROUND_S = 1
LEASE_S = 20
LIMITS_RETRY_S = 5
# How long the first round waits for Slurm before it goes on with the last limits.
FIRST_LIMITS_S = 3
# A round that takes longer is stuck on the store, and would not hear of a kill.
STUCK_AFTER_S = 120


class Background:
    def __init__(self, config: Config, problems: ProblemLog, guards: bool) -> None:
        self.first_round = threading.Event()
        # The guardian sets this while it can read the queue. One that cannot lets the lease go to the other.
        self.healthy_until = time.time() + LEASE_S
        self._state, self._problems, self._guards = config.state, problems, guards
        self._sync = StoreSync(config, problems)
        self._unmarked = UnmarkedJobs(self._sync.store, config.state.journal)
        self._has_metrics = bool(config.settings.metrics_port)
        self._limits_read, self._limits_wanted = threading.Event(), threading.Event()
        self._round_at, self._other_acts_until, self._server_loaded_at = time.monotonic(), 0.0, 0.0

    def start(self) -> None:
        for loop in (self._follow_limits, self._follow_load, self._follow_store):
            threading.Thread(target=loop, daemon=True).start()

    @property
    def limits(self) -> SiteLimits | None:
        return self._sync.limits

    @property
    def other_guardian_acts(self) -> bool:
        """With the store down both act, which is safe: each sets the same absolute limits."""
        return time.time() < self._other_acts_until

    @property
    def is_stuck(self) -> bool:
        return time.monotonic() - self._round_at > STUCK_AFTER_S

    def harmed_families(self, since: float) -> set[int]:
        # A copy, since the store's thread may be adding to it.
        return {family for family, at in self._sync.outcomes.harmed_at.copy().items() if at > since}

    def read_limits_soon(self) -> None:
        self._limits_wanted.set()

    def with_decisions(self, unmarked: list[QueuedJob], seen_at: float) -> list[QueuedJob]:
        """Those of these jobs whose decision the store has shown, each with its marker."""
        with self._problems.catching("unchanged jobs"):
            self._unmarked.look_up(unmarked, seen_at, self._sync.summary.cluster or None)
        return self._unmarked.with_markers(unmarked)

    def publish_queue(self, jobs: list[QueuedJob], seen_at: float) -> None:
        unfinished: defaultdict[str, list[QueuedJob]] = defaultdict(list)
        for job in jobs:
            if job.waiting or job.active:
                unfinished[job.marker.token].append(job)
        submissions = [
            Queued(
                token=token,
                family=tasks[0].marker.family,
                tasks=len(tasks),
                caps=(sum(map(remedies.has_hard_cap, tasks)), sum(map(remedies.has_our_time_limit, tasks))),
            )
            for token, tasks in unfinished.items()
        ]
        self._sync.files.write(queue=QueueListing(time=seen_at, submissions=submissions))

    def hand_over(self) -> None:
        """Give up the lease and deliver the last records, unless the store is slow."""

        def finish() -> None:
            with suppress(SlurmfitError, OSError):
                self._renew_lease()
                self._sync.deliver_journal()

        self.healthy_until = 0
        last = threading.Thread(target=finish, daemon=True)
        last.start()
        last.join(3)

    def _follow_limits(self) -> None:
        associations = AssociationDump()
        while True:
            self._limits_wanted.clear()
            with self._problems.catching("limits"):
                self._read_limits(associations)
            self._limits_read.set()
            self._limits_wanted.wait(LIMITS_RETRY_S if "limits" in self._problems.current else LIMITS_REFRESH_S)

    def _read_limits(self, associations: AssociationDump) -> None:
        try:
            self._sync.limits = read_site_limits(time.time(), associations)
        except SlurmError as error:
            known = self.limits and time.time() - self.limits.taken_at < LIMITS_VALID_S
            effect = "the last ones stand" if known else "no job is changed unless the store has them"
            raise SlurmfitError(f"cannot read the site's limits, so {effect}: {error}") from None

    def _follow_load(self) -> None:
        while True:
            if self._has_metrics:
                with self._problems.catching("load"):
                    publish(self._state.load, read_load(time.time()))
            time.sleep(LOAD_REFRESH_S)

    def _follow_store(self) -> None:
        # A server's watcher ends soon after a guardian has started.
        while not self._state.try_lock("snapshot"):
            time.sleep(ROUND_S / 10)
        self._limits_read.wait(FIRST_LIMITS_S)
        while True:
            self._round_at = time.monotonic()
            with self._problems.catching("reloading"):
                self._follow_server()
            self._sync.refresh(time.time())
            if "store" not in self._problems.current:
                with self._problems.catching("lease"):
                    self._renew_lease()
            self.first_round.set()
            time.sleep(ROUND_S)

    def _follow_server(self) -> None:
        """A reload of the server is enough for all that its decisions rest on."""
        status = read_published(self._state.server_status, ServerStatus)
        if status and status.loaded_at != self._server_loaded_at:
            self._server_loaded_at = status.loaded_at
            if not self.limits or self.limits.taken_at < status.loaded_at:
                self.read_limits_soon()
            settings = load_config(self._sync.config.path).settings
            self._sync.memory_settings, self._has_metrics = settings.memory, bool(settings.metrics_port)

    def _renew_lease(self) -> None:
        if not self._guards:
            return
        # The name is the same after a restart, so that a guardian need not wait for its own lease to run out.
        now, name = time.time(), f"{socket.gethostname()}:{self._state.root}"
        until = now + LEASE_S * (now < self.healthy_until)
        with self._sync.store.transaction() as connection:
            claimed = claim_guardianship(connection, self._sync.summary.cluster, name, now, until)
        self._other_acts_until = 0 if claimed else now + LEASE_S
