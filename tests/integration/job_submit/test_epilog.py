"""Which jobs the epilog's script hands to Python. tests/slurm covers what happens to them."""

import subprocess
import sys

import pytest

from job_submit.hook.install import epilog_text
from tests.support.waiting import needs

MARKER = f"slurmfit:{'1' * 18}:{'2' * 16}"


@pytest.mark.parametrize(
    ("admin_comment", "has_cap"),
    [
        ("(null)", False),
        ("note:m900n-5", False),
        (MARKER, False),
        (f"{MARKER}:m300n-8192:t5-120", False),
        (f"{MARKER}:t5-120 note:t9-1", False),
        (f"8192M {MARKER}:p120-5:l8192n", False),
        (f"307M {MARKER}:p120-5:l8192n", True),
        (f"307M {MARKER}:p120-5", False),
        (f"{MARKER}:m8192c-300", True),
        (f"{MARKER}:m8192n-300:p120-5:lent", True),
        (f"{MARKER}:m0n-300", True),
        (f"site: * {MARKER}:m300n-8192:t120-5 $(more)", True),
        (f"{MARKER}:t120-5\n{MARKER}:t120-5", True),
    ],
)
def test_a_job_without_a_cap_costs_one_squeue_call(site, tmp_path, monkeypatch, admin_comment, has_cap):
    needs("sh", "timeout")
    for name, answer in (("squeue", 'echo "$COMMENT"'), ("python", "")):
        (tmp_path / name).write_text(f"#!/bin/sh\necho {name} >>{tmp_path}/calls\n{answer}\n")
        (tmp_path / name).chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        patch.setattr(sys, "executable", str(tmp_path / "python"))
        script = epilog_text(site.config)
    subprocess.run(["sh", "-c", script], env={"SLURM_JOB_ID": "7", "COMMENT": admin_comment}, check=True)
    assert (tmp_path / "calls").read_text().split() == ["squeue", "python"][: 1 + has_cap]
