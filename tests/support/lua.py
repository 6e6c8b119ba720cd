"""Runs a job_submit.lua in a real Lua interpreter, with the real LuaSocket."""

import json
import socket
import subprocess
import threading
from pathlib import Path

import pytest

from job_submit.hook.site_script import lua_text
from tests.support.waiting import needs

VERSIONS = ("5.1", "5.2", "5.3", "5.4")
NO_VAL = 4294967294
MARKER = f"slurmfit:{'a' * 18}:{'0' * 16}"
GOOD = "{id} m300n t5 " + MARKER + ":m8192n-300:t120-5 100% sure\n"
JOB = {
    "user_name": "user1",
    "name": "align",
    "script": "#!/bin/sh\n./align\n",
    "min_cpus": 4,
    "min_nodes": NO_VAL,
    "num_tasks": NO_VAL,
    "min_mem_per_node": 8192,
    "time_limit": 120,
    "time_min": NO_VAL,
    "het_job_offset": NO_VAL,
    "requeue": 65534,
    "shared": 65534,
}


class ScriptedServer(threading.Thread):
    """Gives each reply in turn, and the last one from then on. None is silence."""

    def __init__(self, path, *replies):
        super().__init__(daemon=True)
        self.requests, self._replies, self._clients = [], list(replies), []
        self._socket = socket.create_server(str(path), family=socket.AF_UNIX)
        # For SlurmUser.
        path.chmod(0o666)
        self.start()

    def run(self):
        while True:
            client, _ = self._socket.accept()
            # `doctor` connects and says nothing.
            if not (line := client.makefile("rb").readline()):
                continue
            self.requests.append(json.loads(line))
            reply = self._replies.pop(0) if len(self._replies) > 1 else self._replies[0]
            self._clients.append(client)
            if reply is not None:
                client.sendall(reply.format(id=self.requests[-1]["id"], first=self.requests[0]["id"]).encode())
                client.close()


def literal(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {literal(each)}" for key, each in value.items() if each is not None) + "}"
    # Slurm's numbers are floats under Lua 5.3 and later.
    return f'"{lua_text(value)}"' if isinstance(value, str | bytes) else f"{value}.0"


def interpreter(version):
    needs(f"lua{version}")
    if subprocess.run([f"lua{version}", "-e", "require('socket.unix')"], capture_output=True).returncode:
        pytest.skip(f"needs LuaSocket for Lua {version}")
    return f"lua{version}"


def submit(job_submit, *changes, version="5.1", before=""):
    """Each job as the hook left it, with `result`, and any `notice` and `log`."""
    jobs = ", ".join(literal(JOB | change) for change in changes or [{}])
    driver = Path(__file__).with_name("slurmctld.lua")
    program = f"local submit = dofile({literal(str(driver))})\n{before}\ndofile({literal(str(job_submit))})\n"
    program += f"for _, job in ipairs({{{jobs}}}) do submit(job) end"
    output = subprocess.run([interpreter(version), "-"], input=program.encode(), capture_output=True, timeout=120)
    assert not output.returncode, output.stderr
    records = output.stdout.decode(errors="replace").split("\x1e")[:-1]
    fields = [[field.split("=", 1) for field in record.split("\x1f")[:-1]] for record in records]
    return [{key: int(value) if value.isdigit() else value for key, value in job} for job in fields]
