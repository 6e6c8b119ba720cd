from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from feature_store.journal.records import EventKind
from feature_store.journal.segments import Journal
from feature_store.marker import Change, Marker
from feature_store.resource import TIME
from feature_store.slurm import commands as slurm
from feature_store.slurm.commands import SlurmError, SlurmTimeout
from feature_store.slurm.limits import Bounds
from job_submit.cli.demo.history import generated_limits
from job_submit.guardian.actions import CALLS_IN_COMMAND, apply_remedies
from job_submit.guardian.endings import cap_reached
from job_submit.guardian.queue import QueuedJob
from job_submit.guardian.remedies import (
    Remedy,
    extension,
    for_deadline,
    has_our_time_limit,
    needs_extension,
    restoration,
    whole_raise,
)

MARKER = Marker("0" * 18, 1, Change(8192, 300), False, Change(120, 5))
RUNNING = QueuedJob("9", "9", "RUNNING", "None", 5, 0, 300, 1, 1, "main", "normal", "lab", "ada", True, 0, MARKER)
PENDING = replace(RUNNING, state="PENDING")


def test_a_job_is_extended_in_steps_that_end_at_its_request():
    job, limits = RUNNING, []
    while has_our_time_limit(job):
        job = replace(job, minutes=extension(job, None).minutes)
        limits.append(job.minutes)
    assert limits == [13, 25, 43, 70, 111, 120]


def test_an_extension_comes_a_minute_or_three_cycles_ahead():
    assert [needs_extension(replace(RUNNING, used_s=used), 10) for used in (239, 240)] == [False, True]
    assert needs_extension(replace(RUNNING, used_s=120), 60)
    assert not needs_extension(replace(PENDING, used_s=299), 10)


def test_what_a_person_set_stays():
    assert not restoration(replace(PENDING, minutes=13, memory_mib=400), None)
    assert not restoration(replace(RUNNING, minutes=20), None)
    assert not restoration(replace(RUNNING, minutes=13), None, left_as_set={"9"})


def test_a_restoration_keeps_to_what_slurm_allows():
    assert restoration(PENDING, None) == Remedy(120, 8192)
    assert restoration(RUNNING, None) == Remedy(120)
    limits = replace(generated_limits(0), qos={"normal": Bounds(max_time_s=3600, max_mib_per_node=4096)})
    assert restoration(PENDING, limits) == Remedy(60, 4096)


def test_a_raise_is_not_taken_back():
    raised = Marker("0" * 18, 1, Change(200, 300), False, Change(3, 5))
    assert not restoration(replace(PENDING, marker=raised), None)


def test_a_deadline_takes_back_a_waiting_jobs_changes_and_bounds_a_running_jobs_time():
    raised = replace(PENDING, marker=Marker("0" * 18, 1, minutes=Change(3, 5)), min_minutes=3)
    assert (whole_raise(raised), whole_raise(replace(raised, deadline=240))) == (Remedy(min_minutes=0), Remedy())

    def remedy(job, deadline):
        return for_deadline(replace(job, deadline=deadline), None, (), now=0)

    assert remedy(raised, 240) == Remedy(3)
    assert remedy(replace(raised, state="RUNNING"), 240) == Remedy(4)
    assert remedy(replace(raised, minutes=4), 240) == Remedy()
    assert (remedy(PENDING, 9000), remedy(RUNNING, 9000)) == (Remedy(120, 8192), Remedy(120))
    assert (remedy(PENDING, 3600), remedy(RUNNING, 3600)) == (Remedy(120, 8192, min_minutes=1), Remedy(60))


def test_a_time_out_is_the_caps_only_at_the_cap():
    timed_out = replace(RUNNING, state="COMPLETING", reason="TimeLimit")
    assert [cap_reached(replace(timed_out, used_s=used_s)) for used_s in (299, 300)] == [None, TIME]


def test_a_job_that_slurm_is_expediting_waits():
    assert replace(RUNNING, state="EXPEDITING").waiting


def test_the_most_urgent_jobs_come_first_whatever_they_need(monkeypatch, tmp_path):
    monkeypatch.setattr(slurm, "update_job", update := Mock())
    jobs = [("1", 0, 13), ("2", 295, 13), ("3", 270, 25), ("4_1", 250, 13), ("4_7", 250, 13), ("5", 294, 13)]
    due = [(replace(RUNNING, job_id=job_id, used_s=used_s), Remedy(minutes)) for job_id, used_s, minutes in jobs]
    assert apply_remedies([(PENDING, Remedy(13)), *due], EventKind.EXTENDED, "", Journal(tmp_path)) == (7, [])
    assert [call.args[0] for call in update.call_args_list] == ["2,5", "3", "4_[1,7]", "1", "9"]


@pytest.mark.parametrize(("error", "commands"), [(SlurmError, 3), (SlurmTimeout, 1)])
def test_a_refusal_stops_no_other_job_but_a_hung_controller_is_asked_once(monkeypatch, tmp_path, error, commands):
    monkeypatch.setattr(slurm, "update_job", update := Mock(side_effect=error("no")))
    monkeypatch.setattr(slurm, "queue", Mock(side_effect=error("no")))
    due = [(replace(PENDING, job_id=str(number)), Remedy(120)) for number in range(3 * CALLS_IN_COMMAND)]
    done, refusals = apply_remedies(due, EventKind.RESTORED, "", Journal(tmp_path))
    assert (done, bool(refusals), update.call_count) == (0, True, commands)
