from hypothesis import given, settings
from hypothesis import strategies as st

from job_submit.replay.scores import Fitted, job_table, memory_score, time_score
from tests.support.runs import run

SIZES = st.sampled_from([None, 100.0, 200.0, 400.0])
RUNS = st.builds(run, requested_memory_mib=SIZES, peak_memory_mib=SIZES, killed_at_mib=SIZES | st.just(0.0))


@settings(max_examples=20)
@given(st.lists(st.builds(Fitted, RUNS, SIZES, st.none(), lent=st.booleans()), min_size=20))
def test_the_table_and_the_engine_agree_on_what_is_killed(jobs):
    assert job_table(jobs).killed.tolist() == [job.killed for job in jobs]


def test_a_borrower_wastes_nothing_and_loses_only_the_time_for_which_it_is_paused():
    job = run(requested_memory_mib=4096.0, peak_memory_mib=2048.0, elapsed_s=3600, cpus=2)
    jobs = job_table(Fitted(job, 1024, None, lent=True, paused_s=seconds) for seconds in (0, 1800))
    assert (jobs.waste.tolist(), jobs.killed.any()) == ([0, 0], False)
    score = memory_score(jobs)
    assert (score.paused_jobs, score.paused, score.core_hours_paused, score.core_hours_lost) == (1, 0.5, 1, 0.25)


def test_jobs_without_figures_have_no_score():
    for jobs in ([], [Fitted(run(peak_memory_mib=None, time_limit_s=None), 8192, None)]):
        assert memory_score(job_table(jobs)) is time_score(job_table(jobs)) is None
