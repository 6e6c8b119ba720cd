"""Every kind of value that the hook writes, on every kind of request and partition, in jobs that backfill starts."""

import signal
from datetime import datetime
from itertools import product

import pytest

from feature_store.units import HOUR, parse_seconds
from tests.support.cluster import OLDEST, USER, Cluster, kind
from tests.support.waiting import until

# Only backfill starts jobs. Slurm 22.05 ignores the last option, so it gets caps where the others get plans.
EXTRA = """SchedulerParameters=bf_interval=1,defer,sched_interval=-1,time_min_as_soft_limit
PartitionName=plain Nodes=ALL MaxTime=120 DefMemPerCPU=8192
PartitionName=endless Nodes=ALL DefMemPerNode=8192
PartitionName=usual Nodes=ALL MaxTime=2-0 DefaultTime=120 DefMemPerNode=8192"""
SETTINGS = {"mode": "enforce", "burst": 1000, "require_guardian": False, "time": {"floor": "5:00"}}
KINDS = (kind("steady"), kind("slow", uses_s=9000), kind("starved", asked_mib=100, uses_mib=130))
PARTITIONS = ("plain", "endless", "usual", "plain,usual")
TIMES = ([], ["-t120"], ["-tUNLIMITED"], ["--time-min=10"], ["-t120", "--time-min=10"], ["--deadline=now+150minutes"])
SHAPES = (["--mem=8G"], ["--mem-per-cpu=4G", "-c2"], [], ["--export=NIL"], ["-n2"], ["--array=1-2"])


@pytest.fixture(scope="module")
def cluster(release):
    with Cluster(EXTRA, release=release, **SETTINGS) as running:
        running.server = running.site.learn(300, KINDS).serve()
        yield running
        running.clear()


def submit(cluster, name, *options, script="true"):
    return cluster.sbatch(name, *options, script=script, mem=None, time=None)


def assert_all_run_with_sane_limits(cluster, jobs):
    """A job that runs shows its end. One that has ended shows only its limit."""
    for job_id, options in jobs.items():
        job = cluster.wait(job_id + "_1" * ("--array=1-2" in options), {"COMPLETED", "FAILED", "DEADLINE"}, 200)
        assert (job["JobState"], job["Scheduler"][:8]) == ("COMPLETED", "Backfill"), options
        limit, end = (cluster.work / f"end.{job['JobId']}").read_text().split()
        if limit == "UNLIMITED":
            assert "-pendless" in options
        else:
            left_s = (datetime.fromisoformat(end) - datetime.fromisoformat(job["StartTime"])).total_seconds()
            assert 60 <= left_s == parse_seconds(limit) <= 48 * HOUR or "-pendless" in options, options
    assert "UP" in cluster.run("scontrol", "ping", timeout=30).stdout


def reporting(cluster):
    squeue = f"SLURM_CONF={cluster.etc}/slurm.conf {cluster.prefix}/bin/squeue"
    return f'{squeue} -hr -j $SLURM_JOB_ID -o "%A %l %e" | sed -n "s/^$SLURM_JOB_ID //p" >end.$SLURM_JOB_ID'


def requests():
    for partition, time in product(PARTITIONS, TIMES):
        if partition == "endless" or "-tUNLIMITED" not in time:
            yield [f"-p{partition}", *time]


def test_no_time_min_is_left_without_a_limit(cluster):
    options = [*requests(), *(["-pplain", *shape] for shape in SHAPES)]
    jobs = {submit(cluster, "steady", *each, script=reporting(cluster)): each for each in options}
    planned = cluster.show(next(iter(jobs)))
    expected = ("00:05:00", "N/A") if cluster.release == OLDEST else ("02:00:00", "00:05:00")
    assert (planned["TimeLimit"], planned["TimeMin"]) == expected
    own = cluster.show(next(job_id for job_id, each in jobs.items() if each == ["-pplain", "--time-min=10"]))
    assert own["TimeMin"] == "00:10:00"
    assert_all_run_with_sane_limits(cluster, jobs)


def test_a_raise_never_costs_a_job_its_deadline(cluster):
    options = [["-pusual", *time] for time in ([], ["-t120"], ["-t120", "--time-min=10"])]
    options += [[*each, "--deadline=now+130minutes"] for each in options]
    jobs = {submit(cluster, "slow", "-H", *each, script=reporting(cluster)): each for each in options}
    assert {cluster.limits(job_id)[1] for job_id in jobs} == {"03:00:00"}
    jobs[submit(cluster, "starved", "-H", "--mem=100M", script=reporting(cluster))] = []
    cluster.run("scontrol", "release", ",".join(jobs))
    assert_all_run_with_sane_limits(cluster, jobs)


def test_nor_is_one_left_by_an_update_by_an_exempt_job_or_with_the_server_down(cluster):
    script = f"# slurmfit: off\n{reporting(cluster)}"
    updated = submit(cluster, "steady", "-H", "-pplain", script=script)
    cluster.run("scontrol", "update", f"JobId={updated}", "TimeMin=10", user=USER)
    cluster.run("scontrol", "release", updated)
    jobs = {updated: [], submit(cluster, "steady", "-pplain", "--time-min=10", script=script): []}
    cluster.server.stop(signal.SIGKILL)
    jobs |= {submit(cluster, "steady", *each, script=script): each for each in requests() if "-t120" not in each}
    assert_all_run_with_sane_limits(cluster, jobs)
    until(lambda: not cluster.run("squeue", "-h").stdout)
