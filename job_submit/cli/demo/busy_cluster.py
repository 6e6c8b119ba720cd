"""Queues generated jobs on a small made-up cluster, whose memory runs out before its CPUs do."""

import heapq
import random
from collections.abc import Iterator

from feature_store.units import DAY, HOUR, MINUTE
from job_submit.cli.demo.history import HEADER, KINDS, PARTITION, Kind, accounting_rows, drawn_run

NODES, NODE_CPUS, NODE_MIB = 2, 64, 256_000
# For each of KINDS.
_WEIGHTS = (3, 5, 1, 2, 0.15, 4)
# All are submitted in working hours, and they book this share of the cluster's memory over the whole day.
_LOAD, _WORKING_S = 0.8, 9 * HOUR


def shown_nodes() -> Iterator[str]:
    """Lines as `scontrol -o show nodes` prints them."""
    for node in range(NODES):
        yield f"NodeName=n{node} CPUTot={NODE_CPUS} RealMemory={NODE_MIB} Partitions={PARTITION}"


def busy_export(count: int, until: float) -> Iterator[str]:
    """Lines as `sacct -P` prints them, for jobs that have all ended by `until`."""
    generator = random.Random(0)
    runs = [drawn_run(kind, generator) for kind in generator.choices(KINDS, _WEIGHTS, k=count)]
    days = max(1, round(sum(run.asked_mib * run.uses_s for run, _ in runs) / (_LOAD * NODES * NODE_MIB * DAY)))
    submits = sorted(generator.randrange(days) * DAY + 8 * HOUR + generator.randrange(_WORKING_S) for _ in runs)
    started = _schedule([run for run, _ in runs], submits)
    last_end = max(start + runs[index][0].uses_s for index, (start, _) in started.items())
    origin = int((until - last_end - MINUTE) // DAY * DAY)
    yield f"{HEADER}|NodeList"
    for index, (run, state) in enumerate(runs):
        start, node = started[index]
        for row in accounting_rows(index + 1, run, state, origin + submits[index], origin + start):
            yield f"{row}|n{node}"


def _schedule(runs: list[Kind], submits: list[int]) -> dict[int, tuple[int, int]]:
    """Each run's start and node. Whatever fits starts, the oldest first."""
    events = [(time, index) for index, time in enumerate(submits)]
    cpus, mib = [NODE_CPUS] * NODES, [NODE_MIB] * NODES
    waiting: list[int] = []
    started: dict[int, tuple[int, int]] = {}
    while events:
        now, index = heapq.heappop(events)
        if index in started:
            cpus[started[index][1]] += runs[index].cpus
            mib[started[index][1]] += runs[index].asked_mib
        else:
            waiting.append(index)
        for index in list(waiting):
            run = runs[index]
            if roomy := [node for node in range(NODES) if run.cpus <= cpus[node] and run.asked_mib <= mib[node]]:
                waiting.remove(index)
                started[index] = now, roomy[0]
                cpus[roomy[0]] -= run.cpus
                mib[roomy[0]] -= run.asked_mib
                heapq.heappush(events, (now + round(run.uses_s), index))
    return started
