"""Checks everything between sbatch and the store."""

import grp
import os
import pwd
import re
import socket
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from feature_store import schema, slurm
from feature_store.clusters import local_cluster, read_state
from feature_store.errors import SlurmfitError
from feature_store.journal import backlog_bytes
from feature_store.limits import SiteLimits
from feature_store.limits_survey import EPILOG_NAME, survey
from feature_store.run_table import latest_runs
from feature_store.store_terms import REVISION
from feature_store.units import DAY, format_seconds
from job_submit.admin.hook_files import MODULE_NAME, SITE_HOOK_NAME, module_text
from job_submit.admin.invocation import Invocation
from job_submit.bulletins import Heartbeat, Pause, ServerStatus
from job_submit.policy.config import Config
from job_submit.server.briefing import Briefing
from job_submit.state_dir import read_published
from trainer.registry import checked_at, load_champion

OK, WARNING, PROBLEM = "ok", "warning", "problem"
OLDEST_SLURM, NEWEST_SLURM = (20, 11), (26, 5)
OLD_DATA_S, OLD_MODEL_S = 7 * DAY, 30 * DAY
LARGE_BACKLOG_BYTES = 10 * 2**20
_LUA_DIRECTORIES = ("usr/lib/*/lua", "usr/lib*/lua", "usr/local/lib*/lua")


class Finding(NamedTuple):
    check: str
    status: str
    found: str
    fix: str = ""


def _finding(check: str, good: object, found: str, otherwise: str, fix: str, status: str = PROBLEM) -> Finding:
    return Finding(check, OK, found) if good else Finding(check, status, otherwise, fix)


