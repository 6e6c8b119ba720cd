"""Runs a replay's tasks: in this process, on this machine's cores, or as jobs on the site's own cluster."""

import gc
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TypeVar

from feature_store.errors import SlurmfitError
from feature_store.records import submission_id

T, R = TypeVar("T"), TypeVar("R")
Advance = Callable[[int], object]

ATTEMPTS = 3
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
                calls = {at: partial(_run, work, tasks[at::count], directory / f"{at}.done") for at in range(count)}
                results = self._completed(calls, directory, advance)
            return [results[at % count][at // count] for at in range(len(tasks))]

    def _completed(self, calls: dict[int, "partial[R]"], directory: Path, advance: Advance) -> dict[int, R]:
        from submitit.core.utils import UncompletedJobError

        results: dict[int, R] = {}
        shown, cause = 0, ""
        for _ in range(ATTEMPTS):
            missing = {at: call for at, call in calls.items() if at not in results}
            try:
                with (_as_jobs if self.on_slurm else self._as_processes)([*missing.values()], directory) as futures:
                    is_done = False
                    while not is_done:
                        time.sleep(1 if self.on_slurm else 0.05)
                        is_done = all(future.done() for future in futures)
                        advance(more := sum(path.stat().st_size for path in directory.glob("*.done")) - shown)
                        shown += more
                    failed = [future for future in futures if future.exception()]
                    results |= {
                        at: each.result() for at, each in zip(missing, futures, strict=True) if each not in failed
                    }
                    if not failed:
                        return results
                    raise failed[0].exception()
            except (BrokenExecutor, UncompletedJobError) as error:
                cause = " ".join(str(error).split())
        fix = "Check that the nodes see this directory and this slurmfit" if self.on_slurm else "Try fewer --workers"
        raise SlurmfitError(f"a task of the replay failed {ATTEMPTS} times: {cause} {fix}.")

    @contextmanager
    def _as_processes(self, calls: Sequence[Callable[[], object]], _: Path) -> Iterator[list[Any]]:
        from loky import get_reusable_executor

        pool = get_reusable_executor(self.size, timeout=60, initializer=_start_worker)
        try:
            yield [pool.submit(call) for call in calls]
        except BaseException:
            pool.shutdown(kill_workers=True)
            raise


ALONE = Workers()


def _start_worker() -> None:
    # Ctrl-C is left to the parent, which ends its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.set_threshold(200_000)


@contextmanager
def _as_jobs(calls: Sequence[Callable[[], object]], directory: Path) -> Iterator[list[Any]]:
    from submitit import SlurmExecutor

    if not SlurmExecutor.affinity() > 0:
        raise SlurmfitError("--on-slurm needs Slurm's commands. Run it on a login node.")
    executor = SlurmExecutor(directory, max_pickle_size_gb=inf)
    executor.update_parameters(**_SLURM_JOB)
    jobs = executor.submit_array(list(calls))
    try:
        yield jobs
    except BaseException:
        # All are one array.
        subprocess.run(["scancel", "--quiet", "--full", "--signal=KILL", submission_id(jobs[0].job_id)], timeout=60)
        raise


def _run(work: Callable[[T, Advance], R], tasks: Sequence[T], progress: Path) -> list[R]:
    """The file's size shows how far the work has come, from any machine."""
    with progress.open("wb", buffering=256) as file:
        return [work(task, lambda amount: file.write(bytes(amount))) for task in tasks]
