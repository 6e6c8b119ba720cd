"""A job as its owner asked for it. Rules, site limits, features and the policy all read this one record."""

from collections.abc import Set
from math import ceil

from msgspec import Struct


class Waiting(Struct, frozen=True, gc=False, kw_only=True):
    """What the queue shows of a family whose waiting jobs are to be sized."""

    running: int
    # How many more of its jobs may start before the guardian's next look.
    starting: int


class Request(Struct, frozen=True, gc=False, kw_only=True):
    """Slurm's defaults are resolved. None is unknown or unlimited."""

    user: str
    cluster: str = ""
    account: str = ""
    partition: str = ""
    qos: str = ""
    name: str = ""
    family: int = 0
    # Digests, and 0 if unknown: of the family without its user, and of the words of the script or the --wrap.
    program: int = 0
    script: int = 0
    # Where its runs are filed if only its name is known, and that without digits. It stands in for a new family.
    wider_family: int = 0
    # Such as "n=1e6,atoms=40.5", from the job's comment.
    size_hints: str | None = None
    nodes: int = 1
    # Slurm may spread the job over more nodes.
    may_spread: bool = False
    cpus: int = 1
    # Slurm hands out whole cores, and counts memory for each of their threads.
    threads_per_core: int = 1
    # In the form that the owner used: per CPU, or else per node.
    asked_mib: float | None = None
    per_cpu: bool = False
    time_limit_s: int | None = None
    # The job names no time, and will get the default of whichever partition it runs in.
    time_by_partition: bool = False
    time_min_s: int = 0
    # The tasks of an array, and its limit on running ones.
    tasks: int = 1
    throttle: int | None = None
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
    def memory_mib(self) -> float | None:
        """What Slurm would book on each node."""
        return self.asked_mib * self.units_per_node if self.per_cpu and self.asked_mib else self.asked_mib

    @property
    def total_mib(self) -> float | None:
        """What Slurm holds against its limits at submission."""
        return self.asked_mib and self.asked_mib * (self.cpus if self.per_cpu else self.nodes)
