"""Reads the cells of sacct's text rows as jobs and steps."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from operator import itemgetter
from typing import TypeVar

from feature_store.errors import SlurmfitError
from feature_store.readers.accounting import FINISHED_STATES, PER_CPU_FLAG, Job, requested_mhz
from feature_store.readers.columns import EXPORT_COMMAND
from feature_store.readers.gpus import Gpus, gpus_in
from feature_store.readers.peaks import LIFELONG_STEPS, Step
from feature_store.readers.spellings import Ambiguous, any_time, plain_duration, plain_number
from feature_store.units import MINUTE, parse_mib, parse_seconds, parse_time, parse_tres

T = TypeVar("T")

# sacct's words, and then those of pandas and of databases.
_UNSET = frozenset(
    ["", *"unknown none n/a invalid unlimited infinite partition_limit partition+ nan nat <na> null".split()]
)
_UNFINISHED_STATES = (
    "PENDING RUNNING SUSPENDED REVOKED COMPLETING CONFIGURING STOPPED SIGNALING STAGE_OUT SPECIAL_EXIT REQUEUE_HOLD "
    "REQUEUE_FED RESV_DEL_HOLD LAUNCH_FAILED RECONFIG_FAIL POWER_UP_NODE EXPEDITING"
).split()
SHORT_STATES = dict(
    zip("BF CA CD DL F NF OOM PR RQ RS TO PD R S RV CG".split(), FINISHED_STATES + _UNFINISHED_STATES, strict=False)
)
_USED_MEMORY = re.compile(",mem=([^,]*)")
_GPUS = re.compile("gres/gpu(?::|$)")
_FREQUENCY = re.compile(r"(\d{1,10}(?:\.\d+)?)([KMG]?)", re.ASCII)
_KHZ_IN = {"": 1, "K": 1, "M": 10**3, "G": 10**6}
# Of a 64-bit counter.
_MOST_DIGITS = 20
_NO_RESOURCES = ((0.0, ""), 0, 0)
_REQUIRED = {
    "User": ("user", "uid"),
    "State": ("state",),
    "Submit": ("submit", "start"),
    "Elapsed": ("elapsed", "elapsedraw", "end"),
}


class UnreadableCell(ValueError):
    def __init__(self, kind: str, text: str, doubt: str = "") -> None:
        super().__init__(kind)
        self.kind, self.text, self.doubt = kind, text[:40], doubt


def _cell(kind: str) -> Callable[[Callable[[str], T]], Callable[[str], T | None]]:
    """Make a parser for cells, which repeat often and have many words for "no value"."""

    def wrap(parse: Callable[[str], T]) -> Callable[[str], T | None]:
        @lru_cache(maxsize=2**15)
        def parse_cell(text: str) -> T | None:
            text = text.strip()
            if text.lower() in _UNSET:
                return None
            try:
                return parse(text)
            except (ValueError, ArithmeticError) as error:
                raise UnreadableCell(kind, text, str(error) if isinstance(error, Ambiguous) else "") from None

        return parse_cell

    return wrap


_word = _cell("text")(str)
_SECONDS_IN_HOUR = {
    f":{minute:02}:{second:02}": minute * MINUTE + second for minute in range(60) for second in range(60)
}


@lru_cache(maxsize=4096)
def _hour(text: str) -> int:
    return parse_time(text + ":00")


def _time_parser(date_order: str | None) -> Callable[[str], int | None]:
    @_cell("time")
    def other_time(text: str) -> int:
        with suppress(ValueError):
            return parse_time(text)
        return any_time(text, date_order)

    def time(text: str) -> int | None:
        # Times seldom repeat, but their hours do.
        try:
            return _hour(text[:13]) + _SECONDS_IN_HOUR[text[13:]]
        except (KeyError, ValueError):
            return other_time(text)

    return time


@_cell("duration")
def _cpu_time(text: str) -> int | None:
    # Slurm's counter can wrap, which gives billions of days.
    return None if re.match(r"\d{6,}-", text) else parse_seconds(plain_duration(text))


@_cell("duration")
def _duration(text: str) -> int:
    # sacct leaves out the hours only in CPU times, but a spreadsheet may leave out the seconds.
    if re.fullmatch(r"\d+:\d\d", text):
        raise Ambiguous("which may be hours or minutes. In a spreadsheet, format durations as [h]:mm:ss.")
    return parse_seconds(plain_duration(text))


@_cell("count")
def _count(text: str) -> int:
    # sacct scales counts like sizes: 2048 nodes are 2K.
    count = parse_mib(plain_number(text), "B") * 2**20
    if text[-1].isdigit() and not count.is_integer():
        raise ValueError(text)
    return round(count)


def _whole_number(text: str) -> int | None:
    """For cells without which a job is still worth having."""
    if text.isdecimal() and len(text) < _MOST_DIGITS:
        return int(text)
    try:
        return _count(text)
    except UnreadableCell:
        return None


@_cell("state")
def _state(text: str) -> str:
    word = text.upper().split()[0]
    for state in FINISHED_STATES + _UNFINISHED_STATES:
        if state == SHORT_STATES.get(word, word) or (word[-1] == "+" and len(word) > 4 and state.startswith(word[:-1])):
            return state
    raise ValueError(text)


@_cell("size")
def _any_measured_mib(text: str) -> float | None:
    # A hundredth of a tebibyte, as --units=T prints it, is too coarse for a peak.
    return None if re.search(r"\?$|^0\.\d\d[TP]$", text) else parse_mib(plain_number(text), "B")


def _measured_mib(text: str) -> float | None:
    # Plain numbers seldom repeat, so they pass the cache by.
    kib = text[:-1]
    return (
        int(kib) / 1024 if text[-1:] == "K" and kib.isdecimal() and len(kib) < _MOST_DIGITS else _any_measured_mib(text)
    )


@_cell("size")
def _requested_mib(text: str) -> tuple[float, str]:
    """The size and its form: n per node, c per CPU (both until Slurm 20.11), or else the job's total."""
    if text.endswith("?"):
        return 0, ""
    form = text[-1] if text[-1] in "nc" else ""
    size = plain_number(text.removesuffix(form))
    # The flag was once bit 31. Only releases that print a form can have that, and a job's total may be as large.
    if (mib := parse_mib(size)) < (2**31 if form else PER_CPU_FLAG):
        return mib, form
    exact = size.removesuffix("M")
    per_cpu = int(exact) & ~(PER_CPU_FLAG | 2**31) if exact.isdigit() else 0
    return (per_cpu, "c") if per_cpu < 2**30 else (0, "")


