"""Timelines and findings, from reports whose shapes are known."""

from math import sin

import pytest
from msgspec.structs import replace

from job_submit.cli.demo.history import generated_limits
from job_submit.reports.findings import findings_of
from job_submit.reports.timeline import POINTS, timeline_of
from tests.support.timelines import healthy_run, node_report


def found(run, *reports):
    return {each.kind: f"{each.text} {each.advice}" for each in findings_of(run, *timeline_of(run, reports))}


def on_one_node(changes, series):
    run = healthy_run(**changes)
    return found(run, *([] if series is None else [node_report(run, **series)]))


def on_nodes(cpus_by_node, **changes):
    run = healthy_run(**{"nodes": len(cpus_by_node)} | changes)
    return found(run, *(node_report(run, f"n{number}", cpus=cpus) for number, cpus in enumerate(cpus_by_node)))


NOTHING_TO_FIND = {
    "steady": ({"gpus": 2}, {"gpus": 1.8, "memory_pressure": 0.01}),
    "no figures at all": ({"gpus": 2, "peak_memory_mib": None, "peak_trusted": False}, None),
    "an untrusted peak": ({"peak_memory_mib": 3.0, "peak_trusted": False}, None),
    "a node without those series": ({"gpus": 2}, {"cpus": None, "memory_mib": None, "power_w": 90}),
    "idle in the half that was watched": ({"gpus": 1}, {"part": (0, 0.5), "cpus": 0, "gpus": 0, "memory_pressure": 1}),
    "a series that is mostly unknown": ({}, {"cpus": lambda share: 0 if share < 0.3 else None}),
    "growth in the half that was watched": ({}, {"part": (0, 0.5), "memory_mib": lambda share: 9000 * share}),
    "loading and then steady": ({}, {"memory_mib": lambda share: min(6000, 10_000 * share)}),
    "a garbage collector": ({}, {"memory_mib": lambda share: 2000 + 4000 * (share * 7 % 1)}),
    "one step up": ({}, {"memory_mib": lambda share: 3000 if share < 0.7 else 6000}),
    "slight growth": ({}, {"memory_mib": lambda share: 6000 + 200 * share}),
    "second threads of cores": ({"cpus": 16, "requested_cpus": 8}, {}),
    "one CPU that waits": ({"cpus": 1}, {"cpus": 0.1}),
    "four GPUs at 70%": ({"gpus": 4}, {"gpus": 2.8}),
    "too brief": ({"elapsed_s": 4, "gpus": 1}, {"points": 4, "cpus": 0.1, "gpus": 0}),
    "the CPU time of a killed job": ({"state": "CANCELLED", "cpu_time_s": 5, "peak_memory_mib": 9.0}, None),
    "killed by a cap": ({"state": "REQUEUED", "applied_memory_mib": 2048.0, "killed_at_mib": 2048.0}, None),
}
FINDINGS = {
    "idle cores": ({}, {"cpus": 1.02}, "idle_cpus", "1.0 of its 8 CPUs", "to get 1."),
    "idle cores in accounting": ({"cpu_time_s": 7200}, None, "idle_cpus", "2.0 of its 8 CPUs", "to get 2."),
    "a serial part": ({}, {"cpus": lambda share: 8 if share < 0.2 else 1}, "idle_cpus", "8.0 at most", "only part"),
    "an unused GPU": ({"gpus": 1}, {"gpus": 0}, "idle_gpus", "0.00 of its 1 GPU ", "ask for none"),
    "one GPU of four": ({"gpus": 4}, {"gpus": 0.97}, "idle_gpus", "0.97 of its 4 GPUs", "ask for 1 "),
    "a GPU that waits": ({"gpus": 1}, {"gpus": lambda share: share < 0.1}, "idle_gpus", "0.10 on average", "input"),
    "GPUs in accounting": ({"gpus": 4, "gpu_utilisation": 0.4}, None, "idle_gpus", "at most 1.60", "ask for 2 "),
    "a leak": ({}, {"memory_mib": lambda share: 1000 + 6000 * share}, "growing_memory", "6000M an hour", "00:12:55"),
    "a noisy leak": ({}, {"memory_mib": lambda at: 3000 + 4000 * at + 400 * sin(99 * at)}, "growing_memory", "leak"),
    "pressure": ({}, {"memory_pressure": 0.3}, "memory_pressure", "On n1", "30% of the time"),
    "unused memory": ({"peak_memory_mib": 1000.0}, None, "unused_memory", "1000M of the 8G", "--mem=1200M"),
    "out of memory": ({"killed_at_mib": 8192.0}, None, "out_of_memory", "at 8G a node", "--mem"),
    "out of time": ({"timed_out": True, "time_limit_s": 3600}, None, "out_of_time", "after 01:00:00", "--time"),
}


