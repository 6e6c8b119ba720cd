import csv
import io
import json
import re
import signal
import subprocess
import time
from contextlib import closing

import pytest
import sqlalchemy as sa

from feature_store.db import schema
from feature_store.db.ingest import BATCH_RUNS
from feature_store.db.store import Store
from tests.support.exports import SACCT
from tests.support.history import generated_export
from tests.support.site import Site

HOSTILE = "=cmd|' /C calc'!A0\x1b[2J<script>"
JOB_FIELDS = (
    "cluster job_id user name state nodes cpus requested_memory_mib peak_memory_mib time_limit_s elapsed_s submit_time"
)
LOG_FIELDS = "token job_id user name mode reason requested_memory_mib memory_mib requested_time_limit_s "
LOG_FIELDS += "time_limit_s applied outcome model policy"


@pytest.fixture(scope="module")
def served():
    with Site(cluster="demo") as site:
        site.learn().pretend_slurm().serve()
        for fields in ({"account": "chem"}, {"user": "user2", "name": HOSTILE}):
            site.ask(**fields)
        yield site


def test_the_demonstration_runs_the_main_job(site):
    output = site.run("demo", "--runs=300", "--html", "demo.html").stdout
    assert "This history is generated" in output
    assert all(word in output for word in ("slurmfit: memory 8G ->", "memory:raised", "over_site_limit", "Predicted:"))
    openings = [part.splitlines()[1] for part in output.split("$ slurmfit explain ")[1:]]
    changes = ("capped its memory", "raised its memory", "capped its memory", "lent it the rest")
    assert all(change in opening for change, opening in zip(changes, openings, strict=True))
    assert "scontrol requeue" in output
    assert output.count("rerun with the original request") == 1
    assert output.endswith(f"{(site.directory / 'demo.html').as_uri()}\n")
    page = (site.directory / "demo.html").read_text()
    assert all(words in page for words in ("(generated history)", "Memory is what holds this cluster back", "shorter"))
    assert int(output.partition("Work that would be gained: ")[2].partition("%")[0]) > 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train"], "no job runs to train on. Run `slurmfit ingest`"),
        (["report"], "Run `slurmfit ingest`"),
        (["tune"], "Run `slurmfit ingest`"),
        (["explain", "7"], "no decision is on record for job 7"),
        (["predict", "-J", "x"], "no model yet"),
        (["predict", "--mem=99999999G"], "Check its memory"),
        (["model", "rollback"], "no earlier model"),
        (["ingest", "missing.psv"], "does not exist"),
        (["ingest"], "cannot run scontrol"),
        (["ingest", SACCT / "cases/039-no-header.txt"], "name the columns with --columns"),
        (["log", "-S", "someday"], "is not a time such as"),
        (["replay", SACCT / "cases/001-reqmem-per-cpu.txt", "--decisions", "no/such.csv"], "No such file"),
        (["restore"], "cannot run squeue"),
    ],
    ids=str,
)
def test_a_failure_is_one_line_with_its_cause(site, arguments, message):
    assert message in site.refusal(*arguments)


def test_a_bad_configuration_is_one_line(site):
    site.configure(memroy={"cap": False})
    assert site.refusal("config", "check").endswith("unknown key `memroy`. Did you mean `memory`?")


def test_ingest_reports_rows_and_jobs_prints_the_contracted_fields(site, database_url):
    site.configure(database=database_url)
    result = site.run("ingest", SACCT / "cases/021-never-started.txt", SACCT / "cases/012-allocations-only.txt")
    assert "read 5 rows, 1 runs; stored 1; 0 already known; skipped 3" in result.stdout
    assert "skipped 2, never started: line 2, line 3" in result.stderr
    assert "no run has a usable memory peak" in result.stderr
    assert "sacct -a -D -P" in result.stderr
    (job,) = site.json("jobs", "-u", "sage")
    assert list(job)[:12] == JOB_FIELDS.split()
    assert (job["submit_time"], job["peak_memory_mib"]) == ("2025-03-03T08:00:00+00:00", 878.91)


@pytest.mark.parametrize("column", ["JobName", "ReqMem", "Timelimit", None])
def test_ingest_says_what_an_export_lacks(site, column):
    rows = [
        "JobID|User|State|Submit|Elapsed|Timelimit|NTasks|ReqMem|MaxRSS|JobName".replace(column or "Layout", "Layout"),
        "4301|alder|COMPLETED|2025-06-02T09:15:00|01:00:00|04:00:00||16G||mesh",
        "4301.batch||COMPLETED|2025-06-02T09:15:00|01:00:00||1||512000K|batch",
    ]
    said = site.run("ingest", site.write("jobs.psv", rows)).stderr
    assert re.findall(r"no run has a (\w+)", said) == ([column] if column else [])
    assert ("sacct -a -D -P" in said) == bool(column)


def test_parquet_carries_runs_whole_and_retention_removes_old_ones(served, site):
    served.run("jobs", "--parquet", site.directory / "runs.parquet")
    site.run("ingest", "runs.parquet")
    assert site.json("jobs") == served.json("jobs")
    site.configure(ingest={"retention": "10-0"})
    assert "past their retention" in site.run("ingest", "runs.parquet").stdout
    assert 0 < len(site.json("jobs")) < 250


