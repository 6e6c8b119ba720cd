"""Reports on stored runs and decisions whose figures can be worked out by hand."""

import msgspec
import pytest
import sqlalchemy as sa

from feature_store.db import schema
from feature_store.db.clusters import write_state
from feature_store.db.decision_log import write_records
from feature_store.db.ingest import store_runs
from feature_store.journal.records import PolicyRecord
from feature_store.slurm.nodes import Node
from job_submit.cli.demo.history import generated_limits
from job_submit.config.loading import parse_config
from job_submit.reports.headline import figures
from job_submit.reports.live import latest_trial, read_jobs
from job_submit.reports.summary import summarise
from tests.support.runs import START, run

SETTINGS = parse_config({}).settings
HOSTILE = "<b>chem\x1b[2J"
CAP = {"reason": "capped", "memory_mib": 2048}
LOAN = {"reason": "memory:lent time:planned", "memory_mib": 2048, "lent": True, "planned_time_s": 600}


def job(number, decision, wait_s=0, **changes):
    """Asks for 8G and uses 1G for an hour, so that it wastes 7 GiB-hours as requested."""
    submit = changes.pop("submit_time", START + number)
    times = {"submit_time": submit, "start_time": submit + wait_s, "end_time": submit + wait_s + 3600}
    usual = {"elapsed_s": 3600, "peak_memory_mib": 1024.0, "token": decision and f"{number:018x}", "account": "bio"}
    return run(number, **usual | times | changes), decision


def stored(store, *jobs, node_mib=None):
    text = dict.fromkeys(("user", "account", "partition", "qos", "name", "memory_reason", "time_reason"), "")
    usual = text | {"cluster": "demo", "family": 0, "tasks": 1, "marker": "", "rules": "", "mode": "enforce"}
    usual |= {"requested_memory_mib": 8192, "memory_mib": 8192, "requested_time_limit_s": 7200, "time_limit_s": 7200}
    decided = {each.token: {"time": each.submit_time} | decision for each, decision in jobs if decision}
    with store.transaction() as connection:
        for token, decision in decided.items():
            connection.execute(sa.insert(schema.decisions).values(usual | decision | {"token": token}))
    store_runs(store, [each for each, _ in jobs], "demo", START)
    with store.transaction() as connection:
        return summarise("demo", read_jobs(connection, [], node_mib), SETTINGS, None)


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
        "capped": (3, 1 + 8 + 2, "memory.lend"),
        "lent": (3, 8, None),
        "script_memory": (1, 7, "memory.lend"),
        "interactive": (1, 7, None),
        "restored": (1, 7, None),
        "no_decision": (1, None, None),
    }
    headline = summary.headline
    assert (summary.jobs, headline.jobs_rerun, headline.gib_hours_freed, headline.gib_hours_left) == (10, 2, 11, 40)
    assert (summary.reach.tasks, summary.reach.share_of_tasks, summary.reach.share_of_gib_hours) == (10, 0.6, 0.6)
    assert [(name, row["gib_hours_left"]) for name, row in summary.by_account.items()] == [("bio", 33), (HOSTILE, 7)]


def test_shadow_mode_says_would_and_is_not_claimed_once_jobs_are_enforced(store):
    shadow = CAP | {"mode": "shadow"}
    headline = stored(store, job(1, shadow), job(2, shadow), job(3, shadow, peak_memory_mib=4096.0)).headline
    assert [figure[:2] for figure in figures(headline, None, SETTINGS)] == [
        ("Memory that would be freed", "10 GiB-hours"),
        ("Waits", "0 min on average"),
        ("Harm that would be done", "1 job rerun"),
    ]
    summary = stored(store, job(4, CAP, applied_memory_mib=2048.0))
    freed, _, harm = figures(summary.headline, None, SETTINGS)
    assert (freed.label, freed.value, harm.value) == ("Memory freed", "6 GiB-hours", "0 jobs rerun")
    assert "shadow mode would have added 10 GiB-hours" in freed.detail


def test_shares_cover_only_the_time_since_slurmfit_was_switched_on(store):
    summary = stored(store, job(1, None), job(2, None), job(3, CAP, applied_memory_mib=2048.0), job(4, None))
    assert (summary.jobs, summary.by_user["user1"]["jobs"], summary.headline.jobs) == (4, 4, 2)
    assert (summary.headline.waste_cut, summary.reach.share_of_tasks) == (6 / 14, 0.5)
    assert summary.reach.largest_reasons == {"no_decision": (1, 0.5)}


def test_the_work_gained_is_what_ran_in_freed_memory_less_its_cost(site, store, database_url):
    def placed(number, decision, wait_s=0, **changes):
        return job(number, decision, wait_s, **{"submit_time": START, "node_list": "n1", "partition": "main"} | changes)

    # The node holds two requests, and five loans run at once. One is paused for half an hour, and so stays longer.
    lent = {"applied_memory_mib": 2048.0, "cpus": 2}
    loans = [*(placed(number, LOAN, **lent) for number in range(4)), placed(4, LOAN, end_time=START + 5400, **lent)]
    # Then two unchanged jobs fill its memory while a third waits. Only the last job used a gap that its limit overran.
    full = [placed(5, None, 7200), placed(6, None, 7200), placed(7, None, 10800), placed(8, None, 18000)]
    planned = {"reason": "memory:fits time:planned", "planned_time_s": 3600}
    gaps = {"submit_time": START + 60, "backfilled": True, "cpus": 3}
    stored(store, *loans, *full, placed(9, planned, 14340, **gaps), placed(10, planned, 21540, **gaps))
    site.configure(database=database_url, cluster="demo", report={"core_hour_price": 0.5, "currency": "EUR"})
    with store.transaction() as connection:
        limits = msgspec.structs.replace(generated_limits(START), nodes={"n1": Node(16, 16384, ("main",))})
        write_state(connection, "demo", limits=msgspec.json.encode(limits))
    (summary,) = site.json("report")
    work = summary["work"]
    assert (work["whole"]["extra"], work["lost"], summary["extra_core_hours"], work["money"]) == (6, 1, 5, 2.5)
    assert (summary["stranded_core_hours"], work["backfilled"], work["nodes_guessed"]) == (6 + 14, 3, 0)
    if database_url.startswith("sqlite"):
        assert "Work gained: 5 core-hours\n  That is 33.3% more work, worth 2.5 EUR." in site.run("report").stdout


