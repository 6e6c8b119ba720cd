"""The newest slurmctld dies if job_submit.lua does not load at `scontrol reconfigure`."""

import pytest

from tests.support.cluster import NEWEST, USER, Cluster
from tests.support.lua import GOOD, ScriptedServer
from tests.support.site_hooks import OPEN_ENDED, RETURNING, SCRIPTS, write_site_hook
from tests.support.waiting import until


@pytest.fixture(scope="module")
def cluster():
    with Cluster(release=NEWEST) as cluster:
        ScriptedServer(cluster.site.socket, GOOD)
        yield cluster


def time_limit_after_reconfigure(cluster):
    cluster.run("scontrol", "reconfigure")
    until(lambda: "UP" in cluster.run("scontrol", "ping", check=False).stdout)
    assert cluster.run("sbatch", "-H", "-J", "banned", "--wrap", "true", user=USER, check=False).returncode
    return cluster.limits(cluster.sbatch("other", "-H"))[1]


def hook_status(cluster):
    return cluster.site.run("doctor", fails=None).stdout.partition(" hook: ")[0].split()[-1]


@pytest.mark.parametrize("name", [*RETURNING, "no final newline", "require", "200 locals"])
def test_slurmctld_survives_our_instructions(cluster, name):
    path = write_site_hook(cluster.etc, SCRIPTS[name])
    output = cluster.site.run("hook", "install", cluster.etc).stdout
    path.write_bytes(path.read_bytes() + output.encode())
    assert time_limit_after_reconfigure(cluster) == ("00:05:00" if name in OPEN_ENDED else "02:00:00")
    cluster.site.run("hook", "install", "--edit", cluster.etc)
    assert time_limit_after_reconfigure(cluster) == "00:05:00"


def test_doctor_sees_a_broken_script_while_slurmctld_still_runs_the_last_good_one(cluster):
    path = write_site_hook(cluster.etc, RETURNING["return"])
    cluster.site.run("hook", "install", "--edit", cluster.etc)
    assert hook_status(cluster) == "ok"
    path.write_bytes(path.read_bytes() + b"x = 1\n")
    assert hook_status(cluster) == "problem"
