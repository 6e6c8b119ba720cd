import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import get_args

import click

from feature_store.errors import SlurmfitError
from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.config.loading import DEFAULT_PATH, Config
from job_submit.config.settings import Mode
from job_submit.reports.output import say
from job_submit.state.pauses import known_pauses


@click.command()
@click.argument("mode", type=click.Choice(get_args(Mode), case_sensitive=False), required=False)
@pass_invocation
def command(invocation: Invocation, mode: str | None) -> None:
    """Switch to shadow, enforce or off, and say what will happen to jobs. With no mode, only say."""
    from job_submit.cli.setup.changes import Command
    from job_submit.cli.setup.host import GUARDIAN, SERVER
    from job_submit.config.editing import ConfigFile
    from job_submit.hook.writes import Write

    config = invocation.config
    if mode:
        if not config.path:
            raise SlurmfitError(f"there is no {DEFAULT_PATH} to change. Name the file with --config.")
        file = ConfigFile(config.path)
        file.set("mode", mode)
        if mode != config.settings.mode:
            Write(config.path, file.content).apply()
        config = file.config
        if config.path == DEFAULT_PATH and Path("/run/systemd/system").exists():
            Command(("systemctl", "try-reload-or-restart", SERVER, GUARDIAN)).apply()
        else:
            say("Send SIGHUP to `slurmfit serve` and `slurmfit guard`, so that they take this up.")
    say(f"The mode is {config.settings.mode}.")
    for line in _enforced(config) if config.settings.mode == "enforce" else _not_enforced(config):
        say(line)
    for number, rule in enumerate(config.rule_set.rules, start=1):
        if rule.overrides.get("mode", config.settings.mode) != config.settings.mode:
            say(f"Rule {number} keeps its jobs in {rule.overrides['mode']} mode.")
    for switch in known_pauses(config.state).in_force:
        say(f"Paused: {switch}.")


def _not_enforced(config: Config) -> Iterator[str]:
    recorded = ", and what would have been done is recorded" if config.settings.mode == "shadow" else ""
    yield f"New jobs go in unchanged{recorded}."
    yield "Jobs that are already changed stay guarded. `slurmfit restore` gives them their requests back."


def _enforced(config: Config) -> Iterator[str]:
    from feature_store.slurm.commands import SlurmError
    from feature_store.slurm.limits_reader import read_site_limits

    settings, limits = config.settings, None
    with suppress(SlurmError):
        limits = read_site_limits(time.time())
    if not limits:
        yield "Slurm does not answer here, so what will happen to jobs is unknown. Run `slurmfit doctor`."
        return
    if limits.federated:
        yield "No job is changed, because this cluster is in a federation."
        return
    if settings.time.cap and settings.time.soft and limits.time_min_is_soft:
        yield "Time: the scheduler plans with an estimate, and jobs keep their limits."
    elif settings.time.cap:
        yield "Time: limits that are far too long are lowered, and extended before a job reaches them."
    lending = [name for name, each in limits.partitions.items() if each.nodes_lend and settings.memory.lend]
    others = [name for name in limits.partitions if name not in lending]
    if settings.memory.cap and lending:
        yield f"Memory in {', '.join(lending)}: less is booked. A job may still use its request, and may wait for room."
    if settings.memory.cap and others:
        whose = "without --no-requeue" if settings.assume_rerunnable else "with --requeue"
        effect = f"only jobs {whose} are capped. One that then fails is rerun as asked"
        effect = "no job is capped" if limits.against_caps else effect
        yield f"Memory in {', '.join(others)}: nothing is lent, and {effect}."
    if raised := [name for name, each in (("memory", settings.memory), ("time", settings.time)) if each.raise_]:
        yield f"Jobs whose kind keeps running out of {' or '.join(raised)} get more."
    if settings.energy_mode == "enforce":
        yield "Whole-node jobs may get a lower CPU frequency."
    yield "Jobs that are already in the queue are left as they are."
