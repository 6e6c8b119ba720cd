"""The answer with which a replay opens, on histories whose limit is known by construction."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from feature_store.slurm.nodes import Node
from job_submit.config.loading import parse_config
from job_submit.replay.bottleneck import bottleneck_of
from job_submit.replay.full_queue import Task, play
from job_submit.replay.nodes import Demand
from job_submit.replay.scores import Fitted, job_table
from job_submit.replay.ways import HARD_CAP, LOAN, bookings_of
from job_submit.reports.answer import answer, answer_tables
from tests.support.runs import START, run

NODES = {"n1": Node(16, 32768, ("main",)), "n2": Node(16, 32768, ("main",))}


def waves(at_once, count=4, nodes=NODES, queued=True, **changes):
    """Each node runs so many jobs of an hour at a time. They ask for 8G and use 1G."""
    usual = {"partition": "main", "elapsed_s": 3600, "peak_memory_mib": 1024.0} | changes
    starts = [(START + 3600 * wave, node) for wave in range(count) for node in nodes for _ in range(at_once)]
    return [
        run(submit_time=START if queued else start, start_time=start, end_time=start + 3600, node_list=node, **usual)
        for start, node in starts
    ]


def found(runs, known=NODES, booked=4096, **settings):
    loans, caps = (job_table(Fitted(each, booked, 7200, lent=lent) for each in runs) for lent in (True, False))
    by_way = {LOAN: bookings_of(loans), HARD_CAP: bookings_of(caps)}
    return bottleneck_of(loans, by_way, known, parse_config({"replay": settings}).settings.replay)


def test_full_memory_strands_cpus_and_each_way_is_worth_so_many_nodes():
    result = found(waves(4))
    main = result.partitions["main"]
    assert (result.stranded_core_hours, main.share_waiting, main.share_busy) == (2 * 12 * 3, 0.75, 0.25)
    assert main.more_work == pytest.approx({"loan": 1, "hard_memory_cap": 1, "exact_peaks": 3})
    assert answer(result) == (
        "Memory is what holds this cluster back: it stranded 72 core-hours while jobs waited, and loans would give "
        "100% more work in busy periods, which is worth 2 more nodes."
    )
    assert (main.busy_cpus.without[0], main.busy_cpus.with_slurmfit[0], main.busy_cpus.with_slurmfit[-1]) == (
        0.25,
        0.5,
        0,
    )
    (behind,) = answer_tables(result)
    assert behind.note.startswith("It has 2 nodes (16 CPUs, 32G). Jobs waited 75% of the time, and then 25% of its")


@pytest.mark.parametrize(
    ("runs", "limit", "words"),
    [
        (waves(4, cpus=4), "cpus", "not what holds this cluster back: its CPUs are, with 100% of them busy"),
        (waves(1), "other", "not what holds this cluster back: while jobs waited, 94% of its CPUs were idle"),
        (waves(4, queued=False), "none", "not what holds this cluster back: its jobs hardly waited"),
        (waves(4, gpus=1), "gpus", "not what holds this cluster back: its GPUs are"),
        (waves(4, peak_memory_mib=8100.0), "memory", "but its jobs use what they book"),
        (waves(4, peak_memory_mib=None, peak_trusted=False), "memory", "What loans would gain is unknown"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_answer_names_the_limit_and_claims_no_gain_that_it_would_prevent(runs, limit, words):
    result = found(runs)
    assert (result.partitions["main"].limit, words in answer(result)) == (limit, True)
    if limit not in ("other", "none"):
        assert result.partitions["main"].more_work.get("loan", 0) < 0.05


def test_a_partition_whose_jobs_never_waited_has_nothing_stranded():
    nodes = {name: replace(node, partitions=("main", "quick")) for name, node in NODES.items()}
    result = found(waves(3) + waves(1, queued=False, partition="quick"), nodes)
    assert [(each.limit, each.stranded_core_hours) for each in result.partitions.values()] == [
        ("memory", 72),
        ("none", 0),
    ]


def test_a_hard_cap_that_kills_loses_work():
    assert found(waves(4, cpus=4), booked=512).partitions["main"].more_work["hard_memory_cap"] < -0.4


def test_partitions_are_judged_apart_and_a_shared_node_is_counted_once():
    nodes = {name: replace(node, partitions=("long", "main")) for name, node in NODES.items()}
    wide = {"w1": Node(16, 32768, ("wide",))}
    runs = waves(2) + waves(2, partition="long") + waves(1, nodes=wide, partition="wide", cpus=16)
    result = found(runs, nodes | wide)
    assert {name: each.limit for name, each in result.partitions.items()} == {
        "wide": "cpus",
        "long": "memory",
        "main": "memory",
    }
    assert answer(result).startswith("Memory is what holds partitions long, main back: it stranded 72 core-hours")
    assert answer(result).endswith("worth 2 more nodes.")
    assert answer_tables(result)[1].rows[0] == ("wide", *["+0% (+0.0 nodes)"] * 3)


@pytest.mark.parametrize(("nodes", "settings"), [(NODES, {}), ({}, {"cpus": 32, "memory": "64G", "nodes": 2})])
def test_without_a_node_list_the_runs_are_placed_on_the_known_nodes(nodes, settings):
    result = found([replace(each, node_list="") for each in waves(4)], nodes, **settings)
    assert (result.stranded_core_hours, result.runs_placed, "guessed" in answer(result)) == (72, 32, False)
    assert answer(result).endswith("That rests on a guess of where each job ran.")
    assert "has no NodeList" in answer_tables(result)[0].note


@pytest.mark.parametrize("named", [True, False])
def test_guessed_sizes_are_said_to_be_so_and_do_not_clear_memory(named):
    result = found([each if named else replace(each, node_list="") for each in waves(4)], {})
    assert answer(result).startswith("Either CPUs or memory")
    assert answer(result).endswith("That rests on guessed node sizes.")


@pytest.mark.parametrize("changes", [{"requested_memory_mib": None}, {"elapsed_s": 0}])
def test_a_history_that_booked_no_memory_has_no_answer(changes):
    assert "unknown" in answer(found(waves(4, **changes)))


def test_a_job_on_several_nodes_is_played_as_one_on_each():
    runs = [replace(each, node_list="n[1-2]", nodes=2, cpus=2) for each in waves(4, nodes=["n1"])]
    assert found(runs, booked=8192).partitions["main"].more_work["exact_peaks"] == pytest.approx(3)


def task(cpus, run_s, limit_s):
    return Task(Demand(cpus, 1, 1, 1, run_s), limit_s)


@pytest.mark.parametrize(("limit_s", "all_done_s"), [(100, 110), (101, 160)])
def test_a_job_starts_on_a_reserved_node_only_if_its_limit_ends_first(limit_s, all_done_s):
    tasks = [task(3, 100, 100), task(4, 10, 10), task(1, 50, limit_s)]
    assert play(tasks, [Node(4, 100, ())]).all_done_s == all_done_s


SIZES = st.integers(1, 100)


@given(st.lists(st.tuples(st.integers(1, 4), SIZES, SIZES, SIZES, SIZES, st.booleans()), min_size=1, max_size=30))
def test_a_full_queue_runs_every_job_and_never_overfills_the_nodes(shapes):
    tasks = [
        Task(Demand(cpus, min(booking, request), request, peak, run_s), 100, rerun_mib=request if rerun else None)
        for cpus, booking, request, peak, run_s, rerun in shapes
    ]
    result = play(tasks, [Node(2, 50, ()), Node(4, 100, ())])
    assert result.reruns == sum(shape[-1] for shape in shapes)
    assert result.busy_cpus <= 6
    assert result.all_done_s >= np.sum([each.demand.cpus * each.demand.run_s for each in tasks]) / 6
