from math import exp, inf, nan
from statistics import median_low

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from feature_store.features.entries import entry_of
from feature_store.features.history import MOST_UNMERGED
from feature_store.features.summaries import summarise, unpack_summaries
from feature_store.features.windows import WINDOW_RUNS, merged
from feature_store.marker import Change, Marker, find_marker
from feature_store.original_request import with_original_request
from feature_store.resource import MEMORY, RESOURCES
from tests.support.runs import START, run
from trainer.features.inputs import CURRENT
from trainer.model.forecast import Forecaster
from trainer.training.dataset import labels
from trainer.training.examples import dataset_of, examples_of
from trainer.training.past import Past

MARKER = Marker("0" * 18, 7, Change(2048, 100), True, Change(120, 5))


def forecast_after(runs, job=None):
    history = Past()
    for each in runs:
        history.add(each)
    return Forecaster(None).forecast((job or run()).request, history.summaries, runs[-1].end_time + 60)


@given(
    st.lists(
        st.tuples(st.integers(0, 3000), st.none() | st.floats(1, 1e5)),
        min_size=1,
        max_size=60,
        unique_by=lambda pair: pair[0],
    ),
    st.randoms(),
)
def test_a_window_does_not_depend_on_order_batches_or_repeats(pairs, random):
    entries = [entry_of(run(number, peak_memory_mib=peak)) for number, peak in pairs]
    window = b""
    for entry in random.sample(entries * 2, 2 * len(entries)):
        window = merged(window, [entry])
    assert window == merged(b"", entries)


@given(st.lists(st.lists(st.none() | st.floats(1, 1e5), min_size=1, max_size=40), min_size=1, max_size=5))
def test_each_window_of_a_batch_is_summarised_by_its_own_latest_measured_runs(groups):
    windows = [merged(b"", [entry_of(run(at, peak_memory_mib=mib)) for at, mib in enumerate(each)]) for each in groups]
    for peaks, stored in zip(groups, summarise(windows), strict=True):
        memory, time = unpack_summaries(stored)
        latest = [mib for mib in reversed(peaks) if mib][:WINDOW_RUNS]
        assert (memory.count, time.count) == (len(latest), min(len(peaks), WINDOW_RUNS))
        assert memory.last_end == run(len(peaks) - 1).end_time
        wanted = [latest[0], median_low(latest), max(latest), max(filter(None, peaks))] if latest else [nan] * 4
        assert np.exp([memory.last, memory.median, memory.max, memory.long_max]) == pytest.approx(
            wanted, 1e-5, nan_ok=True
        )
        assert np.exp(memory.uses) == pytest.approx(latest + [inf] * (WINDOW_RUNS - len(latest)), 1e-5)


def test_a_job_is_described_alike_in_a_batch_and_alone_however_many_runs_came_between():
    runs = [run(number, peak_memory_mib=100.0 + number * 37 % 91) for number in range(3 * MOST_UNMERGED)]
    past, last = Past(), run(len(runs) + 100)
    for each in runs:
        past.add(each)
    alone = Forecaster(None).forecast(last.request, past.summaries, last.submit_time)
    np.testing.assert_array_equal(examples_of([*runs, last])[-1].inputs, alone.inputs)


def test_a_marker_is_found_among_other_text():
    assert find_marker(f"site=1 {MARKER} more") == MARKER
    assert find_marker("slurmfit:nonsense") is None


def test_a_rescued_run_was_killed_at_its_cap_whatever_its_row_says():
    row = run(state="REQUEUED", cpus=4, killed_at_mib=8192.0)
    first, second = (with_original_request(each, MARKER) for each in (row, replace(row, state="OUT_OF_MEMORY")))
    assert (first.requested_memory_mib, first.killed_at_mib, first.killed_by_cap) == (8192, 400, True)
    assert (second.killed_at_mib, second.killed_by_cap) == (8192, False)


def test_a_job_is_described_only_by_runs_that_had_ended():
    slow, probe = run(1, elapsed_s=7000), run(2)
    alone, beside = examples_of([probe])[0], examples_of([slow, probe])[0]
    np.testing.assert_array_equal(alone.inputs, beside.inputs)
    assert not np.array_equal(alone.inputs, examples_of([run(1), probe])[1].inputs, equal_nan=True)


def test_killed_and_timed_out_runs_are_lower_bounds():
    data = dataset_of(examples_of([run(1, killed_at_mib=8192.0), run(2, timed_out=True, elapsed_s=7230)]))
    ladder = np.array([[0.5, 1, 1.5]] * 2, np.float32)
    for resource in RESOURCES:
        exceeded, known = labels(data.need(resource), data.is_bound(resource), ladder)
        assert exceeded[resource, :2].all()
        assert known[resource].tolist() == [True, True, False]


def test_a_rerun_corrects_the_example_of_its_first_run():
    first = run(1, token="t", state="REQUEUED", applied_memory_mib=300.0, killed_at_mib=300.0)
    (example,) = examples_of([first, run(1, token="t", submit_time=START + 9000, peak_memory_mib=900.0)])
    assert example.run.memory_needed_mib == 900


def test_short_jobs_do_not_flush_the_measured_peaks():
    runs = [run(1, peak_memory_mib=4096.0), *(run(n, peak_trusted=False) for n in range(2, 40))]
    assert forecast_after(runs).past[MEMORY].family_max == pytest.approx(0.5)
    assert forecast_after(runs[1:]).past[MEMORY].unmeasured


def test_a_peak_at_the_request_proves_nothing_but_a_kill_does():
    full = forecast_after([run(n, peak_memory_mib=8190.0) for n in range(1, 6)]).past[MEMORY]
    assert (full.overused, full.proven_short) == (False, 0)
    killed = forecast_after([run(n, killed_at_mib=8192.0) for n in range(1, 6)]).past[MEMORY]
    assert (killed.proven_short, killed.short_need) == (4, pytest.approx(1.5))


def test_page_cache_does_not_ratchet_a_raise():
    raised = [run(n, applied_memory_mib=12288.0, peak_memory_mib=12280.0) for n in range(1, 6)]
    assert forecast_after(raised).past[MEMORY].short_need == pytest.approx(1.5)


def test_a_larger_request_after_a_failure_is_a_retry():
    failed = [run(1, state="FAILED")]
    assert forecast_after(failed, run(requested_memory_mib=16384.0)).past[MEMORY].retry
    assert not forecast_after(failed).past[MEMORY].retry
    assert not forecast_after([run(1)], run(requested_memory_mib=16384.0)).past[MEMORY].retry


@pytest.mark.parametrize(
    ("job", "mib"),
    [
        ({"name": "aiida-9", "script": 1}, 100),
        ({"name": "aiida-9", "script": 2}, 200),
        ({"name": "aiida-9", "script": 7}, 200),
        ({"name": "liver", "script": 1}, 100),
        ({"name": "blast"}, 300),
        ({"name": "new"}, 400),
    ],
)
def test_a_job_goes_by_its_script_then_its_family_then_other_users_runs_of_its_program(job, mib):
    past = [{"name": "aiida-1", "script": 1}, {"name": "aiida-2", "script": 2}, {"name": "blast", "user": "bo"}, {}]
    runs = [run(number, peak_memory_mib=100.0 * number, **each) for number, each in enumerate(past, 1)]
    inputs = forecast_after(runs, run(9, **job)).inputs[MEMORY]
    assert 8192 * exp(CURRENT.value(inputs, "last_use.similar_1")) == pytest.approx(mib, rel=1e-4)
