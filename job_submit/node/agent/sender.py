"""Sends the spool to the service, on a thread of its own, so that a slow service costs no samples."""

import random
import threading
import time
from collections.abc import Callable

from job_submit.node.agent.spool import Spool
from job_submit.state.problem_log import ProblemLog, log

# Takes a batch, and returns why any of its reports were refused for good. Raises if the batch must be sent again.
Send = Callable[[list[str]], list[str]]
# A report waits for up to this long, or one sampling interval if that is shorter. Failures double it, three times.
SPREAD_S, MOST_SPREADS = 10, 8


def send_all(spool: Spool, send: Send) -> None:
    """A report leaves the spool only after the service has it. The store takes a second copy for the first."""
    sent_through = 0
    try:
        for batch, end in spool.batches():
            for cause in send(batch) if batch else ():
                log.warning("the service refused a report: %s", cause)
            sent_through = end
    finally:
        if sent_through:
            spool.drop_through(sent_through)


class Sender(threading.Thread):
    def __init__(self, spool: Spool, send: Send, interval_s: float) -> None:
        super().__init__(daemon=True)
        self._spool, self._send, self._spread_s = spool, send, min(interval_s, SPREAD_S)
        self.has_work = threading.Event()
        self.has_work.set()

    def run(self) -> None:
        problems, pause = ProblemLog(), 1
        while self.has_work.wait():
            # At random, or every node would call at once when a wide job or an outage ends.
            time.sleep(random.uniform(0, pause * self._spread_s))
            self.has_work.clear()
            with problems.catching("reporting"):
                send_all(self._spool, self._send)
            pause = min(2 * pause, MOST_SPREADS) if problems.current else 1
            if problems.current:
                self.has_work.set()
