"""Reads the Standard Workload Format of the Parallel Workloads Archive."""

import re
from collections.abc import Iterator
from typing import TextIO

from feature_store.features.families import identify
from feature_store.readers.accounting import MAX_COUNT
from feature_store.readers.counts import ReadCounts
from feature_store.readers.rows import numbered_lines
from feature_store.records import Run

FIELD_COUNT = 18
_HEADER = re.compile(r";\s*(UnixStartTime|MaxProcs):\s*(\d{1,10})\b")
_STATES = {0: "FAILED", 5: "CANCELLED"}
_DIGITS_TO_LETTERS = str.maketrans("0123456789", "abcdefghij")


def looks_like_swf(head: str) -> bool:
    return bool(re.match(r"\s*(?:;[^;\n]*\n|;\s*\w+:|(?:-?[\d.]+[ \t]+){17}-?[\d.]+\s)", head))


def read_swf(stream: TextIO, counts: ReadCounts, header: dict[str, int]) -> Iterator[Run]:
    """Fills `header` with the log's UnixStartTime and MaxProcs."""
    for number, line in numbered_lines(stream):
        if not (text := line.strip()) or text[0] == ";":
            if match := _HEADER.match(text):
                header[match[1]] = int(match[2])
            continue
        counts.rows += 1
        try:
            fields = [*map(int, map(float, text.split()))]
        except (ValueError, OverflowError):
            fields = []
        if len(fields) != FIELD_COUNT or sum(fields[1:4]) > MAX_COUNT or max(fields) > MAX_COUNT or fields[1] < 0:
            counts.skip(f"not {FIELD_COUNT} numbers", f"line {number}")
        elif fields[3] <= 0 or max(fields[4], fields[7]) <= 0:
            counts.skip("never started", f"line {number}")
        else:
            yield _run(fields, header.get("UnixStartTime", 0))


def _run(fields: list[int], origin: int) -> Run:
    job_id, submit, wait, elapsed_s, given_cpus, cpu_s, used_kib, asked_cpus, limit_s, asked_kib = fields[:10]
    status, user, group, program, queue = fields[10:15]
    cpus = asked_cpus if asked_cpus > 0 else given_cpus
    # The program's number is its identity, so it must not be dropped from the name as a tag would be.
    name = f"program-{str(program).translate(_DIGITS_TO_LETTERS)}" if program >= 0 else ""
    identity = identify(str(user), name)
    timed_out = status != 1 and 0 < limit_s <= elapsed_s
    start_time = origin + submit + max(wait, 0)
    return Run(
        cluster="",
        job_id=str(job_id),
        submit_time=origin + submit,
        start_time=start_time,
        end_time=start_time + elapsed_s,
        user=str(user),
        account=str(group) if group >= 0 else "",
        partition=str(queue) if queue >= 0 else "",
        name=name,
        family=identity.family,
        program=identity.program,
        state="TIMEOUT" if timed_out else _STATES.get(status, "COMPLETED"),
        cpus=cpus,
        requested_cpus=cpus,
        # The log gives memory in KiB for each processor and has no nodes, so a job counts as one node.
        requested_memory_mib=asked_kib * cpus / 1024 if asked_kib > 0 else None,
        peak_memory_mib=used_kib * cpus / 1024 if used_kib > 0 else None,
        peak_trusted=used_kib > 0,
        time_limit_s=limit_s if limit_s > 0 else None,
        elapsed_s=elapsed_s,
        cpu_time_s=cpu_s * cpus if cpu_s > 0 else None,
        timed_out=timed_out,
    )
