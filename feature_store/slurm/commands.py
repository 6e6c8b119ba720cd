"""The one place that runs Slurm's commands."""

import io
import os
import re
import secrets
import selectors
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any, cast

from feature_store.errors import SlurmfitError

TIMEOUT_S = 30
# Variables that would change what the commands select or how they print it.
_IGNORED_VARIABLES = ("SACCT_", "SQUEUE_", "SCONTROL_", "SLURM_CLUSTERS", "SLURM_JSON", "SLURM_YAML")
# Slurm's words for ESLURM_ACCESS_DENIED and ESLURM_USER_ID_MISSING. The exit code is 1 for every failure.
_DENIALS = ("Access/permission denied", "Invalid user id")
_FINISHED = "Job has already finished"


class SlurmError(SlurmfitError):
    pass


class SlurmTimeout(SlurmError):
    pass


class SlurmDenied(SlurmError):
    """Slurm answered that this user may not do it."""


class SlurmJobFinished(SlurmError):
    """The job has ended, so it cannot be updated."""


def unguessable_delimiter() -> str:
    """Slurm escapes nothing, so only a delimiter that users cannot know keeps their text in its cell."""
    return f"#{secrets.token_hex(6)}#"


class _Output(io.RawIOBase):
    """A command's output. Its failure is raised in place of the end, so that no reader takes a part for the whole."""

    def __init__(self, process: subprocess.Popen[bytes], errors: IO[bytes], command: str, timeout_s: float) -> None:
        self._process, self._errors, self._command = process, errors, command
        # Only waiting counts, since a slow reader is no fault of Slurm's.
        self._timeout_s = self._left_s = timeout_s

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        pipe, started = cast(IO[bytes], self._process.stdout), time.monotonic()
        with selectors.PollSelector() as selector, suppress(subprocess.TimeoutExpired):
            selector.register(pipe, selectors.EVENT_READ)
            if selector.select(self._left_s):
                self._left_s -= time.monotonic() - started
                count = os.readv(pipe.fileno(), [buffer])
                if count or not self._process.wait(self._left_s):
                    return count
                self._errors.seek(0)
                raise _failure(self._command, self._errors.read().decode(errors="replace"))
        raise SlurmTimeout(f"`{self._command}` gave no answer in {self._timeout_s:g} s. Check Slurm's daemons.")


def _failure(command: str, message: str) -> SlurmError:
    cause = (message.strip().splitlines() or ["no message"])[-1].rstrip(".")
    if any(denial in message for denial in _DENIALS):
        return SlurmDenied(f"`{command}` failed: {cause}. Give this user AdminLevel=Operator with sacctmgr.")
    kind = SlurmJobFinished if _FINISHED in message else SlurmError
    return kind(f"`{command}` failed: {cause}. Check Slurm's daemons and SLURM_CONF.")


@contextmanager
def output_of(*arguments: str, timeout_s: float = TIMEOUT_S) -> Iterator[IO[str]]:
    """A command's output as it comes, to be read to its end. Needs no disk space. Times are in UTC."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_IGNORED_VARIABLES)}
    environment |= {"TZ": "UTC", "SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}
    # In memory, because a second pipe could fill and stop the command.
    with os.fdopen(os.memfd_create("errors"), "w+b") as errors:
        try:
            process = subprocess.Popen(
                arguments, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, env=environment
            )
        except OSError as error:
            raise SlurmError(f"cannot run {arguments[0]} ({error.strerror}). Put Slurm's commands on PATH.") from None
        with process:
            try:
                output = _Output(process, errors, " ".join(arguments[:3])[:60], timeout_s)
                yield io.TextIOWrapper(io.BufferedReader(output, 2**16), encoding="utf-8", errors="replace")
            finally:
                process.kill()


def run(*arguments: str, timeout_s: float = TIMEOUT_S) -> str:
    with output_of(*arguments, timeout_s=timeout_s) as output:
        return output.read()


def settings(timeout_s: float = TIMEOUT_S) -> dict[str, str]:
    """slurm.conf and cgroup.conf, as the controller has them."""
    text = run("scontrol", "show", "config", timeout_s=timeout_s)
    return {name: value.strip() for name, value in re.findall(r"^(\S+) += ?(.*)$", text, re.MULTILINE)}


def settings_if_reachable() -> dict[str, str]:
    """For commands that also work on a host without Slurm."""
    try:
        return settings(timeout_s=3)
    except SlurmError:
        return {}


def slurm_user(slurm_settings: dict[str, str]) -> str:
    return slurm_settings.get("SlurmUser", "root").partition("(")[0]


def controller(slurm_settings: dict[str, str]) -> tuple[str, str]:
    """The primary controller's name and address."""
    name, _, address = slurm_settings["SlurmctldHost[0]"].rstrip(")").partition("(")
    return name, address or name


def sample_interval_s(slurm_settings: dict[str, str]) -> int | None:
    match = re.search(r"(?:^|task=)(\d+)", slurm_settings.get("JobAcctGatherFrequency", ""), re.IGNORECASE)
    return int(match[1]) or None if match else None


def show(entity: str) -> list[dict[str, str]]:
    """`scontrol show` for partitions, nodes or reservations."""
    return records_in(run("scontrol", "-a", "-o", "show", entity), entity)


def records_in(text: str, entity: str) -> list[dict[str, str]]:
    """Each may be on one line or on several. The first use of a key wins over free text after it."""
    records = re.split(rf"^[ \t]*(?={entity.capitalize()}Name=)", text, flags=re.MULTILINE)[1:]
    return [dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", record))) for record in records]


def accounting_table(entity: str, fields: Sequence[str], *conditions: str) -> list[dict[str, str]]:
    lines = run("sacctmgr", "-nP", "show", entity, *conditions, f"format={','.join(fields)}").splitlines()
    return [dict(zip(fields, cells, strict=True)) for line in lines if len(cells := line.split("|")) == len(fields)]


def queue(fields: Sequence[str], *options: str) -> list[list[str]]:
    """One squeue call, with a row for each array task."""
    delimiter = unguessable_delimiter()
    layout = ",".join(f"{field}:{delimiter}" for field in fields)
    text = run("squeue", "--noheader", "--all", "--array", "--states=all", *options, "-O", layout)
    return rows_of(text, delimiter, len(fields))


def rows_of(text: str, delimiter: str, width: int) -> list[list[str]]:
    """Every cell ends in the delimiter. Rows are counted out, because a user's text may start with a newline."""
    cells = iter(text.split(delimiter))
    return [[first.removeprefix("\n"), *rest] for first, *rest in zip(*[cells] * width, strict=False)]


def update_job(job_id: str, **values: object) -> None:
    run("scontrol", "update", f"JobId={job_id}", *(f"{name}={value}" for name, value in values.items()))
