"""The limits at which a model is asked about a job: some fixed, and some just above what similar jobs used."""

from math import ceil, exp, log

from feature_store.resource import MEMORY
from feature_store.units import MINUTE
from trainer.features.job import Group, Job

LIMIT_COUNT = 24
_MEMORY_SHARES = (0.025, 0.06, 0.11, 0.17, 0.25, 0.35, 0.48, 0.64, 0.82, 1, 1.12, 1.28, 1.5, 1.75, 2)
_FIXED_MEMORY_LIMITS = [log(share) for share in _MEMORY_SHARES]
# Time's fixed limits lie these fractions of the way from the request down to a minute.
_TIME_DESCENTS = (0, 0.03, 0.07, 0.12, 0.19, 0.27, 0.36, 0.46, 0.57, 0.7, 0.85, 1)


def candidate_limits(job: Job) -> list[float]:
    """Rising log ratios to the request. A limit with no runs to go by joins the top one."""
    nearest, of_two, of_three, of_five = job.groups[Group.SIMILAR_1 :]
    if job.resource is MEMORY:
        top = _FIXED_MEMORY_LIMITS[-1]
        limits = _FIXED_MEMORY_LIMITS + [
            use - job.request + log(factor)
            for use, factors in (
                (nearest.max, (1.05, 1.2, 1.5, 2.2)),
                (of_three.median, (0.85,)),
                (of_three.high, (1.05,)),
                (nearest.last, (1.05,)),
                (of_five.max, (1.15,)),
                (job.groups[Group.USER].long_max, (1.15,)),
            )
            for factor in factors
        ]
        return sorted([limit if limit < top else top for limit in limits])
    asked = exp(job.request) / MINUTE
    limits = [asked ** (1 - descent) for descent in _TIME_DESCENTS] + [
        exp(use) / MINUTE * factor
        for use, factors in (
            (nearest.last, (0.85, 1.03, 1.15, 1.4)),
            (nearest.max, (1.05, 1.4)),
            (of_three.median, (0.85, 1.03, 1.2)),
            (of_three.high, (1.05,)),
            (of_two.before_last, (1.03,)),
            (of_five.max, (1.05,)),
        )
        for factor in factors
    ]
    # Slurm counts whole minutes. The factor keeps a rounding error from adding one.
    return sorted([min(0, log(ceil(limit * 0.99999) / asked)) if limit < asked else 0 for limit in limits])
