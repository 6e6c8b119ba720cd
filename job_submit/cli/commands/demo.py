import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click

from feature_store.errors import SlurmfitError
from feature_store.units import MINUTE, format_mib, format_seconds
from job_submit.reports.output import say

RUNS = 3000
START_WITHIN_S = 60
_CONFIG = """mode = "enforce"
cluster = "demo"
state_dir = "state"
socket = "hook.sock"
# There is no Slurm here for a guardian to monitor.
require_guardian = false
control_share = 0
# A busy laptop is slower than a controller.
hook.deadline_ms = 1000
"""


@click.command()
def command() -> None:
    """Run the whole path on generated history, with no Slurm or database server."""
    from job_submit.cli.demo.history import generated_export, generated_limits
    from job_submit.state.directory import StateDir, publish

    with tempfile.TemporaryDirectory(prefix="slurmfit-demo-") as name:
        directory, now = Path(name), time.time()
        (directory / "slurmfit.toml").write_text(_CONFIG)
        (directory / "generated.psv").write_text("\n".join(generated_export(RUNS, now)) + "\n")
        state = StateDir(directory / "state")
        state.create()
        publish(state.limits, generated_limits(now))
        say(f"This history is generated: {RUNS:,} made-up jobs on a made-up cluster. The rest is the real slurmfit.")
        _step(directory, "ingest", "generated.psv")
        _step(directory, "train")
        _step(directory, "hook", "install", "etc")
        token = _serve_and_submit(directory)
        _step(directory, "log")
        _step(directory, "explain", token)
        say()
        say("Next, on your own history: slurmfit replay EXPORT")


def _start(directory: Path, *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
    say()
    say(f"$ slurmfit {' '.join(arguments)}")
    command = [sys.executable, "-P", "-m", "job_submit.cli", "--config", "slurmfit.toml", *arguments]
    # With no PATH, the demonstration cannot reach a real Slurm on this host.
    return subprocess.Popen(command, cwd=directory, env=os.environ | {"PATH": str(directory)}, **options)


def _step(directory: Path, *arguments: str) -> None:
    if _start(directory, *arguments).wait():
        raise SlurmfitError(f"the demonstration stopped at `{arguments[0]}`; the cause is above.")


def _serve_and_submit(directory: Path) -> str:
    """Returns the first job's token."""
    from feature_store.marker import find_marker
    from job_submit.cli.demo.controller import Controller
    from job_submit.cli.demo.history import KINDS

    with (directory / "serve.log").open("w+") as log, _start(directory, "serve", stderr=log) as server:
        try:
            deadline = time.monotonic() + START_WITHIN_S
            while not (directory / "hook.sock").exists():
                if server.poll() is not None or time.monotonic() > deadline:
                    raise SlurmfitError(f"the server did not start: {(directory / 'serve.log').read_text().strip()}")
                time.sleep(0.1)
            controller, markers = Controller(directory / "etc" / "job_submit.lua"), []
            align, _, assemble, _, simulate, _ = KINDS
            too_long, newcomer = align._replace(asked_s=30 * 24 * 60 * MINUTE), align._replace(user="user9")
            for kind in (align, assemble, simulate, too_long, newcomer):
                request = f"--mem={format_mib(kind.asked_mib)} --time={format_seconds(kind.asked_s)}"
                say(f"{kind.user}$ sbatch -J {kind.name} -c {kind.cpus} {request} run.sh")
                job = controller.submit(
                    user_name=kind.user,
                    name=kind.name,
                    min_cpus=kind.cpus,
                    min_mem_per_node=kind.asked_mib,
                    time_limit=kind.asked_s // MINUTE,
                )
                say(f"  {controller.notices.pop() if controller.notices else '(unchanged)'}")
                markers.append(find_marker(job.get("admin_comment", "")))
        finally:
            server.terminate()
    if not markers[0]:
        raise SlurmfitError(f"the server did not answer: {' '.join(controller.log)}")
    return markers[0].token
