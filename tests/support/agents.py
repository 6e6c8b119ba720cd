"""The agent and its service beside a test's cluster, and reports that a test makes up."""

import base64
import re
import shutil
import socket
from pathlib import Path

from feature_store.node_report import NodeReport, Series, Track, unpack_report

EVERY_SECOND = {"interval": "00:00:01"}
SANDBOX = Path(__file__).parents[2] / "deploy/agent/systemd/slurmfit-agent.service.d/sandbox.conf"


def configure_advice(cluster):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    cluster.site.configure(advice={"port": port, "munge_socket": str(cluster.directory / "run/munge.sock")})


def as_in_its_unit():
    (names,) = re.findall(r"CapabilityBoundingSet=(.*)", SANDBOX.read_text())
    kept = [name.lower().replace("cap_", "+") for name in names.split()]
    return [shutil.which("setpriv"), "--no-new-privs", f"--bounding-set=-all,{','.join(kept)}"]


def start_agent(site, **values):
    site.configure(agent=EVERY_SECOND | values)
    return site.start("agent", prefix=as_in_its_unit()).wait_for("sampling the jobs")


def spooled(text):
    return [unpack_report(base64.b64decode(line)) for line in text.split()]


def report_of(run, node="n1", peak_mib=500.0, **changes):
    """What an agent would send that saw all of the run."""
    track = Track(highs=[peak_mib], mean=peak_mib, known_s=run.elapsed_s)
    usual = {"raw_job_id": run.raw_job_id or int(run.job_id), "start_time": run.start_time, "end_time": run.end_time}
    usual |= {"uid": None, "whole": True, "step_s": run.elapsed_s, "tracks": {Series.MEMORY: track}}
    return NodeReport(node=node, peak_memory_mib=peak_mib, **usual | changes)
