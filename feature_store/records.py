"""The records that pass between layers. Memory is MiB per node; times are seconds since 1970."""

from math import log2

from msgspec import Struct

from feature_store.request import Request

UNNAMED_CLUSTER = "default"
FAILURE_STATES = frozenset({"FAILED", "OUT_OF_MEMORY", "TIMEOUT"})
# A share of the request, which allows for sacct's rounding of a rerun's restored limit.
CAPPED_BELOW = 0.99


class Run(Struct, frozen=True, gc=False):
    """One finished run of a job. A requeued job has several."""

    # Empty where the source does not name it.
    cluster: str
    job_id: str
    submit_time: int
    start_time: int
    end_time: int
    user: str
    account: str = ""
    partition: str = ""
    qos: str = ""
    name: str = ""
    family: int = 0
    state: str = "COMPLETED"
    nodes: int = 1
    cpus: int = 1
    requested_cpus: int = 1
    # What the owner asked for, even where slurmfit changed it. Memory per CPU counts every CPU that Slurm gave.
    requested_memory_mib: float | None = None
    time_limit_s: int | None = None
    # What slurmfit gave instead.
    applied_memory_mib: float | None = None
    applied_time_limit_s: int | None = None
    peak_memory_mib: float | None = None
    peak_trusted: bool = False
    elapsed_s: int = 0
    cpu_time_s: int | None = None
    # The memory limit at which Slurm killed the run or one of its steps; 0 if that limit is unknown.
    killed_at_mib: float | None = None
    timed_out: bool = False
    token: str | None = None
    size_hints: str | None = None
    # Whether the command line had --signal or --deadline, which the hook cannot see.
    uses_signal: bool = False
    has_deadline: bool = False
    # On all of its nodes.
    gpus: int = 0
    # From 0 to 1, the mean over its GPUs. Slurm keeps each task's highest reading, so this is an upper bound.
    gpu_utilisation: float | None = None
    # The peak on all of its GPUs together.
    gpu_memory_mib: float | None = None
    # The number by which nodes know an array's task or a heterogeneous job's component. Other jobs have just one id.
    raw_job_id: int | None = None
    peak_from_agent: bool = False
    # On all of its nodes. Energy is accounting's, or else the agent's. Only the agent counts the other two.
    energy_j: float | None = None
    instructions: float | None = None
    cycles: float | None = None
    # The CPU frequency that its srun steps asked for. 0 if they differ, or name one such as Low.
    frequency_mhz: int | None = None
    # Such as n[01-03]. Empty if unknown.
    node_list: str = ""
    # Whether Slurm's backfill scheduler started it.
    backfilled: bool = False
    # As in Request.
    program: int = 0
    script: int = 0

    @property
    def request(self) -> Request:
        return Request(
            user=self.user,
            cluster=self.cluster,
            account=self.account,
            partition=self.partition,
            qos=self.qos,
            name=self.name,
            family=self.family,
            program=self.program,
            script=self.script,
            size_hints=self.size_hints,
            nodes=self.nodes,
            cpus=self.requested_cpus,
            asked_mib=self.requested_memory_mib,
            time_limit_s=self.time_limit_s,
        )

    @property
    def paused_s(self) -> int:
        """For how long it was suspended, which Slurm leaves out of the run time."""
        return max(0, self.end_time - self.start_time - self.elapsed_s)

    @property
    def peak_source(self) -> str | None:
        if not self.peak_memory_mib:
            return None
        return "agent" if self.peak_from_agent else "accounting"

    @property
    def out_of_memory(self) -> bool:
        return self.killed_at_mib is not None

    @property
    def failed(self) -> bool:
        return self.out_of_memory or self.timed_out or self.state in FAILURE_STATES

    @property
    def memory_capped(self) -> bool:
        return 0 < (self.applied_memory_mib or 0) < CAPPED_BELOW * (self.requested_memory_mib or 0)

    @property
    def killed_by_cap(self) -> bool:
        # A job with a loan can reach its own request, which would have killed it anyway.
        return self.out_of_memory and self.memory_capped and self.killed_at_mib != self.requested_memory_mib

    @property
    def memory_needed_mib(self) -> float | None:
        """The peak, or for a killed run the least that it needed. None where accounting cannot be trusted."""
        if self.out_of_memory:
            return self.killed_at_mib or None
        return self.peak_memory_mib if self.peak_trusted else None

    @property
    def time_needed_s(self) -> int:
        """The run time. Slurm is up to a minute late in ending a job, which is not time that the owner had."""
        if self.timed_out and self.time_limit_s:
            return min(self.elapsed_s, max(self.time_limit_s, self.applied_time_limit_s or 0))
        return self.elapsed_s


def submission_id(job_id: str) -> str:
    """The id that sbatch printed: an array's tasks share one submission, and so one decision."""
    return job_id.partition("_")[0]


def detail_of(run: Run) -> int:
    """Ranks copies of one run: an export without steps, or with names cut short, knows less than a full one."""
    text = len(run.name) + len(run.user) + len(run.account) + len(run.partition) + len(run.qos)
    known = bool(run.cpu_time_s) + bool(run.requested_memory_mib) + bool(run.time_limit_s) + bool(run.size_hints)
    known += bool(run.gpus) + (run.gpu_utilisation is not None) + (run.gpu_memory_mib is not None)
    known += bool(run.raw_job_id) + bool(run.energy_j) + (run.frequency_mhz is not None)
    known += bool(run.node_list) + run.backfilled + bool(run.program) + bool(run.script)
    if run.cpus > run.requested_cpus:
        # Only a copy with AllocTRES knows the memory that came with the added CPUs.
        known += round(8 * log2(1 + (run.requested_memory_mib or 0)))
    peak_kib = min(int((run.peak_memory_mib or 0) * 1024), 2**44)
    flags = bool(run.token) * 4 + (run.killed_at_mib is not None) * 2 + run.peak_trusted
    return flags << 58 | (run.uses_signal or run.has_deadline) << 57 | peak_kib << 12 | text + known
