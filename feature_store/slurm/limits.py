"""A snapshot of the site's limits and defaults, and what they allow one job."""

from collections.abc import Iterable
from math import ceil, inf
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from feature_store.request import Request
from feature_store.slurm.billing import MEMORY_ALONE, Charge, TresLimits, Weights, room_under
from feature_store.slurm.nodes import Node
from feature_store.units import MINUTE

# By start time, the partitions that lose nodes then.
Reservations = dict[int, frozenset[str]]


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
    limits_running_minutes: bool = False
    billing: TresLimits | None = None
    # Only those on minutes of memory.
    memory: TresLimits | None = None
    # What a QOS multiplies its jobs' minutes by, and their associations' limits. Each is 1 unless it tightens.
    usage_factor: float = 1.0
    limit_factor: float = 1.0
    # A flag that is not known here may change what the limits mean.
    understood: bool = True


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
    weights: Weights = Weights(per_cpu=1)
    nodes_lend: bool = False
    host_list: str = ""


class Association(Struct, frozen=True, omit_defaults=True):
    account: str
    partition: str = ""
    default_qos: str = ""
    bounds: Bounds = Bounds()


class Allowance(Struct, frozen=True, gc=False):
    """The range in which a job's limits may lie without its being refused, held or given more CPUs."""

    max_time_s: float = inf
    max_mib_per_node: float = inf
    max_mib_per_cpu: float = inf
    min_mib_per_job: float = 0
    has_time_quota: bool = False
    # Slurm would start jobs by their lowered time, and check nothing when they run on.
    limits_running_minutes: bool = False
    # Slurm stops counting a job against such a limit once an Operator has changed its memory.
    has_memory_quota: bool = False
    # A shorter limit would let the job into a partition that its own request cannot use.
    min_time_s: float = 0
    # Every node on which the job could begin with a loan is known to lend memory.
    nodes_lend: bool = False
    # The memory of the smallest node that could hold the request.
    node_mib: float = inf
    # A time limit of None is then a partition's default, which Slurm keeps within the limits itself.
    time_by_partition: bool = False

    def admits_time(self, time_limit_s: int | None) -> bool:
        return self.time_by_partition or (time_limit_s or inf) <= self.max_time_s

    def max_mib(self, per_cpu: bool) -> float:
        return self.max_mib_per_cpu if per_cpu else self.max_mib_per_node

    def admits(self, job: Request) -> bool:
        if not self.admits_time(job.time_limit_s):
            return False
        if job.asked_mib is None:
            return True
        return job.asked_mib <= self.max_mib(job.per_cpu) and (job.total_mib or 0) >= self.min_mib_per_job


class RateLimit(Struct, frozen=True, kw_only=True):
    """The rl_ words of SlurmctldParameters, with Slurm's defaults."""

    bucket_size: int = 30
    refill_rate: int = 2
    refill_period: int = 1


