"""Checks Slurm's own settings."""

from collections.abc import Iterator

from feature_store.slurm import commands as slurm
from feature_store.slurm.limits import SiteLimits
from feature_store.slurm.limits_reader import EMPTY_EPILOG, EPILOG_NAME, TASK_PROLOG_NAME, has_node_epilog, release_of
from job_submit.cli.checks.findings import PROBLEM, WARNING, Finding, finding, status_when_enforcing
from job_submit.config.loading import Config

OLDEST_SLURM, NEWEST_SLURM = (22, 5), (26, 5)


def check_slurm(settings: dict[str, str], limits: SiteLimits, config: Config) -> Iterator[Finding]:
    text = settings["SLURM_VERSION"]
    known = OLDEST_SLURM <= release_of(settings) <= NEWEST_SLURM
    yield finding(
        "Slurm version",
        known,
        text,
        f"{text} is outside 22.05 to 26.05",
        "Stay in shadow mode until the log looks right.",
        WARNING,
    )
    has_lua = "lua" in settings.get("JobSubmitPlugins", "")
    yield finding(
        "Lua plugin", has_lua, "on", "off", "Add lua to JobSubmitPlugins in slurm.conf, and restart slurmctld."
    )
    fix = f"Set EpilogSlurmctld to {EPILOG_NAME}, or call that from your own epilog, and restart slurmctld."
    yield finding(
        "epilog",
        limits.epilog_installed,
        "installed",
        "not installed, so no job that a cap kills is rerun in time",
        fix,
        status_when_enforcing(config),
    )
    if limits.epilog_installed and not has_node_epilog(settings):
        found = "none, so a freed node waits for the next round of scheduling"
        yield Finding("node epilog", WARNING, found, f"Run `slurmfit setup`, or set Epilog={EMPTY_EPILOG}.")
    if limits.federated:
        found = "a sibling may run a job without its marker, so no job is changed"
        yield Finding("federation", WARNING, found, "Use slurmfit here for advice and reports only.")
    if config.settings.energy_mode != "off":
        fix = f"Set TaskProlog to {TASK_PROLOG_NAME} on every node, and add UserSpace to CpuFreqGovernors."
        can_lower = limits.task_prolog_installed and limits.takes_frequency
        yield finding("CPU frequency", can_lower, "can be lowered", "cannot be lowered", fix, WARNING)
    fix = "Set JobRequeue=1 in slurm.conf."
    yield finding("JobRequeue", limits.requeue_by_default, "1", "0, so only --requeue jobs are capped", fix, WARNING)
    fix = "Use CR_Core_Memory or CR_CPU_Memory in SelectTypeParameters."
    yield finding("memory scheduling", limits.memory_scheduled, "on", "off, so memory is left alone", fix, WARNING)
    fix = f"To allow them, {'; '.join(limits.against_caps)}."
    yield finding(
        "hard caps", not limits.against_caps, "Slurm can enforce them", "ruled out by Slurm's settings", fix, WARNING
    )
    gatherer, interval_s = settings.get("JobAcctGatherType", ""), slurm.sample_interval_s(settings)
    found, fix = (
        f"{gatherer}, every {interval_s} s",
        "Set JobAcctGatherType=jobacct_gather/cgroup and JobAcctGatherFrequency=task=30 or less.",
    )
    if "cgroup" not in gatherer and "linux" not in gatherer:
        yield Finding("memory measurement", PROBLEM, "Slurm measures no memory", fix)
    else:
        good = "cgroup" in gatherer and 0 < (interval_s or 0) <= 30
        yield finding("memory measurement", good, found, f"{found}, which misses spikes", fix, WARNING)
