"""Runs with size hints, as sacct would give them."""

import time

from feature_store.units import format_seconds


def comment_of(run):
    return " ".join(f"size.{hint}" for hint in run.size_hints.split(","))


def export_of(runs):
    """The runs end in their order, ten minutes apart, and the last has just ended."""
    yield "JobID|User|JobName|State|Submit|Start|ElapsedRaw|Timelimit|NCPUS|NNodes|NTasks|ReqMem|MaxRSS|Comment"
    for ago, each in enumerate(runs, start=-len(runs)):
        start = int(time.time()) + 600 * ago - each.elapsed_s
        times = f"{start}|{start}|{each.elapsed_s}|{format_seconds(each.time_limit_s)}"
        common = f"{each.state}|{times}|{each.requested_cpus}|1|1"
        yield f"{each.job_id}|{each.user}|{each.name}|{common}|{each.requested_memory_mib:.0f}M||{comment_of(each)}"
        yield f"{each.job_id}.batch||batch|{common}||{each.peak_memory_mib:.0f}M|"
