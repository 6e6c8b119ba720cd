"""Agents' reports in the store, on SQLite and on Postgres."""

import time

import pytest
import sqlalchemy as sa
from msgspec.structs import replace

from feature_store.db import feature_table, schema
from feature_store.db.clusters import read_state
from feature_store.db.erasure import remove_expired, remove_expired_reports, remove_user
from feature_store.db.node_reports import write_reports
from feature_store.features.updates import keyed_entries
from feature_store.node_report import Series, Track
from feature_store.readers.parquet import write_parquet
from feature_store.units import DAY
from job_submit.guardian.store_sync import RECOUNT_S, StoreSync
from job_submit.state.problem_log import ProblemLog
from tests.integration.feature_store.test_store import add, clean_pass, contents
from tests.support.agents import report_of
from tests.support.runs import START, run


def missed(number, **changes):
    """A run that accounting sampled too seldom."""
    return run(number, peak_memory_mib=3.0, peak_trusted=False, **changes)


def measured(each, peak_mib=500.0, **changes):
    return replace(each, peak_memory_mib=peak_mib, peak_trusted=True, peak_from_agent=True, **changes)


def send(store, *reports, user="user1"):
    with store.transaction() as connection:
        return write_reports(connection, "north", [(user, each) for each in reports])


def test_runs_and_features_are_the_same_whichever_comes_first_and_however_often(store):
    early, late, fuller = missed(1), missed(2), missed(3)
    assert send(store, report_of(early), report_of(early), report_of(fuller)) == 2
    add(store, [early, late, fuller])
    assert send(store, report_of(late), report_of(early, peak_mib=1.0)) == 1
    add(store, [early, fuller := replace(fuller, cpu_time_s=50)])
    assert contents(store) == clean_pass([measured(early), measured(late), measured(fuller)])


@pytest.mark.parametrize("peak_mib", [50.0, 900.0])
@pytest.mark.parametrize("hours_apart", [1, 100])
def test_a_late_report_replaces_one_entry_in_each_group(store, monkeypatch, peak_mib, hours_apart):
    *others, late = [run(hours_apart * number, size_hints=f"n={number}") for number in range(1, 40)]
    add(store, [*others, late := replace(late, peak_memory_mib=150.0 if hours_apart == 1 else 700.0)])
    expected, folded = clean_pass([*others, measured(late, peak_mib)]), []
    monkeypatch.setattr(feature_table, "keyed_entries", lambda each: folded.append(each) or keyed_entries(each))
    send(store, report_of(late, peak_mib=peak_mib))
    add(store, [])
    assert (contents(store), len(folded)) == (expected, 1)
    with store.transaction() as connection:
        assert read_state(connection, "north").features_generation == 0


def test_the_budget_counts_a_run_once_and_takes_its_late_peak_within_the_hour(store, database_url, site):
    site.configure(database=database_url, cluster="north")
    site.state.create()
    sync, unmeasured = StoreSync(site.config, ProblemLog()), run(peak_memory_mib=None, peak_trusted=False)
    add(store, [unmeasured])
    sync.refresh(START)
    send(store, report_of(unmeasured))
    add(store, [run(2)])
    for seconds, with_peak in ((1, 1), (RECOUNT_S, 2)):
        sync.refresh(START + seconds)
        assert (sync.outcomes.spent.jobs, sync.outcomes.spent.measured_jobs) == (2, with_peak)


def test_a_run_waits_for_every_node_and_takes_the_highest_peak_and_the_sum_of_energy(store):
    wide, power = missed(1, nodes=2), {Series.POWER: Track(highs=[100], mean=100, known_s=60)}
    send(store, report_of(wide, tracks=power))
    add(store, [wide])
    assert contents(store) == clean_pass([wide])
    send(store, report_of(wide, node="n2", peak_mib=700.0, tracks=power))
    add(store, [])
    assert contents(store) == clean_pass([measured(wide, 700.0, energy_j=12_000)])


def test_a_report_of_part_of_a_run_or_of_another_job_changes_nothing(store):
    runs = partial, brief, stranger, earlier = [missed(number) for number in range(1, 5)]
    send(store, report_of(partial, whole=False), report_of(brief, end_time=brief.start_time + 20))
    send(store, report_of(stranger), user="user2")
    send(store, report_of(earlier, start_time=START - DAY, end_time=START - DAY + 60))
    add(store, runs)
    assert contents(store) == clean_pass(runs)


def test_each_run_of_a_requeued_task_gets_its_own_report(store):
    first = replace(missed(1), job_id="1_7", raw_job_id=8)
    second = replace(missed(1, submit_time=first.end_time), job_id="1_7", raw_job_id=8)
    send(store, report_of(first, peak_mib=100.0), report_of(second, peak_mib=900.0))
    add(store, [first, second])
    with store.transaction() as connection:
        peaks = sa.select(schema.runs.c.peak_memory_mib).order_by(schema.runs.c.submit_time)
        assert connection.scalars(peaks).all() == [100, 900]


def test_reports_follow_retention_and_forget_even_without_a_run(store):
    old, linked, unlinked, others = missed(1), missed(100), missed(101), missed(102, user="user2")
    send(store, report_of(old), report_of(unlinked))
    send(store, report_of(linked), report_of(others), user="")
    add(store, [old, linked, others])
    with store.transaction() as connection:
        kept = sa.select(schema.node_reports.c.raw_job_id).order_by("raw_job_id")
        remove_expired(connection, DAY, others.end_time, "north")
        assert connection.scalars(kept).all() == [100, 101, 102]
        remove_user(connection, "user1")
        assert connection.scalars(kept).all() == [102]


def reported_jobs(store):
    with store.transaction() as connection:
        return connection.scalars(sa.select(schema.node_reports.c.raw_job_id).order_by("raw_job_id")).all()


def expire(store, now):
    with store.transaction() as connection:
        remove_expired_reports(connection, 30 * DAY, now, "north")


def test_by_default_ingest_removes_old_reports_and_their_runs_keep_the_figures(store, database_url, site):
    old, recent = (missed(days, submit_time=int(time.time()) - days * DAY) for days in (31, 29))
    send(store, report_of(old), report_of(recent))
    site.configure(database=database_url, cluster="north")
    write_parquet([old, recent], site.directory / "runs.parquet")
    site.run("ingest", "runs.parquet")
    assert reported_jobs(store) == [29]
    assert contents(store) == clean_pass([measured(recent), measured(old)])
    assert "ingest.report_retention" in site.run("report", "-j", "31").stdout


def test_a_fuller_copy_of_a_run_keeps_what_an_expired_report_gave(store):
    same, wider, power = missed(1), missed(2), {Series.POWER: Track(highs=[100], mean=100, known_s=60)}
    send(store, report_of(same, tracks=power), report_of(wider))
    add(store, [same, wider])
    expire(store, START + 40 * DAY)
    assert reported_jobs(store) == []
    same, wider = replace(same, cpu_time_s=50), replace(wider, cpu_time_s=50, nodes=2)
    assert add(store, [same, wider]) == 2
    assert contents(store) == clean_pass([measured(same, energy_j=6000), wider])


def test_a_runs_reports_expire_together_and_one_without_a_run_waits_for_it(store):
    long, running = missed(1, nodes=2, elapsed_s=20 * DAY), missed(2)
    send(store, report_of(long), report_of(long, node="n2", end_time=long.start_time + 60), report_of(running))
    add(store, [long])
    for days, left in ((40, [1, 1, 2]), (60, [2]), (100, [])):
        expire(store, START + days * DAY)
        assert reported_jobs(store) == left