class SiteLimits(Struct, frozen=True):
    cluster: str
    taken_at: float
    partitions: dict[str, Partition]
    qos: dict[str, Bounds] = {}
    associations: dict[str, list[Association]] = {}
    reservations: Reservations = {}
    memory_scheduled: bool = True
    memory_enforced: bool = True
    requeue_by_default: bool = True
    # What would have to change in Slurm's settings for hard memory caps.
    against_caps: tuple[str, ...] = ()
    slurm_user: str = "root"
    rate_limit: RateLimit | None = None
    epilog_installed: bool = False
    # Backfill plans with a job's time_min, and never cuts its limit.
    time_min_is_soft: bool = False
    sample_interval_s: int | None = None
    task_prolog_installed: bool = False
    # srun takes a plain frequency. Without the UserSpace governor, newer releases refuse the step.
    takes_frequency: bool = False
    federated: bool = False
    # By name, for reports.
    nodes: dict[str, Node] = {}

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

    def partitions_named(self, names: str) -> list[Partition]:
        """Empty unless each is known and has nodes."""
        found = [each for name in names.split(",") if (each := self.partitions.get(name)) and each.nodes]
        return found if len(found) > names.count(",") else []

    def allowance(self, job: Request) -> Allowance | None:
        """None if the limits are unknown. Of several partitions, a change keeps a job to those that it can use now."""
        if "," not in job.partition:
            return self._allowance(job)
        by_name = {
            name: each for name in job.partition.split(",") if (each := self._allowance(replace(job, partition=name)))
        }
        if len(by_name) < len(set(job.partition.split(","))):
            return None
        if not (job.time_limit_s or job.asked_mib):
            # With no request to go by, as when one is given back, the most that any of them allows.
            return Allowance(
                max_time_s=max(each.max_time_s for each in by_name.values()),
                max_mib_per_node=max(each.max_mib_per_node for each in by_name.values()),
                max_mib_per_cpu=max(each.max_mib_per_cpu for each in by_name.values()),
                nodes_lend=all(each.nodes_lend for each in by_name.values()),
                time_by_partition=job.time_by_partition,
            )
        usable = [name for name, each in by_name.items() if each.admits(job)]
        allowance = self._allowance(replace(job, partition=",".join(usable or by_name)))
        for closed in (each for name, each in by_name.items() if usable and name not in usable):
            if allowance and not closed.admits_time(job.time_limit_s):
                allowance = replace(allowance, min_time_s=max(allowance.min_time_s, closed.max_time_s + MINUTE))
            elif allowance and (mib := job.asked_mib):
                total_mib = job.total_mib or 0
                allowance = replace(allowance, min_mib_per_job=total_mib, max_mib_per_node=mib, max_mib_per_cpu=mib)
        return allowance

    def _allowance(self, job: Request) -> Allowance | None:
        """Where Slurm lets one limit override another, the lower one counts here."""
        names, partitions = job.partition.split(","), self.partitions_named(job.partition)
        qos_names = job.qos.lower().split(",") if self.qos else []
        qos_names += [each.qos for each in partitions if each.qos]
        qos = [self.qos[name] for name in qos_names if name in self.qos]
        if not partitions or len(qos) < len(qos_names):
            return None
        time_s = node_mib = cpu_mib = inf
        usage_factor = limit_factor = 1.0
        for bounds in qos:
            usage_factor, limit_factor = max(usage_factor, bounds.usage_factor), min(limit_factor, bounds.limit_factor)
        applying = [(bounds, 1.0) for bounds in qos]
        for partition in partitions:
            applying.append((partition.bounds, 1.0))
            per_node, per_cpu = _room_on_nodes(partition.nodes, job)
            node_mib, cpu_mib = min(node_mib, per_node), min(cpu_mib, per_cpu)
        for association in self.associations.get(job.user, ()):
            if association.account == job.account.lower() and association.partition in ("", *names):
                applying.append((association.bounds, limit_factor))
        least_mib, has_quota = 0.0, False
        cpus_per_node = ceil(job.cpus / job.nodes)
        charges: list[tuple[Charge, TresLimits]] = []
        for bounds, factor in applying:
            if (most := bounds.max_time_s) is not None:
                time_s = min(time_s, most)
            if (most := bounds.max_cpu_minutes) is not None:
                time_s = min(time_s, most * factor / usage_factor / job.cpus * MINUTE)
            if (most := bounds.max_mib_per_job) is not None:
                node_mib, cpu_mib = min(node_mib, most * factor / job.nodes), min(cpu_mib, most * factor / job.cpus)
            if (most := bounds.max_mib_per_node) is not None:
                node_mib, cpu_mib = min(node_mib, most * factor), min(cpu_mib, most * factor / cpus_per_node)
            if (most := bounds.max_mib_per_cpu) is not None:
                node_mib, cpu_mib = min(node_mib, most * max(1, job.cpus // job.nodes)), min(cpu_mib, most)
            if bounds.min_mib_per_job:
                least_mib = max(least_mib, bounds.min_mib_per_job)
            if bounds.billing:
                limits = bounds.billing.scaled(factor, usage_factor)
                charges += [(_charge(each.weights, each, job), limits) for each in partitions]
            if bounds.memory:
                limits = bounds.memory.scaled(factor, usage_factor)
                charges += [(_charge(MEMORY_ALONE, each, job), limits) for each in partitions]
            if not bounds.understood:
                asked_mib = job.asked_mib or inf
                node_mib, cpu_mib = min(node_mib, asked_mib), min(cpu_mib, asked_mib)
                time_s = min(time_s, job.time_limit_s or inf)
            has_quota |= bounds.has_time_quota
        if charges:
            room = room_under(charges, job.total_mib, job.time_limit_s, time_s, has_quota)
            time_s, has_quota, least_mib = room.time_s, room.time_is_fixed, max(least_mib, room.least_mib)
            node_mib, cpu_mib = min(node_mib, room.most_mib / job.nodes), min(cpu_mib, room.most_mib / job.cpus)
        return Allowance(
            max_time_s=time_s,
            max_mib_per_node=node_mib,
            max_mib_per_cpu=cpu_mib,
            min_mib_per_job=least_mib,
            has_time_quota=has_quota,
            limits_running_minutes=any(bounds.limits_running_minutes for bounds, _ in applying),
            has_memory_quota=any(bounds.max_mib_per_job is not None or bounds.memory for bounds, _ in applying),
            nodes_lend=all(each.nodes_lend for each in partitions),
            node_mib=_smallest_node_mib(partitions, job),
            time_by_partition=job.time_by_partition,
        )


def frees_no_memory(job: Any, limits: SiteLimits | None) -> Any:
    """Whether no other job could use what a smaller request would leave. Takes a Run, or columns of runs."""
    # Slurm adds a core's second thread to any request. More mean whole nodes, unless MaxMemPerCPU added them.
    found = job.cpus > 2 * job.requested_cpus
    for name, partition in limits.partitions.items() if limits else ():
        found = found & ((job.partition != name) | (job.nodes > 1))
        for cpus in {kind.cpus for kind in partition.nodes}:
            found = found | ((job.partition == name) & (job.cpus == job.nodes * cpus))
    return found | bool(limits and not limits.memory_scheduled)


def time_to_next(known: Reservations, partitions: str, now: float, other_starts: Iterable[int] = ()) -> float:
    """For a job in these partitions. A start that is not among the known ones is taken to concern every job."""
    names = partitions.split(",")
    starts = [start for start, affected in known.items() if not affected.isdisjoint(names)]
    starts += [start for start in other_starts if start not in known]
    return min((start - now for start in starts if start > now), default=inf)


def _charge(weights: Weights, partition: Partition, job: Request) -> Charge:
    """Slurm checks a job as it was asked for, and again with the whole cores and nodes that it gets."""
    kinds = partition.nodes
    nodes = max(job.nodes, ceil(job.cpus / min(kind.cpus for kind in kinds))) if job.may_spread else job.nodes
    unit = max(kind.cpus if "exclusive" in job.traits else kind.threads_per_core for kind in kinds)
    cpus = ceil(job.cpus / nodes / unit) * unit * nodes if unit > 1 else job.cpus
    return Charge(
        weights=weights,
        nodes=job.nodes,
        least_base=weights.base(job.cpus, job.nodes),
        most_base=weights.base(cpus, nodes),
        uncounted=inf if weights.bills_unseen else weights.all_gres * ("gres" in job.traits),
        memory_growth=cpus / job.cpus if job.per_cpu else nodes / job.nodes,
    )


def _smallest_node_mib(partitions: list[Partition], job: Request) -> float:
    asked_mib = (job.asked_mib or 0) * (ceil(job.cpus / job.nodes) if job.per_cpu else 1)
    sizes = [kind.memory_mib for each in partitions for kind in each.nodes]
    return min((mib for mib in sizes if mib >= asked_mib), default=max(sizes))


def _room_on_nodes(kinds: tuple[NodeKind, ...], job: Request) -> tuple[float, float]:
    """The most memory, per node and per CPU, with which the job still fits on enough of these nodes."""
    cpus_per_node = ceil(job.cpus / job.nodes)
    rooms = []
    for kind in kinds:
        if job.may_spread or kind.cpus >= cpus_per_node:
            # Slurm hands out whole cores, and charges memory for each of their threads.
            cpus = min(kind.cpus, ceil(cpus_per_node / kind.threads_per_core) * kind.threads_per_core)
            rooms.append((kind.memory_mib, kind.memory_mib / cpus, kind.count))
    rooms.sort(reverse=True)
    # A job that names features, nodes or GRES may be held to the smallest nodes.
    needed = sum(count for *_, count in rooms) if "constrained" in job.traits else job.nodes
    per_cpu = inf
    for node_mib, cpu_mib, count in rooms:
        needed -= count
        per_cpu = min(per_cpu, cpu_mib)
        if needed <= 0:
            return node_mib, per_cpu
    return 0, 0
