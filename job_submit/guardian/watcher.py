"""The background process of a server that has no guardian. It changes no job, and ends when its input does."""

import os
import select
import signal
import sys
import time
from pathlib import Path

from feature_store.errors import SlurmfitError
from job_submit.config.loading import Config, load_config
from job_submit.guardian.background import Background
from job_submit.guardian.queue import read_queue
from job_submit.state.problem_log import ProblemLog, log, log_to_stderr


def watch(config: Config) -> None:
    problems = ProblemLog()
    background = Background(config, problems, guards=False)
    background.start()
    while not select.select([sys.stdin], [], [], config.settings.guardian.interval)[0]:
        with problems.catching("queue"):
            seen_at, jobs = time.time(), read_queue(every=True)
            marked, unmarked = [job for job in jobs if job.marker.token], [job for job in jobs if not job.marker.token]
            background.publish_queue(marked + background.with_decisions(unmarked, seen_at), seen_at)
    background.hand_over()


if __name__ == "__main__":
    log_to_stderr()
    # The server decides when this process ends, and has first call on the processor.
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    os.nice(10)
    try:
        watch(load_config(Path(sys.argv[1]) if sys.argv[1] else None))
    except SlurmfitError as error:
        log.error("%s", error)
