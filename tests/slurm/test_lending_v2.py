"""The plugin and the agent under cgroup v2, on a guest kernel. lending_v2.sh has the jobs, kept small for speed."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from feature_store.node_report import Series
from tests.support.agents import spooled
from tests.support.cluster import HERE, NEWEST, build_programs, lending_knobs, prefix_of
from tests.support.loans import HOOK, TOKEN
from tests.support.site import SLURMFIT
from tests.support.waiting import needs

NODE_MIB = 400
SCRIPT = """set -e
export {variables}
bash {support}/cluster.sh start /run/lab
. /run/lab/env
cd /run/lab/work
cp {programs}/eat {programs}/grow .
echo 'state_dir = "/run/agent"' >/run/agent.toml
{slurmfit} --config /run/agent.toml agent 2>/run/agent.log &
until grep -q sampling /run/agent.log; do kill -0 $!; sleep 1; done
until scontrol show node | grep -q ,lends; do sleep 1; done
bash {jobs}
kill $!
wait $!
echo spool $(cat /run/agent/agent.spool)
for seed in {seeds}; do
  {python} {support}/stress.py $seed {node_mib} $TOKEN {slurmfit} --config /run/agent.toml agent
done
"""


def guest_output(release, jobs_script, seeds="", extra=""):
    needs("/var/tmp/slurmfit-kernel/linux", "bash", "cc", "ip", "munged", "python3", "awk", "ss", root=True)
    prefix = prefix_of(release)
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        directory = Path(name)
        directory.chmod(0o755)
        (directory / "hook.lua").write_text(HOOK)
        # On a busy host, the guest's one CPU can take longer than Slurm's usual ten seconds to start twenty steps.
        (directory / "extra.conf").write_text(f"MessageTimeout=60\n{extra}\n")
        build_programs(directory)
        knobs = {
            "SLURM_PREFIX": prefix,
            "LAB_HOOK": directory / "hook.lua",
            "LAB_EXTRA": directory / "extra.conf",
            "LAB_MEMORY": NODE_MIB,
            "LAB_CGROUP": "MinRAMSpace=1",
            "LAB_NO_ACCOUNTING": 1,
        }
        variables = lending_knobs(directory, prefix, knobs) | {"TOKEN": TOKEN}
        script = SCRIPT.format(
            variables=shlex.join(f"{key}={value}" for key, value in variables.items()),
            programs=directory,
            python=shlex.quote(sys.executable),
            node_mib=NODE_MIB,
            seeds=seeds,
            slurmfit=shlex.quote(SLURMFIT),
            support=shlex.quote(str(HERE)),
            jobs=shlex.quote(str(Path(__file__).with_name(jobs_script))),
        )
        (directory / "script").write_text(script)
        guest = subprocess.run([HERE / "guest.sh", "1024", directory / "script"], capture_output=True, text=True)
    if "guest up" not in guest.stdout:
        pytest.skip(f"needs a host on which the guest kernel can boot: {(guest.stdout + guest.stderr)[-500:]}")
    assert not guest.returncode, guest.stdout + guest.stderr
    return guest.stdout


@pytest.fixture(scope="module")
def output():
    # One release, because a guest is slow. GUEST_RELEASE=22.05 names another.
    return guest_output(os.environ.get("GUEST_RELEASE", NEWEST), "lending_v2.sh", os.environ.get("GUEST_SEEDS", "1"))


@pytest.fixture(scope="module")
def jobs(output):
    """By name: the job's state, its marker's parts and the numbers that it printed."""
    results = [line.split()[1:] for line in output.splitlines() if line.startswith("result ")]
    return {name: (state, parts, *map(int, numbers)) for name, state, parts, *numbers in results}


def test_a_job_starts_a_step_while_above_its_booking_and_completes(jobs):
    assert jobs["borrows"] == ("COMPLETED", ":m60n-15:lent")


def test_jobs_are_killed_at_their_owners_requests_and_a_loan_says_so(jobs):
    assert jobs["unmarked"] == ("OUT_OF_MEMORY", "(null)")
    assert jobs["over"] == ("OUT_OF_MEMORY", ":m20n-10:lent:over")


def test_a_borrower_waits_for_an_unchanged_job_and_can_be_cancelled_meanwhile(jobs):
    assert jobs["unchanged"] == ("COMPLETED", "(null)")
    assert jobs["waits"] == ("COMPLETED", ":m100n-10:lent")
    assert jobs["cancelled"] == ("CANCELLED", ":m101n-10:lent")


def test_programs_that_read_the_limit_on_rss_find_the_request(jobs):
    assert jobs["rss"] == ("COMPLETED", ":m60n-15:lent", 60 * 1024)


def test_twenty_borrowers_that_grow_at_once_all_complete_while_the_agent_is_killed(output):
    runs = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert runs
    for found in runs:
        assert found["ends"] == [["COMPLETED", "0"]] * found["submitted"], found["output"]
        assert NODE_MIB / 2 < found["most_held_mib"] <= NODE_MIB


def test_a_loan_for_each_cpu_covers_the_job_and_its_steps(jobs):
    assert jobs["per_cpu"] == ("COMPLETED", ":m30c-10:lent", 60, 60, 60, 60, 30, 30, 60, 60)


def test_an_edited_job_has_what_slurm_booked(jobs):
    assert jobs["edited"] == ("COMPLETED", ":m60n-15:lent", 20, 20, 20, 20)


def test_a_job_that_slurm_shrinks_by_its_use_survives_with_a_loan_as_it_does_without():
    lines = guest_output(NEWEST, "mem_update_v2.sh", extra="PrologFlags=Contain").splitlines()
    results = dict(line.split()[1:] for line in lines if line.startswith("result "))
    assert results == {"unchanged": "COMPLETED", "lent": "COMPLETED"}


def test_the_agent_measures_jobs(output):
    reports = {each.raw_job_id: each for each in spooled(output.partition("\nspool ")[2].partition("\n")[0])}
    # The first job is "borrows", and the seventh is "unchanged".
    assert 35 <= reports[1].peak_memory_mib < 50
    assert 40 <= reports[7].peak_memory_mib < 55
    assert reports[7].tracks.keys() >= {Series.MEMORY, Series.CACHE, Series.CPUS, Series.READ}
