"""`slurmfit serve`: the loop that answers the hook, and does its housekeeping between requests."""

import gc
import select
import signal
import subprocess
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from feature_store.errors import SlurmfitError
from feature_store.journal import Journal
from job_submit.complaints import Complaints, log
from job_submit.policy.config import Config, load_config
from job_submit.server.desk import Desk
from job_submit.server.knowledge import Knowledge
from job_submit.server.listener import Listener
from job_submit.state_dir import publish

TICK_S = 0.1
ROTATE_S = 1
# If the store or Slurm is this slow, the server starts from what it last knew.
FIRST_ROUND_S = 7
COURIER_RESTART_S = 5
_FIXED_AT_START = ("cluster", "state_dir", "socket", "socket_group", "database", "metrics_port")


class CourierProcess:
    """Everything that can block runs in this child, where it cannot take the server's time or its interpreter lock."""

    def __init__(self, config: Config) -> None:
        self._started_at = time.monotonic()
        command = [sys.executable, "-P", "-m", "job_submit.server.courier"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self.send(config)

    def send(self, config: Config) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(msgspec.json.encode([config.values, config.path and str(config.path)]) + b"\n")

    def await_first_round(self, timeout_s: float) -> None:
        assert self._process.stdout
        select.select([self._process.stdout], [], [], max(0, self._started_at + timeout_s - time.monotonic()))

    def needs_restart(self) -> bool:
        return self._process.poll() is not None and time.monotonic() - self._started_at > COURIER_RESTART_S

    def stop(self) -> None:
        """The courier delivers what is left in the journal when its input ends."""
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=3)
        self._process.kill()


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
        self._courier = CourierProcess(config)
        self._complaints = Complaints()
        self._journal = Journal(self._state.journal)
        self._knowledge = Knowledge(self._state, self._complaints)
        self._desk = Desk(config, self._knowledge, self._journal, self._complaints)
        self._rotated_at = 0.0
        # Creating and renaming files can wait on a busy disk, so a thread does it.
        self._filer = ThreadPoolExecutor(1)
        self._next_segment: Future[int] | None = None

    def run(self) -> None:
        settings = self._desk.config.settings
        # Features that a job lacks are NaN by design.
        np.seterr(all="ignore")
        try:
            self._courier.await_first_round(FIRST_ROUND_S)
            self._tick()
            while self._knowledge.features.follow():
                pass
            # Few objects to look through at a time, so that no collection holds up a request.
            gc.freeze()
            gc.set_threshold(1000)
            listener = Listener(Path(settings.socket), settings.socket_group, self._desk.answer)
            log.info("listening on %s in %s mode", settings.socket, settings.mode)
            self._loop(listener)
            listener.close()
        finally:
            self._filer.shutdown()
            self._journal.close()
            self._state.server_status.unlink(missing_ok=True)
            self._courier.stop()

    def _loop(self, listener: Listener) -> None:
        next_tick, loading = 0.0, False
        while not self._stopping:
            listener.serve(0 if loading else TICK_S)
            if time.monotonic() >= next_tick:
                next_tick, loading = time.monotonic() + TICK_S, True
                listener.drop_idle()
                with self._complaints.surviving("housekeeping"):
                    self._tick()
            elif loading:
                loading = self._knowledge.features.follow()

    def _tick(self) -> None:
        now = time.time()
        if self._reloading:
            self._reloading = False
            self._reload()
        if self._courier.needs_restart():
            log.error("the courier process ended; starting another")
            self._courier = CourierProcess(self._desk.config)
        self._knowledge.refresh(self._desk.config.settings, now)
        try:
            self._desk.record_policy(now)
            if self._next_segment and self._next_segment.done():
                opened, self._next_segment = self._next_segment, None
                self._journal.switch_to(opened.result())
        except OSError as error:
            self._desk.report_journal(error)
        if abs(now - self._rotated_at) >= ROTATE_S and not self._next_segment:
            self._rotated_at = now
            self._filer.submit(publish, self._state.server_status, self._desk.status(now))
            if self._journal.needs_segment:
                self._next_segment = self._filer.submit(self._journal.open_segment)

    def _reload(self) -> None:
        current = self._desk.config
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
        self._desk.adopt(config)
        self._courier.send(config)
        self._rotated_at = 0
        log.info("reloaded: policy %s, %s mode", config.policy_version, config.settings.mode)
