from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from feature_store.journal.records import EventKind
from feature_store.journal.segments import Journal
from feature_store.marker import Change, Marker
from feature_store.slurm import commands as slurm
from feature_store.slurm.commands import SlurmError, SlurmTimeout
from feature_store.slurm.limits import Bounds
from job_submit.cli.demo.history import generated_limits
from job_submit.guardian.actions import CALLS_IN_COMMAND, apply_remedies
from job_submit.guardian.queue import QueuedJob
from job_submit.guardian.remedies import (
    Remedy,
    extension,
    has_our_time_limit,
    needs_extension,
    restoration,
    without_time_raise,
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


def test_a_raise_goes_for_a_deadline_only_while_the_job_waits_and_nobody_has_changed_it():
    raised = replace(PENDING, marker=replace(MARKER, minutes=Change(3, 5)))
    assert without_time_raise(raised) == Remedy(3)
    assert not any(map(without_time_raise, (replace(raised, state="RUNNING"), replace(raised, minutes=4), PENDING)))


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