def _used_mib(text: str) -> float | None:
    found = text and _USED_MEMORY.search("," + text)
    size = found and found[1]
    return _measured_mib(size) if size and size[-1] != "+" else None


@_cell("TRES list")
def _resources(text: str) -> tuple[tuple[float, str], int, int]:
    """Memory, nodes and CPUs, each 0 if absent."""
    tres = {} if text.endswith("+") else parse_tres(text)
    memory = _requested_mib(tres.get("mem", "")) or (0, "")
    return memory, _count(tres.get("node", "")) or 0, _count(tres.get("cpu", "")) or 0


@_cell("TRES list")
def _gpus(text: str) -> Gpus:
    tres = parse_tres(text).items()
    return gpus_in({name: _count(count) or 0 for name, count in tres if _GPUS.match(name) and count[-1:] != "+"})


@_cell("frequency")
def _frequency_mhz(text: str) -> int | None:
    match = _FREQUENCY.fullmatch(text)
    return requested_mhz(float(match[1]) * _KHZ_IN[match[2]]) if match else 0


def _gpu_use(text: str, tasks: int) -> tuple[float | None, float | None]:
    """Percent and MiB, from the figures of one task or of all."""
    tres, percent, mib = parse_tres(text), None, None
    # The job is worth having without these. Older releases scale the percentage by --units, and so round it to nothing.
    with suppress(UnreadableCell):
        if not (figure := tres.get("gres/gpuutil", "")).endswith(tuple("MGTP")):
            percent = _count(figure)
    with suppress(UnreadableCell):
        mib = _measured_mib(tres.get("gres/gpumem", ""))
    return percent and percent * tasks, mib and mib * tasks


