"""python -m tests.benchmarks.guardian: the guardian's own time for a cycle over 50,000 queued jobs."""

import time
from collections import Counter
from unittest import mock

from feature_store.journal.segments import Journal
from feature_store.marker import Change, Marker
from feature_store.slurm import commands as slurm
from job_submit.cli.demo.history import generated_limits
from job_submit.guardian.monitor import QueueMonitor, queue_listing
from tests.support.site import Site

JOBS = 50_000


def queue_text(delimiter):
    """Every job is capped and has its own marker. One in five runs, and one of those in ten is near its limit."""
    for number in range(JOBS):
        marker = Marker(f"{number:018x}", number % 5000, Change(8192, 300), False, Change(600, 30 + number % 50))
        state, used = (
            ("RUNNING", f"{29 + number % 50 if number % 50 == 0 else 1}:30") if number % 5 == 0 else ("PENDING", "0:00")
        )
        cells = f"{number} {number} {state} None {30 + number % 50}:00 {used} "
        cells += f"300M 1 1 main normal proj user1 1 1 0 N/A N/A N/A 0 {marker}"
        yield delimiter.join(cells.split()) + delimiter + "\n"


def main():
    text, calls = "".join(queue_text("#d#")), []

    def canned(*arguments, **_):
        calls.append(arguments[0])
        return text if arguments[0] == "squeue" else ""

    with Site() as site, mock.patch.multiple(slurm, run=canned, unguessable_delimiter=lambda: "#d#"):
        site.state.create()
        monitor, limits = QueueMonitor(site.config, Journal(site.state.journal)), generated_limits(0)
        for label in ("first cycle, which records every job", "next cycle"):
            calls.clear()
            started = time.perf_counter()
            jobs = monitor.look()
            assert len(jobs) == JOBS, "the canned rows no longer have the columns that the guardian asks for"
            monitor.extend(jobs, limits)
            monitor.command_lines.look_up(jobs)
            monitor.command_lines.note_families(jobs, 0)
            monitor.tell_epilog(jobs, 0)
            monitor.heed_signals(jobs, limits)
            monitor.heed_deadlines(jobs, limits)
            monitor.note_missed_kills(jobs)
            monitor.restore_pending(jobs, limits, {})
            monitor.record_sightings(jobs)
            queue_listing(jobs, 0)
            print(f"{label}: {time.perf_counter() - started:.2f} s, calls {dict(Counter(calls))}")


if __name__ == "__main__":
    main()
