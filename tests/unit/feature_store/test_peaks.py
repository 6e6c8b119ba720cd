"""Peaks of jobs on several nodes."""

import pytest

from feature_store.readers import peaks
from feature_store.readers.node_lists import node_names
from tests.support.exports import read


def read_job(nodes, *steps, with_lists=True):
    """An hour's job. Each step is its name, nodes, their list, minutes and GiB on each node."""
    lines = [
        f"JobID|User|State|Start|ElapsedRaw|NNodes|NTasks|MaxRSS|{'NodeList' if with_lists else 'Layout'}",
        f"1|ada|COMPLETED|2025-03-03T08:00:00|3600|{nodes}|||n[1-{nodes}]",
    ]
    for name, count, names, minutes, gib in steps:
        lines.append(f"1.{name}||COMPLETED|2025-03-03T08:00:00|{60 * minutes}|{count}|{count}|{gib}G|{names}")
    (run,) = read("\n".join(lines) + "\n").runs
    return run.peak_memory_mib / 1024, run.peak_trusted


IDLE_BATCH, BUSY_BATCH = ("batch", 1, "n1", 60, 1), ("batch", 1, "n1", 60, 10)


@pytest.mark.parametrize(
    ("nodes", "steps", "expected"),
    [
        pytest.param(2, [BUSY_BATCH, ("0", 1, "n2", 60, 9)], (10, True), id="mpirun on two"),
        pytest.param(4, [BUSY_BATCH, ("0", 3, "n[2-4]", 60, 11)], (11, True), id="mpirun on four"),
        pytest.param(4, [BUSY_BATCH, ("0", 4, "n[1-4]", 60, 9)], (19, True), id="srun on all"),
        pytest.param(4, [IDLE_BATCH, ("0", 2, "n[1,3]", 60, 5), ("1", 2, "n2,n4", 60, 4)], (6, True), id="halves"),
        pytest.param(3, [IDLE_BATCH, ("0", 2, "n[1-2]", 60, 5), ("1", 2, "n[2-3]", 60, 4)], (9, True), id="overlap"),
        pytest.param(4, [BUSY_BATCH, ("0", 4, "n[1-4]", 2, 1)], (11, False), id="a copy to each node, then ssh"),
        pytest.param(4, [BUSY_BATCH, ("0", 2, "n[2-3]", 60, 9)], (10, False), id="a node with no step"),
        pytest.param(4, [BUSY_BATCH, ("0", 1, "n1", 60, 9)], (19, False), id="steps on the first node only"),
        pytest.param(4, [BUSY_BATCH, ("extern", 4, "n[1-4]", 60, 1)], (11, False), id="extern"),
        pytest.param(4, [BUSY_BATCH, ("0", 3, "n[2-+", 60, 9)], (19, False), id="a list that was cut"),
    ],
)
def test_steps_are_added_only_on_their_nodes_and_trusted_only_if_they_saw_all(nodes, steps, expected):
    assert read_job(nodes, *steps) == expected


def test_without_lists_a_sum_that_may_span_nodes_is_not_trusted():
    on_all = ("0", 4, "", 60, 1)
    assert read_job(4, BUSY_BATCH, on_all, with_lists=False) == (11, True)
    assert read_job(4, BUSY_BATCH, on_all, ("1", 3, "", 60, 9), with_lists=False) == (20, False)


def test_a_job_with_too_many_steps_to_place_is_overstated_and_not_trusted(monkeypatch):
    monkeypatch.setattr(peaks, "MAX_PAIRINGS", 2)
    assert read_job(4, BUSY_BATCH, ("0", 3, "n[2-4]", 60, 9)) == (19, False)


@pytest.mark.parametrize(
    ("text", "names"),
    [("n[08-10,7],gpu1", "n08 n09 n10 n7 gpu1"), ("r[1-2]c[9-10]-ib", "r1c9-ib r1c10-ib r2c9-ib r2c10-ib"), ("a", "a")],
)
def test_lists_of_nodes(text, names):
    assert node_names(text, len(names.split())) == set(names.split())


@pytest.mark.parametrize("text", ["", "None assigned", "n[1-3]", "n[1-999999999]", "n[1-2],a[2-1]b[1-999999999]"])
def test_a_list_that_does_not_name_the_steps_two_nodes_is_unknown(text):
    assert node_names(text, 2) is None
