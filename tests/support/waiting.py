import os
import shutil
import time

import pytest

# A time-out only ends a test that has failed, so it allows for a very busy host.
PATIENCE_S = 240


def until(condition, timeout=PATIENCE_S, interval=0.1):
    """Returns the condition's first true value."""
    began = time.monotonic()
    while not (value := condition()):
        waited_s = time.monotonic() - began
        assert waited_s < timeout, f"still not true after {timeout} s"
        # Many conditions start a program, so a long wait looks less often.
        time.sleep(max(interval, min(waited_s / 10, 1)))
    return value


def needs(*programs, root=False):
    if root and os.geteuid():
        pytest.skip("needs root")
    if missing := [str(program) for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}")
