from types import SimpleNamespace

from feature_store.db.unmarked import UnmarkedJob, pair_up


def decision(token, time, name="a", user="ash", time_limit_s=60):
    return SimpleNamespace(token=token, time=time, name=name, user=user, time_limit_s=time_limit_s)


def job(job_id, time, name="a", user="ash", time_limit_s=60):
    return UnmarkedJob(job_id, time, user, name, time_limit_s)


def test_a_burst_keeps_its_order_across_a_second_and_passes_over_a_trial():
    decisions = [decision(*each) for each in [("trial", 99.1), ("x", 99.5), ("y", 99.999), ("z", 100.2), ("next", 101)]]
    assert pair_up([job("10", 100), job("8", 99), job("9", 100)], decisions) == {"x": "8", "y": "9", "z": "10"}


def test_a_job_that_was_renamed_or_given_more_time_takes_what_the_others_leave():
    decisions = [decision("x", 99.1, "a"), decision("y", 99.2, "b"), decision("z", 99.3, "c")]
    jobs = [job("1", 99, "a", time_limit_s=600), job("2", 99, "renamed"), job("3", 99, "c")]
    assert pair_up(jobs, decisions) == {"x": "1", "y": "2", "z": "3"}


def test_a_job_with_no_decision_takes_none_of_another_user_time_or_kind():
    decisions = [decision("old", 80), decision("theirs", 99, user="elm"), decision("other", 99, "b", time_limit_s=5)]
    assert pair_up([job("1", 99)], decisions) == {}
