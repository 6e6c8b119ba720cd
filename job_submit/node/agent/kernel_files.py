"""Reads the small files of /proc and /sys. The agent reads hundreds a second, and a Path would double the cost."""

import os

_CHUNK_BYTES = 2**13


def read(path: str) -> bytes:
    """Empty if the file is missing or closed to us. Processes and cgroups go at any moment."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        content = b""
        while chunk := os.read(descriptor, _CHUNK_BYTES):
            content += chunk
        return content
    except OSError:
        return b""
    finally:
        os.close(descriptor)


def number(path: str) -> int | None:
    text = read(path).strip()
    return int(text) if text.isdigit() else None


def subdirectories(path: str, prefix: str = "") -> list[os.DirEntry[str]]:
    try:
        with os.scandir(path) as entries:
            return [entry for entry in entries if entry.is_dir() and entry.name.startswith(prefix)]
    except OSError:
        return []
