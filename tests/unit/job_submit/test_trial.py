import numpy as np
import pandas as pd

from feature_store.slurm.nodes import Node
from feature_store.units import DAY, HOUR
from job_submit.policy.trial import is_left_alone
from job_submit.replay.occupancy import occupancy
from job_submit.reports.trial import FEWEST_PAIRS, TrialSpan, trial_result

# Half a day, so that every pair sets a busy day against a quiet night.
PERIOD_S, SLOTS = DAY // 2, 4


def tried(seed, pairs=10, enforced_slots=SLOTS):
    """Bursts of jobs queue for a node whose memory holds four. Some outlast a period, and the load drifts."""
    noise, first = np.random.default_rng(seed), (20_000 + 100 * seed) * DAY
    hours = np.arange(24 * (pairs + 1))
    rates = (1 + np.sin(hours / 24 * 2 * np.pi)) * noise.lognormal(0, 0.4, pairs + 1).repeat(24)
    submits = first + np.sort(HOUR * hours.repeat(noise.poisson(1.2 * rates)))
    free_at, rows = [0] * enforced_slots, []
    for submit, run_s in zip(submits, noise.lognormal(8.6, 0.9, len(submits)).astype(int), strict=True):
        usable = free_at[:SLOTS] if is_left_alone(PERIOD_S, submit) else free_at
        start = max(submit, min(usable))
        free_at[usable.index(min(usable))] = start + run_s
        rows.append((submit, start, start + run_s))
    jobs = pd.DataFrame(rows, columns=["submit_time", "start_time", "end_time"])
    jobs = jobs.assign(partition="main", node_list="n1", nodes=1, cpus=1, requested_memory_mib=1024.0)
    jobs = jobs.assign(last_start_time=jobs.start_time, last_end_time=jobs.end_time)
    jobs["core_hours"] = (jobs.end_time - jobs.start_time) / HOUR
    cluster = occupancy(jobs, {"n1": Node(16, SLOTS * 1024, ("main",))}).whole
    return trial_result(TrialSpan(PERIOD_S, first, first + (pairs + 1) * DAY), cluster, jobs)


def test_one_period_of_each_pair_is_left_alone_and_it_may_be_either():
    drawn = np.array([is_left_alone(DAY, day * DAY + 5) for day in range(2000)]).reshape(-1, 2)
    assert set(drawn.sum(axis=1)) == {1}
    assert 0.45 < drawn[:, 0].mean() < 0.55


def test_with_no_true_effect_any_is_claimed_at_most_one_time_in_twenty():
    results = [tried(seed, 14) for seed in range(200)]
    assert np.mean([all(effect.interval for effect in each.effects.values()) for each in results]) > 0.9
    assert np.mean([any(effect.is_clear for effect in each.effects.values()) for each in results]) <= 0.05


def test_a_true_effect_is_found_once_there_are_enough_periods():
    waits = tried(0, 60, enforced_slots=16).effects["wait_min"]
    assert waits.interval[0] < waits.enforced - waits.left_alone < waits.interval[1] < 0
    early = tried(0, FEWEST_PAIRS - 2, enforced_slots=16)
    assert {effect.interval for effect in early.effects.values()} == {None}
    assert 0 < early.settling_s <= PERIOD_S / 2
