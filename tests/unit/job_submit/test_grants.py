import random

from hypothesis import given, settings
from hypothesis import strategies as st

from job_submit.node.agent.grants import with_higher_grants, with_lower_grants
from job_submit.node.agent.ledger import Job

ROOM, MARGIN = 1000, 4


def job(request, booking=0, held=0, granted=0, **changes):
    waits = granted < min(request, held + MARGIN)
    fields = {"job_id": 1, "shared": 0, "margin": MARGIN, "waiting_since": int(waits), "spans_nodes": 0}
    fields |= {"session": 0, "submitted_from": 0} | changes
    return Job(request=request, booking=booking, held=held, granted=granted, counted=granted, **fields)


@st.composite
def plans(draw):
    """A job, and what it holds at each stage of its life."""
    request = draw(st.integers(10, ROOM))
    booking = draw(st.just(0) | st.integers(1, request - 1) | st.integers(1, 10))
    return job(request, booking), draw(st.lists(st.integers(0, request), min_size=1, max_size=4))


@settings(max_examples=300)
@given(st.lists(plans(), min_size=1, max_size=8), st.integers())
def test_under_the_agents_grants_the_node_never_overflows_and_every_job_ends(submitted, seed):
    draw = random.Random(seed)
    jobs, stages = [each for each, _ in submitted], [list(sizes) for _, sizes in submitted]
    for _ in range(5000):
        if not any(each.job_id for each in jobs):
            return
        # A job may not have seen that its grant was lowered, until the next call.
        before, jobs = jobs, with_higher_grants(ROOM, with_lower_grants(ROOM, jobs))
        for place, each in enumerate(jobs):
            granted = max(each.granted, draw.choice([0, before[place].granted]))
            if each.job_id and granted and draw.random() < 0.7:
                most = granted if granted == each.request else max(each.held, granted - MARGIN)
                held = min(stages[place][0], most)
                waits = held < stages[place][0]
                stages[place] = stages[place][not waits :]
                jobs[place] = each._replace(job_id=bool(stages[place]), held=held, waiting_since=int(waits))
        begun = [each for each in jobs if each.job_id and each.granted]
        assert sum(each.held if each.booking else each.request for each in begun) <= ROOM
    raise AssertionError(f"these never ended: {jobs}")


def test_what_a_borrower_does_not_use_goes_to_a_waiting_job_only_once_the_borrower_has_seen_it():
    jobs = with_lower_grants(ROOM, [job(800, booking=100, held=50, granted=800), job(700)])
    assert [each.granted for each in with_higher_grants(ROOM, jobs)] == [58, 0]
    assert with_higher_grants(ROOM, with_lower_grants(ROOM, jobs))[1].granted == 700


def test_no_borrower_depends_on_the_end_of_shared_memory_or_of_a_job_that_spans_nodes():
    def may_begin(neighbour):
        return with_higher_grants(ROOM, [neighbour, job(600, booking=100)])[1].granted > 0

    assert may_begin(job(500, granted=500))
    assert not may_begin(job(500, granted=500, spans_nodes=1))
    assert may_begin(job(500, booking=100, held=450, granted=500))
    assert not may_begin(job(500, booking=100, held=450, granted=500, shared=450))


def test_no_borrower_depends_on_the_end_of_the_job_that_submitted_it_unless_it_could_never_begin_otherwise():
    head = job(400, granted=400, job_id=2, session=7)

    def grants(*tasks):
        return [each.granted for each in with_higher_grants(ROOM, [head, *tasks])[1:]]

    def tasks(submitted_from):
        return [job(400, booking=10, held=held, granted=200, submitted_from=submitted_from) for held in (200, 200)]

    assert min(grants(*tasks(submitted_from=8))) > 200
    assert grants(*tasks(submitted_from=7)) == [258, 200]
    assert grants(job(700, booking=10, submitted_from=7)) > [0]
