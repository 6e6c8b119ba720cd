"""What the commands say of the three ways to lower a request, at a site that has consented to nothing."""

import time

import pytest

from feature_store.marker import find_marker
from job_submit.cli.demo.history import HEADER
from tests.support.site import Site

JOBS = 20
NEEDS = {"time": "time_min_as_soft_limit", "loan": "memory.lend", "hard_memory_cap": "--requeue"}


@pytest.fixture(scope="module")
def site():
    """user2's jobs came before the hook. user1's ask for 8G and two hours, and use 200M for 70 seconds."""
    with Site(cluster="demo", assume_rerunnable=False) as site:
        site.learn().pretend_slurm().serve()
        rows, now = [HEADER + "|AdminComment"], int(time.time())
        for number in range(9000, 9000 + 2 * JOBS):
            marker = find_marker(site.ask(comment="" if number % 2 else "slurmfit=off"))
            times = f"COMPLETED|{now}|{now}|{now + 70}|70"
            rows.append(
                f"{number}|user1|{'new' if number % 2 else 'out'}|main|{times}|120|1|4||8192M||02:00|align|{marker}"
            )
            rows.append(f"{number}.batch||proj||{times}||1|4|1||204800K|02:00|batch|")
        site.run("ingest", site.write("new.psv", rows))
        yield site


def test_the_report_estimates_each_way_from_the_stored_forecasts(site):
    (summary,) = site.json("report", "-A", "new")
    ways, wasted = summary["ways"], JOBS * (8192 - 200) / 1024 * 70 / 3600
    assert summary["headline"]["gib_hours_freed"] == 0
    assert {name: (way["jobs_now"], way["estimated_from"]) for name, way in ways.items()} == {
        "time": (JOBS, JOBS),
        "loan": (0, JOBS),
        "hard_memory_cap": (0, JOBS),
    }
    assert 0.8 * wasted < ways["hard_memory_cap"]["frees"] <= ways["loan"]["frees"] < wasted
    assert ways["time"]["frees"] == pytest.approx(JOBS * 4 * (7200 - 300) / 3600)
    text = " ".join(site.run("report", "-A", "new").stdout.split())
    assert all(words in text for words in (*NEEDS.values(), f"an estimate, from the forecasts for the latest {JOBS}"))


def test_exempt_jobs_free_nothing_and_jobs_without_a_forecast_are_unknown(site):
    assert [way["frees"] for way in site.json("report", "-A", "out")[0]["ways"].values()] == [0, 0, 0]
    assert [way["frees"] for way in site.json("report", "-u", "user2")[0]["ways"].values()] == [None] * 3


def test_doctor_gives_each_way_with_what_it_needs(site):
    lines = site.run("doctor", fails=None).stdout.splitlines()
    for way, needs in NEEDS.items():
        (line,) = (each for each in lines if each.startswith(f"ok       {way.replace('_', ' ')}: "))
        assert needs in line
        assert 40 <= int(line.partition("an estimated ")[2].partition("%")[0]) <= 50


def test_the_replay_assumes_that_nodes_lend_and_says_so(site):
    (summary,) = site.json("replay", "history.psv", "--decisions", "decisions.csv")
    assert summary["memory"]["slurmfit"]["capped"] > 0.5
    assert "assumes that every node can lend" in summary["caveat"]
    assert "memory:lent time:planned" in (site.directory / "decisions.csv").read_text()
    assert all(summary["ways"][way]["share_freed"] > 0.2 for way in NEEDS)


def test_tune_still_shows_what_hard_caps_would_save(site):
    (chosen,) = (point for point in site.json("tune") if point["chosen"])
    assert min(chosen["score"]["waste_cut"], chosen["other_score"]["waste_cut"]) > 0.2


def test_tune_says_when_neither_policy_lowers_memory(site):
    policy = site.write("no_loans.toml", "[memory]\nlend = false\n")
    compared = site.run("--config", policy, "tune", "history.psv", "--compare", policy)
    assert "Neither policy lowers any job's memory" in compared.stdout
