"""The guardian under Slurm's rate limit, with a full disk, and without the Operator level."""

import errno
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from feature_store.marker import Change, Marker, new_token
from job_submit.state.directory import read_published
from job_submit.state.status import Heartbeat
from tests.support.cluster import NEWEST, OTHER_USER, Cluster
from tests.support.waiting import needs, until

OPERATOR = OTHER_USER
CROWD = 1000
# Nothing there is killed at its limit, so a slow host cannot fail a test.
PARTITION = "PartitionName=lenient Nodes=ALL Default=YES OverSubscribe=FORCE:20 OverTimeLimit=UNLIMITED"


def mark_as_capped(cluster, *job_ids, family=1, memory_mib=None):
    marker = Marker(new_token(time.time()), family, memory_mib=memory_mib, minutes=Change(120, 1))
    cluster.run("scontrol", "update", f"JobId={','.join(job_ids)}", f"AdminComment={marker}")


def with_limit(cluster, limit):
    rows = cluster.run("squeue", "-hr", "-o", "%i %l").stdout.splitlines()
    return {job_id for job_id, actual in map(str.split, rows) if actual == limit}


def hand_state_to(cluster, user):
    cluster.site.state.create()
    shutil.chown(cluster.site.state.root, user)


def rate_limit_finding(cluster):
    findings = cluster.site.run("doctor", fails=None).stdout
    return re.search(r"rate limit.*(\n .*)?", findings)[0]


def test_under_the_rate_limit_the_most_urgent_come_first_and_doctors_setting_saves_a_crowd():
    with Cluster(f"SlurmctldParameters=rl_enable\n{PARTITION}", epilog=False, release=NEWEST) as cluster:
        cluster.run("sacctmgr", "-i", "modify", "user", OPERATOR, "set", "AdminLevel=Operator")
        hand_state_to(cluster, OPERATOR)

        # One call for each task would take eight minutes.
        array = cluster.sbatch("sweep", "-H", f"--array=1-{CROWD}", time="1")
        mark_as_capped(cluster, array)
        assert "restored 1,000 jobs" in cluster.site.run("restore", user=OPERATOR).stdout
        assert len(with_limit(cluster, "2:00:00")) == CROWD
        cluster.run("scancel", array)

        # An allocation without a shell runs like any job, but needs no process.
        for _ in range(CROWD):
            cluster.run("salloc", "--no-shell", "--mem=1", "--time=1")
        oldest_first = sorted(with_limit(cluster, "1:00"), key=int)
        mark_as_capped(cluster, *oldest_first)
        guardian = cluster.site.start("guard", user=OPERATOR)
        until(lambda: len(with_limit(cluster, "7:00")) > 50 and cluster.site.state.heartbeat.exists(), interval=1)
        guardian.stop(signal.SIGKILL)
        assert with_limit(cluster, "7:00") < set(oldest_first[: CROWD // 4])
        assert read_published(cluster.site.state.heartbeat, Heartbeat).extendable == 110

        (setting,) = re.findall(r"set (\S+) in SlurmctldParameters", rate_limit_finding(cluster))
        conf = cluster.etc / "slurm.conf"
        conf.write_text(conf.read_text().replace("rl_enable", f"rl_enable,{setting}"))
        cluster.run("scontrol", "reconfigure")
        until(lambda: "only" not in rate_limit_finding(cluster))
        cluster.site.start("guard", user=OPERATOR)
        # At the default rate this would take eight minutes.
        until(lambda: not with_limit(cluster, "1:00"), interval=1)


@pytest.fixture(scope="module")
def cluster():
    with Cluster(PARTITION, guardian={"interval": "0:02"}) as cluster:
        yield cluster


def test_a_guardian_that_slurm_refuses_does_not_count_as_alive(cluster):
    hand_state_to(cluster, OTHER_USER)
    guardian = cluster.site.start("guard", user=OTHER_USER)
    until(lambda: "guardian: acting" in cluster.site.run("doctor", fails=None).stdout)
    mark_as_capped(cluster, cluster.sbatch("long", script="sleep 300", time="1"))
    until(lambda: "AdminLevel=Operator" in guardian.log)
    until(lambda: "guardian: no fresh heartbeat" in cluster.site.run("doctor", fails=None).stdout)
    guardian.stop(signal.SIGKILL)
    cluster.clear()


@pytest.fixture
def full_disk(cluster):
    """The state directory and the temporary directory, with no byte free."""
    needs("mount", "umount")
    root = cluster.site.state.root
    root.mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", root], check=True)
    cluster.environment["TMPDIR"] = str(root)
    try:
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
            Path(root, "filler").write_bytes(bytes(2**20))
        yield
    finally:
        del cluster.environment["TMPDIR"]
        subprocess.run(["umount", "--lazy", root], check=True)


def test_with_the_disk_full_jobs_are_still_extended_and_restored(cluster, full_disk):
    guardian = cluster.site.start("guard").wait_for("guarding")
    long = cluster.sbatch("long", script="sleep 300", time="1")
    hungry = cluster.sbatch("hungry", "-H", script="./eat 200 1", mem="50M", time="1")
    sibling, other = (cluster.sbatch(name, "-H", mem="50M", time="1") for name in ("hungry", "other"))
    for job_id, family in ((long, 1), (other, 1), (hungry, 2), (sibling, 2)):
        mark_as_capped(cluster, job_id, family=family, memory_mib=Change(8192, 50))
    cluster.run("scontrol", "release", hungry)
    until(lambda: cluster.limits(sibling) == ("8G", "02:00:00"))
    until(lambda: cluster.limits(long)[1] == "00:07:00")
    assert cluster.limits(other) == ("50M", "00:01:00")
    assert guardian.stop() == 0
    assert (cluster.limits(other), cluster.limits(long)[1]) == (("8G", "02:00:00"), "02:00:00")


def test_a_job_that_slurm_refuses_does_not_keep_the_others_changes_from_the_record(cluster, tmp_path):
    cluster.clear()
    waiting, gone = (cluster.sbatch("sweep", "-H", "--array=1-2", time="1") for _ in range(2))
    for job_id in (waiting, gone):
        mark_as_capped(cluster, job_id)
    # One array ends between the look at the queue and the change.
    wrapper = tmp_path / "scontrol"
    wrapper.write_text(f'#!/bin/sh\n[ "$1" != update ] || scancel {gone}\nexec {cluster.prefix}/bin/scontrol "$@"\n')
    wrapper.chmod(0o755)
    environment = cluster.environment | {"PATH": f"{tmp_path}:{cluster.environment['PATH']}"}
    result = subprocess.run(cluster.site.command("restore"), env=environment, capture_output=True, text=True)
    assert ("restored 2 jobs" in result.stdout, f"job {gone}" in result.stderr) == (True, True), result
    assert cluster.limits(f"{waiting}_2")[1] == "02:00:00"
