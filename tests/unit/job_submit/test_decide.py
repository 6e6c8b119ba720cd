from math import inf, nan

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from feature_store.request import Request
from feature_store.resource import MEMORY
from feature_store.slurm.limits import Allowance
from job_submit.config.loading import parse_config
from job_submit.policy.attempts import ATTEMPTS_KEPT, Attempts
from job_submit.policy.brief_runs import BriefRun, BriefRuns
from job_submit.policy.budget import Terms
from job_submit.policy.choice import Policy, Site
from job_submit.policy.decide import decide
from job_submit.policy.exemptions import EXEMPTIONS, WHOLE_JOB_EXEMPTIONS
from trainer.features.inputs import CURRENT
from trainer.model.curve import Curve
from trainer.model.forecast import Forecast, PastRuns

REQUEST = Request(user="ada", name="fit", family=1, nodes=1, cpus=4, asked_mib=8000, time_limit_s=7200)
NO_LIMITS = Allowance()
TERMS = Terms(
    kill=1000,
    core_second=1000,
    borrowing=2,
    extension=0.1,
    mean_run_s=1e9,
    jobs_at_stake=30,
    core_seconds_at_stake=1e9,
    overspent=False,
)
PAST = PastRuns(
    user_runs=16,
    family_runs=16,
    last_end=1000,
    family_max=0.09,
    steady_max=nan,
    unmeasured=False,
    overused=False,
    proven_short=0,
    short_need=nan,
    raise_failed=False,
    retry=False,
)
NO_RUNS = np.full((2, CURRENT.width), np.inf)
SHORT = replace(PAST, proven_short=3, short_need=1.5)


def curve(top, needs=0.1):
    shares = [0.001, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 1, *top]
    limits = np.array(shares, np.float32)
    return Curve(limits, np.where(limits < needs * 0.999, 0.999, 0.0001))


def forecast(**changes):
    parts = {"memory": curve([1.25, 1.6, 2]), "time": curve([]), "memory_past": PAST, "time_past": PAST} | changes
    curves, past = [parts.pop("memory"), parts.pop("time")], [parts.pop("memory_past"), parts.pop("time_past")]
    return Forecast(curves=curves, past=past, **{"name_ended_at": 0, "inputs": NO_RUNS} | parts)


def decided(
    request=None, expected=None, site=None, terms=TERMS, allowance=NO_LIMITS, family=None, control=False, **settings
):
    values = parse_config({"mode": "enforce", "assume_rerunnable": True} | settings).settings
    policy = Policy(
        settings=values,
        site=Site(**site or {}),
        terms=terms,
        allowance=allowance,
        in_control_group=control,
        **family or {},
    )
    return decide(replace(REQUEST, **request or {}), forecast(**expected or {}), policy)


def limits(**situation):
    decision = decided(**situation)
    return decision.memory.limit, decision.time.limit


def test_a_wasteful_job_is_capped_on_both():
    assert (limits(), decided().reason) == ((800, 720), "capped")


def test_a_trials_control_period_leaves_even_a_large_array_alone_but_not_shadow_mode():
    situation = {"site": {"in_control_period": True}, "request": {"tasks": 300}}
    decision = decided(**situation)
    assert (decision.reason, decision.changes_job, decision.memory.may_size_late) == ("control_period", False, False)
    assert decided(**situation, mode="shadow").changes_job


def test_floors_the_largest_cut_and_time_min_hold():
    assert limits(memory={"floor": "1G"}, time={"floor": "30:00"}) == (1024, 1800)
    assert limits(memory={"max_cut": 0.5}, time={"max_cut": 0.25}) == (4000, 5400)
    assert limits(request={"time_min_s": 3600})[1] == 3600
    assert limits(allowance=Allowance(min_mib_per_job=3000))[0] == 3000


def test_a_request_per_cpu_stays_per_cpu_and_the_floor_is_per_node():
    assert limits(request={"asked_mib": 2000, "per_cpu": True})[0] == 200
    assert limits(request={"asked_mib": 2000, "per_cpu": True}, memory={"floor": "1G"})[0] == 256