class CellReader:
    def __init__(self, columns: Sequence[str], date_order: str | None) -> None:
        if missing := [name for name, options in _REQUIRED.items() if not set(options) & set(columns)]:
            raise SlurmfitError(f"it has no {' or '.join(missing)} column. Export it again with: {EXPORT_COMMAND}")

        def getter(names: str) -> "itemgetter[tuple[int, ...]]":
            # Every row gets an empty last cell, which stands in for the columns that the export lacks.
            options = [[columns.index(name) for name in group.split("/") if name in columns] for group in names.split()]
            return itemgetter(*(found[0] if found else -1 for found in options))

        self.owner = getter("user/uid")
        self.name = getter("jobname")
        self._times = getter("start end elapsedraw elapsed")
        self._step = getter("state nnodes/allocnodes ntasks")
        self._step_use = getter(
            "nodelist maxrss tresusageinmax tresusageintot tresusageinave/tresusageinmax reqcpufreqmax/reqcpufreq"
        )
        self._words = getter("cluster user/uid account partition qos jobname comment admincomment submitline")
        self._job = getter("state submit timelimitraw timelimit totalcpu")
        self._optional = getter("jobidraw consumedenergyraw")
        self._placement = getter("nodelist flags")
        self._sizes = getter("nnodes/allocnodes ncpus/alloccpus reqcpus reqmem reqtres alloctres")
        self._time = _time_parser(date_order)
        self._has_start = "start" in columns

    def _span(self, cells: list[str]) -> tuple[int | None, int | None, int]:
        start, end, raw, elapsed = self._times(cells)
        start_time, end_time = self._time(start), self._time(end)
        elapsed_s = _count(raw) if raw else _duration(elapsed)
        if elapsed_s is None:
            elapsed_s = max(0, end_time - start_time) if start_time and end_time else 0
        if not self._has_start and end_time:
            start_time = end_time - elapsed_s
        return start_time, end_time, elapsed_s

    def step(self, name: str, cells: list[str]) -> Step:
        raw, elapsed = self._times(cells)[2:]
        elapsed_s, start_time = _count(raw) if raw else _duration(elapsed), None
        if elapsed_s is None or name not in LIFELONG_STEPS:
            start_time, _, elapsed_s = self._span(cells)
        node_list, max_rss, largest, total, of_a_task, frequency = self._step_use(cells)
        nodes, tasks, out_of_memory = _step_kind(self._step(cells))
        largest_mib = _measured_mib(max_rss) or _used_mib(largest)
        step = Step(name, start_time, elapsed_s, nodes, tasks, node_list, largest_mib, _used_mib(total), out_of_memory)
        step.frequency_mhz = _frequency_mhz(frequency)
        if "gres/gpu" in total:
            step.gpu_percent, step.gpu_memory_mib = _gpu_use(total, 1)
        elif "gres/gpu" in of_a_task and (tasks or name in LIFELONG_STEPS):
            step.gpu_percent, step.gpu_memory_mib = _gpu_use(of_a_task, tasks or 1)
        return step

    def job(self, job_id: str, cells: list[str], place: str) -> Job:
        cluster, user, account, partition, qos, name, comment, admin_comment, submit_line = self._words(cells)
        state, submit, raw_limit, limit, cpu_time = self._job(cells)
        start_time, end_time, elapsed_s = self._span(cells)
        submit_time = self._time(submit)
        nodes, cpus, requested_cpus, asked_mib, allocated_mib, gpus = _shape(self._sizes(cells))
        raw_job_id, energy_j = map(_whole_number, self._optional(cells))
        node_list, flags = self._placement(cells)
        return Job(
            place=place,
            cluster=cluster.strip(),
            job_id=job_id,
            user=user.strip(),
            account=account.strip(),
            partition=partition.strip(),
            qos=qos.strip(),
            name=name.strip(),
            comment=comment,
            admin_comment=admin_comment,
            submit_line=submit_line,
            state=_state(state) or "",
            submit_time=submit_time,
            start_time=start_time if self._has_start else start_time or submit_time,
            end_time=end_time,
            elapsed_s=elapsed_s,
            cpu_time_s=_cpu_time(cpu_time),
            time_limit_s=((_count(raw_limit) or 0) * MINUTE if raw_limit else _duration(limit)) or None,
            nodes=nodes,
            cpus=cpus,
            requested_cpus=requested_cpus,
            asked_mib=asked_mib,
            allocated_mib=allocated_mib,
            gpus=gpus,
            steps=[],
            raw_job_id=raw_job_id,
            energy_j=energy_j,
            node_list=_word(node_list) or "",
            backfilled="SchedBackfill" in flags,
        )


@lru_cache(maxsize=4096)
def _step_kind(cells: tuple[str, ...]) -> tuple[int, int | None, bool]:
    state, nodes, tasks = cells
    return _count(nodes) or 1, _count(tasks), _state(state) == "OUT_OF_MEMORY"


@lru_cache(maxsize=4096)
def _shape(cells: tuple[str, ...]) -> tuple[int, int, int, float, float, Gpus]:
    """Nodes, CPUs, requested CPUs, the memory per node that was asked and that was allocated, and GPUs."""
    asked, asked_nodes, asked_cpus = _resources(cells[4]) or _NO_RESOURCES
    given, given_nodes, given_cpus = _resources(cells[5]) or _NO_RESOURCES
    nodes = _count(cells[0]) or given_nodes or asked_nodes or 1
    cpus = _count(cells[1]) or given_cpus or _count(cells[2]) or asked_cpus or 1
    asked_mib, given_mib = (
        size if form == "n" else size * (cpus if form == "c" else 1) / nodes
        for size, form in (_requested_mib(cells[3]) or asked, given)
    )
    return (
        nodes,
        cpus,
        _count(cells[2]) or asked_cpus or cpus,
        asked_mib,
        given_mib,
        _gpus(cells[5] or cells[4]) or Gpus(),
    )
