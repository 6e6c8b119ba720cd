"""The one place that runs Slurm's commands."""

import os
import re
import secrets
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO

from feature_store.errors import SlurmfitError

TIMEOUT_S = 30
# Variables that would change what the commands select or how they print it.
_IGNORED_VARIABLES = ("SACCT_", "SQUEUE_", "SCONTROL_", "SLURM_CLUSTERS", "SLURM_JSON", "SLURM_YAML")


class SlurmError(SlurmfitError):
    pass


class SlurmTimeout(SlurmError):
    pass


def unguessable_delimiter() -> str:
    """Slurm escapes nothing, so only a delimiter that users cannot know keeps their text in its cell."""
    return f"#{secrets.token_hex(6)}#"


@contextmanager
def output_of(*arguments: str, timeout_s: float = TIMEOUT_S) -> Iterator[IO[str]]:
    """Run a command to its end and give its output as a file, however large. Times are in UTC."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_IGNORED_VARIABLES)}
    environment |= {"TZ": "UTC", "SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}
    command = " ".join(arguments[:3])[:60]
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        try:
            result = subprocess.run(
                arguments,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.PIPE,
                env=environment,
                timeout=timeout_s,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise SlurmTimeout(f"`{command}` gave no answer in {timeout_s:g} s. Check Slurm's daemons.") from None
        except OSError as error:
            raise SlurmError(f"cannot run {arguments[0]} ({error.strerror}). Put Slurm's commands on PATH.") from None
        if result.returncode:
            cause = (result.stderr.decode(errors="replace").strip().splitlines() or ["no message"])[-1]
            raise SlurmError(f"`{command}` failed: {cause.rstrip('.')}. Check Slurm's daemons and SLURM_CONF.")
        output.seek(0)
        yield output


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


def sample_interval_s(slurm_settings: dict[str, str]) -> int | None:
    match = re.search(r"(?:^|task=)(\d+)", slurm_settings.get("JobAcctGatherFrequency", ""), re.IGNORECASE)
    return int(match[1]) or None if match else None


def show(entity: str) -> list[dict[str, str]]:
    """`scontrol show` for partitions, nodes or reservations. The first use of a key wins over free text after it."""
    lines = run("scontrol", "-a", "-o", "show", entity).splitlines()
    records = [dict(reversed(re.findall(r"(?:^| )(\w+)=(\S*)", line))) for line in lines]
    return [record for record in records if f"{entity.capitalize()}Name" in record]


def accounting_table(entity: str, fields: Sequence[str], *conditions: str) -> list[dict[str, str]]:
    lines = run("sacctmgr", "-nP", "show", entity, *conditions, f"format={','.join(fields)}").splitlines()
    return [dict(zip(fields, cells, strict=True)) for line in lines if len(cells := line.split("|")) == len(fields)]


def queue(fields: Sequence[str], *options: str) -> list[list[str]]:
    """One squeue call, with a row for each array task."""
    delimiter = unguessable_delimiter()
    layout = ",".join(f"{field}:{delimiter}" for field in fields)
    text = run("squeue", "--noheader", "--all", "--array", "--states=all", *options, "-O", layout)
    return [row.split(delimiter) for row in text.split(delimiter + "\n")[:-1]]


def update_job(job_id: str, **values: object) -> None:
    run("scontrol", "update", f"JobId={job_id}", *(f"{name}={value}" for name, value in values.items()))
