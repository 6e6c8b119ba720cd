"""Finds --signal on queued jobs' command lines, which only accounting shows."""

import time
from concurrent.futures import Future, ThreadPoolExecutor, wait

from msgspec import Struct

from feature_store.marker import token_time
from feature_store.records import submission_id
from feature_store.slurm import commands as slurm
from feature_store.slurm.submit_line import submit_facts
from feature_store.units import DAY, MINUTE
from job_submit.guardian.queue import QueuedJob
from job_submit.policy.reasons import Reason

# Wide queries have taken slurmdbd down.
JOBS_IN_QUERY = 1000
# A slower answer is used in a later cycle, so that slurmdbd cannot delay an extension.
ANSWER_WAIT_S = 1
# Ingest has taken over by then, or capping has stopped.
FAMILY_KEPT_S = DAY
# A new job's row can arrive before its line. A job from slurmrestd may never have one.
LINE_WAIT_S = 10 * MINUTE
# slurmctld looks at time limits this often, and sends --signal at the last look before it is due.
SIGNAL_EARLY_S = 30
_FIELDS = ("JobID", "Submit", "JobName", "SubmitLine")


class CommandLine(Struct, frozen=True, gc=False):
    # Rules can match on it.
    job_name: str
    signal_lead_s: int | None


def signalled_early(job: QueuedJob, lead_s: int | None, within_s: int = 0) -> bool:
    """Whether --signal can have come, and sooner than it would have without the cap."""
    if lead_s is None or not (cap := job.marker.time_cap):
        return False
    return cap.applied * MINUTE - job.used_s - within_s <= lead_s + SIGNAL_EARLY_S < cap.requested * MINUTE


def may_be_stopping(job: QueuedJob, lead_s: int, within_s: int) -> bool:
    """Whether a running job can be acting on an early signal. One that outlives the signal's lead has carried on."""
    cap_s = job.marker.time_cap.applied * MINUTE if job.marker.time_cap else 0
    carried_on = job.used_s > max(cap_s, lead_s) + MINUTE
    return job.active and not carried_on and signalled_early(job, lead_s, within_s)


class CommandLines:
    def __init__(self, traits_seen_at: dict[str, dict[int, float]]) -> None:
        self.traits_seen_at = traits_seen_at
        self._by_token: dict[str, CommandLine] = {}
        self._thread = ThreadPoolExecutor(1)
        self._query: Future[dict[str, CommandLine]] | None = None

    def look_up(self, jobs: list[QueuedJob]) -> None:
        """Asks about each job whose time or frequency was changed, until accounting has it. Raises SlurmError."""
        changed = {
            job.marker.token: job
            for job in jobs
            if job.marker.minutes or job.marker.planned_minutes or job.marker.frequency
        }
        self._by_token = {token: line for token, line in self._by_token.items() if token in changed}
        unknown = [job for token, job in changed.items() if token not in self._by_token]
        if unknown and not self._query:
            unknown.sort(key=lambda job: (job.active, job.marker.token), reverse=True)
            self._query = self._thread.submit(read_command_lines, unknown[:JOBS_IN_QUERY])
        if self._query and wait([self._query], ANSWER_WAIT_S).done:
            answered, self._query = self._query, None
            self._by_token |= answered.result()

    def with_signal(self, jobs: list[QueuedJob]) -> list[tuple[QueuedJob, CommandLine]]:
        lines = [(job, self._by_token.get(job.marker.token)) for job in jobs]
        return [(job, line) for job, line in lines if line and line.signal_lead_s is not None]

    def note_families(self, jobs: list[QueuedJob], now: float) -> None:
        self.traits_seen_at = {
            trait: {family: at for family, at in families.items() if now - at < FAMILY_KEPT_S}
            for trait, families in self.traits_seen_at.items()
        }
        seen = [(Reason.SIGNAL, job) for job, _ in self.with_signal(jobs)]
        for trait, job in seen + [(Reason.DEADLINE, job) for job in jobs if job.deadline]:
            self.traits_seen_at.setdefault(trait.value, {})[job.marker.family] = now


def read_command_lines(jobs: list[QueuedJob], timeout_s: float = slurm.TIMEOUT_S) -> dict[str, CommandLine]:
    """By token. The lines can hold secrets, so they go no further than this."""
    tokens = {submission_id(job.job_id): job.marker.token for job in jobs}
    delimiter, found = slurm.unguessable_delimiter(), {}
    layout = ("--noheader", "--parsable", f"--delimiter={delimiter}", f"--format={','.join(_FIELDS)}")
    text = slurm.run("sacct", "--allocations", *layout, f"--jobs={','.join(tokens)}", timeout_s=timeout_s)
    for job_id, submitted, name, line in slurm.rows_of(text, delimiter, len(_FIELDS)):
        token = tokens.get(submission_id(job_id))
        # While accounting lags, it may answer with an older job that had the same id.
        if not token or int(submitted) < token_time(token) - MINUTE:
            continue
        if line or time.time() > int(submitted) + LINE_WAIT_S:
            found[token] = CommandLine(job_name=name, signal_lead_s=submit_facts(line).signal_lead_s)
    return found