def test_a_trial_lasts_while_the_recorded_policies_have_its_period(store):
    trial = {"trial": {"period": "1-0"}}
    texts = [parse_config(values).policy_text for values in ({}, trial, trial | {"burst": 9}, {})]
    with store.transaction() as connection:
        records = [PolicyRecord("demo", at, str(at), text) for at, text in enumerate(texts)]
        write_records(connection, records)
        spans = [latest_trial(connection, "demo", until) for until in (0, 2, 9)]
    assert spans == [None, (86400, 1, float("inf")), (86400, 1, 3)]


def test_a_job_that_was_sized_late_counts_as_changed_but_not_in_the_waits(store):
    late = job(1, {"reason": "memory:burst time:fits"}, 900, applied_memory_mib=2048.0)
    headline = stored(store, late, job(2, CAP | {"mode": "shadow"})).headline
    assert (headline.basis, headline.gib_hours_freed, headline.waits.changed) == ("enforce", 6, 0)


def test_a_loan_in_shadow_mode_is_paused_only_if_its_node_would_fill(store):
    loan, borrows = LOAN | {"mode": "shadow"}, {"peak_memory_mib": 6000.0}
    jobs = job(1, loan, **borrows), job(2, loan, **borrows), job(3, loan, 9000, **borrows)
    summary = stored(store, *jobs, node_mib=8192)
    assert summary.changes["memory_loan"] == {"jobs": 3, "needed_more": 3, "rerun": 0}
    headline = summary.headline
    assert (headline.basis, headline.jobs_rerun, headline.jobs_paused) == ("shadow", 0, 1)
    assert summary.memory["slurmfit"].core_hours_paused > 0.5


def test_an_enforced_loan_loses_the_time_for_which_it_was_really_paused(store):
    paused = {"applied_memory_mib": 2048.0, "end_time": START + 1 + 3600 + 1800, "submit_time": START + 1}
    late = {"reason": "memory:no_model time:no_model", "marker": "slurmfit:a:b:l8192n:lent"}
    summary = stored(store, job(1, LOAN, **paused), job(2, late, **paused), job(3, CAP, **paused))
    assert (summary.headline.jobs_paused, summary.memory["slurmfit"].core_hours_paused) == (2, 1)
    assert summary.memory["slurmfit"].core_hours_lost == 1 / 3


def test_unused_time_is_grouped_by_the_reason_for_the_time(store):
    reasons = ("memory:fits time:reads_end_time", "memory:fits time:own_time_min")
    planned = job(9, LOAN | {"planned_time_s": 5400}, cpus=2)
    summary = stored(store, planned, *(job(n, {"reason": reason}, cpus=2) for n, reason in enumerate(reasons)))
    assert {reason: (row["core_hours_left"], row["setting"]) for reason, row in summary.by_time_reason.items()} == {
        "reads_end_time": (2, None),
        "own_time_min": (2, None),
        "planned": (1, None),
    }


def test_no_advice_is_given_for_whole_nodes_or_for_a_state_that_is_over(store):
    spans, paused = {"reason": "memory:spans_nodes time:fits"}, {"reason": "paused"}
    jobs = [job(1, paused), job(2, spans, cpus=64, requested_cpus=4), job(3, spans), job(4, {"reason": "mode_off"})]
    advised = {reason: bool(row["advice"]) for reason, row in stored(store, *jobs).by_reason.items()}
    assert advised == {"paused": False, "whole_nodes": False, "spans_nodes": True, "mode_off": True}


def test_waits_count_until_the_last_run_starts(store):
    changed = [job(number, CAP, 600, applied_memory_mib=2048.0) for number in range(30)]
    control = [job(number, {"reason": "control_group"}, 1800) for number in range(30, 60)]
    rerun = job(0, CAP, submit_time=START + 4200, applied_memory_mib=8192.0)
    _, waits, _ = figures(stored(store, *changed, *control, rerun).headline, None, SETTINGS)
    assert waits.value == "18 min shorter"
    assert "30 min in the control group. At 95% confidence, the change is between -22 and -14 min" in waits.detail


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
    assert text.splitlines()[2] == "Work gained: unknown"
    assert all(
        words in " ".join(text.split()) for words in ("Ask the owners to lower --mem", "memory loan", "GiB-hours")
    )
    assert "JobAcctGatherFrequency=task=30" in text
    assert "\x1b" not in text
    site.configure(ingest={"sample_interval": "00:01:00"})
    (finding,) = (line for line in site.run("doctor", fails=True).stdout.splitlines() if " sampling: " in line)
    assert finding.startswith("warning")
    assert "1 of 12 runs" in finding
