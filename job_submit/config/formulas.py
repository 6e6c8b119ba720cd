"""The complexity formulas that the rules give to a run."""

from collections.abc import Callable

from feature_store.records import Run
from job_submit.config.loading import Config


def formulas_in(config: Config) -> Callable[[Run], tuple[str | None, str | None]]:
    """A run has one for each resource."""

    def formulas_of(run: Run) -> tuple[str | None, str | None]:
        settings, _ = config.rule_set.resolve(run.request)
        return settings.memory_complexity, settings.complexity

    return formulas_of
