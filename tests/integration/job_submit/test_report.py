"""Reports on stored runs and decisions whose figures can be worked out by hand."""

import msgspec
import pytest
import sqlalchemy as sa

from feature_store.db import schema
from feature_store.db.clusters import write_state
from feature_store.db.ingest import store_runs
from feature_store.resource import RESOURCES
from job_submit.cli.demo.history import generated_limits
from job_submit.config.loading import parse_config
from job_submit.policy.reasons import Reason
from job_submit.reports.headline import figures
from job_submit.reports.live import read_jobs
from job_submit.reports.next_steps import next_step
from job_submit.reports.summary import summarise
from tests.support.runs import START, run

HOSTILE = "<b>chem\x1b[2J"
CAP = {"reason": "capped", "memory_mib": 2048}
LOAN = {"reason": "memory:lent time:planned", "memory_mib": 2048, "lent": True, "planned_time_s": 600}


def job(number, decision, wait_s=0, **changes):
    """Asks for 8G and uses 1G for an hour, so that it wastes 7 GiB-hours as requested."""
    submit = changes.pop("submit_time", START + number)
    times = {"submit_time": submit, "start_time": submit + wait_s, "end_time": submit + wait_s + 3600}
    usual = {"elapsed_s": 3600, "peak_memory_mib": 1024.0, "token": decision and f"{number:018x}", "account": "bio"}
    return run(number, **usual | times | changes), decision


def stored(store, *jobs):
    text = dict.fromkeys(("user", "account", "partition", "qos", "name", "memory_reason", "time_reason"), "")
    usual = text | {"cluster": "demo", "family": 0, "tasks": 1, "marker": "", "rules": "", "mode": "enforce"}
    usual |= {"requested_memory_mib": 8192, "memory_mib": 8192, "requested_time_limit_s": 7200, "time_limit_s": 7200}
    decided = {each.token: {"time": each.submit_time} | decision for each, decision in jobs if decision}
    with store.transaction() as connection:
        for token, decision in decided.items():
            connection.execute(sa.insert(schema.decisions).values(usual | decision | {"token": token}))
    store_runs(store, [each for each, _ in jobs], "demo", START)
    with store.transaction() as connection:
        return summarise("demo", read_jobs(connection, []), parse_config({}).settings, None)


def mixed_jobs():
    killed = {"applied_memory_mib": 2048.0, "killed_at_mib": 2048.0, "state": "REQUEUED"}
    return [
        job(1, CAP, applied_memory_mib=2048.0),
        job(2, CAP, **killed),
        job(2, CAP, submit_time=START + 4000, applied_memory_mib=8192.0, peak_memory_mib=3000.0),
        job(3, LOAN, applied_memory_mib=2048.0, peak_memory_mib=4096.0),
        job(4, LOAN, **killed),
        # A borrower that passes its own request fails as it always did.
        job(5, LOAN, applied_memory_mib=2048.0, killed_at_mib=8192.0),
        job(6, {"reason": "memory:script_memory time:capped", "time_limit_s": 600}, applied_time_limit_s=600),
        job(7, {"reason": "interactive"}, account=HOSTILE),
        job(8, {"reason": "memory:burst time:fits"}, applied_memory_mib=3072.0),
        job(9, CAP, applied_memory_mib=8192.0),
        job(10, None, peak_memory_mib=None),
    ]


def test_loans_plans_and_reasons_are_told_apart(store):
    summary = stored(store, *mixed_jobs())
    assert {kind: tuple(counts.values()) for kind, counts in summary.changes.items() if counts["jobs"]} == {
        "memory_cap": (3, 1, 1),
        "memory_loan": (3, 3, 1),
        "time_cap": (1, 1, 0),
        "planned_time": (3, 3, 0),
    }
    assert {
        reason: (row["jobs"], row["gib_hours_left"], row["setting"]) for reason, row in summary.by_reason.items()
    } == {
        "capped": (3, 1 + 8 + 2, "memory.max_killed"),
        "lent": (3, 8, None),
        "script_memory": (1, 7, "exempt.script_memory"),
        "interactive": (1, 7, "exempt.interactive"),
        "restored": (1, 7, None),
        "no_decision": (1, None, None),
    }
    headline = summary.headline
    assert (summary.jobs, headline.jobs_rerun, headline.gib_hours_freed, headline.gib_hours_left) == (10, 2, 11, 40)
    assert [(name, row["gib_hours_left"]) for name, row in summary.by_account.items()] == [("bio", 33), (HOSTILE, 7)]


def test_shadow_mode_says_would_and_is_not_claimed_once_jobs_are_enforced(store):
    shadow = CAP | {"mode": "shadow"}
    headline = stored(store, job(1, shadow), job(2, shadow), job(3, shadow, peak_memory_mib=4096.0)).headline
    assert [figure[:2] for figure in figures(headline)] == [
        ("Memory that would be freed", "10 GiB-hours"),
        ("Waits against the control group", "unknown"),
        ("Jobs that would be rerun", "1"),
        ("Waste that would be left", "8 GiB-hours"),
    ]
    freed, waits, rerun, left = figures(stored(store, job(4, CAP, applied_memory_mib=2048.0)).headline)
    assert (freed.label, freed.value, rerun.value, left.value) == ("Memory freed", "6 GiB-hours", "0", "19 GiB-hours")
    assert "shadow mode would have added 10 GiB-hours" in freed.detail
    assert waits.value == "too few jobs to tell"


