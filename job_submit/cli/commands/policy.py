import difflib

import click

from feature_store.errors import SlurmfitError
from feature_store.units import format_time
from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.reports.output import format_options, print_records, say, warn


@click.group()
def command() -> None:
    """Show and compare every policy that a server has had in force."""


def _history(invocation: Invocation) -> list[dict[str, str]]:
    from feature_store.db.decision_queries import policy_history

    invocation.catch_up()
    cluster = invocation.cluster
    with invocation.store.transaction() as connection:
        rows = policy_history(connection, cluster)
    return [{"version": row.version, "loaded_at": format_time(row.loaded_at), "settings": row.settings} for row in rows]


def _lines(invocation: Invocation, version: str | None) -> list[str]:
    from job_submit.config.text import policy_lines

    if version is None:
        return policy_lines(invocation.config.policy_text)
    texts = {entry["settings"] for entry in _history(invocation) if entry["version"].startswith(version)}
    if len(texts) != 1:
        raise SlurmfitError(
            f"{len(texts)} policies have a version that starts with {version}. See `slurmfit policy list`."
        )
    return policy_lines(texts.pop())


@command.command("list")
@format_options
@pass_invocation
def list_(invocation: Invocation, style: str | None) -> None:
    """List each time that a server loaded a policy."""
    records = ({"version": entry["version"], "loaded_at": entry["loaded_at"]} for entry in _history(invocation))
    if not print_records(
        style, records, {"Version": lambda each: each["version"], "Loaded": lambda each: each["loaded_at"]}
    ):
        warn("no policy has been in force yet. Start `slurmfit serve`.")


@command.command()
@click.argument("version", required=False)
@pass_invocation
def show(invocation: Invocation, version: str | None) -> None:
    """Print a policy as TOML, defaults included; without VERSION, the configuration file's."""
    for line in _lines(invocation, version):
        say(line)


@command.command()
@click.argument("old")
@click.argument("new", required=False)
@pass_invocation
def diff(invocation: Invocation, old: str, new: str | None) -> None:
    """Compare two versions; without NEW, one with the configuration file."""
    for line in difflib.unified_diff(
        _lines(invocation, old), _lines(invocation, new), old, new or "file", lineterm="", n=0
    ):
        say(line)
