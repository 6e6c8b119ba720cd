"""Real sacct output, for jobs of known size."""

import pytest

from tests.support.exports import SACCT, read

RECORDINGS = ("22.05-cgroup", "22.05-linux-30s", "24.11-cgroup", "26.05-cgroup")
KNOWN_MIB = {
    "ok100": 100,
    "ok300": 300,
    "percpu": 200,
    "tasks4x100": 400,
    "tasks_50_100_150": 300,
    "steps_serial": 250,
    "steps_parallel": 500,
    "forks3x100": 300,
    "interactive": 90,
}


def recorded(recording, name="duplicates.psv", **options):
    return read((SACCT / "recorded" / recording / name).read_bytes(), **options).runs


@pytest.mark.parametrize("recording", ["22.05-cgroup", "24.11-cgroup", "26.05-cgroup"])
def test_peaks_match_the_jobs_known_sizes(recording):
    runs = {run.name: run for run in recorded(recording, sample_interval_s=1)}
    assert {name: runs[name].peak_memory_mib for name in KNOWN_MIB} == pytest.approx(KNOWN_MIB, abs=12)
    assert all(runs[name].peak_trusted for name in KNOWN_MIB)
    assert all(runs[name].out_of_memory for name in ("oom_batch", "oom_child_exit0", "oom_step_exit0", "oom_step"))
    assert (runs["percpu"].requested_memory_mib, runs["unlimited"].time_limit_s) == (4096, None)


@pytest.mark.parametrize("name", ["duplicates.psv", "all_fields.psv", "unit_separator.txt", "sacct.json.gz"])
def test_submit_lines_give_their_facts(name):
    runs = recorded("24.11-cgroup", name)
    assert {run.name for run in runs if run.uses_signal} == {"signal", "signal_abbreviated"}
    assert {run.name for run in runs if run.has_deadline} == {"deadline"}


@pytest.mark.parametrize("name", ["duplicates.psv", "sacct.json.gz"])
def test_memory_per_cpu_counts_the_cpus_that_were_given(name):
    limits = {run.name: run.requested_memory_mib for run in recorded("24.11-cgroup", name)}
    assert (limits["exclusive"], limits["exclusive_mem"]) == (64 * 500, 1024)


@pytest.mark.parametrize("recording", ["22.05-cgroup", "24.11-cgroup"])
def test_text_and_json_agree_on_which_runs_backfill_started(recording):
    text, json = (recorded(recording, name) for name in ("all_fields.psv", "sacct.json.gz"))
    assert {run.job_id for run in text if run.backfilled} == {run.job_id for run in json if run.backfilled} != set()
    assert all(run.node_list for run in text)


@pytest.mark.parametrize("header", ["AllocTRES", "Unused"])
def test_changes_on_two_thread_cores(header):
    text = (SACCT / "recorded/two-threads-a-core-22.05.psv").read_text().replace("AllocTRES", header)
    plain, *changed = ((run.requested_memory_mib, run.applied_memory_mib) for run in read(text).runs)
    assert changed == [(400, 600), (400, 240)]
    assert plain == (400 if header == "AllocTRES" else 200, None)


def test_peaks_between_samples_are_not_trusted():
    runs = {run.name: run for run in recorded("22.05-linux-30s")}
    assert runs["spike500"].peak_memory_mib < 10
    assert not runs["spike500"].peak_trusted
    assert runs["spike500"].memory_needed_mib is None
    assert runs["timeout"].peak_trusted


@pytest.mark.parametrize("recording", RECORDINGS)
@pytest.mark.parametrize("name", ["all_fields.psv", "unit_separator.txt", "sacct.json.gz", "units_G.psv"])
def test_the_formats_of_one_recording_agree(recording, name):
    expected, found = (
        sorted(recorded(recording, each), key=lambda run: (run.job_id, run.start_time))
        for each in ("duplicates.psv", name)
    )
    exact = (
        "job_id",
        "user",
        "name",
        "state",
        "nodes",
        "cpus",
        "time_limit_s",
        "elapsed_s",
        "submit_time",
        "out_of_memory",
        "node_list",
    )
    for one, other in zip(expected, found, strict=True):
        assert [getattr(other, key) for key in exact] == [getattr(one, key) for key in exact]
        for key in ("peak_memory_mib", "requested_memory_mib"):
            assert (getattr(other, key) or 0) == pytest.approx(getattr(one, key) or 0, abs=16 if "G" in name else 0.1)
