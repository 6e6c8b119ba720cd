"""Which jobs get a loan, how much is booked for them, and what steers that."""

from math import nan

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from feature_store.marker import Change, Marker
from feature_store.original_request import with_original_request
from feature_store.request import Waiting
from feature_store.slurm.limits import Allowance
from job_submit.config.loading import parse_config
from job_submit.policy.budget import terms_for
from job_submit.policy.choice import Site
from job_submit.policy.engine import Engine
from job_submit.policy.outcomes import Ending, Outcomes, Spending, ending_of
from job_submit.policy.pricing import PRICE_DOUBLES_AT, best_booking
from tests.support.runs import run
from tests.unit.job_submit.test_decide import PAST, REQUEST, SHORT, TERMS, curve, decided, forecast
from trainer.model.curve import Curve

LENDS = Allowance(nodes_lend=True)
NEWCOMER = replace(PAST, user_runs=0, family_runs=0, family_max=nan, last_end=0)
WAITING = {"tasks": 500, "waiting": Waiting(running=400, starting=0)}


def memory(**situation):
    return decided(**{"allowance": LENDS, "assume_rerunnable": False} | situation).memory


@pytest.mark.parametrize(
    "situation",
    [
        {},
        {"request": {"traits": {"script_memory", "no_requeue", "unclear_ending", "workflow", "signal"}}},
        {"request": {"tasks": 100_000}, "family": {"caps_in_flight": (500, 0)}, "control": True},
        {"request": {"tasks": 500}, "allowance": replace(LENDS, has_memory_quota=True, max_mib_per_node=8000)},
        {"family": {"backed_off": True, "wave_at": 2000, "outgrown": (True, True), "too_low_mib": 4000}},
        {"site": {"guardian_alive": False, "epilog_installed": False, "updates_refused": True, "caps_kill": False}},
        {"expected": {"memory_past": NEWCOMER}},
        {"expected": {"memory_past": replace(PAST, unmeasured=True, retry=True)}},
        {"terms": replace(TERMS, kill=None, jobs_at_stake=0, core_seconds_at_stake=0, overspent=True)},
        {"assume_rerunnable": True},
    ],
)
def test_a_loan_needs_none_of_the_guards_of_a_hard_cap(situation):
    choice = memory(**situation)
    assert (choice.reason, choice.limit, choice.tasks) == ("lent", 800, situation.get("request", {}).get("tasks", 1))


@pytest.mark.parametrize(
    ("situation", "reason"),
    [
        ({"request": {"traits": {"deadline"}}}, "deadline"),
        ({"request": {"traits": {"spans_nodes"}}}, "spans_nodes"),
        ({"request": {"nodes": 2}}, "spans_nodes"),
        ({"request": {"traits": {"interactive"}}, "exempt": {"interactive": False}}, "interactive"),
        ({"request": {"traits": {"exclusive"}}}, "exclusive"),
        ({"allowance": replace(LENDS, max_mib_per_node=7999)}, "over_site_limit"),
        ({"expected": {"memory": None}}, "no_model"),
        ({"expected": {"memory": curve([1.25, 1.6, 2], 1)}}, "fits"),
        ({"site": {"ingest_stale": True}}, "stale_ingest"),
        ({"terms": replace(TERMS, borrowing=None)}, "over_budget"),
        ({"memory": {"cap": False}}, "switched_off"),
        ({"request": {"tasks": 20}, "control": True}, "control_group"),
    ],
    ids=str,
)
def test_a_job_that_gets_no_loan_on_lending_nodes_gets_no_hard_cap_either(situation, reason):
    choice = memory(assume_rerunnable=True, **situation)
    assert (choice.reason, choice.limit) == (reason, None)


def test_hard_caps_remain_where_nothing_is_lent_and_raises_everywhere():
    assert memory(assume_rerunnable=True, allowance=Allowance()).reason == "capped"
    assert memory(assume_rerunnable=True, memory={"lend": False}).reason == "capped"
    assert memory(expected={"memory_past": SHORT}).limit == 12000


def test_a_loan_is_at_most_a_quarter_of_the_node():
    assert memory(allowance=replace(LENDS, node_mib=16000)).limit == 4000
    assert memory(allowance=replace(LENDS, node_mib=16000), request={"asked_mib": 2000, "per_cpu": True}).limit == 1000


SPREAD = {"memory": Curve(np.array([0.1, 0.2, 0.4, 0.8, 1]), np.array([0.7, 0.45, 0.2, 0.05, 0]))}


def test_a_booking_covers_more_runs_as_borrowing_gets_dearer():
    bookings = [memory(expected=SPREAD, terms=replace(TERMS, borrowing=price)).limit for price in (2, 4, 10, 50)]
    assert bookings == [1600, 3200, 6400, None]


def test_a_booking_covers_more_runs_where_a_miss_would_take_much_of_the_node():
    bookings = [memory(expected=SPREAD, allowance=replace(LENDS, node_mib=mib)).limit for mib in (10**8, 32000)]
    assert bookings == [1600, 6400]


