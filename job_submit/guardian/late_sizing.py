"""Sizes the memory of jobs that are already waiting, such as the tasks of an array. The server decides."""

import random
import time
from collections import defaultdict
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from feature_store.errors import SlurmfitError
from feature_store.journal.records import EventKind
from feature_store.journal.segments import Journal
from feature_store.marker import Change, find_marker, with_marker
from feature_store.records import submission_id
from feature_store.request import Waiting
from feature_store.slurm.commands import SlurmDenied
from job_submit.guardian.actions import apply_remedies, record
from job_submit.guardian.late_requests import ask_server, read_labels, request_for
from job_submit.guardian.queue import QueuedJob
from job_submit.guardian.remedies import Remedy, has_our_memory_limit

# The next look can find more tasks started than the last did.
STARTS_MARGIN = 2
_NOT_YET_ELIGIBLE = ("JobHeld", "Dependency", "BeginTime")


class LateSizing:
    def __init__(self, socket_path: str, journal: Journal) -> None:
        self._socket_path, self._journal = socket_path, journal
        # Only an Administrator may write the marker, without which a size could not be told from an owner's.
        self.denied = False
        self._started: set[str] | None = None
        self._sized: set[str] = set()
        # By token: submissions whose memory a person has changed, and the name and comment of the others.
        self._left_as_set: set[str] = set()
        self._labels: dict[str, tuple[str, str]] = {}

    def candidates(self, jobs: list[QueuedJob]) -> list[QueuedJob]:
        return [
            job
            for job in jobs
            if job.state == "PENDING"
            and not (job.restarts or job.deadline or self.denied)
            and job.marker.token in job.admin_comment
            and job.memory_mib == job.marker.late_mib is not None
            and job.marker.token not in self._left_as_set
        ]

    def note_changes_by_people(self, jobs: list[QueuedJob], harmed: set[int]) -> None:
        """The guardian itself gives requests back in a family that was harmed."""
        waiting = [job for job in jobs if job.waiting and not job.restarts and job.marker.late_mib]
        changed = [job for job in waiting if job.job_id in self._sized and not has_our_memory_limit(job)]
        self._left_as_set |= {job.marker.token for job in changed if job.marker.lent or job.marker.family not in harmed}
        self._left_as_set &= {job.marker.token for job in waiting}
        self._sized = {job.job_id for job in waiting if has_our_memory_limit(job)}

    def size(self, jobs: list[QueuedJob], until: float) -> None:
        """With the server down nothing is sized."""
        started = {job.job_id for job in jobs if not job.waiting}
        just_started, self._started = started - (started if self._started is None else self._started), started
        families, unsized = _by_family(jobs), _by_family(self.candidates(jobs))
        self._read_labels([job for family in unsized.values() for job in family])
        # In a new order each time, so that no family is always left until the time is up.
        with suppress(OSError, msgspec.DecodeError):
            for family in random.sample(list(unsized), len(unsized)):
                self._size_family(unsized[family], _waiting(families[family], just_started), until)
        if self.denied:
            raise SlurmfitError("waiting jobs are not sized. Give this user AdminLevel=Administrator, and reload.")

    def _size_family(self, unsized: list[QueuedJob], waiting: Waiting, until: float) -> None:
        submissions: defaultdict[str, list[QueuedJob]] = defaultdict(list)
        for job in sorted(unsized, key=_order_of_starting):
            submissions[job.marker.token].append(job)
        for token, tasks in submissions.items():
            if time.monotonic() > until or self.denied or token not in self._labels:
                return
            own = tasks[0].marker
            request = request_for(tasks, self._labels[token], waiting, own.late_mib, own.per_cpu)
            answer = ask_server(self._socket_path, request)
            marker = find_marker(answer.marker)
            if not (marker and marker.memory_mib):
                return
            chosen = tasks[: answer.tasks]
            due = [(job, _sized(job, marker.memory_mib)) for job in chosen]
            done, refusals = apply_remedies(due, EventKind.SIZED, "", self._journal)
            if done:
                record(self._journal, tasks[0].sighting(marker))
                self._sized |= {job.job_id for job in chosen}
            # Slurm refuses a task that has started meanwhile, which is no fault.
            self.denied = any(isinstance(refusal, SlurmDenied) for refusal in refusals)
            waiting = Waiting(running=waiting.running, starting=waiting.starting - len(chosen))

    def _read_labels(self, jobs: list[QueuedJob]) -> None:
        ids = {job.marker.token: submission_id(job.job_id) for job in jobs}
        self._labels = {token: label for token, label in self._labels.items() if token in ids}
        unknown = {job_id: token for token, job_id in ids.items() if token not in self._labels}
        self._labels |= {unknown[job_id]: label for job_id, label in read_labels(unknown).items()}


def _sized(job: QueuedJob, size: Change) -> Remedy:
    comment = with_marker(job.admin_comment, replace(job.marker, memory_mib=size))
    return Remedy(memory_mib=size.applied, per_cpu=job.marker.per_cpu, admin_comment=comment)


def _by_family(jobs: list[QueuedJob]) -> dict[int, list[QueuedJob]]:
    families: defaultdict[int, list[QueuedJob]] = defaultdict(list)
    for job in jobs:
        families[job.marker.family].append(job)
    return families


def _waiting(family: list[QueuedJob], just_started: set[str]) -> Waiting:
    running, started = sum(job.active for job in family), sum(job.job_id in just_started for job in family)
    sized = sum(job.waiting and has_our_memory_limit(job) for job in family)
    return Waiting(running=running, starting=max(running, STARTS_MARGIN * started) - sized)


def _order_of_starting(job: QueuedJob) -> tuple[bool, list[int]]:
    return job.reason.startswith(_NOT_YET_ELIGIBLE), [int(part) for part in job.job_id.split("_") if part.isdigit()]
