"""The server's child process. Everything that can block runs here, away from the server's interpreter lock.

It reads its configuration from standard input, a line for each reload, and ends when that does. It writes updates for
the engine to standard output as lines of JSON, and an empty line when its first round is over.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from feature_store.units import MINUTE
from job_submit.config.loading import Config, parse_config
from job_submit.policy.engine import Update
from job_submit.policy.in_flight import QueueListed, QueueListing
from job_submit.server.feature_copy import FeatureCopy
from job_submit.server.metrics import serve_metrics
from job_submit.server.store_sync import StoreSync
from job_submit.state.directory import StateDir, Watched
from job_submit.state.problem_log import log_to_stderr
from job_submit.state.status import LIMITS_REFRESH_S

ROUND_S = 1
LIMITS_RETRY_S = 5
# How long the first round waits for Slurm before it goes on with the last snapshot.
FIRST_LIMITS_S = 3
# With no guardian to report on the queue, a cap counts as in flight for at most this long.
UNWATCHED_S = 10 * MINUTE
# A job may reach the queue a moment after its decision.
QUEUE_LAG_S = 1
_output_lock = threading.Lock()


def _send(update: Update | None) -> None:
    line = (msgspec.json.encode(update) if update else b"") + b"\n"
    with _output_lock:
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()


def queue_updates(listing: Watched[QueueListing], now: float) -> Iterator[Update]:
    if listing.refresh() and listing.value and now - listing.value.time < UNWATCHED_S:
        yield from listing.value.submissions
        yield QueueListed(listing.value.time - QUEUE_LAG_S)
    elif not listing.value or now - listing.value.time >= UNWATCHED_S:
        yield QueueListed(now - UNWATCHED_S)


def _follow_queue(state: StateDir) -> None:
    listing = Watched(state.queue, QueueListing)
    while True:
        for update in queue_updates(listing, time.time()):
            _send(update)
        time.sleep(ROUND_S)


def _follow_limits(sync: StoreSync, reloaded: threading.Event, limits_read: threading.Event) -> None:
    max_age_s = 0.0
    while True:
        worked = False
        with sync.problems.catching("reading limits"):
            worked = sync.read_limits(max_age_s)
        limits_read.set()
        max_age_s = 0 if reloaded.wait(LIMITS_REFRESH_S / 4 if worked else LIMITS_RETRY_S) else LIMITS_REFRESH_S
        reloaded.clear()


def _follow_store(sync: StoreSync, limits_read: threading.Event) -> None:
    limits_read.wait(FIRST_LIMITS_S)
    sync.refresh(time.time())
    _send(None)
    while True:
        if "store" not in sync.problems.current:
            sync.deliver_journal()
        time.sleep(ROUND_S)
        sync.refresh(time.time())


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
    sync = StoreSync(config, FeatureCopy(config.state.features), _send)
    reloaded, limits_read = threading.Event(), threading.Event()
    threading.Thread(target=_follow_limits, args=[sync, reloaded, limits_read], daemon=True).start()
    threading.Thread(target=_follow_store, args=[sync, limits_read], daemon=True).start()
    threading.Thread(target=_follow_queue, args=[config.state], daemon=True).start()
    if config.settings.metrics_port:
        with sync.problems.catching("metrics"):
            serve_metrics(config.settings.metrics_port, sync)
    while config := _read_config():
        sync.config = config
        reloaded.set()
    last_delivery = threading.Thread(target=sync.deliver_journal, daemon=True)
    last_delivery.start()
    last_delivery.join(2)
    os._exit(0)


if __name__ == "__main__":
    main()
