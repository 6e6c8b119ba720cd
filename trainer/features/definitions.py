"""Every feature of the models of memory and time. docs/development.md shows how to add one.

A feature is a function of one group of past runs and of the job. Its docstring is what `explain` prints. A stored model
names its features, so a function that has been released keeps its name and its meaning.
"""

from collections.abc import Callable
from enum import IntEnum
from math import nan, sqrt
from typing import Any, NamedTuple

from feature_store.features.summaries import Summary
from trainer.features.job import Group, Job


class Kind(IntEnum):
    """A model answers "will use exceed this limit?". The kind says how a feature's value meets that limit."""

    # A size, as a log ratio to the request. The model reads how far the limit lies above it.
    LEVEL = 0
    # A size and a unit. The model reads how many units the limit lies above the size.
    MARGIN = 1
    # A window of sizes, newest first. The model reads the share of them that would have fitted under the limit.
    SAMPLE = 2
    # A number that the model reads as it is, whatever the limit.
    CONTEXT = 3


class Feature(NamedTuple):
    kind: Kind
    function: Callable[[Summary, Job], Any]
    # None for a feature of the job alone.
    group: Group | None

    @property
    def name(self) -> str:
        return self.function.__name__ + ("" if self.group is None else f".{self.group.name.lower()}")

    @property
    def words(self) -> str:
        return f"{self.function.__doc__}" + ("" if self.group is None else f" ({self.group.words})")


def request(_: Summary, job: Job) -> float:
    """share of the request"""
    return nan if job.is_settled else 0


def unit_size(_: Summary, job: Job) -> float:
    """size of the limit"""
    return -job.request


def last_use(runs: Summary, job: Job) -> float:
    """last use"""
    return runs.last - job.request


def use_before_last(runs: Summary, job: Job) -> float:
    """use before last"""
    return runs.before_last - job.request


def median_use(runs: Summary, job: Job) -> float:
    """median use"""
    return runs.median - job.request


def high_use(runs: Summary, job: Job) -> float:
    """80th percentile of use"""
    return runs.high - job.request


def largest_use(runs: Summary, job: Job) -> float:
    """largest recent use"""
    return runs.max - job.request


def largest_use_in_two_months(runs: Summary, job: Job) -> float:
    """largest use in two months"""
    return runs.long_max - job.request


def last_share_used(runs: Summary, job: Job) -> float:
    """last share of the request used"""
    return runs.last_ratio


def mean_share_used(runs: Summary, job: Job) -> float:
    """mean share of the request used"""
    return runs.mean_ratio


def largest_share_used(runs: Summary, job: Job) -> float:
    """largest recent share of the request used"""
    return runs.max_ratio


def largest_share_used_in_two_months(runs: Summary, job: Job) -> float:
    """largest share of the request used in two months"""
    return runs.long_max_ratio


def margin_in_upper_ranges(runs: Summary, job: Job) -> tuple[float, float]:
    """margin over the largest use, against its range"""
    # The range of identical runs is 0, so 2% is added.
    return largest_use(runs, job), job.groups[Group.SIMILAR_2].upper_spread + 0.02


def margin_in_standard_errors(runs: Summary, job: Job) -> tuple[float, float]:
    """margin over the largest use, against its range"""
    return largest_use(runs, job), (job.groups[Group.SIMILAR_2].spread + 0.02) / sqrt(runs.count + 0.5)


def share_fitted(runs: Summary, job: Job) -> list[float]:
    """share of runs that would have fitted"""
    request = job.request
    return [use - request for use in runs.uses]


def range_of_use(runs: Summary, job: Job) -> float:
    """range of use"""
    return runs.spread


def upper_range_of_use(runs: Summary, job: Job) -> float:
    """range of use above the median"""
    return runs.upper_spread


def usual_share_of_this_request(runs: Summary, job: Job) -> float:
    """median use"""
    return nan if job.is_settled else median_use(runs, job)


def run_count(runs: Summary, job: Job) -> float:
    """number of runs"""
    return runs.count


