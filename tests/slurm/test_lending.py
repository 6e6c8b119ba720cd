"""Lending from end to end: the hook, the server, the plugin, the epilog and accounting, with real jobs."""

import socket
import urllib.request

import pytest

from feature_store.units import parse_seconds
from tests.slurm.test_rescues import RAN, after, ends, release_jobs
from tests.support.cluster import Cluster, kind
from tests.support.loans import holding, waiting_for
from tests.support.waiting import until

NODE_MIB = 3200
ASKED_MIB = {"borrower": 1024, "waiter": 1024, "returned": 1024, "over": 600}
SETTINGS = {
    "mode": "enforce",
    "require_guardian": False,
    "memory": {"lend": True, "max_killed": 0.5, "max_core_hours_lost": 0.5},
    "time": {"cap": False},
}


@pytest.fixture(scope="module")
def cluster(release):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    knobs = {"LAB_MEMORY": str(NODE_MIB)}
    with Cluster(knobs=knobs, release=release, lending=True, metrics_port=port, **SETTINGS) as running:
        running.site.learn(500, [kind(name, mib, uses_mib=100) for name, mib in ASKED_MIB.items()]).serve()
        yield running


def lent(cluster, name, script):
    """A held job, which is booked at far less than it asks for."""
    job_id = cluster.sbatch(name, "-H", script=script, mem=ASKED_MIB[name])
    assert "memory booked as" in cluster.notice
    assert int(cluster.limits(job_id)[0].removesuffix("M")) <= 400
    return job_id


def logged(cluster, job_id, outcome):
    def entry():
        cluster.site.run("ingest")
        return next((each for each in cluster.site.json("log", "-j", job_id) if each["outcome"] == outcome), None)

    return until(entry, interval=2)


def metrics(cluster):
    page = urllib.request.urlopen(f"http://127.0.0.1:{cluster.site.values['metrics_port']}").read().decode()
    return {
        name: float(value) for name, _, value in (line.rpartition(" ") for line in page.splitlines()) if name[0] != "#"
    }


def test_a_job_booked_under_400m_uses_800m_of_its_1g_starts_a_step_and_runs_once(cluster):
    job_id = lent(cluster, "borrower", f"{holding(800, 'held')}; sleep 2; srun ./eat 20 0 && kill $!")
    assert "may use 1G" in cluster.notice
    release_jobs(cluster, job_id)
    assert ends(cluster, job_id) == [RAN]
    entry = logged(cluster, job_id, "COMPLETED")
    assert (entry["lent"], entry["requested_memory_mib"], entry["reruns"]) == (True, 1024, 0)
    assert cluster.limits(job_id)[0] == f"{entry['memory_mib']}M"
    assert cluster.site.json("jobs", "-j", job_id, "-S", "now-1hour")[-1]["peak_memory_mib"] >= 800


def test_a_job_that_passes_its_own_request_fails_as_it_always_did(cluster):
    job_id = lent(cluster, "over", "./eat 700 0")
    unchanged = cluster.sbatch("plain", script="# slurmfit: off\n./eat 120 0", mem="50M")
    on_failure = after(cluster, f"afternotok:{job_id}", "--comment=slurmfit=off")
    release_jobs(cluster, job_id)
    assert ends(cluster, on_failure, job_id, unchanged) == [RAN, ("OUT_OF_MEMORY", 0), ("OUT_OF_MEMORY", 0)]
    assert cluster.show(job_id)["AdminComment"].endswith(":lent:over")
    assert logged(cluster, job_id, "OUT_OF_MEMORY")["reruns"] == 0
    assert not cluster.site.json("log", "--harmed", "-j", job_id)


def test_on_a_full_node_a_borrower_waits_for_its_neighbour_and_the_log_has_the_time_lost(cluster):
    neighbour = cluster.sbatch("neighbour", script=f"# slurmfit: off\n{waiting_for('paused')}", mem="2800M")
    job_id = lent(cluster, "waiter", "./eat 700 0")
    dependent = after(cluster, f"afterok:{job_id}", "--comment=slurmfit=off")
    cluster.wait(neighbour, {"RUNNING"})
    release_jobs(cluster, job_id)
    cluster.wait(job_id, {"SUSPENDED"})
    (cluster.work / "paused").touch()
    assert ends(cluster, neighbour, job_id, dependent) == [RAN, RAN, RAN]

    entry = logged(cluster, job_id, "COMPLETED")
    suspended = cluster.run("sacct", "-nX", "-j", job_id, "-o", "suspended").stdout.strip()
    assert (entry["lent"], entry["reruns"], entry["paused_s"]) == (True, 0, parse_seconds(suspended))
    assert entry["paused_s"] > 0
    assert f"It was paused for {suspended}" in cluster.site.run("explain", job_id).stdout
    assert metrics(cluster)['slurmfit_decisions_total{mode="enforce",reason="lent",resource="memory"}'] >= 1


def test_a_job_with_a_loan_begins_on_a_node_that_does_not_lend_only_with_its_own_request(cluster):
    job_id = lent(cluster, "returned", "echo $SLURM_MEM_PER_NODE >>sent-back")
    cluster.run("scontrol", "update", f"JobId={job_id}", "Requeue=0")
    dependent = after(cluster, f"afterok:{job_id}", "--comment=slurmfit=off")
    cluster.run("scontrol", "update", "NodeName=n1", "Comment=reinstalled")
    release_jobs(cluster, job_id)
    assert ends(cluster, dependent) == [RAN]
    assert (cluster.work / "sent-back").read_text() == "1024\n"
    assert (cluster.limits(job_id)[0], cluster.show(job_id)["Requeue"]) == ("1G", "0")
    assert logged(cluster, job_id, "COMPLETED")["reruns"] == 0
    assert not cluster.site.json("log", "--harmed", "-j", job_id)
    assert "It got the request back." in cluster.site.run("explain", job_id).stdout
