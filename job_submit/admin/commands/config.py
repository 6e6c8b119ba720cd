import time
from contextlib import suppress

import click

from job_submit.admin.invocation import Invocation, pass_invocation
from job_submit.admin.output import say, warn


@click.group()
def command() -> None:
    """Check the configuration, or print a sample or the reference."""


@command.command()
@pass_invocation
def check(invocation: Invocation) -> None:
    """Fail on an invalid file, and warn of rules that can never match."""
    from feature_store.limits import SiteLimits
    from feature_store.limits_survey import survey
    from feature_store.slurm import SlurmError, settings_if_reachable
    from job_submit.admin.config_lint import warnings
    from job_submit.state_dir import read_published

    config = invocation.config
    limits = read_published(config.state.limits, SiteLimits)
    with suppress(SlurmError):
        if config.rulebook.rules and settings_if_reachable():
            limits = survey(time.time())
    for warning in warnings(config, limits):
        warn(f"warning: {warning}")
    about = f"{config.settings.mode} mode, {len(config.rulebook.rules)} rules, policy {config.policy_version}"
    say(f"{config.path or 'the defaults'}: valid; {about}")


@command.command()
def sample() -> None:
    """Print a commented file with every default."""
    from job_submit.admin import config_text

    click.echo(config_text.sample(), nl=False)


@command.command()
def reference() -> None:
    """Print the reference of every key, in Markdown."""
    from job_submit.admin import config_text

    click.echo(config_text.reference(), nl=False)
