"""Checks that the guardian's and the epilog's accounts can change jobs."""

import os
import pwd
from collections.abc import Iterator

from feature_store.slurm import commands as slurm
from feature_store.slurm.limits import SiteLimits
from job_submit.cli.checks.findings import OK, PROBLEM, WARNING, Finding, status_when_enforcing
from job_submit.cli.checks.hook import try_update
from job_submit.cli.checks.rate_limit import check_rate_limit
from job_submit.config.loading import Config
from job_submit.state.harm import refused_accounts


def check_updates(settings: dict[str, str], limits: SiteLimits, config: Config) -> Iterator[Finding]:
    heartbeat = config.state.heartbeat
    guardian = pwd.getpwuid(heartbeat.stat().st_uid if heartbeat.exists() else os.geteuid())
    yield _check_level(guardian.pw_name, limits, config, "jobs" in settings.get("PrivateData", ""))
    yield check_rate_limit(config, limits, guardian.pw_name)
    for role, account in (("guardian", guardian), ("epilog", pwd.getpwnam(limits.slurm_user))):
        check, user = f"{role}'s updates", account.pw_name
        outcome, detail = try_update(settings, account.pw_uid)
        fix = f"Let slurm_job_modify accept every update from {user}, uid {account.pw_uid}"
        if account.pw_uid in refused_accounts(config.state):
            found = f"Slurm keeps refusing those of {user}, so nothing is capped"
            yield Finding(check, PROBLEM, found, f"{fix}, then run: systemctl reload slurmfit-guard")
        elif outcome == "refuses":
            found = f"the site's slurm_job_modify refuses {user} a change of {detail}"
            yield Finding(check, status_when_enforcing(config), found, f"{fix}.")
        elif outcome == "accepts":
            yield Finding(check, OK, f"the site's slurm_job_modify accepts those of {user}")
        else:
            yield Finding(check, WARNING, f"cannot tell whether slurm_job_modify accepts {user}: {detail}", f"{fix}.")


def _check_level(user: str, limits: SiteLimits, config: Config, jobs_are_private: bool) -> Finding:
    levels = [row["AdminLevel"] for row in slurm.accounting_table("user", ["AdminLevel"], user)] if limits.qos else []
    if user in ("root", limits.slurm_user) or "Administrator" in levels:
        return Finding("Operator level", OK, f"{user} can extend jobs and size waiting ones")
    if "Operator" in levels:
        fix = f"Run: sacctmgr modify user {user} set adminlevel=administrator"
        return Finding("Operator level", WARNING, f"{user} can extend jobs, but not size waiting ones", fix)
    fix = f"Run: sacctmgr add user {user} account=root adminlevel=administrator"
    if jobs_are_private:
        return Finding("Operator level", PROBLEM, f"PrivateData hides other users' jobs from {user}", fix)
    return Finding("Operator level", status_when_enforcing(config), f"{user} cannot extend jobs", fix)
