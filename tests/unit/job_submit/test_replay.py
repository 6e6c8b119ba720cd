import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from job_submit.cli.demo.history import Kind
from job_submit.config.loading import parse_config
from job_submit.config.rules import overlaid
from job_submit.policy.size_classes import learn_size_classes
from job_submit.replay import simple_rules
from job_submit.replay.playback import replay
from job_submit.replay.scores import Fitted, job_table, memory_score, time_score
from job_submit.replay.simulator import Cluster, simulate
from job_submit.replay.ways import replay_with_gains, ways_of
from tests.support.exports import read
from tests.support.runs import START, generated_runs, run
from trainer.training.examples import examples_of
from trainer.training.selection import train

HARD_CAPS = parse_config({"assume_rerunnable": True, "memory": {"lend": False}, "time": {"soft": False}})
LARGE_NODES = {"replay": {"max_memory": "256G"}}
NOISY = tuple(Kind(f"user{n}", "mix", 4, 65536, 36000, 6000, 3000, 0.7) for n in range(3))


def decisions(runs):
    """For each job, under hard caps and then with lending."""
    results = replay(runs, [HARD_CAPS, parse_config({"memory": {"lend": True}})])
    return [[(job.memory_mib, job.time_limit_s, job.reason) for job in jobs] for jobs in zip(*results, strict=True)]


def test_no_decision_depends_on_the_future():
    runs = generated_runs(700)
    now = runs[500].submit_time
    changed = [
        replace(
            each, peak_memory_mib=9e4, elapsed_s=each.elapsed_s + 5000, end_time=each.end_time + 5000, state="FAILED"
        )
        if each.end_time >= now
        else each
        for each in runs
    ]
    changed[501:] = [replace(each, requested_memory_mib=1e6, time_limit_s=10**6) for each in changed[501:]]
    before, after = decisions(runs), decisions(changed)
    assert any(hard[2] == "capped" and "lent" in lending[2] for hard, lending in before[400:501])
    assert any(each.end_time >= now for each in runs[:500])
    assert before[:501] == after[:501]
    assert before[501:] != after[501:]


def test_the_budget_steers_the_harm():
    runs = generated_runs(1500, NOISY)
    budgets = [{"max_killed": share, "max_core_hours_lost": 6 * share} for share in (0, 0.005, 0.05)]
    configs = [
        parse_config(overlaid(HARD_CAPS.values, {"memory": memory, "time": {"max_extended": 5 * memory["max_killed"]}}))
        for memory in budgets
    ]
    results = [job_table(jobs) for jobs in replay(runs, configs)]
    none, tight, loose = map(memory_score, results)
    assert none.capped == time_score(results[0]).capped == 0
    assert tight.killed <= 0.006 < loose.killed <= 0.05
    assert 0.1 < tight.waste_cut < loose.waste_cut
    assert time_score(results[1]).extended <= 0.03 < time_score(results[2]).extended <= 0.25


def test_each_way_shows_what_it_would_free_while_the_decisions_stay_those_of_the_configuration():
    runs, defaults = generated_runs(600, NOISY), parse_config(LARGE_NODES)
    jobs, gains = replay_with_gains(runs, defaults)
    assert list(jobs) == list(replay(runs, [defaults])[0])
    time, loan, cap = ways_of(gains, job_table(jobs)).values()
    assert (time.jobs_now > 400, loan.jobs_now > 400, cap.jobs_now, cap.estimated_from) == (True, True, 0, None)
    assert 0.5 < time.share_freed < 1
    for way, config in ((loan, defaults), (cap, HARD_CAPS)):
        alone = memory_score(job_table(replay(runs, [config])[0]))
        assert way.frees == pytest.approx(alone.gib_hours_saved, rel=0.01)
        assert way.share_freed > 0.3


def test_a_rule_that_lends_does_not_hide_what_hard_caps_would_free():
    config = parse_config(HARD_CAPS.values | {"rule": [{"match": {"user": "*"}, "memory": {"lend": True}}]})
    jobs, gains = replay_with_gains([run(number) for number in range(200)], config)
    _, loan, cap = ways_of(gains, job_table(jobs)).values()
    assert (loan.jobs_now > 50, cap.jobs_now, cap.share_freed > 0.3) == (True, 0, True)


