import random

import pytest

from job_submit.replay.planned_ends import PlannedEnds


def first_freeing(jobs, cpus, mib, now):
    ends = [((now + end) // 2 if past_plan else end, *held) for end, *held, past_plan in jobs]
    for time, _, _ in sorted(ends):
        freed_cpus, freed_mib = (sum(each[column] for each in ends if each[0] <= time) for column in (1, 2))
        if freed_cpus >= cpus and freed_mib >= mib:
            return time, freed_cpus - cpus, freed_mib - mib


@pytest.mark.parametrize("seed", range(5))
def test_the_kept_sums_give_what_counting_afresh_does(seed):
    generator, planned, jobs = random.Random(seed), PlannedEnds(), {}
    for now in range(300):
        jobs[now] = (now + generator.randrange(40), *generator.choices(range(5), k=2), generator.random() < 0.4)
        planned.add(now, *jobs[now])
        while len(jobs) > generator.randrange(1, 30):
            number = generator.choice(list(jobs))
            assert planned.remove(number) == jobs.pop(number)[1:3]
        cpus, mib = (generator.randint(-2, sum(job[column] for job in jobs.values())) for column in (1, 2))
        assert planned.first_freeing(cpus, mib, now) == first_freeing(jobs.values(), cpus, mib, now)
