import time
from contextlib import suppress

import click

from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.reports.output import say, warn


@click.group()
def command() -> None:
    """Check the configuration, or print a sample or the reference."""


@command.command()
@pass_invocation
def check(invocation: Invocation) -> None:
    """Fail on an invalid file, and warn of rules that can never match."""
    from feature_store.slurm.commands import SlurmError, settings_if_reachable
    from feature_store.slurm.limits import SiteLimits
    from feature_store.slurm.limits_reader import read_site_limits
    from job_submit.config.lint import warnings
    from job_submit.state.directory import read_published

    config = invocation.config
    limits = read_published(config.state.limits, SiteLimits)
    with suppress(SlurmError):
        if config.rule_set.rules and settings_if_reachable():
            limits = read_site_limits(time.time())
    for warning in warnings(config, limits):
        warn(f"warning: {warning}")
    about = f"{config.settings.mode} mode, {len(config.rule_set.rules)} rules, policy {config.policy_version}"
    say(f"{config.path or 'the defaults'}: valid; {about}")


@command.command()
def sample() -> None:
    """Print a commented file with every default."""
    from job_submit.config import text as config_text

    click.echo(config_text.sample(), nl=False)


@command.command()
def reference() -> None:
    """Print the reference of every key, in Markdown."""
    from job_submit.config import text as config_text

    click.echo(config_text.reference(), nl=False)
