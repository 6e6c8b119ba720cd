"""The harm done and the savings made by a set of limits. docs/replay.md defines the figures."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd
import pyarrow
from msgspec import Struct
from msgspec.structs import fields

from feature_store.readers.parquet import BATCH_ROWS, PackedRuns, PackedTable, columns_of, schema_of, tables_of
from feature_store.records import Run
from job_submit.policy.outcomes import outgrows
from job_submit.replay.job_table import LIMIT_COLUMNS, RUN_COLUMNS, with_outcomes


class Fitted(Struct, frozen=True, gc=False):
    """A run, and the limits that some rule gave it or would have."""

    run: Run
    memory_mib: float | None
    time_limit_s: int | None
    reason: str = ""
    kill_chance: float = 0
    # Its memory is a loan, so it is never killed, but may wait for room on a full node.
    lent: bool = False
    paused_s: int = 0
    # Its time limit is only what the scheduler plans with.
    planned: bool = False

    @property
    def memory_capped(self) -> bool:
        return (self.memory_mib or 0) < (self.run.requested_memory_mib or 0)

    @property
    def killed(self) -> bool:
        return not self.lent and outgrows(self.run, self.memory_mib)


_LIMITS = schema_of(fields(Fitted)[1:])


def pack_limits(jobs: Iterable[Fitted]) -> PackedTable:
    """All but their runs, which every policy shares."""
    return PackedTable(tables_of(map(attrgetter(*_LIMITS.names), jobs), _LIMITS), _LIMITS)


class PackedJobs(Sequence[Fitted]):
    """Many jobs in columns, so that millions fit. Indexing is slow."""

    def __init__(self, runs: PackedRuns, limits: PackedTable) -> None:
        self.runs, self.limits = runs, limits

    @classmethod
    def of(cls, jobs: Iterable[Fitted]) -> "PackedJobs":
        if isinstance(jobs, cls):
            return jobs
        jobs = list(jobs)
        return cls(PackedRuns.of(job.run for job in jobs), pack_limits(jobs))

    @classmethod
    def as_requested(cls, runs: PackedRuns) -> "PackedJobs":
        batches = runs.columns("requested_memory_mib", "time_limit_s").to_batches(BATCH_ROWS)
        defaults = [field.default for field in fields(Fitted)[3:]]
        tables = (
            pyarrow.table([*batch.columns, *(pyarrow.repeat(each, len(batch)) for each in defaults)], schema=_LIMITS)
            for batch in batches
        )
        return cls(runs, PackedTable(tables, _LIMITS))

    def __len__(self) -> int:
        return len(self.runs)

    def __iter__(self) -> Iterator[Fitted]:
        runs = iter(self.runs)
        for batch in self.limits.batches():
            yield from map(Fitted, islice(runs, len(batch)), *columns_of(batch))

    def __getitem__(self, at: int | slice) -> Any:
        return list(self)[at]


def job_table(jobs: Iterable[Fitted]) -> pd.DataFrame:
    packed = PackedJobs.of(jobs)
    table = packed.limits.columns().to_pandas().rename(columns={"memory_mib": "given_mib", "time_limit_s": "given_s"})
    table = table.assign(killed=False).astype(LIMIT_COLUMNS)
    for name, kind in RUN_COLUMNS.items():
        table[name] = packed.runs.columns(name)[name].to_pandas().astype(kind)
    table = with_outcomes(table, untried=True)
    return table.assign(rerun=table.killed, enforced=False, in_shadow=False, changed=False, in_control_group=False)


class MemoryScore(Struct, frozen=True, kw_only=True):
    jobs: int
    killed_jobs: int
    # Jobs whose lower limit was never tried, and that have no trusted peak. They count neither as harmed nor as spared.
    unknown_jobs: int = 0
    # None if all jobs with a lower limit are such.
    killed: float | None
    # To kills and to pauses.
    core_hours_lost: float | None
    paused_jobs: int
    paused: float | None
    # In core-hours, where `core_hours_lost` is a share.
    core_hours_paused: float
    waste_cut: float
    gib_hours_saved: float
    capped: float
    raised: float
    short_jobs: int
    short_jobs_saved: float


class TimeScore(Struct, frozen=True, kw_only=True):
    jobs: int
    extended: float
    accuracy: float
    capped: float


def share(part: float, whole: float) -> float:
    return float(part / whole) if whole else 0


def is_harm_known(jobs: pd.DataFrame) -> bool:
    return not jobs.harm_unknown.any() or bool((jobs.memory_capped & ~jobs.harm_unknown).any())


def memory_score(jobs: pd.DataFrame) -> MemoryScore | None:
    measured, killed, paused = jobs.measured, jobs.measured & jobs.killed, jobs.paused_s > 0
    if not measured.any():
        return None
    # What a run that Slurm killed would have needed is unknown, so it cannot be counted as saved.
    short = measured & (jobs.peak_memory_mib > jobs.requested_memory_mib)
    saved = float((jobs.waste_as_requested - jobs.waste).sum())
    judged, is_known = measured & ~jobs.harm_unknown, is_harm_known(jobs)
    return MemoryScore(
        jobs=int(measured.sum()),
        killed_jobs=int(killed.sum()),
        unknown_jobs=int(jobs.harm_unknown.sum()),
        killed=share(killed.sum(), judged.sum()) if is_known else None,
        core_hours_lost=share(jobs.core_hours_lost[judged].sum(), jobs.core_hours[judged].sum()) if is_known else None,
        paused_jobs=int(paused.sum()),
        paused=share(paused[judged].sum(), judged.sum()) if is_known else None,
        core_hours_paused=float(jobs.core_hours_paused.sum()),
        waste_cut=share(saved, jobs.waste_as_requested.sum()),
        gib_hours_saved=saved,
        capped=float(jobs.memory_capped[measured].mean()),
        raised=float(jobs.memory_raised[measured].mean()),
        short_jobs=int(short.sum()),
        short_jobs_saved=share((short & (jobs.given_mib >= jobs.peak_memory_mib)).sum(), short.sum()),
    )


def time_score(jobs: pd.DataFrame) -> TimeScore | None:
    limited = jobs.time_limit_s > 0
    if not limited.any():
        return None
    used, limit = jobs.elapsed_s.clip(upper=jobs.time_limit_s)[limited], jobs.given_s.fillna(jobs.time_limit_s)[limited]
    return TimeScore(
        jobs=len(used),
        extended=float((used > limit).mean()),
        accuracy=float((np.minimum(used, limit) / np.maximum(used, limit)).mean()),
        capped=float(jobs.time_capped[limited].mean()),
    )