def test_what_memory_would_be_freed_is_unknown_without_peaks():
    runs = [replace(each, peak_memory_mib=None, peak_trusted=False) for each in generated_runs(300, NOISY)]
    jobs, gains = replay_with_gains(runs, parse_config({"time": {"cap": False}}))
    time, loan, cap = ways_of(gains, job_table(jobs)).values()
    assert (time.frees > 0, time.jobs_now, loan.frees, cap.frees, cap.share_killed) == (True, 0, None, None, None)


def test_a_job_that_fails_under_a_hard_cap_is_rerun_and_its_family_backs_off():
    runs = [
        run(number, submit_time=START + 1800 * number, state="COMPLETED" if number != 200 else "FAILED")
        for number in range(204)
    ]
    capped, lent = replay(runs, [HARD_CAPS, parse_config({"memory": {"lend": True}})])
    assert [job.reason for job in capped[200:]] == ["capped", "backed_off", "backed_off", "capped"]
    assert [(job_table(jobs).failed_twice.sum(), job_table(jobs).killed.sum()) for jobs in (capped, lent)] == [
        (1, 0),
        (0, 0),
    ]
    assert all(job.lent for job in lent[200:])


def test_pauses_steer_the_bookings():
    # Ten run at once, and would all fit on one node as booked, but now and then all ten use what they ask for.
    runs = [
        run(
            number,
            submit_time=START + 360 * number,
            elapsed_s=3600,
            peak_memory_mib=8000.0 if number % 100 >= 90 else 500.0,
        )
        for number in range(700)
    ]
    budgets = [{"replay": {"max_memory": "32G"}, "memory": {"max_core_hours_lost": share}} for share in (1, 0.0001)]
    loose, tight = (memory_score(job_table(jobs[350:])) for jobs in replay(runs, list(map(parse_config, budgets))))
    assert tight.core_hours_lost <= 0.0001 < loose.core_hours_lost
    assert tight.capped < 0.95 < loose.capped
    assert tight.killed == loose.killed == 0


def test_time_is_planned_as_on_a_site_with_soft_limits():
    runs = [replace(each, uses_signal=True) for each in generated_runs(300)]
    planned, hard = replay(runs, [parse_config({}), HARD_CAPS])
    assert job_table(planned).eval("planned & time_capped").sum() > 100
    assert not job_table(hard).time_capped.any()


def test_a_model_is_published_only_if_it_is_no_worse():
    runs = generated_runs(900)
    good = train(examples_of(runs[:600]), None, 600).chosen
    assert train(examples_of(runs[:600]), good, 600).published
    selection = train(examples_of(runs)[-25:], good, 900)
    assert not selection.published
    assert selection.score > selection.current_score
    assert selection.chosen.model is good.model
    assert selection.chosen.held_out["known_at"].max() > good.held_out["known_at"].max()


def test_a_killed_job_is_charged_its_capped_run_and_its_rerun():
    job = run(requested_memory_mib=4096.0, peak_memory_mib=2048.0, elapsed_s=3600)
    assert job_table(Fitted(job, limit, None) for limit in (4096, 3072, 1024)).waste.tolist() == [2, 1, 3]
    score = memory_score(job_table([Fitted(job, 2048, None), Fitted(job, 1024, None)]))
    assert (score.killed, score.core_hours_lost, score.waste_cut) == (0.5, 0.5, 0.25)


@pytest.mark.parametrize(
    ("name", "mib", "seconds"),
    [
        ("last_two", 4500, 2700),
        ("krr_14_day_max", 6900, 7200),
        ("vpa_decayed_p90", 7150, 7200),
        ("similar_jobs", 5750, 3480),
    ],
)
def test_each_peer_follows_its_rule(name, mib, seconds):
    runs = [run(2 * n, peak_memory_mib=1000.0 * (n or 6), elapsed_s=600 * (n or 6)) for n in range(7)]
    *_, last = simple_rules.play(simple_rules.SIMPLE_RULES[name], runs, HARD_CAPS.settings)
    assert (last.memory_mib, last.time_limit_s) == (pytest.approx(mib, rel=0.01), seconds)


