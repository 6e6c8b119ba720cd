"""Where no guardian runs, the server starts a background process of its own, which changes no job."""

import subprocess
import sys
import time
from contextlib import suppress

from job_submit.config.loading import Config

# Long enough for a guardian to restart.
START_AFTER_S = 5


class WatcherProcess:
    def __init__(self, config: Config) -> None:
        self._state = config.state
        self._command = [sys.executable, "-P", "-m", "job_submit.guardian.watcher", str(config.path or "")]
        self._process: subprocess.Popen[bytes] | None = None
        self._start_at = 0.0

    def start_or_stop(self) -> None:
        if self._state.is_locked("guardian"):
            self.stop()
        elif not self._process or self._process.poll() is not None:
            if time.monotonic() < self._start_at:
                return
            self._process = subprocess.Popen(self._command, stdin=subprocess.PIPE)
        self._start_at = time.monotonic() + START_AFTER_S

    def stop(self) -> None:
        """The watcher delivers what is left in the journal when its input ends."""
        if process := self._process:
            self._process = None
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=4)
            process.kill()
            process.wait()
