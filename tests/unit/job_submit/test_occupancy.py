import numpy as np
import pytest

from feature_store.slurm.nodes import Node
from job_submit.replay import occupancy as module
from job_submit.replay.occupancy import core_hours, means_between, occupancy
from job_submit.replay.scores import Fitted, job_table
from tests.support.runs import START, run

NODE = Node(8, 16 * 1024, ("main",))


def job(start_h, hours=1, gib=8, booked_gib=None, submit_h=0, **changes):
    start = START + round(3600 * start_h)
    times = {
        "submit_time": START + round(3600 * submit_h),
        "start_time": start,
        "end_time": start + round(3600 * hours),
    }
    usual = {"partition": "main", "node_list": "n1", "requested_memory_mib": 1024.0 * gib}
    return Fitted(run(elapsed_s=round(3600 * hours), **times | usual | changes), 1024.0 * (booked_gib or gib), 7200)


def played(jobs, nodes=None):
    table = job_table(jobs)
    return occupancy(table, {"n1": NODE} if nodes is None else nodes, table.given_mib)


def totals(frame):
    return tuple(core_hours(frame, column) for column in ("busy", "stranded", "idle", "extra"))


@pytest.mark.parametrize(
    ("jobs", "expected"),
    [
        ([job(0), job(0), job(1)], (3, 6, 7, 0)),
        ([job(0), job(0), job(1, submit_h=1)], (3, 0, 13, 0)),
        ([job(0, gib=12), job(1, gib=4)], (2, 0, 14, 0)),
        ([job(0, gib=2), job(1, gib=16)], (2, 0, 14, 0)),
        ([job(0, cpus=8, gib=16), job(1)], (9, 0, 7, 0)),
        ([job(0, gib=6, booked_gib=1)] * 4, (4, 0, 4, 2)),
        ([job(0, 3, 10, 1), job(1, 1, 10, 1, 1, cpus=4), job(1, 2, 6, submit_h=1)], (9, 0, 15, 4)),
    ],
    ids=["full", "nobody waits", "the rest would do", "mostly unbooked", "no idle CPU", "two fit", "a later one fits"],
)
def test_busy_stranded_idle_and_extra_core_hours(jobs, expected):
    assert totals(played(jobs).whole) == expected


def test_a_node_is_stranded_only_by_the_queues_of_its_own_partitions_and_counts_once_in_the_whole():
    nodes = {
        "n1": Node(8, 16384, ("main", "long")),
        "n2": NODE,
        "g1": Node(4, 16384, ("gpu",)),
        "x": Node(9, 9, ("x",)),
    }
    jobs = [job(0, gib=16, node_list="n[1-2]", nodes=2, cpus=4), job(0, gib=16, partition="gpu", node_list="g1")]
    found = played([*jobs, job(1, partition="long")], nodes)
    assert {name: totals(frame)[:3] for name, frame in found.by_partition.items()} == {
        "main": (5, 6, 21),
        "long": (3, 6, 7),
        "gpu": (1, 0, 7),
    }
    assert totals(found.whole)[:3] == (6, 6, 28)
    assert list(found.whole.waiting) == [1, 0]
    assert list(means_between(found.whole, "busy", [START, START + 1800], [START + 3600, START + 5400])) == [5, 3]


@pytest.mark.parametrize("known", [{}, {"of_another_cluster": NODE}])
def test_sizes_are_guessed_from_the_most_that_nodes_of_a_kind_have_held(known):
    found = played([job(0), job(0), job(1), job(0, cpus=8, gib=1, node_list="n2"), job(0, node_list="fat1")], known)
    assert found.nodes == {
        **dict.fromkeys(("n1", "n2"), Node(8, 16384, ("main",), guessed=True)),
        "fat1": Node(1, 8192, ("main",), guessed=True),
    }
    assert core_hours(found.whole, "stranded") == 6


def test_without_node_lists_only_the_busy_cpus_are_known():
    found = played([job(0, node_list=""), job(0, node_list="n[1-9]"), job(1, node_list="")], {})
    assert (totals(found.whole), found.share_placed) == ((3, None, 1, None), 0)


def test_a_long_history_is_sampled_without_bias(monkeypatch):
    noise = np.random.default_rng(0)
    starts = noise.uniform(0, 500, 4000)
    jobs = [job(at, noise.exponential(0.5), 12, 4, at - noise.exponential(0.2)) for at in starts]
    exact = totals(played(jobs, {"n1": Node(16, 24 * 1024, ("main",))}).whole)
    monkeypatch.setattr(module, "MOST_STEPS", 2000)
    assert totals(played(jobs, {"n1": Node(16, 24 * 1024, ("main",))}).whole) == pytest.approx(exact, rel=0.05)
    assert min(exact) > 50
