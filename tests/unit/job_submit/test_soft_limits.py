"""What the policy decides where a job can keep its own limits, and for jobs that are already waiting."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from feature_store.marker import Change, Marker, find_marker
from feature_store.original_request import with_original_request
from feature_store.request import Waiting
from feature_store.resource import TIME
from feature_store.slurm.limits import Allowance
from job_submit.config.loading import parse_config
from job_submit.policy.budget import terms_for
from job_submit.policy.outcomes import Outcomes, Spending
from tests.support.runs import run
from tests.unit.job_submit.test_decide import NO_RUNS, PAST, SHORT, curve, decided, forecast
from trainer.features.inputs import CURRENT

SOFT_TIME = {"time_min_is_soft": True}
MARKER = Marker("a" * 18, 7)


@pytest.mark.parametrize(
    ("situation", "reason"),
    [
        ({}, "planned"),
        ({"expected": {"time_past": replace(PAST, retry=True)}, "family": {"outgrown": (True, True)}}, "planned"),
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
    ("site", "time", "limit_s"), [(SOFT_TIME, {}, 60), ({}, {}, 300), (SOFT_TIME, {"floor": "10:00"}, 600)]
)
def test_a_plan_has_a_lower_floor_than_a_cap_unless_one_is_set(site, time, limit_s):
    assert decided(site=site, time=time, expected={"time": curve([], needs=0.001)}).time.limit == limit_s


def test_more_jobs_may_outrun_plans_than_caps_unless_a_budget_is_set():
    outcomes = Outcomes(spent=Spending(jobs=10_000, extended=4000))
    prices = [
        terms_for("ada", outcomes, parse_config({"time": time}).settings, is_soft).extension
        for time, is_soft in (({}, True), ({}, False), ({"soft": False}, True), ({"max_extended": 0.3}, True))
    ]
    assert prices == pytest.approx([0.1, 6.4, 6.4, 6.4])


def test_a_new_user_gets_a_plan_that_does_not_rest_on_the_model_alone_but_no_cap():
    expected = {"time": curve([], needs=0.02), "time_past": replace(PAST, user_runs=0, family_runs=0)}
    assert decided(expected=expected).time.reason == "little_history"
    assert decided(site=SOFT_TIME, expected=expected).time.reason == "planned"
    assert forecast(**expected).hedged_time.chance_above(0.5) == pytest.approx(0.25, abs=1e-3)


def test_runs_with_the_same_request_weigh_as_much_as_the_model():
    inputs = NO_RUNS.copy()
    inputs[TIME, CURRENT.places["share_fitted.family_and_request"].start] = np.log(0.45)
    hedged = forecast(inputs=inputs).hedged_time
    assert [hedged.chance_above(share) for share in (0.05, 0.4, 0.5)] == pytest.approx([1, 0.5, 0], abs=1e-3)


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
