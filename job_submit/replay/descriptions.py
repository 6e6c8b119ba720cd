"""The first stage of a replay: what was known of each job when it was submitted, worked out user by user.

A job's features come from its owner's runs and its program's, as they were recorded, so they hold for every policy.
"""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import count
from math import ceil
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow
from msgspec.structs import astuple
from numpy.typing import NDArray
from pyarrow.compute import field

from feature_store.features.families import NO_KEY
from feature_store.features.unfinished import as_submitted
from feature_store.readers.parquet import PackedRuns
from feature_store.records import Run
from feature_store.resource import RESOURCES
from job_submit.replay.workers import Advance, Workers
from trainer.features.inputs import CURRENT
from trainer.model.forecast import Forecast, PastRuns
from trainer.training.dataset import OUTCOME, Dataset, outcome_of
from trainer.training.family_sizes import FormulasOf
from trainer.training.past import Past, as_described

Records = NDArray[Any]

# Bounds the memory of a task, as far as one user's runs allow.
JOBS_IN_PART = 500_000
# Users differ in the work that each of their jobs takes, which smaller parts even out.
PARTS_FOR_WORKER = 2
# The jobs of a burst share one description.
_DESCRIPTION = np.dtype(
    [
        ("inputs", "<f4", (len(RESOURCES), CURRENT.width)),
        ("past", "<f8", (len(RESOURCES), len(PastRuns.__struct_fields__))),
        ("name_ended_at", "<f8"),
    ]
)
# A place is the row in a part, times the number of parts, plus that part.
_JOB = np.dtype([("place", "<i8"), ("outcome", OUTCOME)])


class Described(NamedTuple):
    """Files, which every later task can read. Jobs are numbered in order of submission."""

    jobs: Path
    parts: list[Path]

    def read(self, numbers: slice | NDArray[Any]) -> tuple[Records, Records, NDArray[Any]]:
        """These jobs, their distinct descriptions, and which of those each job has."""
        jobs = np.array(np.load(self.jobs, mmap_mode="r")[numbers])
        places, which = np.unique(jobs["place"], return_inverse=True)
        descriptions = np.empty(len(places), _DESCRIPTION)
        rows, parts = np.divmod(places, len(self.parts))
        for part in np.unique(parts):
            descriptions[parts == part] = np.memmap(self.parts[part], _DESCRIPTION, "r")[rows[parts == part]]
        return jobs, descriptions, which

    def dataset(self, numbers: NDArray[Any]) -> Dataset:
        jobs, descriptions, which = self.read(numbers)
        return Dataset(descriptions["inputs"][which], jobs["outcome"])


def describe(runs: PackedRuns, formulas_of: FormulasOf, workers: Workers, directory: Path) -> Described:
    described, jobs = Described(jobs=directory / "jobs.npy", parts=[]), np.empty(len(runs), _JOB)
    users = runs.columns("user")["user"].to_pandas()
    # The same number for each worker, so that none is idle in the last round.
    rounds = max(PARTS_FOR_WORKER, ceil(len(runs) / JOBS_IN_PART / workers.size))
    parts = _even_parts(Counter(users.value_counts().to_dict()), rounds * workers.size)
    results = workers.map("Describing jobs", len(runs), partial(_describe, runs, formulas_of, directory), parts)
    for part, (path, their_jobs) in enumerate(results):
        their_jobs["place"] = their_jobs["place"] * len(parts) + part
        jobs[users.isin(parts[part]).to_numpy()] = their_jobs
        described.parts.append(path)
    np.save(described.jobs, jobs)
    return described


def _even_parts(jobs_by_user: Counter[str], most: int) -> list[list[str]]:
    parts: list[list[str]] = [[] for _ in range(min(most, len(jobs_by_user)))]
    sizes = [0] * len(parts)
    for user, jobs in jobs_by_user.most_common():
        parts[smallest := sizes.index(min(sizes))].append(user)
        sizes[smallest] += jobs
    return parts


def _describe(
    runs: PackedRuns, formulas_of: FormulasOf, directory: Path, users: list[str], advance: Advance
) -> tuple[Path, Records]:
    past, ours = Past(formulas_of), set(users)
    is_ours = field("user").isin(users)
    programs = set(runs.columns("user", "program").filter(is_ours)["program"].unique().to_pylist()) - {NO_KEY}
    is_needed = is_ours | field("program").isin(pyarrow.array(programs, pyarrow.int64()))

    def learn(run: Run) -> None:
        (past.add if run.user in ours else past.history.add_to_program)(run)

    def jobs(file: IO[bytes]) -> Iterator[tuple[object, ...]]:
        latest: dict[str, tuple[Forecast, int]] = {}
        rows, submitted = count(), (run for run in as_submitted(runs.where(is_needed), learn) if run.user in ours)
        for run, known in as_described(past, submitted):
            if run.user not in latest or latest[run.user][0] is not known:
                description = known.inputs, [*map(astuple, known.past)], known.name_ended_at
                file.write(np.array(description, _DESCRIPTION).tobytes())
                latest[run.user] = known, next(rows)
            yield latest[run.user][1], outcome_of(run, run.end_time)
            advance(1)

    # Under a new name, since a task that was given up for lost may yet be writing.
    with NamedTemporaryFile(dir=directory, delete=False) as file:
        return Path(file.name), np.fromiter(jobs(file), _JOB)
