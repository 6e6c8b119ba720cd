"""Reads sacct --json one job at a time, in the shapes of Slurm 21.08 to 26.05."""

import re
from collections.abc import Iterator
from typing import Any, TextIO

import ijson

from feature_store.errors import SlurmfitError
from feature_store.readers.accounting import PER_CPU_FLAG, Job, requested_mhz
from feature_store.readers.columns import EXPORT_COMMAND
from feature_store.readers.counts import ReadCounts
from feature_store.readers.gpus import gpus_in
from feature_store.readers.peaks import Step
from feature_store.units import MINUTE

MAX_JOB_BYTES = 64 * 2**20
_START = re.compile(r"\s*(\[\s*)?\{")
_TELLING_KEY = re.compile(r'"(jobs|job_id|account)"\s*:')
_NO_VALUE = (2**32 - 2, 2**32 - 1, 2**64 - 2, 2**64 - 1)


class _MeteredSource:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.bytes_in_job = 0

    def read(self, size: int) -> bytes:
        chunk = self._stream.read(size).encode()
        self.bytes_in_job += len(chunk)
        if self.bytes_in_job > MAX_JOB_BYTES:
            raise SlurmfitError(f"a job takes more than {MAX_JOB_BYTES >> 20} MiB of JSON, the limit. Use sacct -P.")
        return chunk


def path_of_jobs(head: str) -> str | None:
    """As ijson writes it. None if the text is not JSON. jq may have put the jobs in a list, or one after another."""
    if not (start := _START.match(head)):
        return None
    is_wrapped = not (key := _TELLING_KEY.search(head)) or key[1] == "jobs"
    return ".".join(["item"] * bool(start[1]) + ["jobs.item"] * is_wrapped)


def read_sacct_json(stream: TextIO, path: str, counts: ReadCounts) -> Iterator[Job]:
    source = _MeteredSource(stream)
    count = 0
    try:
        for count, record in enumerate(ijson.items(source, path, multiple_values=True), start=1):
            source.bytes_in_job = 0
            counts.rows += 1
            try:
                yield _job(record, f"job {count}")
            except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
                counts.skip("not a job as sacct --json prints it", f"job {count}")
    except (ijson.JSONError, EOFError):
        if not count:
            # The parser's own message can quote the text nearby, which may be a command line or a script.
            raise SlurmfitError(f"it is not valid JSON. Export it again with: {EXPORT_COMMAND}") from None
        counts.skip("the JSON is cut short or broken", f"after job {count}")


def _number(value: Any) -> int | None:
    """Slurm 23.02 wrapped numbers in objects."""
    if isinstance(value, dict):
        value = value.get("number") if value.get("set") and not value.get("infinite") else None
    return None if value is None or value in _NO_VALUE or int(value) < 0 else int(value)


def _state(value: Any) -> str:
    flags = [value] if isinstance(value, str) else list(value)
    return next((flag for flag in flags if flag in ("REQUEUED", "RESIZING")), flags[0] if flags else "")


def _tres(entries: Any, kind: str) -> int:
    return next((_number(entry["count"]) or 0 for entry in entries or () if entry["type"] == kind), 0)


def _gres(entries: Any) -> dict[str, int]:
    counts = {f"gres/{entry['name']}": _number(entry["count"]) for entry in entries or () if entry["type"] == "gres"}
    return {name: count for name, count in counts.items() if count is not None}


def _job_id(record: Any) -> str:
    array, het = record.get("array") or {}, record.get("het") or {}
    if array.get("job_id") and (task := _number(array.get("task_id"))) is not None:
        return f"{int(array['job_id'])}_{task}"
    if het.get("job_id") and (offset := _number(het.get("job_offset"))) is not None:
        return f"{int(het['job_id'])}+{offset}"
    return str(int(record["job_id"]))


def _cpu_time_s(record: Any) -> int:
    return _number((record["time"].get("total") or {}).get("seconds")) or 0


def _job(record: Any, place: str) -> Job:
    time, comments, steps = record["time"], record.get("comment") or {}, record.get("steps") or ()
    asked, given = record["tres"].get("requested"), record["tres"].get("allocated")
    nodes = _number(record.get("allocation_nodes")) or _tres(given, "node") or 1
    cpus = _tres(given, "cpu") or _tres(asked, "cpu") or 1
    asked_mib = _tres(asked, "mem")
    job = Job(
        place=place,
        cluster=str(record.get("cluster") or ""),
        job_id=_job_id(record),
        user=str(record.get("user") or ""),
        account=str(record.get("account") or ""),
        partition=str(record.get("partition") or ""),
        qos=str(record.get("qos") or ""),
        name=str(record.get("name") or "").strip(),
        comment=str(comments.get("job") or ""),
        admin_comment=str(comments.get("administrator") or ""),
        submit_line=str(record.get("submit_line") or ""),
        state=_state(record["state"]["current"]),
        submit_time=_number(time["submission"]) or None,
        start_time=_number(time["start"]) or None,
        end_time=_number(time["end"]) or None,
        elapsed_s=_number(time["elapsed"]) or 0,
        cpu_time_s=_cpu_time_s(record) or sum(map(_cpu_time_s, steps)),
        time_limit_s=(_number(time.get("limit")) or 0) * MINUTE or None,
        nodes=nodes,
        cpus=cpus,
        requested_cpus=_tres(asked, "cpu") or cpus,
        asked_mib=(asked_mib if asked_mib < PER_CPU_FLAG else (asked_mib - PER_CPU_FLAG) * cpus) / nodes,
        allocated_mib=_tres(given, "mem") / nodes,
        gpus=gpus_in(_gres(given)),
        steps=[],
        raw_job_id=_number(record.get("job_id")),
        energy_j=_tres(given, "energy"),
        node_list=str(record.get("nodes") or ""),
        backfilled="STARTED_ON_BACKFILL" in (record.get("flags") or ()),
    )
    for step in steps:
        job.add(_step(step))
    return job


def _step(record: Any) -> Step:
    # Slurm files what a step read in, and its memory, under "requested".
    usage = (record.get("tres") or {}).get("requested") or {}
    name = record["step"]["id"]
    gres = _gres(usage.get("total"))
    frequency = (record.get("CPU") or {}).get("requested_frequency") or {}
    return Step(
        name=str(name["step_id"] if isinstance(name, dict) else name).rpartition(".")[2],
        start_time=_number(record["time"].get("start")) or None,
        elapsed_s=_number(record["time"].get("elapsed")) or 0,
        nodes=_number(record["nodes"].get("count")) or 1,
        tasks=_number(record["tasks"].get("count")),
        node_list=str(record["nodes"].get("range") or ""),
        largest_task_mib=_tres(usage.get("max"), "mem") / 2**20 or None,
        all_tasks_mib=_tres(usage.get("total"), "mem") / 2**20 or None,
        out_of_memory=_state(record["state"]) == "OUT_OF_MEMORY",
        gpu_percent=gres.get("gres/gpuutil"),
        gpu_memory_mib=gres["gres/gpumem"] / 2**20 if "gres/gpumem" in gres else None,
        frequency_mhz=requested_mhz(_number(frequency.get("max"))),
    )
