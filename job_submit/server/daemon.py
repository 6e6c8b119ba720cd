"""`slurmfit serve`: the loop that answers the hook, and does its housekeeping between requests."""

import gc
import signal
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from feature_store.errors import SlurmfitError
from feature_store.journal.segments import Journal
from feature_store.resource import MEMORY
from job_submit.config.loading import Config, load_config
from job_submit.server.handler import RequestHandler
from job_submit.server.listener import Listener
from job_submit.server.metrics import serve_metrics
from job_submit.server.site_state import SiteState
from job_submit.server.snapshot import Snapshot
from job_submit.server.watcher_process import WatcherProcess
from job_submit.state.directory import publish
from job_submit.state.problem_log import ProblemLog, log
from trainer.model.c_api import load_library
from trainer.model.forecast import Forecaster

TICK_S = 0.1
ROTATE_S = 1
# If the store or Slurm is this slow, the server starts from what it last knew.
FIRST_ROUND_S = 7
# How long another thread may keep a request waiting, each time that it lets go of the interpreter.
SWITCH_THREADS_S = 0.0002
_FIXED_AT_START = ("cluster", "state_dir", "socket", "socket_group", "database", "metrics_port")


class Server:
    def __init__(self, config: Config) -> None:
        self._state = config.state
        self._state.create()
        if not self._state.try_lock("server"):
            raise SlurmfitError(f"another server is using {self._state.root}. Stop it, or set `state_dir`.")
        self._stopping = self._reloading = False
        signal.signal(signal.SIGHUP, lambda *_: setattr(self, "_reloading", True))
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "_stopping", True))
        self._problems = ProblemLog()
        self._journal = Journal(self._state.journal)
        self._known = SiteState(self._state, config.settings, self._problems)
        self._watcher = WatcherProcess(config)
        self._handler = RequestHandler(config, self._known, self._journal, self._problems)
        self._started_at, self._rotated_at = time.time(), 0.0
        # Whatever can wait on a busy disk, or takes as long as a model does to load, is done by these.
        self._file_thread, self._snapshot_thread = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._next_snapshot: Future[tuple[Snapshot, Forecaster]] | None = None
        self._next_segment: Future[int] | None = None

    def run(self) -> None:
        settings = self._handler.config.settings
        # Features that a job lacks are NaN by design.
        np.seterr(all="ignore")
        try:
            self._watcher.start_or_stop()
            # Loading it is slow, which must not happen once requests are coming.
            load_library()
            while not self._synced_at and time.time() < self._started_at + FIRST_ROUND_S:
                time.sleep(TICK_S)
                self._known.adopt(*self._known.load(time.time()))
            if settings.metrics_port:
                with self._problems.catching("metrics"):
                    serve_metrics(settings.metrics_port, lambda: (self._handler.config, self._known.snapshot))
            self._tick()
            # Few objects to look through at a time, so that no collection holds up a request.
            gc.freeze()
            gc.set_threshold(1000)
            sys.setswitchinterval(SWITCH_THREADS_S)
            listener = Listener(Path(settings.socket), settings.socket_group, self._handler.answer)
            log.info("listening on %s in %s mode", settings.socket, settings.mode)
            self._loop(listener)
            listener.close()
        finally:
            self._file_thread.shutdown()
            self._snapshot_thread.shutdown()
            self._journal.close()
            self._state.server_status.unlink(missing_ok=True)
            self._watcher.stop()

    @property
    def _synced_at(self) -> float:
        began_at = self._known.snapshot.last_round.began_at
        return began_at if began_at > self._started_at else 0

    def _loop(self, listener: Listener) -> None:
        next_tick, has_updates = 0.0, False
        while not self._stopping:
            listener.serve(0 if has_updates else TICK_S)
            if time.monotonic() >= next_tick:
                next_tick, has_updates = time.monotonic() + TICK_S, True
                listener.drop_idle()
                with self._problems.catching("housekeeping"):
                    self._tick()
            elif has_updates:
                has_updates = self._known.count_some_caps()

    def _tick(self) -> None:
        now = time.time()
        if self._reloading:
            self._reloading = False
            self._reload()
        if self._next_snapshot and self._next_snapshot.done():
            loaded, self._next_snapshot = self._next_snapshot, None
            self._known.adopt(*loaded.result())
        self._known.warn_of_budget_and_ingest(self._handler.config.settings, now)
        self._next_snapshot = self._next_snapshot or self._snapshot_thread.submit(self._known.load, now)
        try:
            self._handler.record_policy(now)
            if self._next_segment and self._next_segment.done():
                opened, self._next_segment = self._next_segment, None
                self._journal.switch_to(opened.result())
        except OSError as error:
            self._handler.report_journal(error)
        if abs(now - self._rotated_at) >= ROTATE_S and not self._next_segment:
            self._rotated_at, status = now, self._handler.status(now)
            status.synced_at = self._synced_at
            by_family = self._known.engine.in_flight.by_family[MEMORY].values()
            status.jobs_at_stake, status.most_in_one_family = sum(by_family), max(by_family, default=0)
            self._snapshot_thread.submit(self._watcher.start_or_stop)
            self._file_thread.submit(publish, self._state.server_status, status)
            if self._journal.needs_segment:
                self._next_segment = self._file_thread.submit(self._journal.open_segment)

    def _reload(self) -> None:
        current = self._handler.config
        try:
            config = load_config(current.path)
        except SlurmfitError as error:
            log.error("keeping the running configuration: %s", error)
            return
        if changed := [
            key for key in _FIXED_AT_START if getattr(config.settings, key) != getattr(current.settings, key)
        ]:
            log.error("keeping the running configuration: a new `%s` needs a restart", changed[0])
            return
        self._handler.adopt(config)
        self._rotated_at = 0
        log.info("reloaded: policy %s, %s mode", config.policy_version, config.settings.mode)
