"""The guardian's dealings with the store and slurmdbd, in a thread, so that neither can delay an extension."""

import socket
import threading
import time
from contextlib import suppress

from feature_store.db.clusters import claim_guardianship, local_cluster
from feature_store.db.decision_log import deliver_journal
from feature_store.db.store import Store
from feature_store.errors import SlurmfitError
from feature_store.slurm.limits import SiteLimits
from job_submit.config.loading import Config
from job_submit.state.directory import read_published
from job_submit.state.problem_log import ProblemLog
from job_submit.state.status import refreshed_limits

ROUND_S = 2
LEASE_S = 20


class StoreThread(threading.Thread):
    def __init__(self, config: Config, problems: ProblemLog) -> None:
        super().__init__(daemon=True)
        self.limits = read_published(config.state.limits, SiteLimits)
        self.first_round = threading.Event()
        # The guardian sets this while it can read the queue. One that cannot lets the lease go to the other.
        self.healthy_until = time.time() + LEASE_S
        self._config, self._problems = config, problems
        self._store = Store(config.database_url)
        # The same after a restart, so that a guardian need not wait for its own lease to run out.
        self._name = f"{socket.gethostname()}:{config.state.root}"
        self._cluster = ""
        self._other_acts_until = 0.0

    @property
    def other_guardian_acts(self) -> bool:
        """With the store down both act, which is safe: each sets the same absolute limits."""
        return time.time() < self._other_acts_until

    @property
    def cluster_name(self) -> str | None:
        return self._config.settings.cluster or (self.limits.cluster if self.limits else None)

    def run(self) -> None:
        while True:
            with self._problems.catching("limits"):
                self.limits = refreshed_limits(self._config.state.limits, time.time(), own=self.limits)
            with self._problems.catching("store"):
                self._renew_lease(LEASE_S if time.time() < self.healthy_until else 0)
                self.first_round.set()
                deliver_journal(self._store, self._config.state.journal, self._cluster)
            self.first_round.set()
            time.sleep(ROUND_S)

    def _renew_lease(self, lease_s: float) -> None:
        now = time.time()
        with self._store.transaction() as connection:
            self._cluster = local_cluster(connection, self.cluster_name)
            claimed = claim_guardianship(connection, self._cluster, self._name, now, now + lease_s)
        self._other_acts_until = 0 if claimed else now + LEASE_S

    def hand_over(self) -> None:
        """Give up the lease and deliver the last records, unless the store is slow."""

        def finish() -> None:
            with suppress(SlurmfitError, OSError):
                self._renew_lease(0)
                deliver_journal(self._store, self._config.state.journal, self._cluster)

        self.healthy_until = 0
        last = threading.Thread(target=finish, daemon=True)
        last.start()
        last.join(3)
