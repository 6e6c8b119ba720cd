"""A real Slurm (munged, MariaDB, slurmdbd, slurmctld, slurmd) on loopback, with a slurmfit site beside it."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from job_submit.cli.demo.history import Kind
from job_submit.node import install as plugin
from job_submit.node.cgroup_conf import MIN_RAM_SPACE
from tests.support.agents import configure_advice, start_agent
from tests.support.site import Site
from tests.support.waiting import PATIENCE_S, needs, until

HERE = Path(__file__).parent
USER, OTHER_USER, SLURM_USER = "games", "daemon", "slurm"
FINISHED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY"}
# Every Slurm test runs on USUAL. The main job and the rescues also run on the oldest and the newest.
OLDEST, USUAL, NEWEST = RELEASES = ("22.05", "24.11", "26.05")


def prefix_of(release):
    """Where a release of Slurm is: unpacked by get-slurm.sh, or else installed on this system."""
    unpacked = Path(os.environ.get("SLURM_RELEASES", "/var/tmp/slurmfit-slurm"), release, "usr")
    for prefix in (unpacked, Path("/usr")):
        daemon = prefix / "sbin/slurmctld"
        if daemon.exists() and f" {release}." in subprocess.run([daemon, "-V"], capture_output=True, text=True).stdout:
            return prefix
    pytest.skip(f"needs Slurm {release}; see `make slurm`")


def kind(name, asked_mib=8192, asked_s=7200, uses_mib=200, uses_s=55, user=USER):
    return Kind(user, name, 1, asked_mib, asked_s, uses_mib, uses_s, 0.02)


def lending_knobs(directory, prefix, knobs):
    """Builds the plugin in a directory, and adds to the knobs of cluster.sh what makes its nodes lend."""
    plugin.install(directory, prefix, MIN_RAM_SPACE)
    return knobs | {"LAB_PLUGSTACK": f"include {directory / plugin.PLUGSTACK_NAME}"}


def build_programs(directory):
    for name in ("eat", "grow"):
        subprocess.run(["cc", "-O1", "-o", directory / name, HERE / f"{name}.c"], check=True)


class Cluster:
    def __init__(self, extra="", epilog=True, knobs=None, release=USUAL, lending=False, **values):
        """With `lending`, the nodes have the plugin, its settings and an agent.

        The knob LAB_MEMORY gives their size.
        """
        needs("bash", "python3", "awk", "getent", "hostname", "setsid", "setpriv", "ss", "cc", root=True)
        needs("munged", "mariadbd", "mariadb-admin", "mariadb-install-db")
        self.release, self.prefix = release, prefix_of(release)
        needs(*(self.prefix / name for name in ("sbin/slurmd", "sbin/slurmdbd", "bin/sbatch")))
        if not Path("/sys/fs/cgroup/memory").is_dir():
            pytest.skip("needs cgroup v1, for real out-of-memory kills")
        self._extra, self._epilog, self._knobs, self._values = extra, epilog, knobs or {}, values
        self._lending = lending

    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))
        self.etc, self.work = self.directory / "etc", self.directory / "work"
        path = f"{self.prefix}/bin:{self.prefix}/sbin:{os.environ['PATH']}"
        self.environment = os.environ | {"SLURM_CONF": str(self.etc / "slurm.conf"), "PATH": path}
        self.site = Site(self.environment, **self._values)
        self.site.run("hook", "install", self.site.directory)
        epilog = f"EpilogSlurmctld={self.site.directory}/slurmfit-epilog\nEpilog=/bin/true\n" if self._epilog else ""
        epilog += f"PrologSlurmctld={self.site.directory}/slurmfit-prolog\n" if self._epilog and self._lending else ""
        knobs = {"LAB_EXTRA": self.site.write("extra.conf", epilog + self._extra + "\n")}
        knobs |= {"LAB_HOOK": self.site.directory / "job_submit.lua", "SLURM_PREFIX": self.prefix}
        knobs |= {"LAB_USERS": f"{USER} {OTHER_USER}", "LAB_SLURM_USER": SLURM_USER, **self._knobs}
        self._share_state_with(knobs["LAB_SLURM_USER"])
        if self._lending:
            knobs = lending_knobs(self.site.directory, self.prefix, knobs)
        subprocess.run(["bash", HERE / "cluster.sh", "start", self.directory], env=os.environ | knobs, check=True)
        build_programs(self.work)
        if self._lending:
            configure_advice(self)
            self.agent = start_agent(self.site)
            until(
                lambda: all(",lends" in line for line in self.run("scontrol", "-o", "show", "node").stdout.splitlines())
            )
        return self

    def _share_state_with(self, user):
        """As the package does."""
        state = self.site.state
        for directory in (state.root, state.journal, state.harm):
            directory.mkdir()
            shutil.chown(directory, group=user)
            directory.chmod(0o750 if directory == state.root else 0o770)
        self.site.configure(socket_group=user)

    def __exit__(self, *_):
        self.site.__exit__()
        subprocess.run(["bash", HERE / "cluster.sh", "stop", self.directory], check=True)
        shutil.rmtree(self.directory, ignore_errors=True)

    def run(self, *command, user=None, check=True, **options):
        result = subprocess.run(
            list(map(str, command)),
            env=self.environment,
            cwd=self.work,
            user=user,
            capture_output=True,
            text=True,
            **options,
        )
        assert not (check and result.returncode), result.stderr
        return result

    def sbatch(self, name, *options, script="true", mem="8G", time="2:00:00", user=USER):
        request = [*([f"--mem={mem}"] if mem else []), *([f"--time={time}"] if time else [])]
        result = self.run(
            "sbatch", "--parsable", "-J", name, *request, *options, user=user, input=f"#!/bin/sh\n{script}\n"
        )
        self.notice = result.stderr
        return result.stdout.strip()

    def show(self, job_id):
        """`scontrol show job`, as a dictionary."""
        words = self.run("scontrol", "-o", "show", "job", job_id).stdout.split()
        return dict(word.split("=", 1) for word in reversed(words) if "=" in word)

    def limits(self, job_id):
        job = self.show(job_id)
        return job.get("MinMemoryNode") or job["MinMemoryCPU"] + "/cpu", job["TimeLimit"]

    def wait(self, job_id, states=FINISHED, timeout=PATIENCE_S):
        return until(lambda: (job := self.show(job_id))["JobState"] in states and job, timeout, 0.5)

    def restart_slurmd(self):
        subprocess.run(["bash", HERE / "cluster.sh", "restart-slurmd", self.directory], check=True)

    def upgrade(self, release):
        self.release, self.prefix = release, prefix_of(release)
        self.environment["PATH"] = f"{self.prefix}/bin:{self.prefix}/sbin:{self.environment['PATH']}"
        command = ["bash", HERE / "cluster.sh", "upgrade", self.directory]
        subprocess.run(command, env=os.environ | {"SLURM_PREFIX": str(self.prefix)}, check=True)

    def clear(self):
        self.run("scancel", "-u", USER)