def test_a_cap_stays_well_above_one_that_killed_although_the_peaks_fitted():
    assert [limits(family={"too_low_mib": mib})[0] for mib in (800, 4000)] == [1600, None]
    loan = {"memory": {"lend": True}, "allowance": Allowance(nodes_lend=True)}
    assert limits(family={"too_low_mib": 800}, **loan) == limits(**loan) == (800, 720)


def test_caps_round_up_to_size_classes():
    assert limits(family={"size_classes_mib": (500, 1000, 4000)})[0] == 1000


@pytest.mark.parametrize("reason", WHOLE_JOB_EXEMPTIONS)
def test_each_exemption_has_a_reason_and_a_switch(reason):
    request = {"traits": frozenset({reason.value})}
    assert (decided(request).reason, limits(request=request)) == (reason, (None, None))
    assert decided(request, exempt={reason.value: False}).reason == "capped"


@pytest.mark.parametrize("reason", EXEMPTIONS[MEMORY])
def test_what_protects_memory_leaves_the_time_to_be_fitted(reason):
    request = {"traits": frozenset({reason.value})}
    assert (decided(request).reason, limits(request=request)) == (f"memory:{reason} time:capped", (None, 720))
    assert decided(request, exempt={reason.value: False}).reason == "capped"


@pytest.mark.parametrize(
    ("situation", "reason"),
    [
        ({"mode": "off"}, "mode_off"),
        ({"site": {"paused": True}}, "paused"),
        ({"control": True}, "control_group"),
        ({"allowance": None}, "limits_unknown"),
        ({"allowance": Allowance(max_time_s=3600)}, "over_site_limit"),
        ({"allowance": Allowance(max_mib_per_node=7999)}, "over_site_limit"),
        ({"allowance": Allowance(max_time_s=9000), "request": {"time_limit_s": None}}, "over_site_limit"),
        ({"allowance": Allowance(has_time_quota=True)}, "memory:capped time:time_quota"),
        ({"request": {"asked_mib": None, "time_limit_s": None}}, "no_request"),
        ({"request": {"traits": frozenset({"signal"})}}, "memory:capped time:signal"),
        ({"request": {"traits": frozenset({"no_requeue"})}}, "no_requeue"),
        (
            {"request": {"traits": frozenset({"no_requeue"})}, "exempt": {"no_requeue": False}},
            "memory:no_requeue time:capped",
        ),
        ({"assume_rerunnable": False}, "memory:not_rerunnable time:capped"),
        ({"assume_rerunnable": False, "request": {"traits": {"asks_requeue"}}}, "capped"),
        ({"request": {"traits": {"deadline"}}}, "deadline"),
        ({"request": {"traits": {"unclear_ending"}}}, "memory:unclear_ending time:capped"),
        ({"request": {"traits": {"limit_mail"}}}, "memory:capped time:limit_mail"),
        ({"site": {"caps_kill": False}}, "memory:slurm_settings time:capped"),
        ({"site": {"updates_refused": True}, "require_guardian": False}, "updates_refused"),
        ({"site": {"extendable": 110}, "family": {"time_caps_in_flight": 109}}, "capped"),
        ({"site": {"extendable": 110}, "family": {"time_caps_in_flight": 110}}, "memory:capped time:rate_limit"),
        ({"allowance": Allowance(limits_running_minutes=True)}, "memory:capped time:time_quota"),
        ({"expected": {"memory": None, "time": None}}, "no_model"),
        ({"expected": {"time_past": replace(PAST, user_runs=2)}}, "memory:capped time:little_history"),
        ({"expected": {"memory_past": replace(PAST, unmeasured=True)}}, "memory:unmeasured time:capped"),
        ({"expected": {"memory_past": replace(PAST, retry=True)}}, "retry"),
        ({"expected": {"memory": curve([1.25, 1.6, 2], 1), "time": curve([1, 1, 1], 1)}}, "fits"),
        ({"family": {"outgrown": (True, False)}}, "retry"),
        ({"family": {"backed_off": True}}, "backed_off"),
        ({"family": {"wave_at": 1001}}, "memory:wave_of_kills time:capped"),
        ({"family": {"wave_at": 999}}, "capped"),
        ({"request": {"tasks": 500}}, "memory:burst time:capped"),
        ({"request": {"tasks": 500}, "terms": replace(TERMS, jobs_at_stake=600)}, "capped"),
        ({"request": {"tasks": 500, "throttle": 10}}, "capped"),
        ({"site": {"guardian_alive": False}}, "no_guardian"),
        ({"site": {"guardian_alive": False}, "require_guardian": False}, "capped"),
        ({"site": {"guardian_alive": False}, "mode": "shadow"}, "capped"),
        ({"site": {"epilog_installed": False}}, "no_epilog"),
        ({"site": {"epilog_installed": False}, "require_guardian": False}, "capped"),
        ({"site": {"ingest_stale": True}}, "stale_ingest"),
        ({"terms": replace(TERMS, kill=None, extension=None)}, "over_budget"),
        ({"site": {"reservation_in_s": 7000}}, "memory:capped time:maintenance"),
        ({"memory": {"cap": False}, "time": {"cap": False}}, "switched_off"),
    ],
    ids=str,
)
def test_every_outcome_has_its_reason(situation, reason):
    decision = decided(**situation)
    assert decision.reason == reason
    assert decision.changes_job == ("capped" in reason)


