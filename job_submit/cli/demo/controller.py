"""Runs the real Lua module where there is no slurmctld and no LuaSocket, with Python's sockets in its place."""

import socket
import time
from importlib import import_module
from pathlib import Path
from typing import Any

NO_VAL = 4294967294
_UNSET = {"time_limit": NO_VAL, "time_min": NO_VAL, "min_nodes": NO_VAL, "num_tasks": NO_VAL, "het_job_offset": NO_VAL}
_SETUP = """
local connect, gettime, tell, log = ...
package.preload["socket"] = function() return { gettime = gettime } end
package.preload["socket.unix"] = function() return { stream = connect } end
slurm = {
  SUCCESS = 0,
  log_user = function(...) tell(string.format(...)) end,
  log_info = function(...) log(string.format(...)) end,
}
"""


class _Stream:
    """As much of LuaSocket's stream as the module uses."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_UNIX)

    def settimeout(self, seconds: float, _mode: str) -> None:
        self._socket.settimeout(max(seconds, 1e-6))

    def connect(self, path: str) -> tuple[int | None, str | None]:
        return (None, "connection refused") if self._socket.connect_ex(path) else (1, None)

    def send(self, text: str) -> int:
        self._socket.sendall(text.encode())
        return len(text)

    def receive(self, most: int) -> tuple[None, str, str]:
        try:
            with self._socket.makefile("rb") as reader:
                return None, "closed", reader.read(most).decode(errors="replace")
        except TimeoutError:
            return None, "timeout", ""

    def close(self) -> None:
        self._socket.close()


class Controller:
    def __init__(self, job_submit: Path) -> None:
        self.notices: list[str] = []
        self.log: list[str] = []
        self._lua = import_module("lupa.lua54").LuaRuntime(unpack_returned_tuples=True)
        self._lua.execute(_SETUP, _Stream, time.time, self.notices.append, self.log.append)
        self._lua.globals().dofile(str(job_submit))

    def submit(self, **fields: Any) -> dict[str, Any]:
        """Returns the job description as the hook left it."""
        job = self._lua.table_from(_UNSET | {"script": "#!/bin/sh\n./run\n"} | fields)
        self._lua.globals().slurm_job_submit(job, self._lua.table(), 0)
        return dict(job)
