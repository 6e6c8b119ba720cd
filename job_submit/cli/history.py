"""Reads job history for a command: from exports, with a progress bar and a report, or from the store."""

import io
import os
import sys
from array import array
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple, cast

from msgspec.structs import replace

from feature_store.errors import SlurmfitError
from feature_store.readers.accounting import DEFAULT_SAMPLE_INTERVAL_S
from feature_store.readers.columns import EXPORT_COMMAND
from feature_store.readers.counts import ReadCounts
from feature_store.readers.exports import Export
from feature_store.records import UNNAMED_CLUSTER, Run, detail_of
from job_submit.cli.history_options import given_date_order
from job_submit.cli.invocation import Invocation
from job_submit.reports.output import progress_bar, warn

_RUNS_BETWEEN_UPDATES = 2000


class ExportFile:
    def __init__(self, path: Path, columns: str | None, sample_interval_s: int | None) -> None:
        self.path, self.counts = path, ReadCounts()
        self.swf_header: dict[str, int] = {}
        self._columns = columns.split(",") if columns else []
        self._sample_interval_s = sample_interval_s or DEFAULT_SAMPLE_INTERVAL_S

    def runs(self) -> Iterator[Run]:
        with nullcontext(sys.stdin.buffer) if str(self.path) == "-" else self.path.open("rb") as opened:
            file = cast(io.BufferedReader, opened)
            export = Export(
                name=str(self.path),
                file=file,
                columns=self._columns,
                sample_interval_s=self._sample_interval_s,
                counts=self.counts,
                swf_header=self.swf_header,
                date_order=given_date_order(),
            )
            size, shown = os.fstat(file.fileno()).st_size if file.seekable() else 0, 0
            with progress_bar(f"Reading {self.path.name}", size or None) as advance:
                for run in export.runs():
                    yield run
                    if size and not self.counts.runs % _RUNS_BETWEEN_UPDATES:
                        advance(file.tell() - shown)
                        shown = file.tell()


def warn_of_gaps(name: str, counts: ReadCounts, expect_peaks: bool = True) -> None:
    for line in counts.skipped_lines():
        warn(f"{name}: {line}")
    gaps = []
    if expect_peaks and counts.runs:
        gaps = [
            gap
            for known, gap in (
                (
                    counts.measured,
                    "no run has a usable memory peak, so nothing can be learnt of memory from it. Peaks need "
                    "JobAcctGatherType set and the step rows (no -X)",
                ),
                (
                    counts.named,
                    "no run has a JobName, so all of a user's jobs count as alike, and none as like a new job",
                ),
                (counts.with_memory, "no run has a ReqMem or AllocTRES, so no request for memory can be judged"),
                (counts.with_time_limit, "no run has a Timelimit, so no time limit can be judged"),
            )
            if not known
        ]
    if cut := " and ".join(sorted(counts.cut_columns)):
        gaps.append(f"sacct cut values of {cut} short, so different ones count as one, and none matches a new job's")
    for gap in gaps:
        warn(f"{name}: {gap}.")
    if gaps:
        warn(f"{name}: this export has all that is needed: {EXPORT_COMMAND}")


class ClusterHistory(NamedTuple):
    cluster: str
    # In order of submission.
    runs: Sequence[Run]
    logged_cpus: int | None


def load_history(invocation: Invocation, paths: Sequence[Path], columns: str | None) -> list[ClusterHistory]:
    """With no paths, the local cluster's runs in the store."""
    from feature_store.readers.parquet import PackedRuns

    if not paths:
        return [ClusterHistory(invocation.cluster, _stored_runs(invocation), None)]
    settings, details = invocation.config.settings, array("q")
    files = [ExportFile(path, columns, settings.ingest.sample_interval) for path in paths]

    def read() -> Iterator[Run]:
        for file in files:
            for run in file.runs():
                details.append(detail_of(run))
                yield run if run.cluster else replace(run, cluster=settings.cluster or UNNAMED_CLUSTER)
            warn_of_gaps(str(file.path), file.counts, expect_peaks=not file.swf_header)

    if not (runs := PackedRuns.of(read())):
        raise SlurmfitError(f"there is no finished job in {paths[0]}. Export history with: {EXPORT_COMMAND}")
    logged_cpus = {name: value for file in files for name, value in file.swf_header.items()}.get("MaxProcs")
    key = ["cluster", "job_id", "submit_time"]
    copies = runs.columns(*key).to_pandas().assign(detail=details)
    best = copies.loc[copies.groupby(key, sort=False).detail.idxmax()].sort_values("submit_time", kind="stable")
    return [
        ClusterHistory(cluster, runs.taken(rows.index.to_numpy()), logged_cpus)
        for cluster, rows in best.groupby("cluster")
    ]


def load_one_history(invocation: Invocation, paths: Sequence[Path], columns: str | None) -> ClusterHistory:
    history, *others = load_history(invocation, paths, columns)
    if others:
        raise SlurmfitError("the exports hold several clusters. Export one with sacct -M, and take each by itself.")
    return history


def _stored_runs(invocation: Invocation) -> Sequence[Run]:
    from feature_store.db.run_table import read_runs
    from feature_store.db.schema import runs
    from feature_store.readers.parquet import PackedRuns

    cluster = invocation.cluster
    with invocation.store.transaction() as connection:
        found = PackedRuns.of(read_runs(connection, runs.c.cluster == cluster))
    if not found:
        raise SlurmfitError("the store has no job runs. Run `slurmfit ingest`, or name an export.")
    return found
