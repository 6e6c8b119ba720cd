"""The jobs in the queue that slurmfit marked."""

from collections.abc import Mapping
from functools import lru_cache
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from feature_store.journal.records import HARM_EVENTS, Event, EventKind, Sighting
from feature_store.marker import Marker, find_marker
from feature_store.request import Request
from feature_store.slurm import commands as slurm
from feature_store.slurm.limits import Allowance, SiteLimits
from feature_store.units import MINUTE, parse_mib, parse_seconds

_FIELDS = (
    "JobID JobArrayID State Reason TimeLimit TimeUsed MinMemory NumNodes NumCPUs Partition QOS Account UserName "
    "Requeue BatchFlag RestartCnt MinTime Deadline EndTime SubmitTime admin_comment"
).split()
ACTIVE_STATES = frozenset({"RUNNING", "SUSPENDED", "CONFIGURING", "STOPPED", "RESIZING", "SIGNALING"})
ENDED_STATES = frozenset({"COMPLETED", "FAILED", "OUT_OF_MEMORY", "TIMEOUT"})
WAITING_STATES = frozenset({"PENDING", "REQUEUED", "REQUEUE_HOLD", "EXPEDITING", "SPECIAL_EXIT", "RESV_DEL_HOLD"})


class QueuedJob(Struct, frozen=True, gc=False):
    # The number by which nodes know it. For an array's last task, commands take it to mean every task.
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
    min_minutes: int = 0
    deadline: int | None = None
    end_time: int = 0
    submit_time: int = 0
    admin_comment: str = ""
    # Read only if the marker has a frequency.
    comment: str = ""

    @property
    def waiting(self) -> bool:
        return self.state in WAITING_STATES

    @property
    def active(self) -> bool:
        return self.state in ACTIVE_STATES

    @property
    def has_ended(self) -> bool:
        """By itself or at a limit. A job that was cancelled or lost its node says nothing of its limits."""
        return self.state in ENDED_STATES

    @property
    def left_s(self) -> float:
        """The time until Slurm may kill the job at its limit."""
        return self.minutes * MINUTE - self.used_s if self.active and self.minutes is not None else inf

    @property
    def request(self) -> Request:
        """Where the job is now, as its owner may have moved it. Its memory and time were checked at submission."""
        return Request(
            user=self.user,
            account=self.account,
            partition=self.partition,
            qos=self.qos,
            nodes=self.nodes,
            may_spread=True,
            cpus=self.cpus,
        )

    def allowance(self, limits: SiteLimits | None) -> Allowance:
        return (limits and limits.allowance(self.request)) or Allowance()

    def event(self, kind: EventKind, detail: str, now: float) -> Event:
        lost = self.cpus * self.used_s if kind in HARM_EVENTS else 0
        return Event(self.marker.token, self.job_id, kind, detail, "", now, self.user, self.marker.family, lost)

    def sighting(self, marker: Marker) -> Sighting:
        return Sighting(
            cluster="",
            job_id=self.job_id,
            user=self.user,
            marker=str(marker),
            cpus_per_node=self.cpus / self.nodes,
            account=self.account,
            partition=self.partition,
        )


def read_queue(*options: str, remembered: Mapping[str, Marker] | None = None, every: bool = False) -> list[QueuedJob]:
    """`remembered` has markers by job id, for jobs whose AdminComment another tool has since overwritten.

    With `every`, the jobs that have no marker come too, with one that has no token.
    """
    jobs = []
    for row in slurm.queue(_FIELDS, "--noconvert", *options):
        raw_id, job_id, state, reason, limit, used, memory, nodes, cpus, partition, qos, account, user, *rest = row
        requeue, batch, restarts, min_time, deadline, end_time, submit_time, admin_comment = rest
        marker = _marker(admin_comment) or (remembered.get(job_id) if remembered else None)
        if marker or every:
            limit_s = _seconds(limit)
            jobs.append(
                QueuedJob(
                    raw_id=raw_id,
                    job_id=job_id,
                    state=state,
                    reason=reason,
                    minutes=None if limit_s is None else limit_s // MINUTE,
                    used_s=_seconds(used) or 0,
                    memory_mib=_mib(memory),
                    nodes=_count(nodes) or 1,
                    cpus=_count(cpus) or 1,
                    partition=partition,
                    qos=qos,
                    account=account,
                    user=user,
                    can_requeue=requeue != "0" and batch != "0",
                    restarts=_count(restarts),
                    marker=marker or Marker("", 0),
                    min_minutes=(_seconds(min_time) or 0) // MINUTE,
                    deadline=_count(deadline) or None,
                    end_time=_count(end_time),
                    submit_time=_count(submit_time),
                    admin_comment=admin_comment,
                )
            )
    return _with_comments(jobs, options) if any(job.marker.frequency for job in jobs) else jobs


def _with_comments(jobs: list[QueuedJob], options: tuple[str, ...]) -> list[QueuedJob]:
    rows = slurm.queue(["JobArrayID", "Comment"], *options)
    comments = {row[0]: row[1] for row in rows if row[1] != "(null)"}
    return [replace(job, comment=comments.get(job.job_id, "")) if job.marker.frequency else job for job in jobs]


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
