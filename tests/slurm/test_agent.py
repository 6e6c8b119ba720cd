"""The agent on a real cluster whose accounting samples every 30 seconds."""

import base64
import http.client
import json
import signal
import time

import pytest

from feature_store.db.run_table import read_runs
from feature_store.db.schema import runs
from feature_store.db.store import Store
from feature_store.node_report import Series, pack_report
from job_submit.reports.timeline import streamed_reports
from tests.slurm.test_rescues import RAN, ends
from tests.support.agents import configure_advice, report_of, spooled, start_agent
from tests.support.cluster import USER, Cluster
from tests.support.loans import holding
from tests.support.runs import run
from tests.support.waiting import needs, until

WRITE = "dd if=/dev/zero of={} bs=1M count=800"
JOBS = {
    "short": ("./eat 500 4",),
    "writer": (f"{holding(100, 'writing')}; {WRITE.format('kept')}; sleep 4; kill $!",),
    "deleter": (f"{holding(100, 'deleting')}; sleep 3; {WRITE.format('gone')}; rm gone; kill $!",),
    "spike": ("sleep 2; ./eat 300 0; sleep 2",),
    **{f"last {seconds}": (f"sleep {seconds}; ./eat 300 0",) for seconds in (3, 6, 9)},
    "array": ("./eat 150 4", "--array=7"),
    "spread": ("srun sh -c './eat $((100 + 150 * SLURM_NODEID)) 5'", "-N2"),
}


@pytest.fixture(scope="module")
def cluster():
    needs("munge", "unmunge")
    with Cluster(knobs={"LAB_FREQ": "30", "LAB_NODES": "2"}) as cluster:
        configure_advice(cluster)
        cluster.site.serve()
        cluster.service = cluster.site.start("advise").wait_for("advising")
        cluster.agent = start_agent(cluster.site)
        yield cluster


def stored(cluster, done):
    """Runs by name, once `done` holds for them."""

    def found():
        cluster.site.run("ingest")
        by_name = {each["name"]: each for each in cluster.site.json("jobs", "-S", "now-1hour")}
        return done(by_name) and by_name

    return until(found, interval=1)


def from_agent(*names):
    return lambda found: all(found.get(name, {}).get("peak_source") == "agent" for name in names)


def reports(cluster, name):
    store = Store(cluster.site.config.database_url)
    with store.transaction() as connection:
        (found,) = read_runs(connection, runs.c.name == name)
        of_run = list(streamed_reports(connection, found))
    store.close()
    return of_run


@pytest.fixture(scope="module")
def jobs(cluster):
    job_ids = [cluster.sbatch(name, *options, script=script, mem="2G") for name, (script, *options) in JOBS.items()]
    assert ends(cluster, *job_ids) == [RAN] * len(JOBS)
    (cluster.work / "kept").unlink()
    return stored(cluster, from_agent(*JOBS))


@pytest.mark.parametrize(
    ("name", "least", "most"),
    [
        ("short", 480, 560),
        ("writer", 100, 200),
        ("deleter", 100, 200),
        ("spike", 280, 360),
        ("array", 150, 200),
        ("spread", 250, 300),
    ],
)
def test_a_job_is_stored_with_the_memory_that_it_held(jobs, name, least, most):
    assert jobs[name]["peak_trusted"]
    assert least <= jobs[name]["peak_memory_mib"] <= most


def test_a_peak_in_a_jobs_last_moment_is_seen(jobs):
    """That takes a sample before Slurm removes the cgroup. Without its unit's priority, the agent can be too late."""
    assert 280 <= max(job["peak_memory_mib"] for name, job in jobs.items() if name.startswith("last")) <= 360


def test_each_node_reports_the_series_that_it_has_and_no_others(cluster, jobs):
    assert [(each.node, each.peak_memory_mib > 250) for each in reports(cluster, "spread")] == [
        ("n1", False),
        ("n2", True),
    ]
    (report,) = reports(cluster, "writer")
    written = report.tracks[Series.WRITE]
    assert 700 < written.mean * written.known_s < 900
    assert max(filter(None, report.tracks[Series.CACHE].highs)) > 100
    assert 0 < report.tracks[Series.CPUS].mean < 1.5
    assert Series.PRESSURE not in report.tracks


def test_explain_names_the_agent_and_the_pdf_has_the_timeline(cluster, jobs):
    needs("pdftotext")
    job_id, pdf = jobs["short"]["job_id"], cluster.site.directory / "job.pdf"
    assert "agent" in cluster.site.run("explain", job_id).stdout
    cluster.site.run("report", "-j", job_id, "--pdf", pdf)
    text = cluster.run("pdftotext", pdf, "-").stdout
    assert "seconds from the start" in text
    assert "requested 2G" in text


def post(cluster, user, lines):
    advice = cluster.site.values["advice"]
    body = cluster.run("munge", "-S", advice["munge_socket"], user=user, input=json.dumps({"reports": lines})).stdout
    connection = http.client.HTTPConnection("127.0.0.1", advice["port"], timeout=30)
    connection.request("POST", "/v1/node-reports", body)
    response = connection.getresponse()
    return response.status, json.load(response)


def test_only_slurms_own_users_may_report_and_a_bad_report_is_refused_alone(cluster, jobs):
    good, early = (
        base64.b64encode(pack_report(report_of(each))).decode()
        for each in (run(900), run(901, submit_time=int(time.time()) + 86400))
    )
    assert post(cluster, USER, [good])[0] == 403
    assert post(cluster, None, "text")[0] == 400
    status, answer = post(cluster, None, ["torn", early, good[:-20], "é", good])
    assert (status, answer["stored"], len(answer["refused"])) == (200, 1, 4)
    assert "Check the clock of n1" in answer["refused"][1]
    assert post(cluster, None, [good]) == (200, {"stored": 0, "refused": []})


def test_killing_the_service_and_the_agent_harms_no_job_and_loses_no_finished_report(cluster, jobs):
    site, spool = cluster.site, cluster.site.state.root / "agent.spool"
    script = f"{holding(120, 'across')}; until [ -e restarted ]; do sleep 0.2; done; kill $!"
    across, finished = cluster.sbatch("across", script=script), cluster.sbatch("finished", script="./eat 200 4")
    until((cluster.work / "across").exists)
    cluster.service.stop(signal.SIGKILL)
    assert "another agent is using" in site.refusal("agent")
    until(lambda: int(finished) in [each.raw_job_id for each in spooled(spool.read_text())])
    cluster.agent.wait_for("does not answer").stop(signal.SIGKILL)

    agent = start_agent(site)
    site.start("advise").wait_for("advising")
    (cluster.work / "restarted").touch()
    assert ends(cluster, across, finished) == [RAN, RAN]
    found = stored(cluster, lambda now: from_agent("finished")(now) and "across" in now and reports(cluster, "across"))
    assert 200 <= found["finished"]["peak_memory_mib"] <= 240
    assert len(reports(cluster, "finished")) == 1
    assert [each.whole for each in reports(cluster, "across")] == [False]
    assert found["across"]["peak_source"] != "agent"
    until(lambda: not spool.stat().st_size)
    assert agent.stop() == 0
