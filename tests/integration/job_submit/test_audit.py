"""What `explain` and `log` say of caps, loans, soft limits, late sizes and reruns."""

import pytest
import sqlalchemy as sa
from msgspec.structs import replace

from feature_store.db.decision_log import write_records
from feature_store.db.decision_queries import HARMED, OUTCOME, read_log, tasks_by_reason
from feature_store.db.run_table import write_runs
from feature_store.db.schema import decisions
from feature_store.journal.records import DecisionRecord, Event, EventKind, Sighting
from feature_store.marker import Marker
from job_submit.reports.explanation import explain, explanation_lines
from tests.support.runs import START, run

CAPPED = {"memory_mib": 400, "time_limit_s": 300}
KILLED = {"applied_memory_mib": 400.0, "killed_at_mib": 400.0, "state": "OUT_OF_MEMORY", "elapsed_s": 180}


def token(number):
    return f"{number:018x}"


def decided(job_id, number=None, outcome="COMPLETED", **changes):
    """A decision on a job that asks for 8G and two hours, and the sighting that gives it its id."""
    number = number or job_id
    asked = {"requested_memory_mib": 8192, "memory_mib": 8192, "requested_time_limit_s": 7200, "time_limit_s": 7200}
    plain = DecisionRecord(token(number), "demo", START + number, "user1", mode="enforce", reason="capped", **asked)
    marker = str(Marker(token(number), 1))
    return replace(plain, **changes), Sighting("demo", str(job_id), "user1", marker, 1, outcome=outcome)


def event(job_id, kind, detail, at=500, core_seconds=720):
    return Event(
        token(int(job_id.partition("_")[0])), job_id, kind, detail, "demo", START + at, "user1", 1, core_seconds
    )


RECORDS = [
    *decided(1, **CAPPED),
    event("1", EventKind.RESCUED, "killed by its memory cap; rerun with memory 8G"),
    *decided(2, memory_mib=400, lent=True, planned_time_s=300),
    event("2", EventKind.RESCUED, "evicted from a full node; rerun with memory 8G", core_seconds=9000),
    *decided(3, memory_mib=12288),
    *decided(4, reason="little_history", tasks=5, outcome="FAILED"),
    *decided(4, 40, outcome=None, memory_mib=907, tasks=2, follows=token(4)),
    *decided(4, 41, outcome=None, memory_mib=407, tasks=1, follows=token(4)),
    *(event(f"4_{task}", EventKind.SIZED, "memory", at) for task, at in ((3, 40.5), (4, 40.5), (5, 41.5))),
    *(event(f"4_{task}", EventKind.RESCUED, "killed by its memory cap; rerun with memory 8G") for task in (3, 5)),
    *decided(5, **CAPPED, outcome="TIMEOUT"),
    event("5", EventKind.KILLED, "by its time cap; it cannot be requeued"),
    *decided(6, **CAPPED, mode="shadow"),
    *decided(7, reason="opt_out"),
    *decided(8, **CAPPED, outcome="OUT_OF_MEMORY"),
    *decided(9, **CAPPED),
    event("9", EventKind.EXTENDED, "time limit 00:13:00"),
    event("9", EventKind.FAILING, "capped jobs of its family keep failing"),
]
RUNS = [
    run(1, token=token(1), **KILLED),
    run(1, token=token(1), submit_time=START + 9000, elapsed_s=240, peak_memory_mib=900.0),
    run(8, token=token(8), **KILLED),
]
OPENINGS = {
    "1": "Job 1 was changed: slurmfit capped its memory from 8G to 400M, "
    "and capped its time from 02:00:00 to 00:05:00. "
    "It was killed by the memory cap after 00:03:00 and rerun with the original request, which cost 12 core-minutes. "
    "The rerun ended COMPLETED after 00:04:00, and used 900M.",
    "2": "booked 400M for it and lent it the rest of its 8G, and planned it for 00:05:00 within its own limit of "
    "02:00:00. It was evicted from a full node and rerun with the original request, which cost 2.5 core-hours.",
    "3": "slurmfit raised its memory from 8G to 12G.",
    "4": "Job 4 was submitted as asked, because its owner has too few finished jobs. Later, slurmfit capped the memory "
    "of 3 waiting tasks at 407M to 907M. 2 tasks were killed by the memory cap and rerun",
    token(40): "3 waiting tasks",
    "4_1": "Job 4_1 was left as asked",
    "4_3": "1 waiting task at 907M. It was killed",
    "5": "It was stopped by the time cap and not rerun, which cost 12 core-minutes: it cannot be requeued.",
    "6": "Job 6 was left as asked, in shadow mode. slurmfit would have capped its memory",
    "7": "Job 7 was left as asked, because its owner opted out.",
    "8": "no rescue is on record. It ended OUT_OF_MEMORY",
    "9": "It had the time limit extended.",
}


