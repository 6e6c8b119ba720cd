"""A controller that is also a node, in a mount namespace whose /etc, /usr, /var/lib and /run are thrown away."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from job_submit.cli.setup.host import PACKAGED_DATABASE
from tests.support.cluster import HERE, OTHER_USER, SLURM_USER, USER, Cluster, build_programs
from tests.support.site import SLURMFIT
from tests.support.waiting import needs

DEPLOY = HERE.parents[1] / "deploy"
# The other arguments are directories to open to all, since this Python may be in root's home.
_ISOLATE = """
set -e
layers=$1/layers && shift && mkdir $layers && mount -t tmpfs tmpfs $layers && cp /etc/hosts $layers
for directory in /etc /usr /var/lib "$@"; do
    mkdir -p -m 755 $layers/{upper,work}$directory
    options=lowerdir=$directory,upperdir=$layers/upper$directory,workdir=$layers/work$directory
    mount -t overlay none -o $options $directory
done
mount -t tmpfs -o mode=755 tmpfs /run
cp $layers/hosts /etc/hosts
echo isolated
exec cat
"""
_AS_PACKAGED = f"""
sed -i /^postgres:/d /etc/passwd
cp -r {DEPLOY}/systemd/. {DEPLOY}/agent/systemd/. /usr/lib/systemd/system
cp {DEPLOY}/packaging/sysusers.conf /usr/lib/sysusers.d/slurmfit.conf
cp {DEPLOY}/packaging/tmpfiles.conf /usr/lib/tmpfiles.d/slurmfit.conf
cp --remove-destination {HERE}/systemctl /usr/bin
cp {SLURMFIT} /usr/bin
sed '1s|.*|#!{sys.executable}|' {DEPLOY}/agent/slurmfit-agent | install /dev/stdin /usr/bin/slurmfit-agent
mkdir -p /etc/slurmfit /run/systemd/system
"""


class PrivateHost(Cluster):
    """Slurm runs, and slurmfit is as its package leaves it."""

    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))
        self.etc, self.work = self.directory / "etc", self.directory / "work"
        path = f"{self.prefix}/bin:{self.prefix}/sbin:/usr/sbin:/usr/bin"
        self.environment = {"SLURM_CONF": str(self.etc / "slurm.conf"), "PATH": path, "TZ": "UTC"}
        self.environment |= {"LAB_SCRIPT": str(HERE / "cluster.sh"), "LAB_DIR": str(self.directory)}
        self._boot()
        try:
            (self.directory / "extra.conf").write_text(self._extra)
            knobs = {"SLURM_PREFIX": self.prefix, "LAB_EXTRA": self.directory / "extra.conf", "LAB_PRIVATE": 1}
            knobs |= {"LAB_USERS": f"{USER} {OTHER_USER}", "LAB_SLURM_USER": SLURM_USER, **self._knobs}
            self._lab("start", *(f"{name}={value}" for name, value in knobs.items()))
            build_programs(self.work)
            self._install()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _boot(self):
        needs("unshare", "nsenter", "mount", "runuser", "userdel", "systemd-sysusers", "systemd-tmpfiles")
        closed = {each for path in (Path(sys.executable).resolve(), HERE) for each in path.parents}
        closed = [each for each in closed if not each.stat().st_mode & 1]
        command = ["unshare", "--mount", "bash", "-c", _ISOLATE, "bash", self.directory, *closed]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline() == b"isolated\n"
        self._pid, self._enter = self._holder.pid, ["nsenter", "--mount", f"--target={self._holder.pid}"]

    def _install(self):
        self.run("bash", "-ec", _AS_PACKAGED)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            advice = f"[advice]\nport = {probe.getsockname()[1]}\n"
        self.path("/etc/slurmfit/slurmfit.toml").write_text(f'database = "{PACKAGED_DATABASE}"\n{advice}')
        self.path("/etc/slurmfit/agent.toml").write_text(f'state_dir = "/var/lib/slurmfit-agent"\n{advice}')

    def install_node_package(self):
        self.run("slurmfit", "node", "install", "/var/lib/slurmfit-plugin")
        self.run("systemctl", "enable", "--now", "slurmfit-agent.service")
        self._lab("restart-slurmd")

    def __exit__(self, *_):
        # pytest shows this after a failure.
        for log in (*self.directory.glob("log/slurm*.log"), *self.path("/run/units").glob("*.log")):
            print(log.name, *log.read_text(errors="replace").splitlines()[-12:], sep="\n  ")
        self._shut_down()
        shutil.rmtree(self.directory, ignore_errors=True)

    def _shut_down(self):
        self.run(
            "systemctl", "disable", *(each.name for each in self.path("/run/units").glob("*.service")), check=False
        )
        self._lab("stop")
        self._holder.communicate()

    def _lab(self, verb, *knobs):
        command = self.command("env", *knobs, "bash", HERE / "cluster.sh", verb, self.directory)
        subprocess.run(command, env=self.environment, check=True)

    def path(self, name):
        return Path(f"/proc/{self._pid}/root{name}")

    def command(self, *words, user=None):
        as_user = ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"] if user else []
        directory = self.work if self.work.exists() else "/"
        return [*self._enter, "env", "-C", str(directory), *as_user, *map(str, words)]

    def run(self, *words, user=None, check=True, **options):
        assert os.readlink(f"/proc/{self._pid}/ns/mnt") != os.readlink("/proc/self/ns/mnt")  # noqa: PTH115
        command = self.command(*words, user=user)
        result = subprocess.run(command, env=self.environment, capture_output=True, text=True, **options)
        assert "Traceback" not in result.stderr and not (check and result.returncode), result.stdout + result.stderr
        return result
