"""Reads a request from sbatch's flags and a script's #SBATCH lines, and writes such lines."""

import shlex
from collections.abc import Sequence
from math import ceil
from pathlib import Path
from typing import Any

from feature_store.errors import SlurmfitError
from feature_store.units import MINUTE, format_mib, format_seconds, parse_mib, parse_seconds

MAX_SCRIPT_BYTES = 4 * 2**20
_SHORT = {
    "J": "job-name",
    "t": "time",
    "c": "cpus-per-task",
    "n": "ntasks",
    "N": "nodes",
    "p": "partition",
    "A": "account",
    "q": "qos",
}
_SHORT_WITH_VALUE = "AabBcCdDeFGiJLmMnNopqStwx"
# Long options that take no value, or take one only after `=`. Any other is taken to have one.
_BARE = frozenset(
    "contiguous exclusive get-user-env help hold ignore-pbs immediate label nice no-kill no-requeue overcommit "
    "overlap oversubscribe parsable predict-time propagate pty quiet reboot requeue spread-job test-only unbuffered "
    "use-min-nodes verbose wait exact multi-prog preserve-env kill-on-bad-exit x11 stepmgr".split()
)


def split_options(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Options by their long names, and the script or command with its arguments."""
    options, remaining = {}, list(words)
    while remaining and remaining[0].startswith("-") and remaining[0] != "-":
        word = remaining.pop(0)
        if word == "--":
            break
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            has_value = bool(equals) or name in _BARE
        else:
            letters = word[1:].lstrip("".join(set(word[1:]) - set(_SHORT_WITH_VALUE)))
            name, value = _SHORT.get(letters[:1], letters[:1]), letters[1:]
            has_value = bool(value) or not letters
        if not has_value and not remaining:
            raise SlurmfitError(f"{word} needs a value. Give the options as you would to sbatch.")
        options[name] = value if has_value else remaining.pop(0)
    return options, remaining


def script_options(path: Path) -> dict[str, str]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(MAX_SCRIPT_BYTES + 1)
    if len(text) > MAX_SCRIPT_BYTES:
        raise SlurmfitError(f"{path} is larger than 4 MiB, the limit. Check that it is a batch script.")
    if "\0" in text:
        raise SlurmfitError(f"{path} is not UTF-8 text. Name a batch script, saved as UTF-8.")
    options: dict[str, str] = {}
    for number, line in enumerate(text.splitlines(), start=1):
        # Like sbatch, stop at the first command.
        if line.strip() and not line.lstrip().startswith("#"):
            break
        if line.startswith("#SBATCH"):
            try:
                options = _overridden(options, split_options(shlex.split(line[len("#SBATCH") :], comments=True))[0])
            except (ValueError, SlurmfitError) as error:
                raise SlurmfitError(f"{path}, line {number}: {error}") from None
    return options


def _overridden(options: dict[str, str], later: dict[str, str]) -> dict[str, str]:
    if {"mem", "mem-per-cpu"} & set(later):
        options = {name: value for name, value in options.items() if name not in ("mem", "mem-per-cpu")}
    return options | later


def request_of(words: Sequence[str], of_srun: bool = False) -> dict[str, Any]:
    """The fields that the hook would send for this command line, less the user."""
    options, command = split_options(words)
    if command and not of_srun:
        options = _overridden(script_options(Path(command[0])), options)
    if not options and not command:
        raise SlurmfitError("there is nothing to predict. Name a batch script, or give sbatch's options.")

    def number(name: str, parse: Any = int) -> int | None:
        try:
            return ceil(parse(options[name])) if name in options else None
        except ValueError:
            raise SlurmfitError(
                f"--{name}={options[name]} is not a value that sbatch takes. See `man sbatch`."
            ) from None

    nodes = number("nodes", lambda text: int(text.partition("-")[0]))
    tasks = number("ntasks") or (number("ntasks-per-node") or 1) * (nodes or 1)
    fields = {
        "name": options.get("job-name") or (Path(command[0]).name if command else "wrap"),
        **{name: options.get(name) for name in ("account", "partition", "qos", "comment")},
        "nodes": nodes,
        "tasks": tasks,
        "cpus": tasks * (number("cpus-per-task") or 1),
        "mib_per_node": number("mem", parse_mib),
        "mib_per_cpu": number("mem-per-cpu", parse_mib),
        "minutes": number(
            "time", lambda text: 0 if text.upper() in ("UNLIMITED", "INFINITE", "-1") else parse_seconds(text) / MINUTE
        ),
    }
    return {name: value for name, value in fields.items() if value is not None}


def sbatch_lines(memory_mib: float | None, time_s: float | None, memory_option: str = "--mem") -> list[str]:
    """Rounded up to figures that a person would write."""
    lines = []
    if memory_mib:
        step = 1024 if memory_mib > 4096 else 50
        lines.append(f"#SBATCH {memory_option}={format_mib(ceil(memory_mib / step) * step)}")
    if time_s:
        step = 30 * MINUTE if time_s > 240 * MINUTE else 5 * MINUTE if time_s > 20 * MINUTE else MINUTE
        lines.append(f"#SBATCH --time={format_seconds(ceil(time_s / step) * step)}")
    return lines
