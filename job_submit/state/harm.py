"""What one epilog tells the next and the guardian, and the guardian the epilog.

slurmfit-epilog reads these files too. The epilog's notes are empty files, so a full disk still has room for them.
"""

import os
from collections.abc import Container, Iterable
from contextlib import suppress

from job_submit.state.directory import StateDir, replace_file

# Slurm may have a reason to refuse one job's update. With this many jobs in a row, the reason is the site's.
REFUSALS_TO_STOP = 2


def _note(state: StateDir, name: str) -> None:
    state.harm.mkdir(mode=0o770, exist_ok=True)
    # A new file, because the old one may be another user's, and so that the directory's time changes.
    draft = state.harm / f"{os.getpid()}.new"
    draft.touch()
    draft.replace(state.harm / name)


def _notes(state: StateDir, prefix: str) -> dict[str, float]:
    """When each was made, by the rest of its name."""
    times = {}
    with suppress(OSError), os.scandir(state.harm) as entries:
        for entry in entries:
            if entry.name.startswith(prefix):
                with suppress(OSError):
                    times[entry.name.removeprefix(prefix)] = entry.stat().st_mtime
    return times


def _forget(state: StateDir, prefix: str, names: Iterable[str]) -> None:
    for name in names:
        (state.harm / f"{prefix}{name}").unlink(missing_ok=True)


def note_rerun_in(state: StateDir, array_id: str) -> None:
    # The epilog locks this file, so it must stay the same one.
    if not (state.harm / f"array-{array_id}").exists():
        _note(state, f"array-{array_id}")


def forget_arrays(state: StateDir, queued: Container[str], seen_at: float) -> None:
    notes = _notes(state, "array-")
    _forget(state, "array-", [array for array, time in notes.items() if array not in queued and time < seen_at])


def note_updates(state: StateDir, done: int, refused: Iterable[str]) -> None:
    """How this account's updates went: how many worked, and the jobs of those that Slurm refused."""
    prefix = f"refused-{os.geteuid()}-"
    with suppress(OSError):
        if done:
            _forget(state, prefix, _notes(state, prefix))
        else:
            for job_id in sorted(refused)[:REFUSALS_TO_STOP]:
                _note(state, prefix + job_id)


def refused_accounts(state: StateDir) -> set[int]:
    """The uids whose updates Slurm keeps refusing."""
    uids = [int(name.partition("-")[0]) for name in _notes(state, "refused-")]
    return {uid for uid in uids if uids.count(uid) >= REFUSALS_TO_STOP}


def forget_refusals(state: StateDir) -> None:
    _forget(state, "refused-", _notes(state, "refused-"))


def list_near_limit(state: StateDir, job_ids: Iterable[str], whole_until: float) -> None:
    """The jobs that may reach their time caps by then. Afterwards the epilog has to look at every job."""
    replace_file(state.near_limit, f"{int(whole_until)} {' '.join(job_ids)}\n".encode())
