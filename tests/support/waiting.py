import os
import shutil
import time

import pytest


def until(condition, timeout=60, interval=0.1):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {timeout} s"
        time.sleep(interval)
    return value


def needs(*programs, root=False):
    if root and os.geteuid():
        pytest.skip("needs root")
    if missing := [str(program) for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}")
