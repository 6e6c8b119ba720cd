import random
import struct
from math import isnan

import pytest

from feature_store.features.sizes_seen import unpack_sizes_seen
from feature_store.features.summaries import NO_SUMMARY
from feature_store.resource import MEMORY, TIME
from job_submit.config.loading import parse_config
from job_submit.replay.playback import replay
from tests.support.runs import run
from tests.unit.feature_store.test_features import forecast_after

ASKED_MIB, ASKED_S = 65536.0, 36000


def sized(number, n, **changes):
    """Memory grows as n, and time as its square."""
    noise = random.Random(number).uniform(0.97, 1.03)
    usual = {"size_hints": f"n={n:.0f}", "peak_memory_mib": n * noise, "elapsed_s": round((n / 100) ** 2 * noise)}
    return run(number, requested_memory_mib=ASKED_MIB, time_limit_s=ASKED_S, **usual | changes)


def varied(count):
    sizes = random.Random(0)
    return [sized(number, 500 * 10 ** sizes.random()) for number in range(count)]


@pytest.mark.parametrize("n", [600, 4500])
def test_past_runs_are_restated_at_the_jobs_size(n):
    quick_failures = [sized(number, 4000, state="FAILED", elapsed_s=1, peak_trusted=False) for number in (60, 61)]
    past = forecast_after([*varied(60), *quick_failures], sized(99, n)).past
    assert 1 < past[MEMORY].family_max * ASKED_MIB / n <= past[MEMORY].steady_max * ASKED_MIB / n < 1.1
    assert 1 < past[TIME].family_max * ASKED_S / (n / 100) ** 2 < 1.1


def test_several_hints_are_fitted_together_in_any_order():
    sizes = random.Random(0)
    pairs = [(sizes.randrange(10, 100), sizes.randrange(10, 100)) for _ in range(40)]
    runs = [sized(at, rows * width, size_hints=f"rows={rows},width={width}") for at, (rows, width) in enumerate(pairs)]
    past = forecast_after(runs, sized(99, 1, size_hints="width=80,rows=30")).past[MEMORY]
    assert past.family_max * ASKED_MIB == pytest.approx(2400, rel=0.06)


@pytest.mark.parametrize("runs", [varied(40), [sized(number, 1000) for number in range(40)], [sized(1, 1000)]])
@pytest.mark.parametrize(("hint", "least_mib"), [("n=50000", 50_000), ("n=999999999999999e99", 10**9)])
def test_a_far_larger_hint_is_not_taken_for_the_small_jobs(runs, hint, least_mib):
    past = forecast_after(runs, sized(99, 1, size_hints=hint)).past[MEMORY]
    assert past.family_max * ASKED_MIB > least_mib
    assert isnan(past.steady_max)


@pytest.mark.parametrize("hint", ["n=1", "n=20", "n=0", "other=5", "nonsense"])
def test_hints_that_tell_nothing_change_nothing(hint):
    runs = [sized(number, 1000, size_hints=f"n={number + 1}") for number in range(40)]
    hinted, plain = (forecast_after(runs, sized(99, 1, size_hints=each)) for each in (hint, None))
    assert hinted.inputs == pytest.approx(plain.inputs, nan_ok=True)


def test_the_largest_sizes_are_read_from_a_summary_that_has_slopes_and_smallest_sizes_too():
    stored = NO_SUMMARY + struct.pack("<12f", *range(12))
    assert [each.largest for each in unpack_sizes_seen(stored, 2)] == [[4, 5], [10, 11]]


def test_caps_follow_the_hints_and_spare_a_job_beyond_them():
    probes = [sized(400, 600), sized(401, 4500), sized(402, 15_000)]
    results = replay([*varied(400), *probes], [parse_config({"assume_rerunnable": True})])[0][-len(probes) :]
    for job in results:
        assert job.memory_mib > job.run.peak_memory_mib
    small, large, beyond = results
    assert small.memory_mib < large.memory_mib / 2 < 4500
    assert small.time_limit_s < large.time_limit_s / 2 < 2025
    assert beyond.time_limit_s > beyond.run.elapsed_s
