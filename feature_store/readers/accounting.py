"""Turns one job of sacct, from text or JSON, into a Run."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import TypeVar

from msgspec import Struct

from feature_store.features.families import identify, size_hints_in
from feature_store.marker import find_marker
from feature_store.original_request import with_original_request
from feature_store.readers.counts import ReadCounts
from feature_store.readers.gpus import Gpus, gpu_use
from feature_store.readers.node_lists import whole_list
from feature_store.readers.peaks import LIFELONG_STEPS, Step, is_trustworthy, job_peak_mib, place_steps
from feature_store.records import Run
from feature_store.slurm.submit_line import submit_facts, what_it_runs

FINISHED_STATES = (
    "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED REQUEUED RESIZING TIMEOUT".split()
)
DEFAULT_SAMPLE_INTERVAL_S = 30
MAX_STEPS = 200_000
MAX_TEXT_LENGTH = 255
MAX_COUNT = 2**31 - 1
# A counter that wrapped, or Slurm's word for no value, reads as more than any machine has used.
MAX_ENERGY_J, MAX_CPU_TIME_S, MAX_MIB_OF_GPU = 2**50, 2**42, 2**22
# Slurm marks memory per CPU with a request's top bit, which some releases let through to sacct.
PER_CPU_FLAG = 2**63
Number = TypeVar("Number", int, float)


class Job(Struct, gc=False, kw_only=True):
    place: str
    cluster: str
    job_id: str
    user: str
    account: str
    partition: str
    qos: str
    name: str
    comment: str
    admin_comment: str
    # It can hold secrets, so only facts and digests are taken from it.
    submit_line: str
    state: str
    submit_time: int | None
    start_time: int | None
    end_time: int | None
    elapsed_s: int
    cpu_time_s: int | None
    time_limit_s: int | None
    nodes: int
    cpus: int
    requested_cpus: int
    # Per node, and 0 if unknown. The second is the limit that the job really had.
    asked_mib: float
    allocated_mib: float
    gpus: Gpus
    steps: list[Step]
    raw_job_id: int | None = None
    energy_j: int | None = None
    node_list: str = ""
    backfilled: bool = False
    lost_a_step: bool = False
    step_killed: bool = False

    def add(self, step: Step) -> None:
        # The extern step holds none of the job's work, and can read OUT_OF_MEMORY though nothing was killed.
        if step.out_of_memory and step.name != "extern":
            self.step_killed = True
        if len(self.steps) <= MAX_STEPS:
            self.steps.append(step)


def storable(text: str) -> str:
    """Postgres refuses NUL, and slurmdbd itself keeps no more than this."""
    return text[:MAX_TEXT_LENGTH].replace("\0", "?")


# These repeat, so runs can share one string.
_storable_word = lru_cache(maxsize=4096)(storable)


def to_runs(jobs: Iterable[Job], counts: ReadCounts, sample_interval_s: int) -> Iterator[Run]:
    return filter(None, (_to_run(job, counts, sample_interval_s) for job in jobs))


def _to_run(job: Job, counts: ReadCounts, sample_interval_s: int) -> Run | None:
    steps = job.steps
    if job.state not in FINISHED_STATES:
        counts.skip("not finished", job.place)
        return None
    if job.start_time is None or not (job.elapsed_s or steps or job.state == "COMPLETED"):
        counts.skip("never started", job.place)
        return None
    if not job.user:
        counts.skip("no user", job.place)
        return None
    if len(steps) > MAX_STEPS:
        counts.skip(f"the peak of a job with over {MAX_STEPS:,} steps", job.place)
        job.lost_a_step = True
    placed = place_steps(steps, job.nodes)
    # The step that is missing may have been the largest.
    peak_mib = None if job.lost_a_step else _possible(job_peak_mib(placed, job.elapsed_s), MAX_COUNT)
    out_of_memory = job.state == "OUT_OF_MEMORY" or job.step_killed
    marker = find_marker(job.admin_comment) if job.admin_comment else None
    # With two threads a core, Slurm gives more CPUs than were asked, and memory for each of them.
    growth = job.cpus / job.requested_cpus if marker and marker.per_cpu else 1
    memory_mib = job.allocated_mib or job.asked_mib * growth
    user, name = _storable_word(job.user), storable(job.name)
    facts, (comment, script_path, wrap) = submit_facts(job.submit_line), what_it_runs(job.submit_line)
    identity = identify(user, name, (job.comment or comment)[:MAX_TEXT_LENGTH], script_path, wrap)
    gpu_utilisation = gpu_memory_mib = None
    if job.gpus.number and not job.lost_a_step:
        gpu_utilisation, gpu_memory_mib = gpu_use(job.gpus, steps, placed, job.nodes, job.elapsed_s, sample_interval_s)
    run = Run(
        cluster=_storable_word(job.cluster),
        job_id=storable(job.job_id),
        submit_time=job.submit_time or job.start_time,
        start_time=job.start_time,
        end_time=max(job.end_time or 0, job.start_time + job.elapsed_s),
        user=user,
        account=_storable_word(job.account),
        partition=_storable_word(job.partition),
        qos=_storable_word(job.qos),
        name=name,
        family=identity.family,
        program=identity.program,
        script=identity.script,
        state=job.state,
        nodes=job.nodes,
        cpus=job.cpus,
        requested_cpus=job.requested_cpus,
        requested_memory_mib=memory_mib or None,
        time_limit_s=job.time_limit_s,
        peak_memory_mib=peak_mib,
        peak_trusted=bool(peak_mib)
        and not out_of_memory
        and is_trustworthy(steps, placed, job.nodes, job.cpus, job.elapsed_s, sample_interval_s),
        elapsed_s=job.elapsed_s,
        cpu_time_s=_possible(job.cpu_time_s or None, MAX_CPU_TIME_S),
        killed_at_mib=memory_mib if out_of_memory else None,
        timed_out=job.state == "TIMEOUT",
        size_hints=size_hints_in(job.comment),
        uses_signal=facts.signal_lead_s is not None,
        has_deadline=facts.has_deadline,
        gpus=job.gpus.number,
        gpu_utilisation=gpu_utilisation,
        gpu_memory_mib=_possible(gpu_memory_mib, min(MAX_COUNT, job.gpus.number * MAX_MIB_OF_GPU)),
        raw_job_id=None if job.job_id.isdecimal() else job.raw_job_id,
        energy_j=float(job.energy_j) if job.energy_j and job.energy_j < MAX_ENERGY_J else None,
        frequency_mhz=_frequency_mhz(steps),
        node_list=whole_list(job.node_list),
        backfilled=job.backfilled,
    )
    if marker:
        run = with_original_request(run, marker)
    if not in_range(run):
        counts.skip("a number out of range", job.place)
        return None
    return run


def _possible(measured: Number | None, most: float) -> Number | None:
    """A counter that wrapped costs its own figure, and not the run."""
    return measured if measured is None or measured <= most else None


def requested_mhz(khz: float | None) -> int | None:
    """Of a step. Slurm marks a name such as Low with the top bit."""
    return (round(khz / 1000) if 0 < khz < 2**31 else 0) if khz else None


def _frequency_mhz(steps: list[Step]) -> int | None:
    asked = {step.frequency_mhz for step in steps if step.name not in LIFELONG_STEPS}
    return 0 if len(asked) > 1 else next(iter(asked), None)


def in_range(run: Run) -> bool:
    """Whether the store and the features can hold all of its numbers."""
    numbers = (
        run.nodes - 1,
        run.cpus - 1,
        run.requested_cpus - 1,
        max(run.nodes, run.cpus, run.requested_cpus),
        run.elapsed_s,
        run.time_limit_s or 0,
        run.applied_time_limit_s or 0,
        run.submit_time // 2,
        run.start_time // 2,
        run.end_time // 2,
        (run.cpu_time_s or 0) // MAX_COUNT,
        run.requested_memory_mib or 0,
        run.applied_memory_mib or 0,
        run.peak_memory_mib or 0,
        run.killed_at_mib or 0,
        run.gpus,
        (run.gpu_utilisation or 0) * MAX_COUNT,
        run.gpu_memory_mib or 0,
        (run.raw_job_id or 0) // 2,
        (run.energy_j or 0) / MAX_COUNT,
        run.frequency_mhz or 0,
    )
    # The sum is there for NaN, which min and max can pass over.
    return 0 <= min(numbers) <= sum(numbers) and max(numbers) <= MAX_COUNT
