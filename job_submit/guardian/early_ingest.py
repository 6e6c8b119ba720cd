"""Stores the runs that waiting jobs are to be sized from, without waiting for the next ingest."""

from concurrent.futures import Future, ThreadPoolExecutor

from feature_store.db.store import Store
from feature_store.slurm import commands as slurm
from job_submit.config.formulas import formulas_in
from job_submit.config.loading import Config
from job_submit.guardian.queue import QueuedJob

# The latest runs of each family say enough, and wide queries have taken slurmdbd down.
RUNS_OF_FAMILY, RUNS_IN_QUERY = 16, 500


class EarlyIngest:
    def __init__(self, config: Config) -> None:
        self._store = Store(config.database_url)
        # A thread, so that neither the store nor slurmdbd can delay an extension.
        self._thread = ThreadPoolExecutor(1)
        self._pull: Future[set[str]] | None = None
        self._stored: set[str] = set()

    def follow(self, jobs: list[QueuedJob], families: set[int], config: Config) -> None:
        """Raises what the last pull raised."""
        if self._pull and not self._pull.done():
            return
        finished, self._pull = self._pull, None
        ended = [job for job in jobs if job.marker.family in families and job.has_ended]
        self._stored = (self._stored | (finished.result() if finished else set())) & {job.job_id for job in ended}
        by_family: dict[int, list[str]] = {}
        for job in sorted(ended, key=lambda job: int(job.raw_id)):
            by_family.setdefault(job.marker.family, []).append(job.job_id)
        new = [each for ids in by_family.values() for each in ids[-RUNS_OF_FAMILY:] if each not in self._stored]
        if new:
            self._pull = self._thread.submit(self._pull_jobs, new[:RUNS_IN_QUERY], config)

    def _pull_jobs(self, job_ids: list[str], config: Config) -> set[str]:
        # Imported here, because the readers take a second to load and most guardians never need them.
        from feature_store.db.pull import pull_jobs
        from feature_store.readers.accounting import DEFAULT_SAMPLE_INTERVAL_S
        from trainer.training.registry import refresh_size_models

        ours, slurms = config.settings, slurm.settings()
        interval_s = ours.ingest.sample_interval or slurm.sample_interval_s(slurms) or DEFAULT_SAMPLE_INTERVAL_S
        ended = pull_jobs(self._store, ours.cluster or slurms["ClusterName"], interval_s, job_ids)
        # A size model is passed over until it has seen its family's latest run.
        refresh_size_models(self._store, formulas_in(config), config.policy_version, ended)
        return ended
