"""The plugin and the agent under cgroup v2, on a guest kernel. lending_v2.sh has the jobs, kept small for speed."""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import pytest

from feature_store.node_report import Series
from tests.support.agents import spooled
from tests.support.cluster import HERE, NEWEST, lending_knobs, prefix_of
from tests.support.loans import HOOK, TOKEN
from tests.support.site import SLURMFIT
from tests.support.waiting import needs

SCRIPT = """set -e
export {variables}
bash {support}/cluster.sh start /run/lab
. /run/lab/env
until scontrol show node | grep -q ,lends; do sleep 1; done
cd /run/lab/work
echo 'state_dir = "/run/agent"
agent = {{ evict_at = 1 }}' >/run/agent.toml
{slurmfit} --config /run/agent.toml agent 2>/run/agent.log &
until grep -q sampling /run/agent.log; do kill -0 $!; sleep 1; done
bash {jobs}
kill $!
wait $!
echo spool $(cat /run/agent/agent.spool)
"""


@pytest.fixture(scope="module")
def output():
    needs("/var/tmp/slurmfit-kernel/linux", "bash", "cc", "ip", "munged", "python3", "awk", "ss", root=True)
    # One release, because a guest is slow. GUEST_RELEASE=22.05 names another.
    prefix = prefix_of(os.environ.get("GUEST_RELEASE", NEWEST))
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        directory = Path(name)
        directory.chmod(0o755)
        (directory / "hook.lua").write_text(HOOK)
        subprocess.run(["cc", "-O1", "-o", directory / "eat", HERE / "eat.c"], check=True)
        knobs = {"SLURM_PREFIX": prefix, "LAB_HOOK": directory / "hook.lua", "LAB_MEMORY": 120, "LAB_NO_ACCOUNTING": 1}
        variables = lending_knobs(directory, prefix, knobs, min_ram_space_mib=1) | {
            "TOKEN": TOKEN,
            "EAT": directory / "eat",
        }
        script = SCRIPT.format(
            variables=shlex.join(f"{key}={value}" for key, value in variables.items()),
            slurmfit=shlex.quote(SLURMFIT),
            support=shlex.quote(str(HERE)),
            jobs=shlex.quote(str(Path(__file__).with_name("lending_v2.sh"))),
        )
        (directory / "script").write_text(script)
        guest = subprocess.run([HERE / "guest.sh", "512", directory / "script"], capture_output=True, text=True)
    if "guest up" not in guest.stdout:
        pytest.skip(f"needs a host on which the guest kernel can boot: {(guest.stdout + guest.stderr)[-500:]}")
    assert not guest.returncode, guest.stdout + guest.stderr
    return guest.stdout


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


def test_a_full_node_evicts_the_job_that_is_above_its_booking(jobs):
    assert jobs["evicted"] == ("OUT_OF_MEMORY", ":m100n-10:lent")
    assert jobs["unchanged"] == ("COMPLETED", "(null)")
    assert jobs["within"] == ("COMPLETED", ":m100n-55:lent")


def test_a_score_cannot_be_lowered_and_rises_when_small_processes_pass_the_booking_together(jobs):
    assert jobs["score"] == ("COMPLETED", ":m60n-30:lent", 750)
    assert jobs["many"] == ("COMPLETED", ":m60n-15:lent", 1000)


def test_a_loan_for_each_cpu_covers_the_job_and_its_steps(jobs):
    assert jobs["per_cpu"] == ("COMPLETED", ":m30c-10:lent", 60, 60, 60, 60, 30, 30, 60, 60)


def test_an_edited_job_has_what_slurm_booked(jobs):
    assert jobs["edited"] == ("COMPLETED", ":m60n-15:lent", 20, 20, 20, 20)


def test_the_agent_measures_jobs(output):
    reports = {each.raw_job_id: each for each in spooled(output.partition("\nspool ")[2].partition("\n")[0])}
    # The first job is "borrows", and the eighth is "unchanged".
    assert 35 <= reports[1].peak_memory_mib < 50
    assert 40 <= reports[8].peak_memory_mib < 55
    assert reports[8].tracks.keys() >= {Series.MEMORY, Series.CACHE, Series.CPUS, Series.READ}
