"""The unix socket. One thread and no blocking call, so a slow or silent client delays nobody."""

import os
import select
import shutil
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from feature_store.errors import SlurmfitError
from job_submit.server.protocol import MAX_REQUEST_BYTES

MAX_CONNECTIONS = 256
IDLE_LIMIT_S = 2
BACKLOG = 1024


class Listener:
    def __init__(self, path: Path, group: str | None, answer: Callable[[bytes], bytes]) -> None:
        """`answer` gets each request's line, and gives the reply."""
        self._path, self._answer = path, answer
        self._socket = _bind(path, group)
        self._poll = select.epoll()
        self._poll.register(self._socket, select.EPOLLIN)
        # By descriptor, oldest first: when each unfinished request began, and its bytes so far.
        self._waiting: dict[int, tuple[float, bytes]] = {}

    def serve(self, timeout_s: float) -> None:
        """Answer what arrives within the time-out, returning as soon as there has been any."""
        for descriptor, _ in self._poll.poll(timeout_s):
            if descriptor in self._waiting:
                self._read(descriptor, *self._waiting[descriptor])
            elif descriptor == self._socket.fileno():
                with suppress(OSError):
                    # socket.accept builds a Python object for each client, which costs more than the system calls.
                    client, _ = self._socket._accept()  # type: ignore[attr-defined]
                    os.set_blocking(client, False)
                    self._read(client, time.monotonic(), b"")

    def _read(self, descriptor: int, began: float, received: bytes) -> None:
        try:
            chunk = os.read(descriptor, MAX_REQUEST_BYTES)
        except BlockingIOError:
            return self._wait(descriptor, began, received)
        except OSError:
            chunk = b""
        line, newline, _ = (received := received + chunk).partition(b"\n")
        if newline:
            self._reply(descriptor, self._answer(line))
        elif chunk and len(received) < MAX_REQUEST_BYTES:
            self._wait(descriptor, began, received)
        else:
            self._close(descriptor)

    def _reply(self, descriptor: int, reply: bytes) -> None:
        # If this fails, the module has given up and left the job unchanged.
        with suppress(OSError):
            os.write(descriptor, reply)
        self._close(descriptor)

    def _wait(self, descriptor: int, began: float, received: bytes) -> None:
        if descriptor not in self._waiting:
            if len(self._waiting) >= MAX_CONNECTIONS:
                self._close(next(iter(self._waiting)))
            self._poll.register(descriptor, select.EPOLLIN)
        self._waiting[descriptor] = (began, received)

    def _close(self, descriptor: int) -> None:
        if self._waiting.pop(descriptor, None):
            self._poll.unregister(descriptor)
        os.close(descriptor)

    def drop_idle(self) -> None:
        oldest = time.monotonic() - IDLE_LIMIT_S
        for descriptor in [each for each, (began, _) in self._waiting.items() if began < oldest]:
            self._close(descriptor)

    def close(self) -> None:
        self._socket.close()
        self._path.unlink(missing_ok=True)


def _bind(path: Path, group: str | None) -> socket.socket:
    server = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        if path.is_socket():
            with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
                if not probe.connect_ex(str(path)):
                    raise SlurmfitError(f"another server is listening on {path}. Stop it, or set `socket`.")
            path.unlink()
        path.parent.mkdir(parents=True, exist_ok=True)
        server.bind(str(path))
        # Before listening, so that the socket is never open to others.
        path.chmod(0o660)
        server.listen(BACKLOG)
        if group:
            shutil.chown(path, group=group)
    except (OSError, LookupError) as error:
        raise SlurmfitError(f"cannot listen on {path}: {error}. Check `socket` and `socket_group`.") from None
    return server
