"""The server's end of its worker process."""

import os
import select
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from job_submit.config.loading import Config
from job_submit.policy.engine import Update

RESTART_AFTER_S = 5
# Small, so that a long list of updates never holds up a request.
_BYTES_AT_ONCE = 8192
_decode = msgspec.json.Decoder(Update).decode


class WorkerProcess:
    def __init__(self, config: Config, receive: Callable[[Update], None]) -> None:
        self._started_at, self._receive = time.monotonic(), receive
        command = [sys.executable, "-P", "-m", "job_submit.server.worker"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        assert self._process.stdout
        self._output, self._unread = self._process.stdout.fileno(), bytearray()
        self.had_first_round = False
        self.send(config)

    def send(self, config: Config) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(msgspec.json.encode([config.values, config.path and str(config.path)]) + b"\n")

    def read_updates(self, timeout_s: float = 0) -> bool:
        """Passes on a few. Returns whether there may be more."""
        is_ready = select.select([self._output], [], [], timeout_s)[0]
        chunk = os.read(self._output, _BYTES_AT_ONCE) if is_ready else b""
        self._unread += chunk
        if b"\n" in chunk:
            *lines, self._unread = self._unread.split(b"\n")
            self.had_first_round |= not all(lines)
            for line in filter(None, lines):
                self._receive(_decode(line))
        return bool(chunk)

    def await_first_round(self, timeout_s: float) -> None:
        while not self.had_first_round and (left_s := self._started_at + timeout_s - time.monotonic()) > 0:
            if not self.read_updates(left_s):
                return

    def needs_restart(self) -> bool:
        return self._process.poll() is not None and time.monotonic() - self._started_at > RESTART_AFTER_S

    def stop(self) -> None:
        """The worker delivers what is left in the journal when its input ends."""
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=3)
        self._process.kill()
