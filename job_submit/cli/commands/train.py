import time

import click

from feature_store.errors import SlurmfitError
from job_submit.cli.frequency_training import train_frequencies
from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.config.formulas import formulas_in
from job_submit.reports.output import say, warn


@click.command()
@click.option("--if-due", is_flag=True, help="Only once history has grown by a tenth or 10,000 runs. Keeps a rollback.")
@pass_invocation
def command(invocation: Invocation, if_due: bool) -> None:
    """Train a model, and publish it unless it scores worse than the current one."""
    from feature_store.db.clusters import names_with_history
    from trainer.training.registry import refresh_size_models

    with invocation.store.transaction() as connection:
        clusters = names_with_history(connection)
    if invocation.config.settings.cluster:
        clusters = [invocation.cluster]
    if not clusters:
        raise SlurmfitError("the store has no job runs to train on. Run `slurmfit ingest` first.")
    refresh_size_models(invocation.store, formulas_in(invocation.config), invocation.config.policy_version)
    problems = []
    for cluster in clusters:
        try:
            _train(invocation, cluster, if_due)
            train_frequencies(invocation, cluster)
        except SlurmfitError as error:
            problems.append(f"{cluster}: {error}")
    if problems:
        raise SlurmfitError(" ".join(problems))


def _train(invocation: Invocation, cluster: str, if_due: bool) -> None:
    from trainer.training.from_store import ModelHeld, train_cluster

    try:
        selection = train_cluster(invocation.store, cluster, time.time(), if_due, formulas_in(invocation.config))
    except ModelHeld as held:
        return say(f"{cluster}: {held}")
    if selection is None:
        return say(f"{cluster}: too few new runs; training is not due")
    stored = selection.chosen.model.stored
    against = "" if selection.current_score is None else f" against {selection.current_score:.4f}"
    outcome = (
        f"published model {stored.version}" if selection.published else f"kept model {stored.version}, which is better"
    )
    say(f"{cluster}: {outcome}; log loss {selection.score:.4f}{against} on the {selection.test_jobs:,} latest runs")
    if stored.memory_trees is None:
        warn(f"{cluster}: too few runs have a usable memory peak, so only time is modelled. See `slurmfit doctor`.")
