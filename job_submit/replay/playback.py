"""Plays history through the live features, training and engine, as if the policy had been enforced.

The stages are descriptions by user, models by period, and then one pass of the engine for each policy.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby, islice
from math import inf

from msgspec.structs import replace

from feature_store.readers.parquet import PackedRuns, PackedTable
from feature_store.records import Run, submission_id
from job_submit.config.formulas import formulas_in
from job_submit.config.loading import Config
from job_submit.replay.descriptions import Described, describe
from job_submit.replay.periods import Period, periods_of
from job_submit.replay.scores import Fitted, PackedJobs, pack_limits
from job_submit.replay.simulated_site import SimulatedSite
from job_submit.replay.workers import ALONE, Advance, Workers
from trainer.model.forecast import Forecast


def replay(runs: Sequence[Run], configs: Sequence[Config], workers: Workers = ALONE) -> list[PackedJobs]:
    """One cluster's runs, in order of submission, under each configuration. All take the first one's formulas."""
    runs = PackedRuns.of(runs)
    with workers.directory() as directory:
        described = describe(runs, formulas_in(configs[0]), workers, directory)
        periods = periods_of(runs, described, workers, any(each.settings.memory.size_classes for each in configs))
        limits = workers.map("Deciding", len(runs) * len(configs), partial(_play, runs, described, periods), configs)
    return [PackedJobs(runs, each) for each in limits]


def _play(
    runs: PackedRuns, described: Described, periods: list[Period], config: Config, advance: Advance
) -> PackedTable:
    site = SimulatedSite(config, len(runs), any(period.model and period.model.memory_trees for period in periods))
    limits = pack_limits(_decided(site, runs, described, periods, advance))
    waits = site.waits_s()
    return limits.with_column("paused_s", waits) if waits.any() else limits


def _decided(
    site: SimulatedSite, runs: PackedRuns, described: Described, periods: list[Period], advance: Advance
) -> Iterator[Fitted]:
    numbered = enumerate(runs)
    for period in periods:
        jobs = zip(islice(numbered, period.jobs.stop - period.jobs.start), period.forecasts(described), strict=True)
        for position, (tasks, expected) in enumerate(_submissions(jobs)):
            site.catch_up(next(iter(tasks.values())).submit_time)
            if period.model and not position:
                site.use_model(period.model, period.held_out)
            site.submit(tasks, expected)
            advance(len(tasks))
        yield from site.finished()
    site.catch_up(inf)
    yield from site.finished()


def _submissions(jobs: Iterator[tuple[tuple[int, Run], Forecast]]) -> Iterator[tuple[dict[int, Run], Forecast]]:
    """The tasks of an array are one submission, unless they have since been requeued or given other requests."""
    for _, at_once in groupby(jobs, lambda job: job[0][1].submit_time):
        submissions: dict[object, tuple[dict[int, Run], Forecast]] = {}
        for (number, run), expected in at_once:
            # An array's tasks may run in different partitions.
            key = (submission_id(run.job_id), replace(run.request, partition="")) if "_" in run.job_id else number
            submissions.setdefault(key, ({}, expected))[0][number] = run
        yield from submissions.values()
