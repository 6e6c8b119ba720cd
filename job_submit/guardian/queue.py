"""The jobs in the queue that slurmfit marked."""

from collections.abc import Mapping
from functools import lru_cache
from math import inf

from msgspec import Struct

from feature_store.journal.records import Event, EventKind
from feature_store.marker import Marker, find_marker
from feature_store.records import submission_id
from feature_store.slurm import commands as slurm
from feature_store.slurm.limits import Allowance, Shape, SiteLimits
from feature_store.units import MINUTE, parse_mib, parse_seconds

_FIELDS = (
    "JobID JobArrayID State Reason TimeLimit TimeUsed MinMemory NumNodes NumCPUs Partition QOS Account UserName "
    "Requeue BatchFlag RestartCnt admin_comment"
).split()
ACTIVE_STATES = frozenset({"RUNNING", "SUSPENDED", "CONFIGURING", "STOPPED", "RESIZING", "SIGNALING"})
WAITING_STATES = frozenset({"PENDING", "REQUEUED", "REQUEUE_HOLD", "EXPEDITING", "SPECIAL_EXIT", "RESV_DEL_HOLD"})


class QueuedJob(Struct, frozen=True, gc=False):
    # The number that Slurm's epilog is given. For an array's last task, commands take it to mean every task.
    raw_id: str
    job_id: str
    state: str
    reason: str
    minutes: int | None
    used_s: int
    # In the form of the request, per node or per CPU.
    memory_mib: int | None
    nodes: int
    cpus: int
    partition: str
    qos: str
    account: str
    user: str
    can_requeue: bool
    restarts: int
    marker: Marker

    @property
    def waiting(self) -> bool:
        return self.state in WAITING_STATES

    @property
    def active(self) -> bool:
        return self.state in ACTIVE_STATES

    @property
    def left_s(self) -> float:
        """The time until Slurm may kill the job at its limit."""
        return self.minutes * MINUTE - self.used_s if self.active and self.minutes is not None else inf

    def allowance(self, limits: SiteLimits | None) -> Allowance:
        """The limits where the job is now, as its owner may have moved it. Its request was checked at submission."""
        shape = Shape(self.user, self.account, self.partition, self.qos, self.nodes, self.cpus, may_spread=True)
        return (limits and limits.allowance(shape)) or Allowance()

    def event(self, kind: EventKind, detail: str, now: float) -> Event:
        lost = self.cpus * self.used_s if kind in (EventKind.RESCUED, EventKind.KILLED) else 0
        return Event(self.marker.token, self.job_id, kind, detail, "", now, self.user, self.marker.family, lost)


def read_queue(*options: str, remembered: Mapping[str, Marker] | None = None) -> list[QueuedJob]:
    """`remembered` has markers by submission, for jobs whose AdminComment another tool has since overwritten."""
    jobs = []
    for row in slurm.queue(_FIELDS, "--noconvert", *options):
        if len(row) != len(_FIELDS):
            continue
        raw_id, job_id, state, reason, limit, used, memory, nodes, cpus, partition, qos, account, user, *rest = row
        requeue, batch, restarts, admin_comment = rest
        marker = _marker(admin_comment) or (remembered.get(submission_id(job_id)) if remembered else None)
        if marker:
            limit_s = _seconds(limit)
            jobs.append(
                QueuedJob(
                    raw_id,
                    job_id,
                    state,
                    reason,
                    None if limit_s is None else limit_s // MINUTE,
                    _seconds(used) or 0,
                    _mib(memory),
                    _count(nodes) or 1,
                    _count(cpus) or 1,
                    partition,
                    qos,
                    account,
                    user,
                    requeue != "0" and batch != "0",
                    _count(restarts),
                    marker,
                )
            )
    return jobs


_marker = lru_cache(maxsize=1024)(find_marker)


@lru_cache(maxsize=4096)
def _seconds(text: str) -> int | None:
    return parse_seconds(text) if text[:1].isdigit() else None


@lru_cache(maxsize=4096)
def _mib(text: str) -> int | None:
    return round(parse_mib(text)) if text[:1].isdigit() else None


def _count(text: str) -> int:
    digits = text.partition("-")[0]
    return int(digits) if digits.isdigit() else 0
