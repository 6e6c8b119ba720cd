"""Checks the server and the guardian."""

import grp
import os
import pwd
import socket
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from feature_store.journal.segments import backlog_bytes
from feature_store.slurm import commands as slurm
from job_submit.cli.checks.findings import OK, WARNING, Finding, finding, status_when_enforcing
from job_submit.config.loading import Config
from job_submit.policy.outcomes import Outcomes
from job_submit.state.directory import read_published
from job_submit.state.status import Heartbeat, ServerStatus

LARGE_BACKLOG_BYTES = 10 * 2**20


def _can_write(user: str, path: Path) -> bool:
    account, status = pwd.getpwnam(user), path.stat()
    in_group = status.st_gid in os.getgrouplist(user, account.pw_gid)
    return account.pw_uid in (0, status.st_uid) or bool(status.st_mode & (stat.S_IWGRP if in_group else stat.S_IWOTH))


def check_daemons(config: Config, settings: dict[str, str], now: float) -> Iterator[Finding]:
    state, path, slurm_user = config.state, Path(config.settings.socket), slurm.slurm_user(settings)
    status = read_published(state.server_status, ServerStatus)
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        alive = not probe.connect_ex(str(path)) and status and now - status.time < 10
    yield finding(
        "server", alive, f"listening on {path}", f"not answering on {path}", "Run: systemctl restart slurmfit-serve"
    )
    if alive and status:
        fix = "Run: systemctl reload slurmfit-serve"
        yield finding(
            "policy",
            status.policy == config.policy_version,
            status.policy,
            "the server has not loaded the file's policy",
            fix,
            WARNING,
        )
        fine = not status.journal_problem and backlog_bytes(state.journal) < LARGE_BACKLOG_BYTES
        fix = f"Check the store, and the space and permissions of {state.journal}."
        yield finding("journal", fine, "reaches the store", status.journal_problem or "records are piling up", fix)
    with suppress(KeyError, FileNotFoundError):
        group = grp.getgrgid(path.stat().st_gid).gr_name
        good = _can_write(slurm_user, path) and not path.stat().st_mode & stat.S_IWOTH
        fix = f"Set `socket_group` to a group of {slurm_user}'s alone, and restart the server."
        yield finding(
            "socket permissions",
            good,
            f"for its owner and group {group}",
            f"closed to {slurm_user}, or open to all",
            fix,
        )
        writable = all(_can_write(slurm_user, each) for each in (state.journal, state.harm) if each.exists())
        fix = f"Give {slurm_user}'s group write access to {state.journal} and {state.harm}."
        yield finding(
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
    yield finding(
        "guardian",
        heartbeat and now < heartbeat.fresh_until,
        found,
        "no fresh heartbeat, so nothing is capped",
        fix,
        status_when_enforcing(config),
    )
    spent = (read_published(state.outcomes, Outcomes) or Outcomes()).spent
    within = not spent.passes_memory_budget(config.settings)
    found = f"{spent.killed:,} recent kills of {config.settings.memory.max_killed * spent.measured_jobs:,.0f} allowed"
    fix = "See `slurmfit report`. Margins narrow again as more jobs finish, or with a larger budget."
    yield finding("budget", within, found, f"overspent, with {found}; only the safest caps are made", fix, WARNING)
    if alive and status:
        found = f"{status.jobs_at_stake:,} unfinished jobs have lowered memory"
        yield Finding("at stake", OK, f"{found}, at most {status.most_in_one_family:,} of one family")
