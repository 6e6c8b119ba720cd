"""Asks again about an array for which the hook got no reply, from what the hook noted. It can still have a loan."""

from collections import defaultdict
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from feature_store.journal.records import EventKind
from feature_store.journal.segments import Journal
from feature_store.marker import UNANSWERED, find_marker
from feature_store.records import submission_id
from feature_store.request import Waiting
from job_submit.guardian.actions import apply_remedies, record
from job_submit.guardian.late_requests import ask_server, read_labels, request_for
from job_submit.guardian.queue import QueuedJob
from job_submit.guardian.remedies import Remedy


class UnansweredArrays:
    def __init__(self, socket_path: str, journal: Journal) -> None:
        self._socket_path, self._journal = socket_path, journal
        self._answered: set[str] = set()

    def lend(self, jobs: list[QueuedJob]) -> None:
        """Each array gets one answer, as it would have at its submission."""
        arrays: defaultdict[str, list[QueuedJob]] = defaultdict(list)
        for job in jobs:
            if job.state == "PENDING" and not (job.restarts or job.deadline) and UNANSWERED.search(job.admin_comment):
                arrays[submission_id(job.job_id)].append(job)
        self._answered &= arrays.keys()
        with suppress(OSError, msgspec.DecodeError):
            for array, label in read_labels(arrays.keys() - self._answered).items():
                self._lend_to(arrays[array], label)
                self._answered.add(array)

    def _lend_to(self, tasks: list[QueuedJob], label: tuple[str, str]) -> None:
        note = UNANSWERED.search(tasks[0].admin_comment)
        assert note
        request = request_for(tasks, label, Waiting(running=0, starting=0), int(note["mib"]), note["form"] == "c")
        answer = ask_server(self._socket_path, replace(request, traits=note["traits"].replace(",", " ")))
        if not ((marker := find_marker(answer.marker)) and (loan := marker.memory_mib)):
            return
        remedy = Remedy(memory_mib=loan.applied, per_cpu=marker.per_cpu)
        due = [
            (job, replace(remedy, admin_comment=job.admin_comment.replace(note[0], str(marker))))
            for job in (replace(task, marker=marker) for task in tasks)
            if job.memory_mib == loan.requested
        ]
        if apply_remedies(due, EventKind.SIZED, "", self._journal)[0]:
            record(self._journal, tasks[0].sighting(marker))