def test_pauses_spend_the_budget_of_core_hours_and_make_borrowing_dearer():
    def spent_and_price(lost, budget=0.03):
        outcomes, settings = Outcomes(), parse_config({"memory": {"max_core_hours_lost": budget}}).settings
        spending = Spending(jobs=9000, measured_jobs=9000, core_seconds=1000, core_seconds_lost=lost, paused=lost)
        outcomes.add(Ending(token="", job_id="1", user="ada", family=1, time=0, spending=spending))
        return outcomes.spent.passes_memory_budget(settings), terms_for("ada", outcomes, settings).borrowing

    passed, prices = zip(*map(spent_and_price, (0, 29, 40)), strict=True)
    assert passed == (False, False, True)
    assert prices[0] < prices[1] < 10 < prices[2]
    assert spent_and_price(0, budget=0)[1] is None


@pytest.mark.parametrize(
    ("situation", "may"),
    [
        ({}, True),
        ({"request": {"tasks": 500, "traits": {"script_memory", "no_requeue"}}}, True),
        ({"request": {"tasks": 500, "traits": {"spans_nodes"}}}, False),
        ({"allowance": replace(LENDS, has_memory_quota=True)}, False),
        ({"expected": {}}, False),
    ],
)
def test_an_array_with_no_forecast_yet_awaits_a_loan_without_consent(situation, may):
    choice = memory(**{"request": {"tasks": 500}, "expected": {"memory": None}} | situation)
    assert (choice.may_size_late, choice.awaits_loan) == (may, may)


def test_a_late_size_is_only_of_the_kind_that_the_job_was_found_fit_for():
    # The queue shows nearly every job as one that can be requeued, which is no consent.
    awaiting, other = (WAITING | {"traits": {"asks_requeue", *more}} for more in (["awaits_loan"], []))
    lent = memory(request=awaiting)
    assert (lent.reason, lent.tasks) == ("lent", 500)
    assert memory(request=awaiting, allowance=Allowance()).limit is memory(request=other).limit is None


def test_loans_are_not_caps_in_flight():
    settings = parse_config({"mode": "enforce"}).settings
    engine = Engine(settings)
    decision = engine.submit(REQUEST, forecast(), token="a", now=0, settings=settings, site=Site(), allowance=LENDS)
    assert (decision.memory.reason, engine.in_flight.totals) == ("lent", [0, 1])


def test_the_price_of_borrowing_follows_each_pause_and_each_new_configuration():
    settings = parse_config({}).settings
    engine, plain = Engine(settings), run(cpus=4, applied_memory_mib=300.0)

    def price():
        return engine.policy_for(REQUEST, forecast(), 0, settings, Site(), LENDS).terms.borrowing

    before = price()
    for _ in range(3):
        engine.update(ending_of(replace(plain, end_time=plain.end_time + 3000), "", 300, 7200, lent=True))
    assert price() > before
    engine.configure(parse_config({"memory": {"max_core_hours_lost": 0}}).settings)
    assert price() is None


@pytest.mark.parametrize(("lent", "spent"), [(True, (1, 4 * 300)), (False, (0, 0))])
def test_the_time_for_which_a_borrower_was_suspended_is_lost(lent, spent):
    plain = run(cpus=4, applied_memory_mib=300.0)
    spending = ending_of(replace(plain, end_time=plain.end_time + 300), "", 300, 7200, lent).spending
    assert (spending.paused, spending.core_seconds_lost) == spent


@pytest.mark.parametrize(("killed_at_mib", "over", "killed"), [(None, False, 0), (300.0, False, 1), (300.0, True, 0)])
def test_a_borrower_counts_as_killed_only_if_an_earlier_release_evicted_it(killed_at_mib, over, killed):
    marker = Marker("a" * 18, 7, memory_mib=Change(8192, 300), lent=True, over=over)
    accounted = run(requested_memory_mib=300.0, peak_memory_mib=2000.0, killed_at_mib=killed_at_mib)
    spending = ending_of(with_original_request(accounted, marker), "", 300, 7200, lent=True).spending
    assert (spending.borrowed, spending.killed) == (1, killed)


def test_a_borrower_whose_decision_was_lost_is_not_taken_for_killed():
    borrower = run(applied_memory_mib=300.0, peak_memory_mib=2000.0)
    assert ending_of(borrower, "", 300, 7200, lent=False).spending.killed == 0


@given(st.lists(st.integers(1, 30), min_size=1, max_size=12), st.floats(1, 20), st.floats(0, 1))
def test_a_booking_is_the_use_that_costs_least(twentieths, price, node_share):
    limits, uses = np.arange(1, 31) / 20, np.minimum(twentieths, 20) / 20

    def cost(booking):
        borrowed = (uses - booking).clip(0)
        return booking + price * np.mean(borrowed * (1 + node_share / PRICE_DOUBLES_AT * borrowed))

    booking = best_booking(Curve(limits, (uses[:, None] > limits).mean(axis=0)), price, node_share)
    assert cost(booking) == pytest.approx(min(map(cost, uses)))
