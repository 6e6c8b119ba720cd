"""Adds a note to the output file of a job that is being rerun, as the job's owner."""

import os
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from feature_store.resource import MEMORY, Resource
from feature_store.units import MINUTE, format_mib, format_seconds
from job_submit.guardian.queue import QueuedJob

# What `append_note` needs of the job's row in squeue.
NOTE_FIELDS = ("UserID", "GroupID", "Name", "BatchHost", "ArrayJobID", "WorkDir")
GIVE_UP_S = 10
EVICTED = "evicted from a full node"
# Only a plain file that the owner already has: not a FIFO, a device or a new file.
_APPEND = '[ -f "$1" ] && [ -O "$1" ] && printf "%s" "$2" >>"$1"'
_PATTERN = re.compile(r"%(\d{0,2})(.)")


def expanded(pattern: str, job: QueuedJob, name: str, host: str, array_id: str) -> str:
    """sbatch's file name patterns, as they come out for a batch script."""
    if "\\" in pattern:
        return pattern.replace("\\", "")
    task = int(job.job_id.partition("_")[2] or 2**32 - 2)
    numbers = {"j": job.raw_id, "J": job.raw_id, "A": array_id, "a": task, "b": task % 10, "n": 0, "t": 0}
    words = {"%": "%", "u": job.user, "x": name, "N": host, "s": "batch"}

    def value(match: re.Match[str]) -> str:
        if match[2] in numbers:
            return str(numbers[match[2]]).zfill(min(10, int(match[1] or 0)))
        return words.get(match[2], match[0])

    return _PATTERN.sub(value, pattern)


def _cause(job: QueuedJob, cap: Resource) -> str:
    memory, minutes = job.marker.memory_cap, job.marker.time_cap
    if cap is MEMORY and memory:
        asked, given = format_mib(memory.requested or None) or "the whole node", format_mib(memory.applied)
        form = " per CPU" if job.marker.per_cpu else ""
        if job.marker.lent:
            return f"It had booked {given} of the {asked}{form} that you asked for, and the job was {EVICTED}."
        return f"It had lowered the job's memory{form} from {asked} to {given}, which proved too low."
    if minutes:
        asked, given = format_seconds(minutes.requested * MINUTE), format_seconds(minutes.applied * MINUTE)
        return f"It had lowered the job's time limit from {asked} to {given}, which proved too low."
    return f"Its {cap} cap proved too low."


def note_text(job: QueuedJob, cap: Resource, rerun_output: str | None) -> str:
    lines = (
        "slurmfit reran this job from the start, with your own request.",
        _cause(job, cap),
        f"The rerun's output is in {rerun_output}" if rerun_output else "The rerun's output follows.",
        f"To opt out, add the script line `# slurmfit: off`. For more, run `slurmfit explain {job.job_id}`.",
    )
    return "".join(f"\nslurmfit: {line}" for line in lines) + "\n"


def append_note(job: QueuedJob, cap: Resource, output: str, rerun_suffix: str, facts: Sequence[str]) -> None:
    """Returns at once. Only root can become the owner; elsewhere slurmfit-task-prolog writes the note."""
    if os.geteuid() or len(facts) != len(NOTE_FIELDS) or output in ("", "(null)"):
        return
    uid, gid, name, host, array_id, directory = facts
    if not uid.isdecimal() or not int(uid):
        return
    with suppress(OSError, ValueError):
        path = str(Path(directory, expanded(output, job, name, host, array_id)))
        text = note_text(job, cap, path + rerun_suffix if rerun_suffix else None)
        # The child does all that can hang, in the name service or on a dead mount, and outlives the epilog.
        as_owner = ["setpriv", f"--reuid={uid}", f"--regid={gid}", "--init-groups", "--inh-caps=-all"]
        subprocess.Popen(
            ["timeout", "--signal=KILL", str(GIVE_UP_S), *as_owner, "sh", "-c", _APPEND, "sh", path, text],
            env={"PATH": os.defpath},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
