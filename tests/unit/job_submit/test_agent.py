"""The parts of the agent that need no cluster."""

import base64
import json
import os
import random
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from feature_store.errors import SlurmfitError
from feature_store.node_report import MAX_POINTS, Series, pack_report
from job_submit.advice.http_server import MAX_REQUEST_BYTES
from job_submit.node.agent.cgroups import JobCgroup
from job_submit.node.agent.gpus import Gpu, use_by
from job_submit.node.agent.perf import CpuCounters
from job_submit.node.agent.rapl import Rapl
from job_submit.node.agent.sender import send_all
from job_submit.node.agent.spool import BATCH_BYTES, Spool
from job_submit.node.agent.timeline import Timeline
from tests.support.agents import report_of, spooled
from tests.support.runs import run

CPU_CLOCK = (1, 0)
# A credential is base64, and has a header.
MUNGE_GROWTH, MUNGE_HEADER_BYTES = 4 / 3, 200


@given(st.lists(st.tuples(st.integers(1, 5000), st.none() | st.integers(0, 999)), max_size=60))
def test_thinning_keeps_every_peak_at_its_time_and_the_exact_mean(spans):
    timeline, now, known = Timeline(), 0, []
    for seconds, value in spans:
        timeline.add(Series.CPUS, value, now, now + seconds)
        known += [] if value is None else [(now, seconds, value)]
        now += seconds
    if not known:
        assert timeline.tracks() == {}
        return
    track = timeline.tracks()[Series.CPUS]
    assert len(track.highs) <= MAX_POINTS
    assert all(track.highs[start // timeline.step_s] >= value for start, _, value in known)
    assert set(track.highs) <= {None, *(value for _, _, value in known)}
    assert track.known_s == sum(seconds for _, seconds, _ in known)
    assert track.mean == pytest.approx(sum(seconds * value for _, seconds, value in known) / track.known_s)


def test_a_gap_is_unknown():
    timeline = Timeline()
    for second, value in enumerate((2, None, 0)):
        timeline.add(Series.POWER, value, second, second + 1)
    assert timeline.tracks()[Series.POWER].highs == [2, None, 0]


def test_the_largest_report_fits_one_request():
    timeline, chance = Timeline(), random.Random(0)
    for series in Series:
        for point in range(MAX_POINTS):
            timeline.add(series, 10 ** chance.uniform(-8, 13), point * 2**17, (point + 1) * 2**17)
    packed = pack_report(report_of(run(), node="n" * 64, tracks=timeline.tracks()))
    assert len(base64.b64encode(packed)) < BATCH_BYTES
    assert len(packed) < 9 * 1024


def test_a_report_of_the_first_agent_is_still_read():
    (report,) = spooled((Path(__file__).parents[2] / "data/agent-1.spool").read_text())
    assert (report.node, report.raw_job_id, report.uid, report.whole) == ("n1", 7, 5, True)
    assert report.tracks[Series.MEMORY].highs == [report.peak_memory_mib] == [500]


def fill(spool, numbers):
    for number in numbers:
        spool.append(report_of(run(number)))


def sent_ids(batches):
    return [each.raw_job_id for batch in batches for each in spooled(" ".join(batch))]


def test_an_outage_midway_loses_no_report_and_repeats_none(tmp_path):
    spool, taken = Spool(tmp_path / "spool", 2**20), []
    fill(spool, range(1, 201))

    def fail_after_two(batch):
        if len(taken) == 2:
            fill(spool, [201])
            raise SlurmfitError("down")
        return take(batch)

    def take(batch):
        assert len(json.dumps({"reports": batch})) * MUNGE_GROWTH + MUNGE_HEADER_BYTES < MAX_REQUEST_BYTES
        taken.append(batch)
        return []

    with pytest.raises(SlurmfitError):
        send_all(spool, fail_after_two)
    send_all(spool, take)
    assert sent_ids(taken) == list(range(1, 202))
    assert spool.path.read_bytes() == b""


def test_a_full_spool_keeps_what_it_has_and_says_what_to_do(tmp_path):
    spool = Spool(tmp_path / "spool", 1000)
    with pytest.raises(SlurmfitError, match=r"raise `agent\.spool_size`"):
        fill(spool, range(1, 20))
    assert spool.path.stat().st_size <= 1000
    assert sent_ids(batch for batch, _ in spool.batches())[:2] == [1, 2]


def test_what_a_crash_left_in_the_spool_spoils_no_other_report(tmp_path):
    spool = Spool(tmp_path / "spool", 2**20)
    fill(spool, [1])
    with spool.path.open("ab") as file:
        file.write(b"\n" + bytes(50_000))
    fill(spool, [2])
    assert sent_ids(batch for batch, _ in spool.batches()) == [1, 2]


def test_pressure_is_the_time_for_which_some_task_waited_and_unknown_without_psi(tmp_path):
    cgroup = JobCgroup(str(tmp_path), v1=False, cpu_path=str(tmp_path))
    assert cgroup.stalled_s() is None
    averages = "avg10=1.50 avg60=0.20 avg300=0.00"
    (tmp_path / "memory.pressure").write_text(f"some {averages} total=2500000\nfull {averages} total=900\n")
    assert cgroup.stalled_s() == 2.5


def test_rapl_counts_each_package_and_its_memory_once_across_a_wrap(tmp_path):
    def set_counters(microjoules):
        for zone, name in (("0", "package-0"), ("0:0", "core"), ("0:1", "dram"), ("1", "psys")):
            (directory := tmp_path / f"intel-rapl:{zone}").mkdir(exist_ok=True)
            for file, value in (("name", name), ("max_energy_range_uj", 10**7), ("energy_uj", microjoules)):
                (directory / file).write_text(f"{value}\n")

    assert Rapl(tmp_path).joules() is None
    set_counters(9 * 10**6)
    rapl = Rapl(tmp_path)
    assert rapl.joules() == 0
    set_counters(2 * 10**6)
    assert rapl.joules() == 6
    (tmp_path / "intel-rapl:0/energy_uj").unlink()
    assert rapl.joules() is None


@pytest.mark.root
def test_perf_counts_an_event_that_the_kernel_has_and_knows_nothing_of_others():
    missing, cpu = (1, 9999), min(os.sched_getaffinity(0))
    counters = CpuCounters((CPU_CLOCK, missing))
    time.sleep(0.02)
    assert counters.totals(CPU_CLOCK, [cpu])[cpu] >= 10**7
    assert counters.totals(CPU_CLOCK, [cpu, 10**6]) is None
    assert counters.totals(missing, [cpu]) is None


@pytest.mark.parametrize(
    ("gpus", "use"),
    [
        ([], (None, None)),
        ([Gpu(0.9, {9: 50})], (0, 0)),
        ([Gpu(0.5, {1: 10}), Gpu(0.25, {1: 10, 2: 5}), Gpu(0.9, {9: 50})], (0.75, 25)),
        ([Gpu(0.5, {1: 10, 9: 50})], (None, 10)),
        ([Gpu(None, {1: None})], (None, None)),
        ([None, Gpu(0.5, {1: 10})], (0.5, 10)),
        ([None, Gpu(0.9, {9: 50})], (None, None)),
    ],
    ids=["no answer", "not used", "its own", "shared", "hidden", "another fails", "its own may fail"],
)
def test_a_job_is_given_only_the_gpu_work_that_is_surely_its_own(gpus, use):
    assert use_by({1, 2}, gpus) == use