def last_end(runs: Summary, job: Job) -> float:
    """time since the last run"""
    return runs.last_end - job.now if runs.last_end else nan


def share_failed(runs: Summary, job: Job) -> float:
    """share of runs that failed"""
    return runs.failed_share


def last_failed(runs: Summary, job: Job) -> float:
    """whether the last run failed"""
    return runs.last_failed


def last_request(runs: Summary, job: Job) -> float:
    """last request"""
    return runs.last_request - job.request


def memory_requested(_: Summary, job: Job) -> float:
    """memory requested"""
    return job.memory


def time_requested(_: Summary, job: Job) -> float:
    """time requested"""
    return job.time


def cpus_requested(_: Summary, job: Job) -> float:
    """CPUs"""
    return job.cpus


def memory_requested_per_cpu(_: Summary, job: Job) -> float:
    """memory requested per CPU"""
    return job.memory - job.cpus


def _of(kind: Kind, function: Callable[[Summary, Job], Any], *groups: Group | None) -> list[Feature]:
    return [Feature(kind, function, group) for group in groups or [None]]


# What a new model takes. Each costs time at every submission, so keep one only if it helps on several histories.
FEATURES = [
    *_of(Kind.LEVEL, request),
    *_of(Kind.LEVEL, unit_size),
    *_of(Kind.LEVEL, last_use, Group.SIMILAR_1, Group.USER),
    *_of(Kind.LEVEL, median_use, Group.SIMILAR_3, Group.USER, Group.FAMILY),
    *_of(Kind.LEVEL, largest_use, Group.SIMILAR_1, Group.SIMILAR_5, Group.USER, Group.USER_AND_CPUS, Group.FAMILY),
    *_of(Kind.LEVEL, high_use, Group.SIMILAR_3),
    *_of(Kind.LEVEL, largest_use_in_two_months, Group.USER, Group.FAMILY),
    *_of(Kind.LEVEL, largest_share_used, Group.USER),
    *_of(Kind.LEVEL, last_share_used, Group.USER),
    *_of(Kind.LEVEL, largest_share_used_in_two_months, Group.USER),
    *_of(Kind.MARGIN, margin_in_upper_ranges, Group.SIMILAR_1),
    *_of(Kind.MARGIN, margin_in_standard_errors, Group.SIMILAR_1),
    *_of(Kind.SAMPLE, share_fitted, Group.USER, Group.USER_AND_REQUEST, Group.FAMILY, Group.FAMILY_AND_REQUEST),
    *_of(Kind.CONTEXT, upper_range_of_use, Group.SIMILAR_2),
    *_of(Kind.CONTEXT, range_of_use, Group.SIMILAR_2, Group.USER, Group.FAMILY),
    *_of(Kind.CONTEXT, run_count, Group.SIMILAR_1, Group.USER, Group.FAMILY),
    *_of(Kind.CONTEXT, last_end, Group.USER, Group.USER_AND_REQUEST),
    *_of(Kind.CONTEXT, mean_share_used, Group.USER, Group.USER_AND_REQUEST, Group.FAMILY),
    *_of(Kind.CONTEXT, usual_share_of_this_request, Group.USER, Group.FAMILY),
    *_of(Kind.CONTEXT, share_failed, Group.USER),
    *_of(Kind.CONTEXT, last_request, Group.FAMILY),
    *_of(Kind.CONTEXT, memory_requested),
    *_of(Kind.CONTEXT, time_requested),
    *_of(Kind.CONTEXT, cpus_requested),
    *_of(Kind.CONTEXT, memory_requested_per_cpu),
]
# Only stored models take these. They still decide after an upgrade, and explain what they decided before it.
_FORMER = [*_of(Kind.LEVEL, use_before_last), *_of(Kind.CONTEXT, last_failed)]
# By name, what a stored model may take.
KNOWN = {each.name: each for kind, function, _ in FEATURES + _FORMER for each in _of(kind, function, None, *Group)}
