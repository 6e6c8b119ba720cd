"""The agent's view of the file in which the plugin keeps account of a node's memory. plugin/ledger.h defines it."""

import fcntl
import os
import struct
from pathlib import Path
from typing import NamedTuple

DIRECTORY, SUFFIX = Path("/run/slurmfit-loans"), ".1"
_HEADER, _GRANT, _JOB = struct.Struct("=4Q256s256s"), struct.Struct("=2Q"), struct.Struct("=10Q176x")
_GRANTS_AT = 8192
_JOBS_AT = _GRANTS_AT + 2048 * _GRANT.size


class Header(NamedTuple):
    # In bytes: the node's memory, less what no job in the ledger accounts for.
    room: int
    # Counts what the plugin does to places and grants.
    changes: int
    places_used: int
    node: str
    mount_point: str


class Job(NamedTuple):
    """A place in the ledger, with its sizes in bytes."""

    # 0 in a free place.
    job_id: int
    request: int
    # 0 unless the job borrows.
    booking: int
    held: int
    shared: int
    # The plugin holds the job this far below its grant.
    margin: int
    # 0 unless it is held.
    waiting_since: int
    spans_nodes: int
    # The session of its script, and that of the command which submitted it. 0 is unknown.
    session: int
    submitted_from: int
    # What it may hold, which is 0 until it may begin.
    granted: int
    # What is set aside for it, which is more until the plugin has seen a lower grant.
    counted: int


class Ledger:
    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_NOFOLLOW)

    def close(self) -> None:
        os.close(self._file)

    def header(self) -> Header:
        _, room, changes, used, *names = _HEADER.unpack(
            os.pread(self._file, _HEADER.size, 0).ljust(_HEADER.size, b"\0")
        )
        node, mount_point = (os.fsdecode(name.partition(b"\0")[0]) for name in names)
        return Header(room=room, changes=changes, places_used=used, node=node, mount_point=mount_point)

    def jobs(self, header: Header) -> list[Job]:
        jobs = _JOB.iter_unpack(os.pread(self._file, header.places_used * _JOB.size, _JOBS_AT))
        grants = _GRANT.iter_unpack(os.pread(self._file, header.places_used * _GRANT.size, _GRANTS_AT))
        return [Job._make(job + grant) for job, grant in zip(jobs, grants, strict=True)]

    def note_agent(self, monotonic_s: float) -> None:
        os.pwrite(self._file, struct.pack("=Q", int(1000 * monotonic_s)), 0)

    def write_grants(self, header: Header, jobs: list[Job]) -> bool:
        """Only if the header, which was read before the jobs, still holds.

        So the lock is held for a few system calls, and an agent that hangs keeps no job out.
        The grants go in one write, so an agent that is killed leaves the old ones or the new.
        """
        grants = b"".join(_GRANT.pack(job.granted, job.counted) for job in jobs)
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1)
        try:
            if is_current := self.header() == header:
                os.pwrite(self._file, grants, _GRANTS_AT)
            return is_current
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1)
