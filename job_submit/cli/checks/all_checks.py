"""Checks everything between sbatch and the store."""

import time
from collections.abc import Callable, Iterator

from feature_store.errors import SlurmfitError
from feature_store.slurm import commands as slurm
from feature_store.slurm.limits_reader import read_site_limits
from job_submit.cli.checks.activity import check_changes, check_pauses, check_ways
from job_submit.cli.checks.agents import check_agents
from job_submit.cli.checks.daemons import check_daemons
from job_submit.cli.checks.findings import OK, PROBLEM, Finding
from job_submit.cli.checks.hook import check_floors, check_hook
from job_submit.cli.checks.lending import check_lending
from job_submit.cli.checks.sampling import check_sampling
from job_submit.cli.checks.slurm_settings import check_slurm
from job_submit.cli.checks.store import check_store
from job_submit.cli.checks.updates import check_updates
from job_submit.cli.invocation import Invocation


def findings(invocation: Invocation) -> Iterator[Finding]:
    config, now = invocation.config, time.time()
    yield Finding("configuration", OK, f"{config.path or 'defaults'}, {config.settings.mode} mode")
    settings: dict[str, str] = {}

    def slurm_checks() -> Iterator[Finding]:
        settings.update(slurm.settings())
        limits = read_site_limits(now)
        yield from check_slurm(settings, limits, config)
        yield from check_lending(settings, config)
        yield from check_hook(settings, config)
        yield from check_floors(settings, config)
        yield from check_updates(settings, limits, config)

    groups: dict[str, Callable[[], Iterator[Finding]]] = {
        "Slurm": slurm_checks,
        "store": lambda: check_store(invocation, settings.get("ClusterName"), now),
        "sampling": lambda: check_sampling(invocation, settings),
        "daemons": lambda: check_daemons(config, settings, now),
        "agents": lambda: check_agents(invocation, settings),
        "pause": lambda: check_pauses(invocation),
        "changed jobs": lambda: check_changes(invocation, now),
        "ways": lambda: check_ways(invocation),
    }
    for name, checks in groups.items():
        try:
            yield from checks()
        except SlurmfitError as error:
            cause, _, fix = str(error).rpartition(". ")
            yield Finding(name, PROBLEM, cause, fix)
        except OSError as error:
            yield Finding(
                name,
                PROBLEM,
                f"{error.filename}: {error.strerror}",
                "Run doctor as the user slurmfit, on the controller.",
            )
