"""Generated histories in which things go wrong, replayed with the default budget."""

import random

import pytest
from msgspec.structs import replace

from feature_store.units import DAY, HOUR
from job_submit.config.loading import parse_config
from job_submit.replay.playback import replay
from job_submit.replay.scores import job_table, memory_score
from tests.support.runs import START, run

HARD_CAPS = parse_config({"assume_rerunnable": True, "memory": {"lend": False}})
BUDGET = HARD_CAPS.settings.memory.max_killed


def steady_runs(count, days, families, elapsed_s):
    """Each family has a user of its own, asks for 64G and uses from 2G to 12G, within a few percent."""
    generator = random.Random(0)
    uses = [generator.uniform(2000, 12000) for _ in range(families)]
    return [
        job(START + number * days * DAY // count, f"user{family}", elapsed_s, uses[family] * generator.gauss(1, 0.03))
        for number, family in enumerate(generator.choices(range(families), k=count))
    ]


def job(submit_time, user, elapsed_s, peak_mib, name="align"):
    request = {"name": name, "requested_memory_mib": 65536.0, "time_limit_s": DAY}
    return run(submit_time=submit_time, user=user, elapsed_s=elapsed_s, peak_memory_mib=peak_mib, **request)


def played(runs):
    in_order = sorted(runs, key=lambda each: each.submit_time)
    return replay([replace(each, job_id=str(number)) for number, each in enumerate(in_order)], [HARD_CAPS])[0]


def score(jobs):
    return memory_score(job_table(jobs))


def test_when_every_family_triples_little_more_than_the_running_jobs_is_killed_and_caps_come_back():
    bad_day, elapsed_s = START + 8 * DAY, 12 * HOUR
    jobs = played(
        replace(each, peak_memory_mib=3 * each.peak_memory_mib) if each.submit_time >= bad_day else each
        for each in steady_runs(2400, 16, 60, elapsed_s)
    )
    # A replay learns of a kill only as the job ends, so these had all started before the first one was known.
    running = [each for each in jobs if bad_day <= each.run.start_time <= bad_day + elapsed_s]
    week_later = [each for each in jobs if 7 * DAY <= each.run.submit_time - bad_day < 8 * DAY]
    assert score(running).killed > 0.5
    assert score(jobs).killed_jobs <= 1.25 * len(running)
    assert score(week_later).capped >= 0.5


def test_a_user_who_always_overshoots_does_not_spend_everyones_budget():
    generator = random.Random(1)
    # A need that grows by a third at each run, and now and then starts small again.
    growing = [
        job(START + number * 1700, "grower", 600, 1000 * 1.35 ** (number % 13) * generator.lognormvariate(0, 0.5))
        for number in range(500)
    ]
    jobs = played([*steady_runs(1500, 10, 20, HOUR), *(each for each in growing if each.peak_memory_mib < 65536)])
    theirs = [each for each in jobs if each.run.user == "grower"]
    others = [each for each in jobs[len(jobs) // 2 :] if each.run.user != "grower"]
    assert score(jobs).killed <= 2 * BUDGET
    assert 0 < score(theirs).killed <= 4 * BUDGET
    assert score(others).capped > 0.9


def test_a_flood_of_arrays_that_need_far_more_is_not_capped_all_at_once():
    flood_at = START + 8 * DAY
    # One a day: of a family that has proved steady, then under new names, and so again.
    flood = [
        job(flood_at + day * DAY + task, "user0", HOUR, 12_000.0 * (1 + day), name)
        for day, name in enumerate(["align", "sweep", "scan", "align"])
        for task in range(1000)
    ]
    jobs = played([*steady_runs(1500, 12, 20, HOUR), *flood])
    others = [each for each in jobs if each.run.submit_time > flood_at and each.run.user != "user0"]
    assert 0 < score(jobs).killed <= 2 * BUDGET
    assert score(others).capped > 0.9


@pytest.mark.parametrize("reading_mib", [None, 3.0])
def test_a_replay_claims_nothing_for_jobs_too_short_to_measure(reading_mib):
    runs = steady_runs(600, 4, 10, 20)
    jobs = played(replace(each, peak_trusted=False, peak_memory_mib=reading_mib) for each in runs)
    assert {each.memory_mib for each in jobs} == {65536}
    assert jobs[-1].time_limit_s < DAY
