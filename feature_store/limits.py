"""A snapshot of the site's limits and defaults, and what they allow one job."""

from math import ceil, inf

from msgspec import Struct

from feature_store.units import MINUTE


class Bounds(Struct, frozen=True, omit_defaults=True):
    """The limits of one partition, QOS or association. None is no limit."""

    max_time_s: int | None = None
    max_cpu_minutes: int | None = None
    max_mib_per_job: int | None = None
    max_mib_per_node: int | None = None
    max_mib_per_cpu: int | None = None
    min_mib_per_job: int | None = None
    # Slurm holds jobs whose limit would overdraw an allocation, and what is left of it is not known here.
    has_time_quota: bool = False


class NodeKind(Struct, frozen=True):
    memory_mib: int
    cpus: int
    threads_per_core: int
    count: int


class Partition(Struct, frozen=True):
    bounds: Bounds
    nodes: tuple[NodeKind, ...]
    is_default: bool = False
    default_time_s: int | None = None
    default_mib: int | None = None
    default_is_per_cpu: bool = False
    has_gpu_default: bool = False
    exclusive: bool = False
    qos: str = ""


class Association(Struct, frozen=True, omit_defaults=True):
    account: str
    partition: str = ""
    default_qos: str = ""
    bounds: Bounds = Bounds()


class Shape(Struct, frozen=True, gc=False):
    """What decides which limits apply to a job."""

    user: str
    account: str
    partition: str
    qos: str
    nodes: int
    cpus: int
    # The job names features, nodes or GRES, so it may be held to the partition's smallest nodes.
    constrained: bool = False
    # Slurm may spread the job over more nodes than `nodes`.
    may_spread: bool = False


class Allowance(Struct, frozen=True, gc=False):
    """The range in which a job's limits may lie without its being refused, held or given more CPUs."""

    max_time_s: float = inf
    max_mib_per_node: float = inf
    max_mib_per_cpu: float = inf
    min_mib_per_job: float = 0
    has_time_quota: bool = False

    def max_mib(self, per_cpu: bool) -> float:
        return self.max_mib_per_cpu if per_cpu else self.max_mib_per_node


class SiteLimits(Struct, frozen=True):
    cluster: str
    taken_at: float
    partitions: dict[str, Partition]
    qos: dict[str, Bounds] = {}
    associations: dict[str, list[Association]] = {}
    # When each reservation for maintenance starts.
    maintenance: tuple[int, ...] = ()
    memory_scheduled: bool = True
    memory_enforced: bool = True
    requeue_by_default: bool = True
    appends_output: bool = False
    epilog_installed: bool = False

    @property
    def default_partition(self) -> str:
        for name, partition in self.partitions.items():
            if partition.is_default:
                return name
        return ""

    @property
    def commonest_node_mib(self) -> int | None:
        kinds = [kind for partition in self.partitions.values() for kind in partition.nodes]
        return max(kinds, key=lambda kind: kind.count).memory_mib if kinds else None

    def default_qos(self, user: str, account: str) -> str:
        for each in self.associations.get(user, ()):
            if each.account == account and each.default_qos:
                return each.default_qos
        return ""

    def allowance(self, job: Shape) -> Allowance | None:
        """None if the limits are unknown. Where Slurm lets one limit override another, the lower one counts here."""
        applying = [self.qos.get(name) for name in job.qos.lower().split(",")] if self.qos else []
        node_mib = cpu_mib = inf
        names = job.partition.split(",")
        for name in names:
            partition = self.partitions.get(name)
            if not partition or not partition.nodes:
                return None
            applying += [partition.bounds, self.qos.get(partition.qos)] if partition.qos else [partition.bounds]
            per_node, per_cpu = _room_on_nodes(partition.nodes, job)
            node_mib, cpu_mib = min(node_mib, per_node), min(cpu_mib, per_cpu)
        for association in self.associations.get(job.user, ()):
            if association.account == job.account.lower() and association.partition in ("", *names):
                applying.append(association.bounds)
        time_s, least_mib, has_quota = inf, 0, False
        cpus_per_node = ceil(job.cpus / job.nodes)
        for bounds in applying:
            if bounds is None:
                return None
            if (most := bounds.max_time_s) is not None:
                time_s = min(time_s, most)
            if (most := bounds.max_cpu_minutes) is not None:
                time_s = min(time_s, most / job.cpus * MINUTE)
            if (most := bounds.max_mib_per_job) is not None:
                node_mib, cpu_mib = min(node_mib, most / job.nodes), min(cpu_mib, most / job.cpus)
            if (most := bounds.max_mib_per_node) is not None:
                node_mib, cpu_mib = min(node_mib, most), min(cpu_mib, most / cpus_per_node)
            if (most := bounds.max_mib_per_cpu) is not None:
                node_mib, cpu_mib = min(node_mib, most * max(1, job.cpus // job.nodes)), min(cpu_mib, most)
            if bounds.min_mib_per_job:
                least_mib = max(least_mib, bounds.min_mib_per_job)
            has_quota |= bounds.has_time_quota
        return Allowance(time_s, node_mib, cpu_mib, least_mib, has_quota)


def _room_on_nodes(kinds: tuple[NodeKind, ...], job: Shape) -> tuple[float, float]:
    """The most memory, per node and per CPU, with which the job still fits on enough of these nodes."""
    cpus_per_node = ceil(job.cpus / job.nodes)
    rooms = []
    for kind in kinds:
        if job.may_spread or kind.cpus >= cpus_per_node:
            # Slurm hands out whole cores, and charges memory for each of their threads.
            cpus = min(kind.cpus, ceil(cpus_per_node / kind.threads_per_core) * kind.threads_per_core)
            rooms.append((kind.memory_mib, kind.memory_mib / cpus, kind.count))
    rooms.sort(reverse=True)
    needed = sum(count for *_, count in rooms) if job.constrained else job.nodes
    per_cpu = inf
    for node_mib, cpu_mib, count in rooms:
        needed -= count
        per_cpu = min(per_cpu, cpu_mib)
        if needed <= 0:
            return node_mib, per_cpu
    return 0, 0