def test_an_unproven_family_is_capped_a_few_at_a_time():
    new = dict.fromkeys(("memory_past", "time_past"), replace(PAST, family_runs=0, family_max=nan))
    assert decided(expected=new, family={"caps_in_flight": (2, 2)}).reason == "capped"
    assert decided(expected=new, family={"caps_in_flight": (3, 3)}).reason == "burst"
    assert decided({"tasks": 10}, new).reason == "burst"
    assert decided(expected=new, terms=replace(TERMS, core_seconds_at_stake=1000)).memory.reason == "too_much_at_stake"


def test_caps_in_flight_grow_with_the_runs_that_would_have_fitted():
    def most_in_flight(runs):
        past = {"memory_past": replace(PAST, family_runs=runs)}
        return sum(bool(limits(expected=past, family={"caps_in_flight": (count, 0)})[0]) for count in range(100))

    assert [most_in_flight(runs) for runs in (0, 8, 16)] == [3, 18, 33]


def test_a_brief_family_steps_down_from_the_limits_that_were_enough():
    def cap(runs):
        return limits(expected={"memory": None}, family={"brief_runs": runs})[0]

    runs, caps = BriefRuns(), []
    for _ in range(5):
        caps.append(cap(runs))
        for _ in range(3):
            runs.add(0, BriefRun(limit_mib=caps[-1] or 8000, reading_mib=3, killed=False, completed=True))
    assert caps == [None, 2000, 500, 256, 256]
    runs.add(0, BriefRun(limit_mib=256, reading_mib=3, killed=True, completed=False))
    assert cap(runs) == 512


def test_a_time_cap_is_longer_where_overruns_cost_more():
    shares = curve([1, 1, 1]).limits
    mostly_short = {"time": Curve(shares, np.select([shares < 0.09, shares < 0.45], [1, 0.3]))}
    terms = [replace(TERMS, mean_run_s=seconds) for seconds in (1e9, 200)]
    assert [limits(expected=mostly_short, terms=each)[1] for each in terms] == [720, 3600]


def test_a_steady_family_is_capped_although_its_saving_is_small():
    dear = replace(TERMS, kill=1e15)
    assert limits(terms=dear)[0] is None
    assert limits(terms=dear, expected={"memory_past": replace(PAST, steady_max=0.1)})[0] == 1600


