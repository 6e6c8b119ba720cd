"""A directory with a configuration, in which tests run the real `slurmfit` command and its daemons."""

import json
import os
import pwd
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from feature_store.slurm.limits import SiteLimits
from job_submit.cli.demo.history import KINDS, generated_limits
from job_submit.config.loading import load_config
from job_submit.config.rules import overlaid
from job_submit.config.text import toml_value
from job_submit.server.protocol import PROTOCOL
from job_submit.state.directory import StateDir, publish, read_published
from job_submit.state.status import ServerStatus
from tests.support.history import generated_export
from tests.support.waiting import until

SLURMFIT = str(Path(sys.executable).with_name("slurmfit"))
WITHOUT_EXTRAS = {"PYTHONPATH": str(Path(__file__).with_name("without_extras"))}
# The demonstration's first kind of job, which is capped on both resources.
ALIGN = {"user": "user1", "name": "align", "cpus": 4, "mib_per_node": 8192, "minutes": 120}


def as_user(user):
    """A prefix for commands. The user may read any file, because the checkout can be in root's home."""
    if not user:
        return []
    account = pwd.getpwnam(user)
    identity = [f"--reuid={account.pw_uid}", f"--regid={account.pw_gid}", "--clear-groups"]
    return [shutil.which("setpriv"), *identity, "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]


class Daemon:
    def __init__(self, command, environment, log_path):
        self._log_path = log_path
        with log_path.open("w") as log:
            self.process = subprocess.Popen(command, env=environment, stderr=log, stdin=subprocess.DEVNULL)

    @property
    def log(self):
        return self._log_path.read_text()

    def wait_for(self, text, count=1):
        with suppress(AssertionError):
            until(lambda: self.log.count(text) >= count or self.process.poll() is not None)
        assert self.log.count(text) >= count, self.log
        return self

    def send(self, number):
        self.process.send_signal(number)

    def stop(self, number=signal.SIGTERM):
        self.send(number)
        return self.process.wait(60)


class Site:
    def __init__(self, environment=None, program=SLURMFIT, **values):
        self._program = str(program)
        # Short, because a socket's path is limited to 107 bytes.
        self.directory = Path(tempfile.mkdtemp(prefix="site-", dir="/tmp"))
        self.directory.chmod(0o755)
        self.config_path, self.socket = self.directory / "slurmfit.toml", self.directory / "hook.sock"
        self.state = StateDir(self.directory / "state")
        # Unless a test gives it a cluster, a site cannot reach any Slurm.
        self.environment = environment or os.environ | {"PATH": str(self.directory / "bin")}
        self.values, self._daemons, self._has_model = {}, [], False
        defaults = {"state_dir": "state", "socket": "hook.sock", "control_share": 0, "hook": {"deadline_ms": 1000}}
        # Most tests are about hard caps.
        self.configure(**overlaid(defaults | {"assume_rerunnable": True}, values))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for daemon in self._daemons:
            daemon.stop(signal.SIGKILL)
        shutil.rmtree(self.directory, ignore_errors=True)

    @property
    def config(self):
        return load_config(self.config_path)

    def configure(self, **values):
        self.values = overlaid(self.values, values)
        given = {key: value for key, value in self.values.items() if key != "rule" and value is not None}
        lines = [f"{key} = {toml_value(value)}" for key, value in given.items()]
        for rule in self.values.get("rule", ()):
            lines += ["[[rule]]", *(f"{key} = {toml_value(value)}" for key, value in rule.items())]
        self.config_path.write_text("\n".join(lines) + "\n")

    def command(self, *arguments, user=None):
        return [*as_user(user), self._program, "--config", str(self.config_path), *map(str, arguments)]

    def run(self, *arguments, fails=False, user=None):
        command = self.command(*arguments, user=user)
        environment = self.environment | ({} if "compare" in arguments else WITHOUT_EXTRAS)
        result = subprocess.run(command, env=environment, cwd=self.directory, capture_output=True, text=True)
        assert "Traceback" not in result.stderr, result.stderr
        assert fails is None or bool(result.returncode) == fails, result.stdout + result.stderr
        return result

    def refusal(self, *arguments, user=None):
        """The one line with which the command fails."""
        (line,) = self.run(*arguments, fails=True, user=user).stderr.splitlines()
        return line

    def json(self, *arguments, user=None):
        return [json.loads(line) for line in self.run(*arguments, "--json", user=user).stdout.splitlines()]

    def write(self, name, content):
        path = self.directory / name
        path.write_text(content if isinstance(content, str) else "\n".join(content) + "\n")
        return path

    def learn(self, count=600, kinds=KINDS, seed=0):
        return self.learn_from(generated_export(count, time.time(), kinds, seed))

    def learn_from(self, export):
        self.run("ingest", self.write("history.psv", export))
        self.run("train")
        self._has_model = True
        return self

    def pretend_slurm(self, cluster="demo"):
        self.state.create()
        publish(self.state.limits, generated_limits(time.time(), cluster))
        return self

    def start(self, name, user=None, prefix=()):
        log_path = self.directory / f"{name}-{len(self._daemons)}.log"
        self._daemons.append(Daemon([*prefix, *self.command(name, user=user)], self.environment, log_path))
        return self._daemons[-1]

    def serve(self):
        server = self.start("serve").wait_for("listening on")
        # On a busy host the server listens before it has the model and the site's limits.
        if self._has_model:
            until(self.state.limits.exists)
        self.wait_for_sync()
        return server

    def wait_for_sync(self):
        """Until the server decides by all that the store and the background process know now."""
        now = time.time()
        until(lambda: self.status().synced_at > now)

    def status(self):
        return read_published(self.state.server_status, ServerStatus) or ServerStatus()

    def reload(self, server, **values):
        self.configure(**values)
        before = server.log.count("reloaded")
        server.send(signal.SIGHUP)
        server.wait_for("reloaded", before + 1)

    def reread_limits(self, server):
        asked_at = time.time()
        self.reload(server)
        until(lambda: read_published(self.state.limits, SiteLimits).taken_at > asked_at)
        self.wait_for_sync()

    def exchange(self, content):
        with socket.socket(socket.AF_UNIX) as client:
            client.settimeout(30)
            client.connect(str(self.socket))
            client.sendall(content)
            return client.makefile("rb").read().decode()

    def ask(self, **fields):
        """The server's reply to what the hook would send."""
        return self.exchange(json.dumps({"protocol": PROTOCOL, "id": "1"} | ALIGN | fields).encode() + b"\n")
