import subprocess
import time

import click

from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.cli.setup.options import change_options
from job_submit.config.loading import Config
from job_submit.reports.output import say
from job_submit.state.directory import read_published
from job_submit.state.status import Heartbeat, ServerStatus

START_WITHIN_S = 120


@click.command()
@change_options
@pass_invocation
def command(invocation: Invocation, /, **options: bool) -> None:
    """Set this controller up: store, account, hook, Slurm's settings, model and units. It shows each change first."""
    from job_submit.cli.setup.changes import carry_out
    from job_submit.cli.setup.host import slurmfit
    from job_submit.cli.setup.installing import setup_changes

    carry_out(lambda: setup_changes(invocation.config_path), **options)
    if options["dry_run"]:
        return
    started = time.time()
    while not _daemons_work(invocation.config, started) and time.time() < started + START_WITHIN_S:
        time.sleep(1)
    status = subprocess.run(slurmfit("doctor"), cwd="/", check=False).returncode
    say(f"slurmfit is in {invocation.config.settings.mode} mode. `slurmfit mode` changes that.")
    say("If other hosts have their own copies of slurm.conf and plugstack.conf, copy both there and reconfigure.")
    say("To lend memory, install slurmfit-agent on the compute nodes.")
    click.get_current_context().exit(status)


def _daemons_work(config: Config, since: float) -> bool:
    from job_submit.cli.checks.agents import listens

    if config.names_advice_host and not listens(config.settings.advice):
        return False
    state = config.state
    status, heartbeat = read_published(state.server_status, ServerStatus), read_published(state.heartbeat, Heartbeat)
    return bool(status and status.synced_at > since and heartbeat and heartbeat.fresh_until > since)
