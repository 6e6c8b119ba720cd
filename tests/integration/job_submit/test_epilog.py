"""What the epilog's script calls, for each way in which a job can end. tests/slurm covers what happens to the job."""

import subprocess
import sys
import time

import pytest

from feature_store.slurm.limits_reader import EPILOG_NAME
from job_submit.hook.install import script_text
from job_submit.state import harm
from tests.support.waiting import needs

MARKER = f"slurmfit:{'1' * 18}:{'2' * 16}"
CAPPED, TIME_CAPPED = f"{MARKER}:m8192n-300", f"{MARKER}:t120-5"
LOOK, RERUN, JUDGE = ["squeue"], ["squeue", "scontrol", "python"], ["squeue", "python"]


@pytest.fixture
def calls(site, tmp_path, monkeypatch):
    needs("sh", "timeout", "flock")
    for name, answer in (("squeue", '[ "$2" = -s ] || echo "$ROW"'), ("scontrol", ""), ("python", "")):
        (tmp_path / name).write_text(f"#!/bin/sh\necho {name} >>{tmp_path}/calls\n{answer}\n")
        (tmp_path / name).chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        patch.setattr(sys, "executable", str(tmp_path / "python"))
        script = script_text(EPILOG_NAME, site.config)
    site.state.harm.mkdir(parents=True)

    def run(admin_comment=CAPPED, reason="None", memory="300M", steps="0:0", **variables):
        (tmp_path / "calls").write_text("")
        environment = {f"SLURM_JOB_{name.upper()}": str(value) for name, value in ({"id": 7} | variables).items()}
        environment["ROW"] = f"{steps}|1700000000|0:09|{memory}|{reason}|{admin_comment}"
        assert not subprocess.run(["sh", "-c", script], env=environment, check=True, capture_output=True).stderr
        return (tmp_path / "calls").read_text().split()

    return run


@pytest.mark.parametrize(
    ("admin_comment", "expected"),
    [
        ("(null)", LOOK),
        ("note:m900n-300", LOOK),
        (MARKER, LOOK),
        (f"{MARKER}:m200n-300:t5-120", LOOK),
        (f"{MARKER}:p120-5:l8192n", LOOK),
        (f"{MARKER}:m8192n-400", LOOK),
        (TIME_CAPPED, LOOK),
        (f"{CAPPED}:p120-5:lent", LOOK),
        (f"{MARKER}:m8192c-300", RERUN),
        (f"{MARKER}:m0n-300", RERUN),
        (f"site: * | {MARKER}:m8192n-300:t120-5:l8192n $(more)", RERUN),
    ],
)
def test_a_job_that_fails_costs_one_call_unless_it_has_our_memory_cap(calls, admin_comment, expected):
    assert calls(admin_comment, "NonZeroExitCode", exit_code=256) == expected


def test_only_a_first_run_that_failed_by_itself_is_requeued_at_once(calls):
    assert calls(exit_code=256, restart_count=1) == JUDGE
    assert calls(derived_ec=253, steps="253") == JUDGE
    # The step's status came too late for the environment.
    assert calls(stdin="/dev/./null", steps="0:125") == LOOK + JUDGE
    assert calls(stdin="/dev/./null") == calls(stdin="/dev/./null", steps="0:15") == LOOK * 2
    assert calls(exit_code=15) == LOOK
    assert calls(TIME_CAPPED, exit_code=10) == calls(TIME_CAPPED, exit_code=138 * 256) == JUDGE


def test_a_job_that_ends_well_costs_nothing_unless_it_may_have_timed_out(site, calls):
    assert calls(exit_code=0, derived_ec=0) == []
    assert calls(restart_count=1, comment="mine (slurmfit reran this job as you asked for it)") == []
    harm.list_near_limit(site.state, ["17", "8"], time.time() + 100)
    assert (calls(), calls(id=8), calls(TIME_CAPPED, "TimeLimit", id=8)) == ([], LOOK, JUDGE)
    # The guardian has died.
    harm.list_near_limit(site.state, [], time.time() - 100)
    now = int(time.time())
    assert calls(reason="TimeLimit") == calls(reason="TimeLimit", start_time=now - 60, end_time=now) == RERUN
    assert calls(start_time=now - 59, end_time=now) == []