def test_a_job_that_was_sized_late_counts_as_changed_but_not_in_the_waits(store):
    late = job(1, {"reason": "memory:burst time:fits"}, 900, applied_memory_mib=2048.0)
    headline = stored(store, late, job(2, CAP | {"mode": "shadow"})).headline
    assert (headline.basis, headline.gib_hours_freed, headline.waits.changed) == ("enforce", 6, 0)


def test_a_loan_in_shadow_mode_is_paused_only_if_its_node_would_fill(store):
    loan, borrows = LOAN | {"mode": "shadow"}, {"peak_memory_mib": 6000.0}
    # The widest job shows that a node has room for two of the others.
    summary = stored(store, job(1, loan, **borrows), job(2, loan, **borrows), job(3, loan, 9000, cpus=2, **borrows))
    assert summary.changes["memory_loan"] == {"jobs": 3, "needed_more": 3, "rerun": 0}
    headline = summary.headline
    assert (headline.basis, headline.jobs_rerun, headline.jobs_paused) == ("shadow", 0, 1)
    assert headline.core_hours_paused == summary.memory["slurmfit"].core_hours_paused > 0.5


def test_an_enforced_loan_loses_the_time_for_which_it_was_really_paused(store):
    paused = {"applied_memory_mib": 2048.0, "end_time": START + 1 + 3600 + 1800, "submit_time": START + 1}
    late = {"reason": "memory:no_model time:no_model", "marker": "slurmfit:a:b:l8192n:lent"}
    summary = stored(store, job(1, LOAN, **paused), job(2, late, **paused), job(3, CAP, **paused))
    assert (summary.headline.jobs_paused, summary.headline.core_hours_paused) == (2, 1)
    assert summary.memory["slurmfit"].core_hours_lost == 1 / 3


def test_unused_time_is_grouped_by_the_reason_for_the_time(store):
    reasons = ("memory:fits time:reads_end_time", "memory:fits time:own_time_min")
    planned = job(9, LOAN | {"planned_time_s": 5400}, cpus=2)
    summary = stored(store, planned, *(job(n, {"reason": reason}, cpus=2) for n, reason in enumerate(reasons)))
    assert {reason: (row["core_hours_left"], row["setting"]) for reason, row in summary.by_time_reason.items()} == {
        "reads_end_time": (2, "exempt.reads_end_time"),
        "own_time_min": (2, None),
        "planned": (1, "time.max_extended"),
    }


@pytest.mark.parametrize("resource", RESOURCES)
def test_every_reason_has_advice_of_its_own_and_names_a_real_setting(resource):
    settings = parse_config({}).settings
    for reason in Reason:
        setting, advice = next_step(reason, resource)
        assert reason.words not in advice
        section, _, key = (setting or "mode").rpartition(".")
        assert hasattr(getattr(settings, section) if section else settings, key)


def test_waits_count_until_the_last_run_starts(store):
    changed = [job(number, CAP, 600, applied_memory_mib=2048.0) for number in range(30)]
    control = [job(number, {"reason": "control_group"}, 1800) for number in range(30, 60)]
    rerun = job(0, CAP, submit_time=START + 4200, applied_memory_mib=8192.0)
    _, waits, *_ = figures(stored(store, *changed, *control, rerun).headline)
    assert waits.value == "18 min shorter"
    assert "give or take 4.1 at 95% confidence, from a mean wait of 30 min" in waits.detail


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_the_commands_use_the_sites_nodes_and_sampling(site, store, database_url):
    brief = {"elapsed_s": 80, "peak_trusted": False, "requested_memory_mib": 1e6, "peak_memory_mib": None}
    stored(store, *mixed_jobs(), job(11, None, **brief))
    site.configure(database=database_url, cluster="demo")
    with store.transaction() as connection:
        limits = msgspec.structs.replace(generated_limits(START), sample_interval_s=60)
        write_state(connection, "demo", limits=msgspec.json.encode(limits))
    (summary,) = site.json("report")
    assert summary["headline"]["node_days_freed"] == pytest.approx(11 / 250 / 24)
    assert summary["by_account"][HOSTILE]["idle_gpu_hours"] is None
    text = site.run("report").stdout
    assert text.splitlines()[2] == "Memory freed: 11 GiB-hours"
    assert all(words in text for words in ("exempt.interactive", "memory loan", "Idle GPUs and GPU memory are unknown"))
    assert "JobAcctGatherFrequency=task=30" in text
    assert "\x1b" not in text
    site.configure(ingest={"sample_interval": "00:01:00"})
    (finding,) = (line for line in site.run("doctor", fails=True).stdout.splitlines() if " sampling: " in line)
    assert finding.startswith("warning")
    assert "1 of 12 runs" in finding
