"""What the policy decides where a job can keep its own limits, and for jobs that are already waiting."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from feature_store.marker import Change, Marker, find_marker
from feature_store.original_request import with_original_request
from feature_store.request import Waiting
from feature_store.slurm.limits import Allowance
from tests.support.runs import run
from tests.unit.job_submit.test_decide import PAST, SHORT, decided

SOFT_TIME = {"time_min_is_soft": True}
MARKER = Marker("a" * 18, 7)


@pytest.mark.parametrize(
    ("situation", "reason"),
    [
        ({}, "planned"),
        ({"request": {"traits": {"signal", "no_requeue"}}}, "planned"),
        ({"site": SOFT_TIME | {"guardian_alive": False, "epilog_installed": False}}, "planned"),
        ({"site": SOFT_TIME | {"reservation_in_s": 1e6}}, "planned"),
        ({"site": SOFT_TIME | {"reservation_in_s": 1e6, "guardian_alive": False}}, "maintenance"),
        ({"site": SOFT_TIME | {"reservation_in_s": 7000}}, "maintenance"),
        ({"request": {"traits": {"reads_end_time"}}}, "reads_end_time"),
        ({"request": {"traits": {"deadline"}}}, "deadline"),
        ({"request": {"time_min_s": 60}}, "own_time_min"),
        ({"request": {"traits": {"signal"}}, "expected": {"time_past": SHORT}}, "signal"),
        ({"time": {"soft": False}}, "capped"),
        ({"site": {}}, "capped"),
    ],
)
def test_time_is_planned_only_where_that_costs_the_job_nothing(situation, reason):
    assert decided(**{"site": SOFT_TIME} | situation).time.reason == reason


@pytest.mark.parametrize(
    ("situation", "may"),
    [
        ({}, True),
        ({"request": {"tasks": 1}}, False),
        ({"request": {"tasks": 1}, "expected": {"memory_past": replace(PAST, family_runs=2)}}, True),
        ({"request": {"tasks": 500, "traits": {"script_memory"}}}, False),
        ({"allowance": Allowance(has_memory_quota=True)}, False),
        ({"family": {"outgrown": (True, False)}}, False),
        ({"control": True, "request": {"tasks": 5}}, False),
    ],
)
def test_only_a_job_that_nothing_exempts_may_be_sized_late(situation, may):
    assert decided(**{"request": {"tasks": 500}} | situation).memory.may_size_late == may


@pytest.mark.parametrize(
    ("running", "starting", "in_flight", "tasks"),
    [(0, 0, 0, 33), (10, 60, 10, 60), (10, 0, 40, 0), (400, 400, 20, 13), (400, 400, 33, 0)],
)
def test_waiting_tasks_are_sized_so_that_the_running_ones_stay_within_the_bound(running, starting, in_flight, tasks):
    request = {"tasks": 500, "waiting": Waiting(running=running, starting=starting)}
    memory, time, _ = decided(request=request, family={"caps_in_flight": (in_flight, 0)})
    assert (memory.tasks, time.limit) == (tasks, None)
    assert (memory.reason, memory.limit) == (("capped", 800) if tasks else ("burst", None))


changes = st.none() | st.builds(Change, st.integers(1, 10**6), st.integers(1, 10**6))


@given(changes, changes, changes, st.none() | st.integers(1, 10**9), st.booleans(), st.booleans())
def test_a_marker_reads_back_as_it_was_written(memory, minutes, planned, late_mib, lent, per_cpu):
    parts = {"memory_mib": memory, "minutes": minutes, "planned_minutes": planned, "late_mib": late_mib, "lent": lent}
    marker = replace(MARKER, per_cpu=per_cpu and bool(memory or late_mib), **parts)
    assert find_marker(f"site: {marker} more") == marker


@pytest.mark.parametrize(
    ("given", "mib", "expected"),
    [(Change(8192, 300), 300, (8192, 300)), (None, 307, (307, None)), (Change(8192, 300), 407, (407, None))],
)
def test_only_the_figure_in_the_marker_reads_as_a_cap(given, mib, expected):
    accounted = with_original_request(run(requested_memory_mib=mib), replace(MARKER, late_mib=8192, memory_mib=given))
    assert (accounted.requested_memory_mib, accounted.applied_memory_mib) == expected
