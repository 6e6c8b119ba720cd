"""The demonstration's steps: learn, submit, end the jobs, explain each, and report."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from feature_store.errors import SlurmfitError
from feature_store.marker import find_marker
from feature_store.slurm.limits import SiteLimits
from feature_store.units import DAY, HOUR, MINUTE, format_mib, format_seconds
from job_submit.cli.demo.busy_cluster import NODES, busy_export, shown_nodes
from job_submit.cli.demo.controller import Controller
from job_submit.cli.demo.endings import Submitted, ended_export, run_rescue
from job_submit.cli.demo.history import KINDS, Kind, generated_limits
from job_submit.reports.output import say
from job_submit.state.directory import StateDir, publish, read_published
from job_submit.state.status import ServerStatus

START_WITHIN_S = 180
# Every page that names the cluster then says so.
_CLUSTER = "demo (generated history)"
_CONFIG = f"""mode = "enforce"
cluster = "{_CLUSTER}"
state_dir = "state"
socket = "hook.sock"
# There is no Slurm here for a guardian to monitor.
require_guardian = false
control_share = 0
# Only one user gets loans, so that the others can show hard caps.
assume_rerunnable = true
memory.lend = false
# A busy laptop is slower than a controller.
hook.deadline_ms = 1000
replay.nodes = {NODES}

[[rule]]
match = {{ user = "user4" }}
memory.lend = true
"""
_ALIGN, _SORT, _ASSEMBLE, _, _, _TRAIN = KINDS
_EXPLAINED = {
    "A cap": _ALIGN,
    "A raise": _ASSEMBLE._replace(uses_s=0.9 * _ASSEMBLE.uses_s),
    "A rescue: this job needed four times the usual memory": _SORT._replace(uses_mib=12000, uses_s=30 * MINUTE),
    "A loan: so did this one, and its node had room": _TRAIN._replace(uses_mib=36000, uses_s=3 * HOUR),
}
# Slurm would not start this job, and a cap must not change that.
_TOO_LONG = _ALIGN._replace(asked_s=30 * DAY)


def demonstrate(html: Path | None, runs: int) -> None:
    with tempfile.TemporaryDirectory(prefix="slurmfit-demo-") as name:
        if html is None:
            descriptor, html_name = tempfile.mkstemp(prefix="slurmfit-demo-", suffix=".html")
            os.close(descriptor)
            html = Path(html_name)
        # A bad path shows before the work is done.
        html.touch()
        directory, state, limits = Path(name), StateDir(Path(name, "state")), _lending_site()
        (directory / "slurmfit.toml").write_text(_CONFIG)
        (directory / "generated.psv").write_text("\n".join(busy_export(runs, time.time())) + "\n")
        (directory / "nodes.txt").write_text("\n".join(shown_nodes()) + "\n")
        state.create()
        publish(state.limits, limits)
        say(f"This history is generated: {runs:,} made-up jobs on a busy cluster. The rest is the real slurmfit.")
        _step(directory, "ingest", "generated.psv")
        _step(directory, "train")
        _step(directory, "hook", "install", "etc", stdout=subprocess.DEVNULL)
        with _server(directory, state):
            controller = Controller(directory / "etc" / "job_submit.lua")
            jobs = [_changed(controller, job_id, kind) for job_id, kind in enumerate(_EXPLAINED.values(), runs + 1)]
            _submit(controller, runs + len(jobs) + 1, _TOO_LONG)
        _end(jobs, directory, state)
        _step(directory, "log")
        for title, job in zip(_EXPLAINED, jobs, strict=True):
            say()
            say(f"== {title} ==")
            _step(directory, "explain", str(job.job_id))
        with (directory / "replay.txt").open("w") as text:
            replay = ("replay", "generated.psv", "--nodes", "nodes.txt", "--html", str(html.absolute()))
            _step(directory, *replay, stdout=text)
        # The title, the answer and the three figures.
        print("\n\n".join((directory / "replay.txt").read_text().split("\n\n")[:5]))
    say()
    say("The same command reports on your own history, given an export from sacct in place of generated.psv.")
    say(f"Open the report: {html.absolute().as_uri()}")


def _lending_site() -> SiteLimits:
    limits = generated_limits(time.time(), _CLUSTER)
    return replace(
        limits, partitions={name: replace(each, nodes_lend=True) for name, each in limits.partitions.items()}
    )


def _start(directory: Path, *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
    say()
    say(f"$ slurmfit {' '.join(arguments)}")
    command = [sys.executable, "-P", "-m", "job_submit.cli", "--config", "slurmfit.toml", *arguments]
    # With no PATH, the demonstration cannot reach a real Slurm on this host.
    return subprocess.Popen(command, cwd=directory, env=os.environ | {"PATH": str(directory)}, **options)


def _step(directory: Path, *arguments: str, **options: Any) -> None:
    if _start(directory, *arguments, **options).wait():
        raise SlurmfitError(f"the demonstration stopped at `{arguments[0]}`; the cause is above.")


@contextmanager
def _server(directory: Path, state: StateDir) -> Iterator[None]:
    with (directory / "serve.log").open("w+") as log, _start(directory, "serve", stderr=log) as server:
        try:
            deadline = time.monotonic() + START_WITHIN_S
            while not ((directory / "hook.sock").exists() and _has_model(state)):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise SlurmfitError(f"the server did not start: {(directory / 'serve.log').read_text().strip()}")
                time.sleep(0.1)
            yield
        finally:
            server.terminate()


def _has_model(state: StateDir) -> bool:
    """On a busy host the server listens before it has read the store."""
    status = read_published(state.server_status, ServerStatus)
    return bool(status and status.synced_at and status.model and status.feature_keys)


def _submit(controller: Controller, job_id: int, kind: Kind) -> str:
    """Returns the job's AdminComment."""
    request = f"--mem={format_mib(kind.asked_mib)} --time={format_seconds(kind.asked_s)}"
    say(f"{kind.user}$ sbatch -J {kind.name}_{job_id} -c {kind.cpus} {request} run.sh")
    job = controller.submit(
        user_name=kind.user,
        name=f"{kind.name}_{job_id}",
        min_cpus=kind.cpus,
        min_mem_per_node=kind.asked_mib,
        time_limit=kind.asked_s // MINUTE,
    )
    say(f"  {controller.notices.pop() if controller.notices else '(unchanged)'}")
    return str(job.get("admin_comment", ""))


def _changed(controller: Controller, job_id: int, kind: Kind) -> Submitted:
    if not (marker := find_marker(_submit(controller, job_id, kind))):
        raise SlurmfitError(f"the server did not change the job: {' '.join(controller.log)}")
    return Submitted(job_id=job_id, kind=kind, marker=marker, time=int(time.time()))


def _end(jobs: list[Submitted], directory: Path, state: StateDir) -> None:
    say()
    say("With no Slurm to run these jobs, how they end is made up too.")
    for job in jobs:
        if job.killed_after_s:
            say(f"Job {job.job_id} is killed at its cap, and slurmfit's epilog tells Slurm:")
            for call in run_rescue(job, state, directory / f"slurm-{job.job_id}"):
                say(f"  {call}")
    (directory / "ended.psv").write_text("\n".join(ended_export(jobs)) + "\n")
    _step(directory, "ingest", "ended.psv")
