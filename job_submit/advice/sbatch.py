"""Works out what the hook would get from a command line of sbatch or srun."""

import os
import re
from collections.abc import Callable, Sequence
from getopt import GetoptError
from math import ceil
from pathlib import Path
from typing import Any

from feature_store.errors import SlurmfitError
from feature_store.features.names import programs_in
from feature_store.units import DAY, HOUR, MINUTE, parse_mib
from job_submit.advice.directives import HETEROGENEOUS, script_options
from job_submit.advice.options import Options, split_options

# After SBATCH_, or SLURM_ for srun.
_VARIABLES = {
    "ACCOUNT": "account",
    "GPUS": "gpus",
    "GPUS_PER_NODE": "gpus-per-node",
    "GPUS_PER_TASK": "gpus-per-task",
    "GRES": "gres",
    "JOB_NAME": "job-name",
    "MEM_PER_CPU": "mem-per-cpu",
    "MEM_PER_GPU": "mem-per-gpu",
    "MEM_PER_NODE": "mem",
    "OVERCOMMIT": "overcommit",
    "PARTITION": "partition",
    "QOS": "qos",
    "TIMELIMIT": "time",
}
_GPU_COUNTS = ("gpus", "gpus-per-node", "gpus-per-task")
_MEMORY_FORMS = {"mem", "mem-per-cpu", "mem-per-gpu"}


def request_of(words: Sequence[str], of_srun: bool = False) -> dict[str, Any]:
    """The fields that the hook would send for this command line, less the user."""
    program, prefix = ("srun", "SLURM_") if of_srun else ("sbatch", "SBATCH_")
    try:
        flags, command = split_options(words, program)
    except GetoptError as error:
        raise SlurmfitError(f"{error}. See `man {program}`.") from None
    if not flags and not command:
        raise SlurmfitError("there is nothing to predict. Name a batch script, or give sbatch's options.")
    if ":" in (command if of_srun else command[:1]):
        raise SlurmfitError(f"{HETEROGENEOUS}.")
    if command and "wrap" in flags:
        raise SlurmfitError("--wrap cannot go with a script. Give one or the other.")
    ignore_pbs = "ignore-pbs" in flags or "SBATCH_IGNORE_PBS" in os.environ
    directives = script_options(Path(command[0]), ignore_pbs) if command and not of_srun else {}
    variables = {name: os.environ[prefix + each] for each, name in _VARIABLES.items() if prefix + each in os.environ}
    options, script = _merged(directives, variables, flags), Path(command[0]).name if command else ""
    # The rest of a command can hold secrets, and the way to the service is not encrypted.
    runs = {"script_path": "" if of_srun else script, "wrap": ";".join(programs_in(options.get("wrap", "")))}
    return _fields(options, script or "wrap") | {name: text for name, text in runs.items() if text}


def _merged(directives: Options, variables: Options, flags: Options) -> Options:
    """Flags beat variables, which beat the script. But a variable gives way to another form of memory in either."""
    options = directives | variables | flags
    stated = _MEMORY_FORMS & (directives.keys() - variables.keys() | flags.keys())
    forms = stated or _MEMORY_FORMS & variables.keys()
    if len(forms) > 1:
        raise SlurmfitError(f"--{' and --'.join(sorted(forms))} are mutually exclusive. Keep one of them.")
    return {name: value for name, value in options.items() if name not in _MEMORY_FORMS - forms}


def _fields(options: Options, default_name: str) -> dict[str, Any]:
    def number(name: str, parse: Callable[[str], int] = _count) -> int | None:
        try:
            return parse(options[name]) if name in options else None
        except ValueError:
            raise SlurmfitError(
                f"--{name}={options[name]} is not a value that sbatch takes. See `man sbatch`."
            ) from None

    nodes, tasks, per_node = number("nodes", _least_nodes), number("ntasks"), number("ntasks-per-node")
    if nodes and tasks:
        nodes = min(nodes, tasks)
    elif tasks and per_node:
        nodes = ceil(tasks / per_node)
    tasks = tasks or (per_node or 1) * (nodes or 1)
    fields = {
        "name": options.get("job-name") or default_name,
        **{name: options.get(name) for name in ("account", "partition", "qos", "comment")},
        "nodes": nodes,
        "tasks": tasks,
        "cpus": (nodes or 1) if "overcommit" in options else tasks * (number("cpus-per-task") or 1),
        "mib_per_node": number("mem", _mib),
        "mib_per_cpu": number("mem-per-cpu", _mib),
        "minutes": number("time", _minutes),
        "gpu_option": _gpu_option(options),
    }
    return {name: value for name, value in fields.items() if value is not None}


def _gpu_option(options: Options) -> str | None:
    """The option that asks for GPUs, less any other GRES. Only advice reads it."""
    if gres := re.search(r"(?:^|,)(?:gres[:/])?(gpu(?::[^,]*)?)(?:,|$)", options.get("gres", "")):
        return f"--gres={gres[1]}" + ("" if re.search(r":\d+$", gres[1]) else ":1")
    return next((f"--{name}={options[name]}" for name in _GPU_COUNTS if name in options), None)


def _groups(pattern: str, text: str) -> tuple[str, ...]:
    if not (match := re.fullmatch(pattern, text, re.ASCII | re.IGNORECASE)):
        raise ValueError(text)
    return match.groups("")


def _count(text: str) -> int:
    return int(_groups(r"\s*\+?(0*[1-9]\d*)", text)[0])


def _least_nodes(text: str) -> int:
    """From N, MIN-MAX, or a list of sizes."""
    least, kibi, most = _groups(r"(\d+)(K?)(?:-(\d+))?(?:[,:][\d,:-]+)?", text)
    if most and int(most) < int(least):
        raise ValueError(text)
    return int(least) * (1024 if kibi else 1)


def _mib(text: str) -> int:
    return ceil(parse_mib(_groups(r"(\d+(?:[KMGT]B?)?)", text)[0]))


def _minutes(text: str) -> int:
    """From M, M:S, H:M:S, D-H, D-H:M or D-H:M:S, where any part can be large. 0 is unlimited."""
    if text.upper() in ("UNLIMITED", "INFINITE", "-1"):
        return 0
    days, *clock = _groups(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", re.sub("-$", "-0", text))
    units = (HOUR, MINUTE, 1) if days or clock[2] else (MINUTE, 1, 0)
    seconds = int(days or 0) * DAY + sum(int(part or 0) * unit for part, unit in zip(clock, units, strict=True))
    return -(-seconds // MINUTE)