def test_an_ingest_killed_midway_ends_up_like_a_clean_one(site, postgres):
    def stored(url):
        with closing(Store(url)) as store, store.transaction() as connection:
            runs = connection.scalar(sa.select(sa.func.count()).select_from(schema.runs))
            return runs, dict(connection.execute(sa.select(*schema.features.c["key", "summary"])).all())

    export, clean, killed = (
        site.write("big.psv", generated_export(BATCH_RUNS + 5000, time.time())),
        postgres.new_database(),
        postgres.new_database(),
    )
    site.configure(database=clean)
    site.run("ingest", export)
    site.configure(database=killed)
    with subprocess.Popen(site.command("ingest", export), env=site.environment) as process:
        while not stored(killed)[0] and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(signal.SIGKILL)
    site.run("ingest", export)
    assert stored(killed) == stored(clean)


def test_log_has_saccts_filters_and_the_contracted_fields(served):
    assert list(served.json("log")[0])[:14] == LOG_FIELDS.split()
    filters = (
        ["-u", "user1,x"],
        ["-A", "chem"],
        ["-r", "main"],
        ["-S", "now-1hour"],
        ["-E", "yesterday"],
        ["-j", "5"],
        ["-M", "x"],
    )
    assert [len(served.json("log", *each)) for each in filters] == [1, 1, 2, 2, 0, 0, 0]
    assert served.json("log", "-u", "x' OR '1'='1") == []


def test_users_text_stays_text(served):
    assert served.json("log", "-u", "user2")[0]["name"] == HOSTILE
    token = served.json("log", "-u", "user2")[0]["token"]
    assert "\x1b" not in served.run("log").stdout + served.run("explain", token).stdout
    header, *rows = served.run("log", "-P").stdout.splitlines()
    assert {row.count("|") for row in rows} == {header.count("|")}
    assert list(csv.DictReader(io.StringIO(served.run("log", "--csv").stdout)))[1]["name"].startswith("'=cmd")


def test_explain_gives_the_evidence(served):
    (story,) = served.json("explain", served.json("log")[0]["token"])
    low, likely, high = story["memory"]["predicted"]
    assert low <= likely <= high < story["memory"]["given"]
    assert likely == pytest.approx(200, rel=0.1)
    assert len(story["memory"]["drivers"]) == 3
    assert (story["memory"]["method"], story["memory"]["method_runs"]) == ("model", 16)
    assert [run["name"][:6] for run in story["similar"]] == ["align_"] * 5
    assert (story["model"], story["policy"]) == (1, served.config.policy_version)


def test_replay_leads_with_harm_and_repeats_itself(served):
    first, second = (served.run("replay", "history.psv", "--decisions", name).stdout for name in ("1.csv", "2.csv"))
    assert first == second
    assert first.index("Harm") < first.index("waste cut") < first.index("(KRR)") < first.index("--no-requeue")
    lines = (served.directory / "1.csv").read_text().splitlines()
    assert lines == (served.directory / "2.csv").read_text().splitlines()
    assert (lines[0], len(lines)) == ("job_id,memory_mib,time_limit_s,reason", 601)
    assert "one of the exports" in served.refusal("replay", "history.psv", "--decisions", "history.psv")


def test_tune_gives_lines_for_a_budget_and_compares_policies(served):
    assert served.run("tune", "--choose", "0.003").stdout.endswith(
        "[memory]\nmax_killed = 0.003\nmax_core_hours_lost = 0.018\n"
    )
    proposed = served.write("proposed.toml", '[[rule]]\nmatch = { user = "user1" }\nmode = "off"\n')
    (comparison,) = served.json("tune", "--compare", proposed)
    assert comparison["affected"][0]["user"] == "user1"
    assert comparison["memory"]["proposed"]["capped"] < comparison["memory"]["current"]["capped"]


def test_compare_scores_every_rival_and_a_sites_own(served):
    plugin = served.directory / "plugin"
    (plugin / "mine-1.dist-info").mkdir(parents=True)
    (plugin / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (plugin / "mine-1.dist-info/entry_points.txt").write_text(
        "[slurmfit.predictors]\nsite_median = site_median:SiteMedian\n"
    )
    template = (SACCT.parents[2] / "docs/advice.md").read_text().split("```python\n")[1].split("```")[0]
    (plugin / "site_median.py").write_text(template)
    result = subprocess.run(
        served.command("compare", "--json"),
        env=served.environment | {"PYTHONPATH": plugin},
        capture_output=True,
        check=True,
    )
    scores = {
        (each["target"], each["predictor"]): each["score"] for each in map(json.loads, result.stdout.splitlines())
    }
    regressors = (
        "linear ridge lasso polynomial k_nearest support_vector tree random_forest perceptron site_median".split()
    )
    assert {(target, name) for target in ("memory", "time") for name in regressors} | {("memory", "bin_vote")} <= set(
        scores
    )
    assert scores["memory", "slurmfit"] > scores["memory", "site_median"]
    assert scores["cpus", "slurmfit"] < scores["cpus", "last_job"]
    assert scores["failure", "slurmfit"] > scores["failure", "user_failure_rate"]


def test_predict_for_an_admin(served):
    script = served.write("job.sh", "#!/bin/sh\n#SBATCH -J sort -c 2 --mem=16G -t 12:00:00\nsort big\n")
    (advice,) = served.json("predict", "--user", "user1", script)
    assert 2400 < advice["likely_memory_mib"] < advice["safe_memory_mib"] < 8000
    assert 1800 < advice["likely_time_s"] < advice["safe_time_s"] < 4 * 3600
    assert advice["used_cpus"] == pytest.approx(1.2, abs=0.2)
    assert advice["failure_chance"] < 0.1
    assert (
        served.json("predict", "--user", "user2", "-J", "assemble", "-c8", "--mem=4G", "-t", "4:00:00")[0][
            "failure_chance"
        ]
        > 0.8
    )
    assert "too few to go by" in served.refusal("predict", "--user", "user9", script)
