"""Puts the owner's request back on a run, since sacct shows only the rewritten one."""

from math import isclose

from msgspec.structs import replace

from feature_store.marker import Change, Marker
from feature_store.records import Run
from feature_store.units import MINUTE


def with_original_request(run: Run, marker: Marker) -> Run:
    # Slurm 22.05 calls a rescued run REQUEUED and writes the restored limits over the ones that it ran under.
    rescued = run.state == "REQUEUED"
    run = replace(run, token=marker.token, family=marker.family)
    per_node = run.cpus / run.nodes if marker.per_cpu else 1
    if (change := marker.memory_mib) and (rescued or not _has_owners_memory(run, change, per_node)):
        # Otherwise the row is right, also for a rerun or a job that was restored while it waited.
        applied_mib = (not rescued and run.requested_memory_mib) or change.applied * per_node
        requested_mib = change.requested * per_node or None
        run = replace(
            run,
            requested_memory_mib=requested_mib,
            applied_memory_mib=applied_mib,
            killed_at_mib=(requested_mib if marker.over else applied_mib) if run.out_of_memory else None,
        )
    if change := marker.minutes:
        outran_cap = rescued and not run.out_of_memory and run.elapsed_s >= change.applied * MINUTE
        run = replace(
            run,
            time_limit_s=change.requested * MINUTE,
            applied_time_limit_s=change.applied * MINUTE,
            timed_out=run.timed_out or outran_cap,
        )
    elif (lower := marker.frequency) and (run.time_limit_s or 0) <= lower.longest_minutes * MINUTE:
        # The guardian may have made up for the lower frequency.
        run = replace(run, time_limit_s=run.time_limit_s and min(run.time_limit_s, lower.own_minutes * MINUTE))
    return run


def _has_owners_memory(run: Run, change: Change, per_node: float) -> bool:
    """Whether a person has since set another figure. sacct may round, and a request of 0 is the whole node."""
    mib = run.requested_memory_mib
    ours = (change.applied * per_node, change.requested * per_node)
    return bool(mib and change.requested) and not any(isclose(mib or 0, each, rel_tol=0.01, abs_tol=6) for each in ours)


def marker_of(run: Run) -> Marker:
    """What a marked run still tells of its marker, with memory per node."""
    memory = minutes = None
    if run.applied_memory_mib:
        memory = Change(round(run.requested_memory_mib or 0), max(1, round(run.applied_memory_mib)))
    if run.applied_time_limit_s:
        minutes = Change((run.time_limit_s or 0) // MINUTE, run.applied_time_limit_s // MINUTE)
    return Marker(run.token or "", run.family, memory, minutes=minutes)