@pytest.mark.parametrize("case", NOTHING_TO_FIND)
def test_nothing_is_found_in_a_healthy_job_or_in_what_is_unknown(case):
    assert on_one_node(*NOTHING_TO_FIND[case]) == {}


@pytest.mark.parametrize("case", FINDINGS)
def test_a_finding_gives_the_number_and_what_to_change(case):
    changes, series, kind, *words = FINDINGS[case]
    findings = on_one_node(changes, series)
    assert list(findings) == [kind]
    assert [each for each in words if each not in findings[kind]] == []


@pytest.mark.parametrize(("booked_mib", "kinds"), [(1500.0, []), (6000.0, ["unused_memory"])])
def test_memory_that_slurmfit_has_freed_is_no_finding(booked_mib, kinds):
    lent = healthy_run(requested_memory_mib=8192.0, peak_memory_mib=1000.0, applied_memory_mib=booked_mib)
    assert [each.kind for each in findings_of(lent, None, []) if "memory" in each.kind] == kinds


def test_a_job_with_whole_nodes_is_not_told_to_ask_for_less_memory():
    small = {"peak_memory_mib": 100.0, "partition": "main", "requested_cpus": 32}
    kinds = [
        [each.kind for each in findings_of(healthy_run(cpus=cpus, **small), None, [], generated_limits(0))]
        for cpus in (32, 64)
    ]
    assert ["unused_memory" in each for each in kinds] == [True, False]


def test_idle_nodes_are_found_in_place_of_their_idle_cores():
    (text,) = on_nodes([0.1, 0.1, 7.9, 0.1]).values()
    assert "3 of the job's 4 nodes did almost nothing. n2 kept 7.9 CPUs busy" in text
    assert "--nodes=1" in text
    assert list(on_nodes([7.9, 0])) == ["uneven_nodes"]
    assert list(on_nodes([1, 1, 1, 1])) == ["idle_cpus"]


def test_nodes_that_are_silent_or_were_given_fewer_cpus_are_not_idle():
    assert on_nodes([7.9, 7.5, 7.7]) == {}
    assert on_nodes([7.9, 0.1], nodes=8) == {}
    assert on_nodes([31.9, 1], cpus=33) == {}
    assert "--nodes=1" in on_nodes([7.9], nodes=4, cpu_time_s=7 * 3600)["idle_cpus"]


def test_a_job_with_gpus_is_judged_by_them():
    run = healthy_run(nodes=2, gpus=8)
    first = node_report(run, "a", gpus=3.9)
    assert "nodes" not in str(found(run, first, node_report(run, "b", cpus=0.05, gpus=3.9)))
    assert "3.9 GPUs busy" in found(run, first, node_report(run, "b", gpus=0))["uneven_nodes"]


def test_a_timeline_keeps_peaks_and_gaps_at_their_times():
    run = healthy_run(elapsed_s=POINTS * 100)
    before = node_report(run, part=(0, 0.25), points=240, memory_mib=lambda share: 900 if share == 0.125 else 100)
    after = node_report(run, part=(0.5, 1), points=3, memory_mib=200, from_a_newer_agent=1)
    timeline, (node,) = timeline_of(run, [before, after])
    memory = timeline.series["memory_mib"]
    assert memory.highest == [100] * 15 + [900] + [100] * 14 + [None] * 30 + [200] * 60
    assert (memory.share_known, timeline.whole, node.peak_memory_mib) == (0.75, False, 900)
    assert set(timeline.series) == {"memory_mib", "cpus"}


def test_nodes_are_merged_without_counting_the_unknown_as_zero():
    run = healthy_run(nodes=3)
    reports = [node_report(run, "a", cpus=8), node_report(run, "b", cpus=2), node_report(run, "c", cpus=None)]
    cpus = timeline_of(run, reports)[0].series["cpus"]
    assert (set(cpus.highest), set(cpus.average), set(cpus.lowest), cpus.mean) == ({8}, {5}, {2}, 5)


@pytest.mark.parametrize(("gpus", "shown"), [(0, set()), (1, {"gpus", "gpu_memory_mib"})])
def test_a_nodes_gpus_show_only_for_a_job_that_had_some(gpus, shown):
    run = healthy_run(gpus=gpus)
    timeline, (node,) = timeline_of(run, [node_report(run, gpus=0, gpu_memory_mib=0)])
    assert set(timeline.series) == set(node.means) == {"memory_mib", "cpus", *shown}


def test_a_clock_that_is_slightly_off_loses_no_peak():
    run = healthy_run(elapsed_s=4)
    report = node_report(run, points=4, memory_mib=lambda share: 500 if share > 0.7 else 3)
    late = replace(report, start_time=report.start_time + 1.6, end_time=report.end_time + 1.6)
    assert timeline_of(run, [late])[0].series["memory_mib"].peak == 500
    assert timeline_of(run, [replace(report, tracks={})])[0] is None
