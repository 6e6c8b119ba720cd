"""A private Postgres, from the system's binaries, that listens on a unix socket only."""

import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support.waiting import needs


class Postgres:
    def __init__(self, durable=False):
        found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb") or "initdb"]
        needs(*(Path(found[-1]).with_name(program) for program in ("initdb", "pg_ctl", "postgres")))
        self._bin, self._durable, self._numbers = Path(found[-1]).parent, durable, itertools.count()
        # Postgres refuses to run as root.
        self._user = None if os.geteuid() else "nobody"

    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="pg-", dir="/tmp"))
        if self._user:
            shutil.chown(self.directory, self._user)
        self.directory.chmod(0o755)
        self._run("initdb", "-U", "test", "-A", "trust", "-E", "UTF8", "--locale=C.UTF-8", "--no-sync", "data")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop(check=False)
        shutil.rmtree(self.directory)

    def _run(self, program, *arguments, check=True):
        command = [self._bin / program, *arguments]
        subprocess.run(command, cwd=self.directory, user=self._user, check=check, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-k {self.directory} -c listen_addresses= -c fsync={'on' if self._durable else 'off'}"
        self._run("pg_ctl", "-D", "data", "-l", "log", "-o", options, "-w", "start")

    def stop(self, check=True):
        self._run("pg_ctl", "-D", "data", "-m", "immediate", "-w", "stop", check=check)

    def new_database(self):
        name = f"db{next(self._numbers)}"
        with psycopg.connect(host=str(self.directory), user="test", dbname="postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"postgresql+psycopg://test@/{name}?host={self.directory}"
