"""How the output and the failures of Slurm's commands reach their callers."""

import sys
import tempfile

import pytest

from feature_store.slurm import commands as slurm
from feature_store.slurm.commands import SlurmDenied, SlurmError, SlurmTimeout


def program(text):
    return sys.executable, "-Sc", f"import os, sys, time; {text}"


def test_much_output_and_many_warnings_need_no_temporary_directory(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/nonexistent")
    assert slurm.run(*program("sys.stderr.write('w' * 10**6); print('x' * 10**6)")) == "x" * 10**6 + "\n"


def test_output_comes_while_the_command_runs():
    with slurm.output_of(*program("print('first', flush=True); time.sleep(600)")) as output:
        assert output.readline() == "first\n"


def test_a_failed_command_never_reads_as_complete():
    with slurm.output_of(*program("print('whole'); print('hal', end=''); sys.exit('lost the database')")) as output:
        assert output.readline() == "whole\n"
        with pytest.raises(SlurmError, match="failed: lost the database"):
            output.readline()


@pytest.mark.parametrize("start", ["pass", "os.close(1)"])
def test_a_hung_command_times_out(start):
    with pytest.raises(SlurmTimeout, match=r"no answer in 0\.5 s"):
        slurm.run(*program(f"{start}; time.sleep(600)"), timeout_s=0.5)


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("Access/permission denied for job 7", SlurmDenied),
        ("Invalid user id for job 7", SlurmDenied),
        ("Invalid job id specified for job 7", SlurmError),
        ("cannot read slurm.conf: Permission denied", SlurmError),
    ],
)
def test_a_refusal_of_this_user_has_its_own_error(message, kind):
    with pytest.raises(SlurmError, match=message) as raised:
        slurm.run(*program(f"sys.exit({message!r})"))
    assert raised.type is kind