def queued(submit, cpus, seconds, limit, given_s=None, mib=1000.0, given_mib=None):
    job = run(submit_time=submit, cpus=cpus, elapsed_s=seconds, time_limit_s=limit, requested_memory_mib=mib)
    return Fitted(job, given_mib or mib, given_s or limit)


def total_wait_s(*jobs, memory_mib=0):
    return round(simulate(jobs, Cluster(4, memory_mib)).mean_wait_min * 60 * len(jobs))


def test_backfill_takes_only_jobs_that_cannot_delay_the_first():
    running, first = queued(0, 3, 100, 100), queued(1, 4, 10, 10)
    assert total_wait_s(running, first, queued(2, 1, 50, 500)) == 99 + 108
    assert total_wait_s(running, first, queued(2, 1, 50, 500, given_s=60)) == 99
    assert total_wait_s(running, first, queued(2, 1, 150, 500, given_s=60)) == 151


@pytest.mark.parametrize(("planned", "limit", "wait_s"), [(True, 400, 0), (True, 401, 110), (False, 401, 0)])
def test_a_job_past_its_plan_is_taken_to_need_half_of_what_remains(planned, limit, wait_s):
    # At second 200, 800 of its limit remain. The second job is due once it ends, and the third may fit before that.
    running = replace(queued(0, 3, 300, 1000, given_s=60), planned=planned)
    assert total_wait_s(running, queued(200, 4, 10, 10), queued(200, 1, 50, limit)) == 100 + wait_s


def test_memory_is_a_resource_and_a_kill_costs_a_rerun():
    assert total_wait_s(queued(0, 1, 100, 100), queued(0, 1, 100, 100), memory_mib=1500) == 100
    assert total_wait_s(queued(0, 1, 100, 100, given_mib=500), queued(0, 1, 100, 100), memory_mib=1500) == 0
    assert total_wait_s(queued(0, 1, 100, 100, given_mib=100), memory_mib=1500) == 100


@given(
    st.lists(
        st.tuples(st.integers(0, 50), st.integers(1, 4), st.integers(0, 60), st.integers(1, 60)),
        min_size=1,
        max_size=25,
    ),
    st.sampled_from([None, 2, 3]),
)
def test_the_simulated_cluster_is_never_overfilled(shapes, nodes):
    jobs = [queued(submit, cpus, seconds, 60, given_s) for submit, cpus, seconds, given_s in sorted(shapes)]
    score = simulate(jobs, Cluster(4, 2500, nodes))
    assert score.mean_wait_min >= 0
    assert max(score.cpu_utilisation, score.memory_allocated) <= 1


def test_size_classes_divide_the_node():
    caps = np.array([900, 1000, 950, 7200, 7500, 30000, 40000], np.float32)
    assert learn_size_classes(caps, np.ones(7), 3, 64000) == (1000, 8000, 32000)
    assert learn_size_classes(caps, np.array([1, 1, 1, 900, 900, 1, 1]), 2, 64000) == (8000, 32000)
    assert learn_size_classes(caps[-1:], np.ones(1), 3, 64000) == ()


def test_a_job_waits_when_the_free_memory_is_split_between_nodes():
    jobs = [queued(0, 1, 100, 100, mib=600.0) for _ in range(3)]
    waits = [simulate(jobs, Cluster(4, 2000, nodes)).mean_wait_min * 60 * 3 for nodes in (None, 2)]
    assert waits == [0, pytest.approx(100)]


def test_a_standard_workload_log_is_read():
    log = "; MaxProcs: 8\n; UnixStartTime: 1000\n1 5 10 100 4 -1 2048 4 600 4096 1 7 1 3 1 -1 -1 -1\n2 6 oops\n"
    (job,), counts = read(log)
    assert (job.submit_time, job.end_time, job.user, job.peak_memory_mib, job.requested_memory_mib) == (
        1005,
        1115,
        "7",
        8,
        16,
    )
    assert counts.skipped_lines() == ["skipped 1, not 18 numbers: line 4"]
