"""Requeues a borrower when the node is nearly full. The epilog then gives it its request back, and records it."""

import time
from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from feature_store.marker import find_marker
from feature_store.slurm import commands as slurm
from feature_store.slurm.lending import Eviction, find_eviction
from feature_store.units import format_mib
from job_submit.node.agent.cgroups import NodeCgroup
from job_submit.node.agent.kernel_files import number
from job_submit.node.agent.watched_job import MIB, WatchedJob
from job_submit.state.problem_log import ProblemLog, log

# The plugin gives this oom_score_adj to a borrower above its booking, so no other job costs the controller a call.
_ABOVE_BOOKING = 1000
_FIELDS = ("JobID", "JobArrayID", "State", "Requeue", "BatchFlag", "RestartCnt", "NumCPUs", "NumNodes", "StartTime")
PAUSE_AFTER_FAILURE_S = 5


class Loan(NamedTuple):
    job_id: str
    restarts: int
    booked_bytes: float
    cpus: int
    start_time: int
    admin_comment: str


def read_loan(raw_id: int | None) -> Loan | None:
    """None unless the job has a loan and can be requeued. No job is evicted twice."""
    for row in slurm.queue([*_FIELDS, "admin_comment"], f"--jobs={raw_id}") if raw_id else ():
        listed_id, job_id, state, requeue, batch, restarts, cpus, nodes, start_time, comment = row
        marker = find_marker(comment)
        if listed_id != str(raw_id) or state != "RUNNING" or "0" in (requeue, batch) or find_eviction(comment):
            continue
        if marker and marker.lent and marker.memory_cap:
            booked_mib = marker.memory_cap.applied * (int(cpus) / int(nodes) if marker.per_cpu else 1)
            return Loan(job_id, int(restarts), booked_mib * MIB, int(cpus), int(start_time), comment)
    return None


def least_loss(held_bytes: Mapping[Loan, int], excess_bytes: float, now: float) -> Loan | None:
    """Among jobs above their bookings. One job that makes enough room is better than several that do not."""
    above = [(held, loan) for loan, held in held_bytes.items() if held > loan.booked_bytes]
    ranked = ((held < excess_bytes, loan.cpus * (now - loan.start_time), loan) for held, loan in above)
    return min(ranked)[2] if above else None


class Evictor:
    def __init__(self, evict_at: float) -> None:
        self._evict_at = evict_at
        # A controller that hangs must not stop the sampling.
        self._thread = ThreadPoolExecutor(1)
        self._attempt: Future[None] | None = None
        self._loans: dict[WatchedJob, Loan | None] = {}
        self._requeued: set[WatchedJob] = set()
        self._problems = ProblemLog()

    def check(self, node: NodeCgroup, jobs: Collection[WatchedJob]) -> None:
        """Only the plugin limits a node's jobs together, so a node that has never lent costs one read."""
        if self._evict_at >= 1 or (self._attempt and not self._attempt.done()) or not (limit := node.limit()):
            return
        most_bytes = self._evict_at * limit
        if (node.charged() or 0) > most_bytes and (memory := node.memory()) and memory.held > most_bytes:
            self._attempt = self._thread.submit(self._make_room, list(jobs), node.path, memory.held - most_bytes)

    def _make_room(self, jobs: list[WatchedJob], node_path: str, excess_bytes: float) -> None:
        self._loans = {job: self._loans[job] for job in jobs if job in self._loans}
        self._requeued &= set(jobs)
        on_node = [job for job in jobs if job.cgroup.path.startswith(f"{node_path}/")]
        # A job has KillWait in which to leave.
        excess_bytes -= sum(_held_bytes(job) for job in on_node if job in self._requeued)
        if excess_bytes <= 0:
            return
        with self._problems.catching("eviction"):
            for job in on_node:
                if job not in self._loans and _is_above_booking(job):
                    self._loans[job] = read_loan(job.job_id)
            jobs_by_loan = {loan: job for job in on_node if (loan := self._loans.get(job))}
            held = {loan: _held_bytes(job) for loan, job in jobs_by_loan.items()}
            if loan := least_loss(held, excess_bytes, time.time()):
                self._evict(jobs_by_loan[loan], held[loan])
        if self._problems.current:
            time.sleep(PAUSE_AFTER_FAILURE_S)

    def _evict(self, job: WatchedJob, held_bytes: int) -> None:
        # Read again, since scontrol can only replace a comment.
        loan, self._loans[job] = read_loan(job.job_id), None
        if not loan:
            return
        eviction = Eviction(restarts=loan.restarts + 1, used_s=max(0, int(time.time()) - loan.start_time))
        slurm.update_job(loan.job_id, AdminComment=f"{loan.admin_comment} {eviction}")
        # Without the word Incomplete, a job that has just finished would run again.
        slurm.run("scontrol", "requeue", "Incomplete", loan.job_id)
        self._requeued.add(job)
        held, booked = format_mib(round(held_bytes / MIB)), format_mib(round(loan.booked_bytes / MIB))
        log.info("requeued job %s, which held %s with %s booked, because the node is full", loan.job_id, held, booked)


def _held_bytes(job: WatchedJob) -> int:
    return memory.held if (memory := job.cgroup.memory()) else 0


def _is_above_booking(job: WatchedJob) -> bool:
    oldest = job.oldest
    return oldest is not None and number(f"/proc/{oldest.pid}/oom_score_adj") == _ABOVE_BOOKING
