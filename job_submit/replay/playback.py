"""Plays history through the live features, training and engine, as if the policy had been enforced."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby, islice
from typing import Any

from feature_store.readers.parquet import read_own_parquet
from feature_store.records import Run, submission_id
from job_submit.config.formulas import formulas_in
from job_submit.config.loading import Config
from job_submit.replay.descriptions import Described, describe
from job_submit.replay.pauses import with_pauses
from job_submit.replay.periods import Period, periods_of
from job_submit.replay.scores import Fitted
from job_submit.replay.simulated_site import SimulatedSite
from job_submit.replay.workers import ALONE, Advance, Workers
from trainer.model.forecast import Forecast


def replay(runs: Sequence[Run], configs: Sequence[Config], workers: Workers = ALONE) -> list[list[Fitted]]:
    """One cluster's runs, in order of submission, under each configuration. All take the first one's formulas."""
    with workers.directory() as directory:
        described = describe(runs, formulas_in(configs[0]), workers, directory)
        periods = periods_of(runs, described, workers, any(each.settings.memory.size_classes for each in configs))
        played = workers.map("Deciding", len(runs) * len(configs), partial(_play, described, periods), configs)
    return [
        with_pauses(
            [Fitted(run, *limits) for run, limits in zip(runs, played.pop(0), strict=True)],
            config.settings.replay.node_mib,
        )
        for config in configs
    ]


def _play(described: Described, periods: list[Period], config: Config, advance: Advance) -> list[tuple[Any, ...]]:
    site, numbered = SimulatedSite(config), enumerate(read_own_parquet(described.runs))
    for period in periods:
        jobs = zip(islice(numbered, period.jobs.stop - period.jobs.start), period.forecasts(described), strict=True)
        for position, (tasks, expected) in enumerate(_submissions(jobs)):
            site.catch_up(next(iter(tasks.values())).submit_time)
            if period.model and not position:
                site.use_model(period.model, period.held_out)
            site.submit(tasks, expected)
            advance(len(tasks))
    return site.finish()


def _submissions(jobs: Iterator[tuple[tuple[int, Run], Forecast]]) -> Iterator[tuple[dict[int, Run], Forecast]]:
    """The tasks of an array are one submission, unless they have since been requeued or given other requests."""
    for _, at_once in groupby(jobs, lambda job: job[0][1].submit_time):
        submissions: dict[object, tuple[dict[int, Run], Forecast]] = {}
        for (number, run), expected in at_once:
            key = (submission_id(run.job_id), run.submission) if "_" in run.job_id else number
            submissions.setdefault(key, ({}, expected))[0][number] = run
        yield from submissions.values()
