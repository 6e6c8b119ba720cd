"""A job's request as the policy sees it, with Slurm's defaults resolved."""

from collections.abc import Set
from math import ceil

from msgspec import Struct

from feature_store.records import Submission
from feature_store.units import DAY

# A family keeps a trait from its command line until it has run for this long without it. Idle time proves nothing.
TRAIT_LASTS_S = 14 * DAY
# A trait of jobs whose owner gave --requeue, and so has said that they may run twice.
ASKS_REQUEUE = "asks_requeue"
# A trait of waiting jobs that were found fit for a loan at their submission. Nobody has said that they may run twice.
AWAITS_LOAN = "awaits_loan"


class Waiting(Struct, frozen=True, gc=False, kw_only=True):
    """What the queue shows of a family whose waiting jobs are to be sized."""

    running: int
    # How many more of its jobs may start before the guardian's next look.
    starting: int


class Request(Struct, frozen=True, gc=False, kw_only=True):
    user: str
    name: str
    family: int
    nodes: int
    cpus: int
    # In the form that the owner used: per CPU, or else per node. None is unknown, or no limit.
    memory_mib: float | None
    per_cpu: bool
    time_limit_s: int | None
    size_hints: str | None = None
    program: int = 0
    script: int = 0
    wider_family: int = 0
    time_min_s: int = 0
    # The tasks of an array.
    tasks: int = 1
    # An array's limit on running tasks.
    throttle: int | None = None
    # Slurm hands out whole cores, and counts memory for each of their threads.
    threads_per_core: int = 1
    traits: Set[str] = frozenset()
    # Only if the tasks are already in the queue.
    waiting: Waiting | None = None

    @property
    def at_once(self) -> int:
        return min(self.tasks, self.throttle or self.tasks)

    @property
    def least_units_per_node(self) -> float:
        """A cap must hold with these, since a job may ask for one thread of each core."""
        return self.cpus / self.nodes if self.per_cpu else 1

    @property
    def units_per_node(self) -> float:
        units, threads = self.least_units_per_node, self.threads_per_core
        return ceil(units / threads) * threads if self.per_cpu and threads > 1 else units

    @property
    def submission(self) -> Submission:
        per_node = self.memory_mib and self.memory_mib * self.units_per_node
        return Submission(
            user=self.user,
            name=self.name,
            family=self.family,
            nodes=self.nodes,
            cpus=self.cpus,
            memory_mib=per_node,
            time_limit_s=self.time_limit_s,
            size_hints=self.size_hints,
            program=self.program,
            script=self.script,
            wider_family=self.wider_family,
        )


def traits_of_name(name: str) -> set[str]:
    """What a job's name tells, which a replay can see as well."""
    if name.lower().startswith(("sys/dashboard/", "ondemand/", "ood-", "ood_")):
        return {"ondemand"}
    if name.lower().startswith(("spawner-jupyterhub", "jupyterhub")):
        return {"interactive"}
    return {"workflow"} if name.startswith(("nf-", "snakejob.", "cromwell_", "toil_", "parsl.")) else set()
