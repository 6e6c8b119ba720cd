from itertools import permutations

from hypothesis import given, settings
from hypothesis import strategies as st

from job_submit.node.banker import Claim, can_all_finish

ROOM = 100


@st.composite
def claims(draw):
    request = draw(st.integers(1, ROOM))
    granted = draw(st.integers(0, request))
    return Claim(request, granted, draw(st.just(0) | st.integers(0, granted)))


@st.composite
def jobs(draw):
    """A request, and what the job holds at each stage of its life. An unchanged job is granted all of it at once."""
    request = draw(st.integers(1, ROOM))
    return request, draw(st.just([request]) | st.lists(st.integers(0, request), min_size=1, max_size=5))


@settings(max_examples=1000)
@given(st.lists(jobs(), min_size=1, max_size=12), st.randoms(use_true_random=False))
def test_for_any_jobs_and_order_of_growth_the_node_never_overflows_and_every_job_ends(submitted, random):
    stages = {index: list(sizes) for index, (_, sizes) in enumerate(submitted)}
    on_node = {}

    def after_next_stage(index):
        others = {other: claim for other, claim in on_node.items() if other != index}
        return others | {index: Claim(submitted[index][0], stages[index][0])} if stages[index] else others

    while stages:
        able = [index for index in stages if can_all_finish(ROOM, after_next_stage(index).values())]
        assert not on_node or set(able) & set(on_node), "every job on the node waits"
        index = random.choice(able)
        on_node = after_next_stage(index)
        assert sum(claim.granted for claim in on_node.values()) <= ROOM
        if stages[index]:
            del stages[index][0]
        else:
            del stages[index]


@settings(max_examples=1000)
@given(st.lists(claims(), max_size=5))
def test_it_refuses_only_where_no_order_lets_every_job_finish(on_node):
    def finishes(order):
        return all(
            sum(each.kept for each in order[:at]) + claim.request + sum(each.granted for each in order[at + 1 :])
            <= ROOM
            for at, claim in enumerate(order)
        )

    assert can_all_finish(ROOM, on_node) == any(map(finishes, permutations(on_node)))


def test_a_job_may_not_take_free_memory_that_another_needs_to_finish():
    assert can_all_finish(ROOM, [Claim(70, 40), Claim(70, 30)])
    assert not can_all_finish(ROOM, [Claim(70, 40), Claim(70, 31)])
