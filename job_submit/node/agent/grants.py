"""Decides what each job with a loan may hold, within the banker's rule. It has no files and no clock."""

from collections.abc import Container

from job_submit.node.agent.ledger import Job
from job_submit.node.banker import Claim, can_all_finish

# While nobody waits, a job is granted this share of its request ahead of its use, so that it is seldom held.
AHEAD_SHARE = 8


def with_lower_grants(room: int, jobs: list[Job]) -> list[Job]:
    """Takes back what jobs do not use. It can be given to others after the next call, once the plugin has seen it."""
    jobs = [
        job._replace(counted=max(job.granted, min(job.counted, _least(job)))) if job.booking else job for job in jobs
    ]
    if sum(job.request for job in jobs if job.job_id) <= room:
        return jobs
    wanted = _least if any(job.job_id and job.waiting_since for job in jobs) else _ample
    lower = [job._replace(granted=min(job.granted, wanted(job))) if job.booking else job for job in jobs]
    # Otherwise files have taken the room, and the one job that the plugin lets go on needs all that there is.
    return lower if _is_safe(room, [job._replace(counted=job.granted) for job in lower]) else jobs


def with_higher_grants(room: int, jobs: list[Job]) -> list[Job]:
    """For the jobs that wait, oldest first, and then if none is left waiting for those that soon would."""
    jobs, someone_waits = list(jobs), False
    listed = [(place, job) for place, job in enumerate(jobs) if job.job_id]
    submitters = _submitters(room, jobs)
    beside_submitters = room - sum(job.request for job in submitters)
    for place, job in sorted(listed, key=lambda each: each[1].waiting_since or float("inf")):
        if not job.booking:
            sizes = [job.request]
        elif job.waiting_since or not job.granted:
            sizes = [_ample(job), _least(job)]
        else:
            is_near = 2 * job.granted < _least(job) + _ample(job)
            sizes = [_ample(job)] if is_near and not someone_waits else []
        for size in (size for size in sizes if size > job.granted):
            jobs[place] = job._replace(granted=size, counted=max(size, job.counted))
            # A job that is too large to fit beside them would otherwise never begin.
            lasting = {each.job_id for each in submitters if job.request <= beside_submitters or job in submitters}
            if _is_safe(room, jobs, lasting):
                break
            jobs[place] = job
        someone_waits |= bool(job.waiting_since) and jobs[place] is job
    return jobs


def _submitters(room: int, jobs: list[Job]) -> list[Job]:
    """Those that submitted another job here, as a workflow's head job does, and so may be waiting for its end.

    There are none while the node already depends on the end of one, since holding jobs back could not undo that.
    """
    sessions = {job.submitted_from for job in jobs if job.job_id} - {0}
    submitters = [job for job in jobs if job.job_id and job.session in sessions]
    return submitters if submitters and _is_safe(room, jobs, {job.job_id for job in submitters}) else []


def _least(job: Job) -> int:
    """One margin for the hold, and one in which to run."""
    return min(job.request, job.held + 2 * job.margin)


def _ample(job: Job) -> int:
    return min(job.request, max(job.booking, job.held + job.request // AHEAD_SHARE) + 2 * job.margin)


def _is_safe(room: int, jobs: list[Job], lasting: Container[int] = ()) -> bool:
    """No job may depend on the end of those in `lasting`, nor of one that spans nodes and may wait on another."""
    begun = (job for job in jobs if job.job_id and job.granted)
    return can_all_finish(room, (_claim(job, bool(job.spans_nodes) or job.job_id in lasting) for job in begun))


def _claim(job: Job, is_lasting: bool) -> Claim:
    granted = min(job.request, max(job.counted, job.held))
    return Claim(request=job.request, granted=granted, kept=granted if is_lasting else min(job.shared, granted))
