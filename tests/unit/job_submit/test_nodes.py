"""The model of the nodes, as the replay, the report on shadow mode and the simulated queue use it."""

from math import inf

import pytest
from hypothesis import given
from hypothesis import strategies as st

from job_submit.config.loading import parse_config
from job_submit.replay.nodes import Demand, Nodes
from job_submit.replay.pauses import paused_seconds, with_pauses
from job_submit.replay.playback import replay
from job_submit.replay.scores import Fitted, job_table
from job_submit.replay.simulator import Cluster, simulate
from tests.support.runs import START, run


def job(start, booked, peak, seconds=1000):
    """Asks for 8G."""
    started = run(submit_time=START + start, elapsed_s=seconds, peak_memory_mib=peak)
    return Fitted(run=started, memory_mib=booked, time_limit_s=7200, lent=booked < 8192)


def test_a_borrower_waits_until_growing_is_safe_and_its_node_takes_no_job_meanwhile():
    # The second would leave neither room to reach 8G, so it waits from second 260 until the first ends.
    jobs = [job(0, 1000, 5000), job(10, 1000, 5000), job(300, 1000, 8000), job(3000, 1000, 8000)]
    assert [each.paused_s for each in with_pauses(jobs, 12000)] == [0, 740, 0, 0]
    assert paused_seconds(job_table(jobs), 12000).sort_index().tolist() == [0, 740, 0, 0]


def test_an_unchanged_job_is_owed_its_whole_request_however_little_it_uses():
    jobs = [job(0, 8192, 100), job(10, 1000, 5000)]
    assert [each.paused_s for each in with_pauses(jobs, 12000)] == [0, 740]
    assert [each.paused_s for each in with_pauses(jobs, 13200)] == [0, 0]


def test_a_job_with_no_peak_is_not_counted_as_paused():
    jobs = [job(0, 1000, 5000), job(300, 6000, None)]
    assert [each.paused_s for each in with_pauses(jobs, 12000)] == [0, 0]
    assert [each.paused_s for each in with_pauses([jobs[0], job(300, 6000, 6000)], 12000)] == [0, 700]


def test_nodes_of_unknown_size_are_not_taken_to_be_as_small_as_the_largest_request():
    booked = [
        replay([run(number) for number in range(200)], [parse_config({"replay": size})])[0][-1].memory_mib
        for size in ({}, {"max_memory": "8G"})
    ]
    assert booked[0] < 500 < booked[1] == 6144


@pytest.mark.parametrize("nodes", [None, 1])
def test_a_pause_counts_as_waiting_in_the_simulated_queue(nodes):
    jobs = with_pauses([job(0, 1000, 5000), job(10, 1000, 5000)], 12000)
    assert simulate(jobs, Cluster(4, 12000, nodes)).mean_wait_min * 60 * 2 == pytest.approx(740)


SIZES = st.integers(1, 100)


@given(st.lists(st.tuples(st.integers(0, 30), SIZES, SIZES, SIZES, st.integers(0, 40)), max_size=30))
def test_every_job_ends_and_no_node_grants_more_than_it_has(shapes):
    nodes, ended = Nodes(100), []
    for number, (start, booking, request, peak, seconds) in enumerate(sorted(shapes)):
        ended += nodes.advance(start)
        assert nodes.place(number, Demand(1, min(booking, request), request, peak, seconds), start)
        assert all(sum(each.granted for each in node.begun) <= 100 for node in nodes._nodes)
    ended += nodes.advance(inf)
    assert sorted(number for number, _ in ended) == list(range(len(shapes)))
