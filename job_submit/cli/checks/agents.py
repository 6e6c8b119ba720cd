"""Checks MUNGE, the advice service and the reports of the nodes' agents."""

import socket
from collections.abc import Iterator
from contextlib import suppress

import sqlalchemy as sa

from feature_store.db.schema import node_reports, runs
from feature_store.errors import SlurmfitError
from feature_store.slurm import commands as slurm
from feature_store.slurm.lending import word_of
from feature_store.units import MINUTE, format_seconds
from job_submit.advice.munge import MungeError, seal, unseal
from job_submit.cli.checks.findings import PROBLEM, WARNING, Finding, finding
from job_submit.cli.invocation import Invocation
from job_submit.config.settings import Advice

# An agent reports within ten seconds of a job's end, and within 80 after an outage.
SILENT_AFTER_S = 5 * MINUTE
_LOST = "the agents' peaks and timelines are not stored, and users cannot run predict, explain or report"


def listens(advice: Advice) -> bool:
    with suppress(OSError), socket.create_connection((advice.host, advice.port), timeout=5):
        return True
    return False


def check_agents(invocation: Invocation, slurm_settings: dict[str, str]) -> Iterator[Finding]:
    """Says nothing at a site that has neither set the service up nor had a report."""
    advice, last_report, last_run = invocation.config.settings.advice, None, None
    # A store that is down has a finding of its own.
    with suppress(SlurmfitError):
        cluster = invocation.cluster
        with invocation.store.transaction() as connection:
            last_report, last_run = (
                connection.scalar(sa.select(sa.func.max(table.c.end_time)).where(table.c.cluster == cluster))
                for table in (node_reports, runs)
            )
    is_used = last_report or invocation.config.names_advice_host
    has_other_auth = "munge" not in slurm_settings.get("AuthType", "munge")
    if not (is_used or has_other_auth):
        return
    try:
        unseal(seal(b"", advice.munge_socket), advice.munge_socket)
    except MungeError as error:
        fix = (
            "Caps and loans work without it. For the rest, run munged on every host." if has_other_auth else str(error)
        )
        yield Finding("MUNGE", PROBLEM if is_used else WARNING, f"does not work here, so {_LOST}", fix)
        return
    if not is_used:
        return
    place, fix = f"{advice.host}:{advice.port}", "Run: systemctl enable --now slurmfit-advise"
    yield finding(
        "advice service", listens(advice), f"listening on {place}", f"not answering on {place}, so {_LOST}", fix
    )
    fix = f"Start slurmfit-agent on the nodes, see that they can reach {place}, and read its log there."
    if last_report:
        silent_s = (last_run or 0) - last_report
        found = f"none has reported on the last {format_seconds(max(0, silent_s))} of jobs"
        yield finding("agents", silent_s < SILENT_AFTER_S, "reporting", found, fix, WARNING)
    elif slurm_settings and any(map(word_of, slurm.show("node"))):
        yield Finding("agents", WARNING, "none has reported on a job yet", fix)