def findings(invocation: Invocation) -> Iterator[Finding]:
    config, now = invocation.config, time.time()
    yield Finding("configuration", OK, f"{config.path or 'defaults'}, {config.settings.mode} mode")
    settings: dict[str, str] = {}

    def slurm_checks() -> Iterator[Finding]:
        settings.update(slurm.settings())
        yield from _slurm(settings, survey(now), config)
        yield from _hook(settings, config)

    groups: dict[str, Callable[[], Iterator[Finding]]] = {
        "Slurm": slurm_checks,
        "store": lambda: _store(invocation, settings.get("ClusterName"), now),
        "daemons": lambda: _daemons(config, settings, now),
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


def _when_enforcing(config: Config) -> str:
    enforces = config.settings.mode == "enforce" or any(
        rule.overrides.get("mode") == "enforce" for rule in config.rulebook.rules
    )
    return PROBLEM if enforces and config.settings.require_guardian else WARNING


def _slurm(settings: dict[str, str], limits: SiteLimits, config: Config) -> Iterator[Finding]:
    text = settings.get("SLURM_VERSION", "0.0")
    known = OLDEST_SLURM <= tuple(map(int, re.findall(r"\d+", text)[:2])) <= NEWEST_SLURM
    yield _finding(
        "Slurm version",
        known,
        text,
        f"{text} is outside 20.11 to 26.05",
        "Stay in shadow mode until the log looks right.",
        WARNING,
    )
    has_lua = "lua" in settings.get("JobSubmitPlugins", "")
    yield _finding(
        "Lua plugin", has_lua, "on", "off", "Add lua to JobSubmitPlugins in slurm.conf, and restart slurmctld."
    )
    fix = f"Set EpilogSlurmctld to {EPILOG_NAME}, or call that from your own epilog, and restart slurmctld."
    yield _finding(
        "epilog",
        limits.epilog_installed,
        "installed",
        "not installed, so memory is not capped",
        fix,
        _when_enforcing(config),
    )
    fix = "Set JobRequeue=1 in slurm.conf."
    yield _finding(
        "JobRequeue", limits.requeue_by_default, "1", "0, so only --requeue jobs get memory caps", fix, WARNING
    )
    fix = "Set JobFileAppend=1 in slurm.conf."
    yield _finding(
        "JobFileAppend", limits.appends_output, "1", "0, so a rerun may overwrite a separate error file", fix, WARNING
    )
    fix = "Use CR_Core_Memory or CR_CPU_Memory in SelectTypeParameters."
    yield _finding("memory scheduling", limits.memory_scheduled, "on", "off, so memory is left alone", fix, WARNING)
    fix = "Set ConstrainRAMSpace=yes in cgroup.conf."
    yield _finding(
        "memory enforcement",
        limits.memory_enforced,
        "on",
        "off, so a low cap overfills a node and kills nothing",
        fix,
        WARNING,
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
        yield _finding("memory measurement", good, found, f"{found}, which misses spikes", fix, WARNING)
    user = pwd.getpwuid(os.geteuid()).pw_name
    levels = [row["AdminLevel"] for row in slurm.accounting_table("user", ["AdminLevel"], user)] if limits.qos else []
    allowed = user in ("root", _slurm_user(settings)) or {"Operator", "Administrator"} & set(levels)
    fix = f"Run: sacctmgr add user {user} account=root adminlevel=operator"
    yield _finding(
        "Operator level", allowed, f"{user} can extend jobs", f"{user} cannot extend jobs", fix, _when_enforcing(config)
    )


def _slurm_user(settings: dict[str, str]) -> str:
    return settings.get("SlurmUser", "root").partition("(")[0]


def _hook(settings: dict[str, str], config: Config) -> Iterator[Finding]:
    directory = Path(settings.get("SLURM_CONF", "/etc/slurm/slurm.conf")).parent
    site_hook, fix = (
        directory / SITE_HOOK_NAME,
        f"Run `slurmfit hook install {directory}`, and add the lines that it prints.",
    )
    loaded = (
        re.search(rf'^[^-\n]*"([^"\n]*{MODULE_NAME})"', site_hook.read_text(errors="replace"), re.MULTILINE)
        if site_hook.exists()
        else None
    )
    if not loaded or not Path(loaded[1]).exists():
        yield Finding("hook", PROBLEM, f"{site_hook} does not load {MODULE_NAME}", fix)
    else:
        current = Path(loaded[1]).read_text(errors="replace") == module_text(config)
        yield _finding("hook", current, loaded[1], "written for another configuration or release", fix, WARNING)
    plugins = [Path(each) / "job_submit_lua.so" for each in settings.get("PluginDir", "").split(":")]
    linked = next((re.search(rb"liblua-?(5\.\d)", path.read_bytes()) for path in plugins if path.exists()), None)
    version = linked[1].decode() if linked else "5.?"
    libraries = [path for pattern in _LUA_DIRECTORIES for path in Path("/").glob(f"{pattern}/{version}/socket/unix.so")]
    yield _finding(
        "LuaSocket", libraries, f"installed for Lua {version}", f"not found for Lua {version}", "Install lua-socket."
    )


def _store(invocation: Invocation, slurm_name: str | None, now: float) -> Iterator[Finding]:
    settings = invocation.config.settings
    with invocation.store.transaction() as connection:
        yield Finding("store", OK, f"{invocation.store.address}, migrated to schema {REVISION}")
        cluster = local_cluster(connection, settings.cluster or slurm_name or invocation.cluster_name)
        state, recent = (
            read_state(connection, cluster),
            latest_runs(connection, schema.runs.c.cluster == cluster, limit=500),
        )
        fix = "Run `slurmfit ingest`, and enable slurmfit-ingest.timer."
        if not recent:
            yield Finding("data", PROBLEM, f"cluster {cluster} has no job runs", fix)
        else:
            lag_s, age_s = now - (state.ingested_at or 0), now - recent[0].end_time
            found = f"ingest ran {format_seconds(lag_s)} ago; the newest run ended {format_seconds(max(0, age_s))} ago"
            stale = lag_s > settings.ingest.stale_after
            yield _finding("data", not stale and age_s < OLD_DATA_S, found, found, fix, PROBLEM if stale else WARNING)
            found = f"{sum(run.peak_trusted for run in recent)} of the last {len(recent)} runs have a trusted peak"
            fix = "Ingest step rows too (no sacct -X), and see memory measurement."
            yield _finding("peaks", any(run.peak_trusted for run in recent), found, found, fix, WARNING)
        yield _model(connection, cluster, state.model, now)


def _model(connection: sa.Connection, cluster: str, version: int | None, now: float) -> Finding:
    fix = "Run `slurmfit train`, and enable slurmfit-train.timer."
    if version is None:
        return Finding("model", PROBLEM, f"cluster {cluster} has no model", fix)
    load_champion(connection, cluster, version)
    age_s = now - (checked_at(connection, cluster, version) or 0)
    found = f"version {version}, last trained or checked {format_seconds(age_s)} ago"
    return _finding("model", age_s < OLD_MODEL_S, found, found, fix, WARNING)


def _can_write(user: str, path: Path) -> bool:
    account, status = pwd.getpwnam(user), path.stat()
    in_group = status.st_gid in os.getgrouplist(user, account.pw_gid)
    return account.pw_uid in (0, status.st_uid) or bool(status.st_mode & (stat.S_IWGRP if in_group else stat.S_IWOTH))


def _daemons(config: Config, settings: dict[str, str], now: float) -> Iterator[Finding]:
    state, path, slurm_user = config.state, Path(config.settings.socket), _slurm_user(settings)
    status = read_published(state.server_status, ServerStatus)
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        alive = not probe.connect_ex(str(path)) and status and now - status.time < 10
    yield _finding(
        "server", alive, f"listening on {path}", f"not answering on {path}", "Run: systemctl restart slurmfit-serve"
    )
    if alive and status:
        fix = "Run: systemctl reload slurmfit-serve"
        yield _finding(
            "policy",
            status.policy == config.policy_version,
            status.policy,
            "the server has not loaded the file's policy",
            fix,
            WARNING,
        )
        fine = not status.journal_problem and backlog_bytes(state.journal) < LARGE_BACKLOG_BYTES
        fix = f"Check the store, and the space and permissions of {state.journal}."
        yield _finding("journal", fine, "reaches the store", status.journal_problem or "records are piling up", fix)
    with suppress(KeyError, FileNotFoundError):
        group = grp.getgrgid(path.stat().st_gid).gr_name
        good = _can_write(slurm_user, path) and not path.stat().st_mode & stat.S_IWOTH
        fix = f"Set `socket_group` to a group of {slurm_user}'s alone, and restart the server."
        yield _finding(
            "socket permissions",
            good,
            f"for its owner and group {group}",
            f"closed to {slurm_user}, or open to all",
            fix,
        )
        writable = all(_can_write(slurm_user, each) for each in (state.journal, state.harm) if each.exists())
        fix = f"Give {slurm_user}'s group write access to {state.journal} and {state.harm}."
        yield _finding(
            "epilog's records",
            writable,
            f"{slurm_user} can write them",
            f"{slurm_user} cannot write them",
            fix,
            WARNING,
        )
    heartbeat = read_published(state.heartbeat, Heartbeat)
    found = "acting" if heartbeat and heartbeat.acting else "standing by"
    fix = "Run: systemctl restart slurmfit-guard"
    yield _finding(
        "guardian",
        heartbeat and now < heartbeat.fresh_until,
        found,
        "no fresh heartbeat, so nothing is capped",
        fix,
        _when_enforcing(config),
    )
    briefing = read_published(state.briefing, Briefing) or Briefing()
    if max(read_published(state.pause, Pause) or Pause(), briefing.pause, key=lambda pause: pause.at).paused:
        yield Finding("pause", WARNING, "paused", "Run `slurmfit resume`.")
    within = not briefing.spending.passes_memory_budget(config.settings)
    fix = "See `slurmfit report`. Caps resume as more jobs finish, or with a larger budget."
    yield _finding(
        "budget", within, f"{briefing.spending.killed} recent kills", "spent, so capping has stopped", fix, WARNING
    )
