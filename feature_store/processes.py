"""Worker processes for work that one core would take long over."""

import gc
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor


def process_pool(size: int) -> ProcessPoolExecutor:
    # Not forked, since a worker would share the store's connections and their locks.
    return ProcessPoolExecutor(size, multiprocessing.get_context("spawn"), _follow_parent)


def _follow_parent() -> None:
    """End with the parent, even if it is killed, and leave Ctrl-C to it."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()
    gc.set_threshold(200_000)