@pytest.fixture
def connection(store):
    with store.transaction() as opened:
        write_records(opened, RECORDS)
        write_runs(opened, RUNS, "demo", 1)
    with store.transaction() as opened:
        yield opened


def test_explain_opens_with_what_happened(connection):
    for reference, expected in OPENINGS.items():
        lines = list(explanation_lines(explain(connection, "demo", reference)))
        assert expected in " ".join(lines[: lines.index("")])
    assert explain(connection, "demo", "4").late.memory.given == 407
    assert any("failing: capped jobs of its family" in line for line in explain(connection, "demo", "9").events)


def test_the_log_counts_each_rerun_once_and_finds_the_harmed(connection):
    def listed(*conditions):
        return [(entry["job_id"], entry["reruns"]) for entry in read_log(connection, *conditions)]

    assert listed(HARMED) == [("1", 1), ("2", 1), ("4", 2), ("5", 0), ("8", 0)]
    assert listed(OUTCOME == "FAILED") == [("4", 2), ("4", 0), ("4", 0)]


def test_reach_counts_tasks_and_those_that_were_sized_while_they_waited(connection):
    rows = {row.reason: tuple(row[3:]) for row in tasks_by_reason(connection, "demo", 0) if row.reason != "capped"}
    assert rows == {"little_history": (5, 3, 5 * 16, 3 * 16), "opt_out": (1, 0, 16, 0)}


@pytest.mark.parametrize(("third", "ended"), [("TIMEOUT", "4 COMPLETED, 1 TIMEOUT"), ("COMPLETED", "5 COMPLETED")])
def test_an_array_has_no_outcome_until_all_of_its_tasks_have_one(connection, third, ended):
    def after(*states):
        tasks = [run(4, job_id=f"4_{task}", token=token(4), state=state) for task, state in enumerate(states)]
        write_runs(connection, tasks, "demo", 2)
        story = explain(connection, "demo", "4")
        connection.execute(sa.update(decisions).where(decisions.c.token == token(4)).values(outcome=states[-1]))
        assert {entry["outcome"] for entry in read_log(connection, decisions.c.job_id == "4")} == {story.outcome}
        return story.outcome, story.summary[-1]

    outcome, words = after("COMPLETED", "COMPLETED")
    assert outcome is None
    assert words.startswith("Of its 5 tasks, 3 have no ending on record")
    states = ("COMPLETED", "COMPLETED", third, "COMPLETED", "COMPLETED")
    assert after(*states) == (third, f"Its tasks ended: {ended}.")


def test_the_table_tells_a_loan_and_a_late_size_from_a_cap(site, database_url, connection):
    site.configure(database=database_url, cluster="demo")
    assert "8G -> 400M (loan)  02:00:00 -> 00:05:00 (soft)" in site.run("log", "--harmed", "-j", "2").stdout
    assert site.run("log", "-s", "F").stdout.count("(late)") == 2
