"""A job that fails under a memory cap for no known cause, and is rerun as asked."""

import time
from itertools import permutations

import pytest
from msgspec.structs import replace

from feature_store.db.clusters import read_state
from feature_store.db.decision_log import link_runs, write_records
from feature_store.db.decision_queries import HARMED, read_log
from feature_store.db.feature_table import summaries_of
from feature_store.db.ingest import refresh_all_features, store_runs
from feature_store.db.run_table import read_runs
from feature_store.db.schema import runs
from feature_store.features.families import keys_of
from feature_store.journal.records import DecisionRecord, Event, EventKind, Sighting
from feature_store.journal.segments import Journal
from feature_store.marker import Change, Marker, find_marker
from feature_store.original_request import with_original_request
from job_submit.config.loading import parse_config
from job_submit.guardian.history_queries import accounted_endings
from job_submit.policy.outcomes import Outcomes
from job_submit.reports.explanation import explain
from job_submit.reports.live import read_jobs
from job_submit.reports.summary import summarise
from job_submit.state.directory import read_published
from tests.support.runs import START, run
from tests.support.waiting import until
from trainer.features.job import Group

CAUSE = "failed under its memory cap; rerun with memory 8G"
# As accounting shows the first run.
FAILURES = {
    "an exit code": {"state": "FAILED", "requested_memory_mib": 400.0},
    "a failed step": {"state": "COMPLETED", "requested_memory_mib": 400.0},
    "a time-out": {"state": "TIMEOUT", "timed_out": True, "requested_memory_mib": 400.0},
    "22.05": {"state": "REQUEUED"},
}


class Job:
    """Each has its own user. It asks for 8G and two hours, is capped to 400M and 5 minutes, and first runs for 10."""

    def __init__(self, store, number, first, rerun_state="COMPLETED", kind=EventKind.RERUN):
        self.store, self.id, self.user = store, str(number), f"user{number}"
        plain = run(number, user=self.user, submit_time=START, elapsed_s=600)
        self.token = f"{number:018x}"
        limits = {"memory_mib": Change(8192, 400), "minutes": Change(120, 5)}
        marker = Marker(self.token, plain.family, **limits)
        rerun = run(number, user=self.user, submit_time=START + 601, peak_memory_mib=300.0, state=rerun_state)
        self.first, self.rerun = (with_original_request(each, marker) for each in (replace(plain, **first), rerun))
        asked = {"requested_memory_mib": 8192, "requested_time_limit_s": 7200, "time_limit_s": 7200, "mode": "enforce"}
        decided = DecisionRecord(self.token, "demo", START - 9, self.user, memory_mib=400, marker=str(marker), **asked)
        self.write(decided)
        self.event = Event(self.token, self.id, kind, CAUSE, "demo", START + 601, self.user, plain.family, 600)

    def write(self, *records):
        with self.store.transaction() as connection:
            write_records(connection, records)

    def receive(self, *parts):
        for part in parts:
            if isinstance(part, Event):
                self.write(part)
            else:
                store_runs(self.store, [part], "demo", START)
            refresh_all_features(self.store)
        return self

    def receive_all(self):
        return self.receive(self.event, self.first, self.rerun)

    def as_counted(self):
        """By the features, the budget, the report and the log."""
        outcomes, own = Outcomes(), runs.c.user == self.user
        with self.store.transaction() as connection:
            for ending in accounted_endings(connection, own):
                outcomes.add(ending)
            report = summarise("demo", read_jobs(connection, [own]), parse_config({}).settings, None)
            return {
                "features": summaries_of(connection, "demo", keys_of(self.first.request)[: Group.PROGRAM]),
                "spent": outcomes.spent,
                "too_low": outcomes.too_low_mib(self.first.family),
                "report": (report.memory, report.changes, report.headline.jobs_rerun),
                "failed twice": report.headline.jobs_failed_twice,
                "harmed": [entry["reruns"] for entry in read_log(connection, HARMED) if entry["token"] == self.token],
            }

    def story(self):
        with self.store.transaction() as connection:
            return explain(connection, "demo", self.id)


def killed(store):
    first = {"state": "OUT_OF_MEMORY", "requested_memory_mib": 400.0, "killed_at_mib": 400.0, "peak_trusted": False}
    return Job(store, 99, first, kind=EventKind.RESCUED).receive_all().as_counted()


@pytest.mark.parametrize("first", FAILURES.values(), ids=FAILURES)
def test_once_the_rerun_completes_the_first_run_counts_as_a_kill_in_any_order(store, first):
    expected = killed(store)
    assert (expected["spent"].killed, expected["spent"].core_seconds_lost, expected["harmed"]) == (1, 600, [1])
    assert expected["too_low"] == 400
    for number, order in enumerate(permutations(("event", "first", "rerun")), start=1):
        job = Job(store, number, first)
        *earlier, last = (getattr(job, part) for part in order)
        with store.transaction() as connection:
            harmed = len(list(read_log(connection, HARMED)))
        job.receive(*earlier)
        with store.transaction() as connection:
            assert len(list(read_log(connection, HARMED))) == harmed
        assert job.receive(last).as_counted() == expected, order


