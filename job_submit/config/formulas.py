"""The complexity formulas that the rules give to a run."""

from collections.abc import Callable

from feature_store.records import Run
from job_submit.config.loading import Config
from job_submit.config.rules import Subject


def subject_of(run: Run) -> Subject:
    return Subject(
        cluster=run.cluster, partition=run.partition, account=run.account, qos=run.qos, user=run.user, name=run.name
    )


def formulas_in(config: Config) -> Callable[[Run], tuple[str | None, str | None]]:
    """A run has one for each resource."""

    def formulas_of(run: Run) -> tuple[str | None, str | None]:
        settings, _ = config.rule_set.resolve(subject_of(run))
        return settings.memory_complexity, settings.complexity

    return formulas_of