def test_a_family_that_keeps_dying_is_raised_within_the_limits():
    dying = {"memory_past": SHORT, "time_past": SHORT}
    assert limits(expected=dying, site={"guardian_alive": False}) == (12000, 10800)
    assert limits(expected=dying, site={"epilog_installed": False}, request={"traits": {"no_requeue"}}) == (
        12000,
        10800,
    )
    assert limits(expected=dying, request={"traits": {"deadline"}}) == (12000, None)
    assert limits(expected=dying, allowance=Allowance(9000, 9000)) == (9000, 9000)
    assert decided(expected=dying, allowance=Allowance(7200, 8000)).reason == "at_site_limit"
    assert decided(expected=dying, memory={"raise": False}, time={"raise": False}).reason == "switched_off"


def test_a_family_that_fills_any_time_limit_is_not_raised_again():
    pilot = {"time_past": replace(SHORT, raise_failed=True), "time": curve([1, 1, 1], 1)}
    assert limits(expected=pilot)[1] is None


def test_a_high_peak_raises_only_where_memory_is_not_enforced():
    high = {"memory_past": replace(PAST, overused=True), "memory": curve([1.25, 1.6, 2], 1.2)}
    assert limits(expected=high)[0] is None
    assert limits(expected=high, site={"memory_enforced": False})[0] == 10000


def test_a_resubmission_with_more_memory_is_a_retry_until_accounting_says_otherwise():
    attempts, bigger = Attempts(), replace(REQUEST, asked_mib=16000)
    attempts.add(REQUEST, 1000)
    assert attempts.outgrown(bigger, forecast(), 1060) == (True, False)
    assert not attempts.outgrown(bigger, forecast(name_ended_at=1050), 1060)[0]
    assert not attempts.outgrown(replace(bigger, name="other"), forecast(), 1060)[0]
    assert not attempts.outgrown(REQUEST, forecast(), 1060)[0]


def test_recent_attempts_are_kept_and_old_ones_forgotten():
    attempts, bigger = Attempts(), replace(REQUEST, asked_mib=16000)
    for family in range(2 * ATTEMPTS_KEPT + 1):
        attempts.add(replace(REQUEST, family=family), 1000)
    kept = [attempts.outgrown(replace(bigger, family=at * ATTEMPTS_KEPT), forecast(), 1060)[0] for at in range(3)]
    assert kept == [False, True, True]


@given(
    st.integers(1, 10**6),
    st.integers(1, 10**5),
    st.integers(0, 10**5),
    st.booleans(),
    st.floats(0.001, 3),
    st.booleans(),
)
def test_no_limit_is_ever_zero_fractional_or_out_of_bounds(mib, minutes, least_minutes, per_cpu, needs, dying):
    request = {
        "asked_mib": mib,
        "per_cpu": per_cpu,
        "time_limit_s": minutes * 60,
        "time_min_s": min(minutes, least_minutes) * 60,
    }
    expected = {"memory": curve([1.25, 1.6, 2], needs), "time": curve([1, 1, 1], needs)}
    expected |= {"memory_past": SHORT, "time_past": SHORT} if dying else {}
    allowance = Allowance(minutes * 70, inf if per_cpu else mib * 1.2, mib * 1.2 if per_cpu else inf)
    memory, time = limits(
        request=request, expected=expected, allowance=allowance, memory={"floor": 0}, time={"floor": 0}
    )
    assert memory is None or (isinstance(memory, int) and 1 <= memory <= mib * 1.2 and memory != mib)
    assert time is None or (time % 60 == 0 and max(60, request["time_min_s"]) <= time <= minutes * 70)
    if dying:
        assert (memory, time) == (
            int(mib * 1.2) if mib >= 5 else None,
            minutes * 70 // 60 * 60 if minutes >= 6 else None,
        )
    elif needs <= 0.3:
        assert mib < 10 or needs * mib * 0.99 <= memory <= mib / 2
        assert minutes < 10 or least_minutes > minutes / 2 or time < minutes * 60
