"""Requests travel inside MUNGE credentials, so that each is bound to its sender and can be used only once."""

import re
import subprocess

from feature_store.errors import SlurmfitError

TIMEOUT_S = 3


class MungeError(SlurmfitError):
    pass


def _run(program: str, munge_socket: str | None, content: bytes, *options: str) -> bytes:
    arguments = [program, *options, *([f"--socket={munge_socket}"] if munge_socket else [])]
    try:
        result = subprocess.run(arguments, input=content, capture_output=True, timeout=TIMEOUT_S, check=False)
    except (OSError, subprocess.TimeoutExpired):
        raise MungeError(f"cannot run {program}. Install MUNGE and start munged on this host.") from None
    if result.returncode:
        cause = result.stderr.decode(errors="replace").strip() or "the credential was refused"
        raise MungeError(f"{cause.splitlines()[-1]}. Check munged, and `advice.munge_socket`.")
    return result.stdout


def seal(payload: bytes, munge_socket: str | None) -> bytes:
    return _run("munge", munge_socket, payload, "--ttl=60")


def unseal(credential: bytes, munge_socket: str | None) -> tuple[int, bytes]:
    """The sender's uid, and the payload."""
    metadata, _, payload = _run("unmunge", munge_socket, credential, "--keys=UID").partition(b"\n\n")
    # The name comes first. --numeric would leave it out, but MUNGE has that only from 0.5.14.
    match = re.fullmatch(rb"UID: .*\((\d+)\)\s*", metadata)
    if not match:
        raise MungeError("unmunge did not name the sender. Please report it.")
    return int(match[1]), payload
