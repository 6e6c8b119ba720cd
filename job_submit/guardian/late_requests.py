"""Asks the server about tasks that are already waiting."""

import socket
from collections.abc import Iterable
from itertools import islice

import msgspec

from feature_store.request import Waiting
from feature_store.slurm import commands as slurm
from job_submit.guardian.queue import QueuedJob
from job_submit.server.protocol import PROTOCOL, UNSET, HookRequest, LateSize, as_sent

ANSWER_WAIT_S = 1
# Keeps the list of ids within the 128 KiB that Linux allows an argument.
NAMES_IN_QUERY = 5000


def read_labels(submission_ids: Iterable[str]) -> dict[str, tuple[str, str]]:
    """The name and the comment of each. The main look at the queue must not depend on text that users write."""
    wanted = set(islice(submission_ids, NAMES_IN_QUERY))
    rows = slurm.queue(["ArrayJobID", "Name", "Comment"], f"--jobs={','.join(wanted)}") if wanted else []
    return {
        job_id: (name, "" if comment == "(null)" else comment) for job_id, name, comment in rows if job_id in wanted
    }


def request_for(
    tasks: list[QueuedJob], label: tuple[str, str], waiting: Waiting, mib: int | None, per_cpu: bool
) -> HookRequest:
    """`mib` is the owner's request. With none, the server takes the partition's default."""
    job, (name, comment) = tasks[0], label
    return HookRequest(
        protocol=PROTOCOL,
        id="guardian",
        user=as_sent(job.user),
        account=as_sent(job.account),
        partition=as_sent(job.partition),
        qos=as_sent(job.qos),
        name=as_sent(name),
        comment=as_sent(comment),
        nodes=job.nodes,
        cpus=job.cpus,
        mib_per_node=mib if mib and not per_cpu else UNSET,
        mib_per_cpu=mib if mib and per_cpu else UNSET,
        minutes=job.marker.minutes.requested if job.marker.minutes else job.minutes or 0,
        requeue=int(job.can_requeue),
        job_id=job.job_id,
        marker=str(job.marker),
        waiting_tasks=len(tasks),
        waiting=waiting,
    )


def ask_server(socket_path: str, request: HookRequest) -> LateSize:
    """Raises OSError or msgspec.DecodeError."""
    with socket.socket(socket.AF_UNIX) as server:
        server.settimeout(ANSWER_WAIT_S)
        server.connect(socket_path)
        server.sendall(msgspec.json.encode(request) + b"\n")
        return msgspec.json.decode(server.makefile("rb").read(), type=LateSize)
