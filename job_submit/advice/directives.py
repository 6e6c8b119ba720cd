"""Reads the options in a batch script's #SBATCH lines, and in the #PBS and #BSUB lines that sbatch also takes."""

import re
import shlex
from collections.abc import Iterator
from getopt import GetoptError, getopt
from itertools import takewhile
from pathlib import Path

from feature_store.errors import SlurmfitError
from job_submit.advice.options import Options, split_options

MAX_SCRIPT_BYTES = 4 * 2**20
HETEROGENEOUS = "a heterogeneous job has no single forecast. Ask about each of its parts, with that part's options"
# sbatch looks for other schedulers' lines until it has passed this many that are not comments.
_FOREIGN_REACH = 100
_BSUB_NAMES = {"-J": "job-name", "-q": "partition", "-W": "time"}
_PBS_NAMES = {"-N": "job-name", "-q": "partition", "-A": "account"}
_PBS_RESOURCES = {"select": "nodes", "mpiprocs": "ntasks-per-node", "ncpus": "mincpus"}


def script_options(path: Path, ignore_pbs: bool) -> Options:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(MAX_SCRIPT_BYTES + 1)
    if len(text) > MAX_SCRIPT_BYTES:
        raise SlurmfitError(f"{path} is larger than 4 MiB, the limit. Check that it is a batch script.")
    if "\0" in text:
        raise SlurmfitError(f"{path} is not UTF-8 text. Name a batch script, saved as UTF-8.")
    if not text.startswith("#!"):
        raise SlurmfitError(f"{path} is not a batch script. Start it with a line such as #!/bin/bash.")
    lines = text.split("\n")
    try:
        options = _sbatch_options(lines)
        if ignore_pbs or "ignore-pbs" in options:
            return options
        return options | (dict(_bsub_options(lines)) or dict(_pbs_options(lines)))
    except ValueError as error:
        raise SlurmfitError(f"{path}, {error}.") from None


def _words(line: str, number: int) -> list[str]:
    try:
        return shlex.split(re.sub(r"^#(SBATCH|SLURM|PBS|BSUB)", "", line), comments=True)
    except ValueError:
        raise ValueError(f"line {number}: a quotation is not closed, or a backslash ends the line") from None


def _sbatch_options(lines: list[str]) -> Options:
    header = enumerate(takewhile(lambda line: line.strip()[:1] in ("", "#"), lines), start=1)
    words = [
        (number, word)
        for number, line in header
        if line.startswith(("#SBATCH", "#SLURM"))
        for word in _words(line, number)
    ]
    try:
        options, rest = split_options([word for _, word in words])
    except GetoptError as error:
        number = next((number for number, word in words if word.lstrip("-").partition("=")[0] == error.opt), None)
        raise ValueError(f"{f'line {number}' if number else 'its #SBATCH lines'}: {error}. See `man sbatch`") from None
    if not rest:
        return options
    number, word = words[-len(rest)]
    if word.lower() in ("hetjob", "packjob"):
        raise ValueError(f"line {number}: {HETEROGENEOUS}")
    raise ValueError(f"line {number}: {word!r} is not an option. Quote the value, or start a comment with #")


def _foreign_options(lines: list[str], prefix: str, letters: str) -> Iterator[tuple[str, str]]:
    commands = 0
    for number, line in enumerate(lines, start=1):
        commands += not line.startswith("#")
        if commands > _FOREIGN_REACH:
            return
        if line.startswith(prefix):
            try:
                pairs, rest = getopt(["-c" if word == "-cwd" else word for word in _words(line, number)], letters)
                if rest:
                    raise GetoptError(f"{rest[0]!r} is not an option")
            except GetoptError as error:
                raise ValueError(f"line {number}: {error.msg}. Remove it, or give --ignore-pbs") from None
            yield from pairs


def _bsub_options(lines: list[str]) -> Iterator[tuple[str, str]]:
    for letter, value in _foreign_options(lines, "#BSUB", "c:e:J:m:M:n:o:q:W:x"):
        if letter == "-n":
            yield "ntasks", value.rpartition(",")[2]
        elif letter == "-M":
            yield "mem-per-cpu", f"{value}K" if value.isdecimal() else value
        else:
            yield _BSUB_NAMES.get(letter, letter), value


def _pbs_options(lines: list[str]) -> Iterator[tuple[str, str]]:
    for letter, value in _foreign_options(lines, "#PBS", "a:A:c:C:d:e:hIj:J:k:l:m:M:N:o:p:q:r:S:t:u:v:VW:z"):
        yield from _pbs_resources(value).items() if letter == "-l" else [(_PBS_NAMES.get(letter, letter), value)]


def _pbs_resources(text: str) -> Options:
    options = {_PBS_RESOURCES[name]: count for name, count in re.findall(r"\b(select|mpiprocs|ncpus)=(\d+)", text)}
    if len(options) == len(_PBS_RESOURCES) and int(options["mincpus"]) > int(options["ntasks-per-node"]) > 0:
        options["cpus-per-task"] = str(int(options["mincpus"]) // int(options["ntasks-per-node"]))
    for name, value in re.findall(r"\b(nodes|mem|walltime|p?cput)=([^,]*)", text):
        if name == "nodes":
            parts = re.split("[+:]", value)
            if nodes := sum(int(part) for part in parts if part.isdecimal()):
                options["nodes"] = str(nodes)
            if each := sum(map(int, re.findall(r"ppn=(\d+)", value))):
                options["ntasks"] = str(each * (nodes or 1))
        elif name == "mem":
            options["mem"] = re.sub("[bB]?(:.*)?$", "", value)
        else:
            options["time"] = value
    return options
