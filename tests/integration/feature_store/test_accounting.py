"""What the commands make of exports."""

import time

import sqlalchemy as sa

from feature_store.db import schema
from feature_store.db.ingest import store_runs
from feature_store.db.run_table import read_runs
from feature_store.marker import find_marker
from tests.support.exports import SACCT, read

TWO_THREADS = SACCT / "cases/102-marked-job-on-two-thread-cores.txt"
HEADER = "JobID|User|JobName|State|Submit|Start|ElapsedRaw|Timelimit|NCPUS|ReqCPUS|ReqMem|AllocTRES|MaxRSS|AdminComment"


def two_thread_rows(number, start, peak_mib, per_cpu=8192, marker=""):
    """A job that asked for one CPU, and got two."""
    times = f"COMPLETED|{start}|{start}|600"
    return [
        f"{number}|user1|mesh|{times}|02:00:00|2|1|{per_cpu}M|cpu=2,mem={2 * per_cpu}M,node=1||{marker}",
        f"{number}.batch||batch|{times}||2|2|||{peak_mib}M|",
    ]


def test_a_raise_on_two_thread_cores_is_no_kill(site):
    site.run("ingest", TWO_THREADS)
    score = site.json("report")[0]["memory"]["slurmfit"]
    assert (score["killed_jobs"], score["raised"]) == (0, 1)
    assert "asked 8G, applied 12G" in site.run("explain", "3111").stdout


def test_a_cap_learnt_on_two_thread_cores_holds_the_job(site):
    now = int(time.time())
    rows = [row for n in range(1, 600) for row in two_thread_rows(n, now - 900 * (601 - n), 3000 + n * 37 % 200)]
    site.configure(cluster="demo", mode="enforce", require_guardian=False)
    site.pretend_slurm().run("ingest", site.write("threads.psv", [HEADER, *rows]))
    site.learn().serve()
    marker = find_marker(site.ask(name="mesh", cpus=1, mib_per_node=-1, mib_per_cpu=8192))
    cap = marker.memory_cap.applied
    # Enough even on a node that adds no CPU.
    assert 3200 <= cap < 8192
    site.run("ingest", site.write("capped.psv", [HEADER, *two_thread_rows(9000, now, 3100, cap, marker)]))
    (story,) = site.json("explain", "9000")
    assert (story["reason"] != "rebuilt", story["memory"]["asked"], story["memory"]["given"]) == (True, 16384, 2 * cap)


def test_the_copy_with_the_real_limit_or_the_submit_line_stays(store):
    short = "JobID|User|State|Submit|Elapsed|NCPUS|ReqCPUS|ReqMem{}\n{}|ada|COMPLETED|1741000000|00:10:00|2|1|4G{}\n"
    extras = [("", ""), ("|AllocTRES", "|mem=8G"), ("|AllocTRES|SubmitLine", "|mem=8G|sbatch --deadline=9:00 a")]
    for number, order in enumerate([extras, extras[::-1], extras[:2], extras[1::-1]]):
        for header, cells in order:
            store_runs(store, read(short.format(header, number, cells)).runs, "north", 0)
    with store.transaction() as connection:
        assert {run.requested_memory_mib for run in read_runs(connection)} == {8192}
        assert [run.job_id for run in read_runs(connection, schema.HAS_SUBMIT_FACTS)] == ["0", "1"]
        assert connection.scalar(sa.select(sa.func.count()).select_from(schema.runs)) == 4


def test_the_advice_for_an_ambiguous_date_works(site):
    path = site.write("saved.csv", ["JobID,User,State,Submit,Elapsed", "1,ada,COMPLETED,07/04/2025 10:02,1:00:00"])
    assert "line 2 has '07/04/2025 10:02'" in site.refusal("ingest", path)
    site.run("ingest", "--date-order", "dmy", path)
    assert [job["submit_time"] for job in site.json("jobs")] == ["2025-04-07T10:02:00+00:00"]
