"""Tells whether a cap ended a run, from the queue and from accounting."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress

from msgspec import Struct

from feature_store.marker import Marker, token_time
from feature_store.resource import MEMORY, TIME, Resource
from feature_store.slurm import commands as slurm
from feature_store.slurm.commands import SlurmError
from feature_store.slurm.submit_line import submit_facts
from feature_store.units import MINUTE
from job_submit.guardian.queue import ENDED_STATES, QueuedJob
from job_submit.guardian.remedies import has_our_memory_limit, has_our_time_limit

# slurmctld looks at time limits this often, and sends --signal at the last look before it is due.
SIGNAL_EARLY_S = 30
# The guardian asks about so many jobs in a cycle, and waits so long: extensions matter more.
LATE_JOBS, LATE_WAIT_S = 500, 3
_FIELDS = ("JobID", "State", "Partition", "Submit", "ElapsedRaw", "TRESUsageInTot", "SubmitLine")


def signalled_early(marker: Marker, lead_s: int | None, elapsed_s: int) -> bool:
    """Whether --signal can have come by now, and sooner than it would have without the cap."""
    if lead_s is None or not (cap := marker.time_cap):
        return False
    return cap.applied * MINUTE - elapsed_s <= lead_s + SIGNAL_EARLY_S < cap.requested * MINUTE


def may_be_stopping(job: QueuedJob, lead_s: int, within_s: int) -> bool:
    """Whether a running job can be acting on an early signal. One that outlives the signal's lead has carried on."""
    cap_s = job.marker.time_cap.applied * MINUTE if job.marker.time_cap else 0
    carried_on = job.used_s > max(cap_s, lead_s) + MINUTE
    return job.active and not carried_on and signalled_early(job.marker, lead_s, job.used_s + within_s)


class AccountedRun(Struct):
    state: str
    submitted_at: int
    elapsed_s: int
    signal_lead_s: int | None
    out_of_memory: bool
    has_open_steps: bool = False

    def signalled_early(self, marker: Marker) -> bool:
        return signalled_early(marker, self.signal_lead_s, self.elapsed_s)

    def met_a_cap(self, marker: Marker) -> bool:
        timed_out = marker.time_cap is not None and self.elapsed_s >= marker.time_cap.applied * MINUTE
        had_less_memory = bool(marker.memory_cap or marker.late_mib) and not marker.over
        return timed_out or self.signalled_early(marker) or (self.out_of_memory and had_less_memory)


def read_runs(job_ids: Iterable[str], *options: str, timeout_s: float = 20) -> dict[str, list[AccountedRun]]:
    """Every run of these jobs or arrays, oldest first, by job or task. One sacct call."""
    delimiter, jobs, fields = slurm.unguessable_delimiter(), ",".join(job_ids), ",".join(_FIELDS)
    command = ["sacct", "-nD", "--parsable", f"--delimiter={delimiter}", "-j", jobs, "-o", fields, *options]
    cells = iter(slurm.run(*command, timeout_s=timeout_s).split(delimiter))
    runs: defaultdict[str, list[AccountedRun]] = defaultdict(list)
    for name, state, partition, submitted, elapsed, usage, line in zip(*[cells] * len(_FIELDS), strict=False):
        job_id, _, step = name.strip().partition(".")
        state = state.partition(" ")[0]
        if not step:
            runs[job_id].append(
                AccountedRun(
                    # For some seconds, Slurm 22.05 has only the end of a short job, without even its partition.
                    state=state if partition else "PENDING",
                    submitted_at=int(submitted),
                    elapsed_s=int(elapsed),
                    signal_lead_s=submit_facts(line).signal_lead_s,
                    out_of_memory=state == "OUT_OF_MEMORY",
                )
            )
        elif job_id in runs:
            run = runs[job_id][-1]
            run.out_of_memory |= state == "OUT_OF_MEMORY"
            # slurmdbd shows a step whose end it lacks with the state of its job. Only the missing usage tells.
            run.has_open_steps |= state == run.state and not usage
    return dict(runs)


def runs_since_submission(runs: Sequence[AccountedRun], marker: Marker) -> list[AccountedRun]:
    """Slurm uses job ids again."""
    return [run for run in runs if run.submitted_at >= token_time(marker.token) - MINUTE]


def ended_runs(job: QueuedJob, runs: dict[str, list[AccountedRun]]) -> list[AccountedRun]:
    """The job's runs, or none while accounting lacks the end of the last."""
    own = runs_since_submission(runs.get(job.job_id, ()), job.marker)
    return own if own and own[-1].state not in ("PENDING", "RUNNING", "SUSPENDED", "RESIZING") else []


def may_yet_show_a_kill(job: QueuedJob, run: AccountedRun) -> bool:
    return has_our_memory_limit(job) and run.state in ENDED_STATES and run.has_open_steps and not run.out_of_memory


def cap_that_killed(job: QueuedJob, theirs: Container[str], run: AccountedRun | None = None) -> Resource | None:
    """Without `run`, only what the queue shows, which leaves out kills of steps and early signals."""
    # A job that passed its own request under a loan would have been killed anyway.
    has_less_memory = has_our_memory_limit(job) and not job.marker.over
    if has_less_memory and (job.reason == "OutOfMemory" or job.state == "OUT_OF_MEMORY"):
        return MEMORY
    if has_our_time_limit(job, theirs) and (job.reason == "TimeLimit" or job.state == "TIMEOUT"):
        return TIME
    if run and has_less_memory and run.out_of_memory and run.state in ENDED_STATES:
        return MEMORY
    if run and has_our_time_limit(job, theirs) and run.signalled_early(job.marker) and run.state in ENDED_STATES:
        return TIME
    return None


def caps_that_killed(jobs: Sequence[QueuedJob], theirs: Container[str]) -> dict[str, Resource | None]:
    """By job, for jobs that have ended. Does not wait for accounting, and leaves out those that it cannot yet judge."""
    caps = {job.job_id: cap_that_killed(job, theirs) for job in jobs}
    unclear = [job for job in jobs if not caps[job.job_id] and (has_our_memory_limit(job) or has_our_time_limit(job))]
    runs = {}
    if unclear:
        with suppress(SlurmError):
            runs = read_runs((job.job_id for job in unclear[:LATE_JOBS]), timeout_s=LATE_WAIT_S)
    for job in unclear:
        own = ended_runs(job, runs)
        if len(own) > job.restarts and not may_yet_show_a_kill(job, own[-1]):
            caps[job.job_id] = cap_that_killed(job, theirs, own[-1])
        else:
            del caps[job.job_id]
    return caps