def test_the_correction_is_made_once_and_outlives_a_fuller_copy(store):
    job = Job(store, 1, FAILURES["an exit code"]).receive_all()
    with store.transaction() as connection:
        generation = read_state(connection, "demo").features_generation
    job.receive_all()
    with store.transaction() as connection:
        assert read_state(connection, "demo").features_generation == generation
    job.receive(replace(job.first, cpu_time_s=5))
    with store.transaction() as connection:
        first, _ = read_runs(connection)
    assert (first.cpu_time_s, first.killed_by_cap, first.memory_needed_mib) == (5, True, 400)


@pytest.mark.parametrize("first", ["an exit code", "22.05"])
@pytest.mark.parametrize("rerun_state", ["FAILED", "CANCELLED"])
def test_a_rerun_that_fails_too_is_no_harm_but_is_explained(store, first, rerun_state):
    job = Job(store, 1, FAILURES[first], rerun_state).receive_all()
    counted, story = job.as_counted(), job.story()
    assert (counted["spent"].killed, counted["report"][-1], counted["harmed"], story.reruns) == (0, 0, [], 1)
    assert counted["failed twice"] == (rerun_state == "FAILED")
    assert " ".join(story.summary[1:]) == (
        "It was rerun with the original request, having failed under the memory cap after 00:10:00, which cost "
        "10 core-minutes. That counts as a kill only if the rerun completes. "
        f"The rerun ended {rerun_state} after 00:01:00, and used 300M."
    )


def test_explain_blames_the_cap_and_keeps_slurms_state(store):
    story = Job(store, 1, FAILURES["an exit code"]).receive_all().story()
    assert story.summary[2] == "That counts as a kill by the cap."
    assert [each.state for each in story.runs] == ["FAILED", "COMPLETED"]


def test_a_late_size_comes_from_its_decision_if_another_tool_overwrote_the_marker(store):
    plain = run(1, submit_time=START)
    submitted = Marker("1" * 18, plain.family, late_mib=8192)
    late = Marker("2" * 18, plain.family, Change(8192, 400))
    with store.transaction() as connection:
        for marker, follows in ((submitted, None), (late, submitted.token)):
            decided = DecisionRecord(marker.token, "demo", START, plain.user, marker=str(marker), follows=follows)
            write_records(connection, [decided, Sighting("demo", "1_1", plain.user, str(marker), 1)])
        tasks = [replace(plain, job_id=f"1_{mib}", requested_memory_mib=mib) for mib in (400, 407)]
        linked = link_runs(connection, "demo", tasks)
    assert [(each.requested_memory_mib, each.applied_memory_mib) for each in linked] == [(8192, 400), (407, None)]


def test_runs_that_were_preempted_are_passed_over(store):
    job = Job(store, 1, FAILURES["an exit code"])
    before = replace(job.first, submit_time=START - 5, start_time=START - 5, end_time=START - 1, state="PREEMPTED")
    last = replace(job.rerun, submit_time=START + 900, start_time=START + 900, end_time=START + 960)
    job.receive(before, job.first, replace(job.rerun, state="PREEMPTED"), last, job.event)
    with store.transaction() as connection:
        assert [each.killed_by_cap for each in read_runs(connection)] == [False, True, False, False]
    assert job.as_counted()["report"][-1] == 1


def test_a_server_does_not_cap_a_family_there_again_although_its_peaks_would_fit(site):
    site.configure(cluster="demo", mode="enforce", require_guardian=False, time={"cap": False})
    site.learn().pretend_slurm().serve()
    marker, now = find_marker(site.ask()), int(time.time())
    cap_mib, journal = marker.memory_cap.applied, Journal(site.state.journal)
    # Long enough ago for the back-off to be over.
    failed_at = now - 2 * site.config.settings.guardian.backoff
    journal.append(Event(marker.token, "9001", EventKind.RERUN, CAUSE, "", failed_at, "user1", marker.family, 240))
    journal.close()
    header = "JobID|User|JobName|State|Submit|Start|ElapsedRaw|Timelimit|NCPUS|NNodes|NTasks|ReqMem|MaxRSS|AdminComment"

    def rows(job_id, state, start, mib, comment=""):
        common = f"{state}|{start}|{start}|60|02:00:00|4|1|1"
        return [f"{job_id}|user1|align|{common}|{mib}M||{comment}", f"{job_id}.batch||batch|{common}||200M|"]

    site.run("ingest", site.write("first.psv", [header, *rows(9001, "FAILED", failed_at - 60, cap_mib, marker)]))
    # So many follow the rerun that the features no longer hold the kill.
    later = [row for number in range(40) for row in rows(9100 + number, "COMPLETED", now - 3000 + 60 * number, 8192)]
    site.run(
        "ingest", site.write("rest.psv", [header, *rows(9001, "COMPLETED", failed_at + 120, 8192, marker), *later])
    )
    until(lambda: read_published(site.state.outcomes, Outcomes).spent.killed == 1)
    site.wait_for_sync()
    assert 2 * cap_mib <= find_marker(site.ask()).memory_cap.applied
    assert [(entry["job_id"], entry["reruns"]) for entry in site.json("log", "--harmed")] == [("9001", 1)]
    assert site.json("report")[0]["memory"]["slurmfit"]["killed_jobs"] == 1
