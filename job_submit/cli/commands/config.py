import time
from contextlib import suppress

import click

from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.reports.output import say, warn


@click.group()
def command() -> None:
    """Check the configuration, or print a sample or the reference."""


@command.command()
@click.option("-u", "--user", help="Show the rules and settings for a job of this user.")
@click.option("-A", "--account", "--accounts", help="Its account.  [default: the user's, if there is only one]")
@click.option("-r", "--partition", help="Its partition.  [default: Slurm's]")
@click.option("-q", "--qos", help="Its QOS.  [default: the user's]")
@click.option("-J", "--name", "--job-name", help="Its name.")
@pass_invocation
def check(invocation: Invocation, /, **job: str | None) -> None:
    """Fail on an invalid file, and warn of rules that can never match. Given a job, show what applies to it."""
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
    if any(value is not None for value in job.values()):
        from job_submit.cli.job_settings import settings_lines

        for line in settings_lines(config, limits, {field: value or "" for field, value in job.items()}):
            say(line)


@command.command()
def sample() -> None:
    """Print a commented file with every default."""
    from job_submit.config import text as config_text

    click.echo(config_text.sample(), nl=False)


@command.command()
def reference() -> None:
    """Print the reference of every key and every reason, in Markdown."""
    from job_submit.config import text as config_text
    from job_submit.policy.reasons import reasons_reference

    click.echo(config_text.reference() + reasons_reference(), nl=False)
