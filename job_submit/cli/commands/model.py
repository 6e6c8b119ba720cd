import click

from feature_store.units import format_time
from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.reports.output import format_options, print_records, say, warn


@click.group()
def command() -> None:
    """List the published models, or go back to an earlier one."""


@command.command("list")
@format_options
@pass_invocation
def list_(invocation: Invocation, style: str | None) -> None:
    """List the models. Lower scores are better, but each is on other jobs."""
    from feature_store.db.clusters import read_state
    from trainer.training.registry import list_models

    with invocation.store.transaction() as connection:
        records = [
            row._asdict()
            | {"created_at": format_time(row.created_at), "trained_through": format_time(row.trained_through)}
            | {"current": row.version == state.model, "held": row.version == state.model and state.model_held}
            for row in list_models(connection, invocation.config.settings.cluster)
            for state in [read_state(connection, row.cluster)]
        ]
    table = {
        "Cluster": lambda model: model["cluster"],
        "Version": lambda model: model["version"],
        "Created": lambda model: model["created_at"][:19],
        "Runs": lambda model: model["runs"],
        "Score": lambda model: f"{model['score']:.4f}",
        "Status": lambda model: ", ".join(word for word in ("current", "held", "withdrawn") if model[word]),
    }
    if not print_records(style, records, table):
        warn("there is no model yet. Run `slurmfit train`.")


@command.command()
@click.argument("version", type=click.IntRange(1, 2**31 - 1), required=False)
@pass_invocation
def rollback(invocation: Invocation, version: int | None) -> None:
    """Serve VERSION, or else the model before the current one. Servers follow within seconds."""
    from trainer.training.registry import roll_back

    cluster = invocation.cluster
    with invocation.store.transaction() as connection:
        version = roll_back(connection, cluster, version)
    say(f"{cluster}: model {version} is current, and is held until you run `slurmfit train` by hand")
