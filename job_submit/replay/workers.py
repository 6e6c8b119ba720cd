"""Runs a replay's tasks: in this process, on this machine's cores, or as jobs on the site's own cluster."""

import multiprocessing
import pickle
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache, partial
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import Any, NamedTuple, TypeVar

import cloudpickle

from feature_store.errors import SlurmfitError
from feature_store.processes import process_pool
from feature_store.records import submission_id

T = TypeVar("T")
R = TypeVar("R")
Advance = Callable[[int], object]

ATTEMPTS = 3
# Starting a worker takes a second, so stages share them. But Python keeps the memory that it grew to, so a stage of
# this many jobs ends its workers.
LARGE_STAGE = 1_000_000
# sbatch's own variables, such as SBATCH_PARTITION and SBATCH_TIMELIMIT, override these.
_SLURM_JOB = {"job_name": "slurmfit-replay", "mem": "4G", "time": 240, "use_srun": False, "wckey": None}


class Workers(NamedTuple):
    size: int = 1
    on_slurm: bool = False
    # Takes a label and a total.
    progress: Callable[[str, int], AbstractContextManager[Advance]] = lambda *_: nullcontext(int)

    @contextmanager
    def directory(self) -> Iterator[Path]:
        """For what tasks hand on. Compute nodes are likelier to see the working directory than the temporary one."""
        parent = Path.cwd() if self.on_slurm else None
        with TemporaryDirectory(prefix="slurmfit-replay-", dir=parent, ignore_cleanup_errors=True) as name:
            yield Path(name)

    def map(self, label: str, total: int, work: Callable[[T, Advance], R], tasks: Sequence[T]) -> list[R]:
        """A task that is lost is run again. Over all tasks, the amounts by which `work` advances add up to `total`."""
        with self.progress(label, total) as advance:
            if self.size == 1 and not self.on_slurm:
                return [work(task, advance) for task in tasks]
            # Each of Slurm's jobs waits in the queue and starts Python afresh, so it takes a share of the tasks.
            count = min(self.size, len(tasks)) if self.on_slurm else len(tasks)
            with self.directory() as directory:
                files = [directory / str(at) for at in range(count)]
                for at, file in enumerate(files):
                    file.write_bytes(cloudpickle.dumps((work, tasks[at::count])))
                self._complete(files, directory, advance)
                if total >= LARGE_STAGE:
                    _end_pool()
                results = [pickle.loads(_result_of(file).read_bytes()) for file in files]
            return [results[at % count][at // count] for at in range(len(tasks))]

    def _complete(self, files: list[Path], directory: Path, advance: Advance) -> None:
        from submitit.core.utils import UncompletedJobError

        shown, cause = 0, ""
        for _ in range(ATTEMPTS):
            calls = [partial(_run, file) for file in files if not _result_of(file).exists()]
            if not calls:
                return
            try:
                with (_as_jobs if self.on_slurm else self._as_processes)(calls, directory) as submitted:
                    running = submitted
                    while running:
                        time.sleep(1 if self.on_slurm else 0.05)
                        running = [future for future in running if not future.done()]
                        advance(more := sum(path.stat().st_size for path in directory.glob("*.done")) - shown)
                        shown += more
                    for future in submitted:
                        future.result()
                    return
            except (BrokenExecutor, UncompletedJobError) as error:
                cause = " ".join(str(error).split())
        fix = "Check that the nodes see this directory and this slurmfit" if self.on_slurm else "Try fewer --workers"
        raise SlurmfitError(f"a task of the replay failed {ATTEMPTS} times: {cause} {fix}.")

    @contextmanager
    def _as_processes(self, calls: Sequence[Callable[[], object]], _: Path) -> Iterator[list[Any]]:
        try:
            yield [_kept_pool(self.size).submit(call) for call in calls]
        except BaseException:
            _end_pool()
            raise


ALONE = Workers()
_kept_pool = lru_cache(maxsize=1)(process_pool)


def _end_pool() -> None:
    _kept_pool.cache_clear()
    for process in multiprocessing.active_children():
        process.kill()
        process.join()


@contextmanager
def _as_jobs(calls: Sequence[Callable[[], object]], directory: Path) -> Iterator[list[Any]]:
    from submitit import SlurmExecutor

    if not SlurmExecutor.affinity() > 0:
        raise SlurmfitError("--on-slurm needs Slurm's commands. Run it on a login node.")
    executor = SlurmExecutor(directory)
    executor.update_parameters(**_SLURM_JOB)
    jobs = executor.submit_array(list(calls))
    try:
        yield jobs
    except BaseException:
        # All are one array.
        subprocess.run(["scancel", "--quiet", "--full", "--signal=KILL", submission_id(jobs[0].job_id)], timeout=60)
        raise


def _run(file: Path) -> None:
    """Tasks and results pass as files, since a process that is killed amid a long message would hang its pipe."""
    with file.open("rb") as content:
        work, tasks = pickle.load(content)
    # Its size shows how far the work has come, from any machine.
    with file.with_suffix(".done").open("wb", buffering=256) as progress:
        results = [work(task, lambda amount: progress.write(bytes(amount))) for task in tasks]
    with NamedTemporaryFile(dir=file.parent, delete=False) as draft:
        pickle.dump(results, draft)
    Path(draft.name).replace(_result_of(file))


def _result_of(file: Path) -> Path:
    return file.with_suffix(".result")
