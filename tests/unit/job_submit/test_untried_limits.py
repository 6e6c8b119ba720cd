"""A limit that a job never ran under proves nothing: not to its family, the budget or a report."""

import pytest

from job_submit.config.loading import parse_config
from job_submit.policy.choice import Site
from job_submit.policy.engine import Engine
from job_submit.policy.outcomes import ending_of
from job_submit.replay.scores import Fitted, job_table, memory_score
from job_submit.reports.headline import figures
from job_submit.reports.replay_summary import summarise_replay
from job_submit.reports.tables import score_tables
from tests.support.runs import run
from tests.unit.feature_store.test_features import forecast_after

BRIEF = {"elapsed_s": 5, "peak_memory_mib": 3.0, "peak_trusted": False}
SETTINGS = parse_config({}).settings
# What accounting shows, the memory that the decision gave, whether that was a loan, and the limit that is proven.
PROOFS = {
    "a cap": ({"applied_memory_mib": 512.0}, 512, False, 512),
    "a cap in shadow mode": ({}, 512, False, 8192),
    "a raise in shadow mode": ({}, 12288, False, 8192),
    "a cap that a reading passes in shadow mode": ({"peak_memory_mib": 600.0}, 512, False, 8192),
    "a loan": ({"applied_memory_mib": 512.0}, 512, True, 8192),
    "a loan in shadow mode": ({}, 512, True, 8192),
    "a restored job": ({"applied_memory_mib": 8192.0}, 8192, False, 8192),
    "the control group": ({}, 8192, False, 8192),
}


@pytest.mark.parametrize(("accounted", "given_mib", "lent", "proven_mib"), PROOFS.values(), ids=PROOFS)
def test_a_brief_run_proves_only_the_limit_that_it_ran_under(accounted, given_mib, lent, proven_mib):
    brief = ending_of(run(**BRIEF | accounted), "", given_mib, 7200, lent).brief
    assert (brief.limit_mib, brief.killed) == (proven_mib, False)


@pytest.mark.parametrize(
    ("mode", "memory_enforced", "steps"), [("enforce", True, True), ("enforce", False, False), ("shadow", True, False)]
)
def test_a_lower_limit_is_tried_only_where_slurm_holds_a_job_to_it(mode, memory_enforced, steps):
    settings, runs = parse_config({"mode": mode}).settings, [run(number, **BRIEF) for number in range(3)]
    engine, job = Engine(settings), runs[0]
    for each in runs:
        engine.update(ending_of(each, "", 8192, 7200))
    request, site = job.request, Site(memory_enforced=memory_enforced)
    policy = engine.policy_for(request, forecast_after(runs), runs[-1].end_time, settings, site, None, False)
    assert bool(policy.brief_runs) == steps


@pytest.mark.parametrize(
    ("accounted", "lent", "counted", "killed"),
    [
        (BRIEF, False, 0, 0),
        (BRIEF | {"peak_memory_mib": None}, False, 0, 0),
        (BRIEF, True, 0, 0),
        ({"peak_memory_mib": 600.0}, True, 0, 0),
        (BRIEF | {"peak_memory_mib": 600.0}, False, 1, 1),
        (BRIEF | {"applied_memory_mib": 512.0}, False, 1, 0),
        ({}, False, 1, 0),
    ],
)
def test_the_budget_counts_a_job_as_spared_only_if_that_is_known(accounted, lent, counted, killed):
    spending = ending_of(run(**accounted), "", 512, 7200, lent).spending
    assert (spending.measured_jobs, spending.killed, spending.jobs) == (counted, killed, 1)


def test_a_score_leaves_out_the_jobs_whose_harm_is_unknown():
    hour = {"elapsed_s": 3600, "peak_memory_mib": 1024.0}
    runs = [run(**hour), run(**hour | {"peak_memory_mib": 4096.0}), run(**hour, peak_trusted=False)]
    score = memory_score(job_table(Fitted(each, 2048, 7200) for each in runs))
    assert (score.jobs, score.unknown_jobs, score.killed, score.gib_hours_saved) == (3, 1, 0.5, 6 - 2)


def test_with_no_trusted_peak_the_share_killed_is_unknown_and_not_zero():
    summary = summarise_replay("demo", [Fitted(run(number, **BRIEF), 256, 7200) for number in range(9)], SETTINGS, None)
    assert figures(summary.headline, None, SETTINGS)[2].value == "at least 0 jobs rerun"
    killed = {row[0]: row[1] for row in score_tables(summary)[0].rows}
    assert killed.pop("as requested") == "0.00%"
    assert set(killed.values()) == {"unknown"}
