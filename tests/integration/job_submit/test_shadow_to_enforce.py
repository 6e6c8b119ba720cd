"""A family of brief jobs that needs 3000M, on a real server that goes from shadow mode to enforcing."""

import time

from feature_store.marker import find_marker
from job_submit.policy.outcomes import Outcomes
from job_submit.state.directory import read_published
from tests.support.waiting import until

HEADER = "JobID|User|JobName|State|Submit|Start|ElapsedRaw|Timelimit|NCPUS|NNodes|NTasks|ReqMem|MaxRSS|AdminComment"
ASKED_MIB, NEEDED_MIB = 65536, 3000


def submitted(site, count):
    """The marker and the memory of each job."""
    markers = [find_marker(site.ask(name="quick", mib_per_node=ASKED_MIB)) for _ in range(count)]
    return [(marker, marker.memory_cap.applied if marker.memory_cap else ASKED_MIB) for marker in markers]


def complete(site, jobs):
    """Each ends between two samples, so that accounting reads 3M."""

    def jobs_known():
        return read_published(site.state.outcomes, Outcomes).spent.jobs

    known, now, rows = jobs_known(), int(time.time()), [HEADER]
    for number, (marker, mib) in enumerate(jobs, start=10_000 + known):
        assert mib >= NEEDED_MIB
        common = f"COMPLETED|{now}|{now}|0|02:00:00|4|1|1"
        rows += [f"{number}|user1|quick|{common}|{mib}M||{marker}", f"{number}.batch||batch|{common}||3M|"]
    site.run("ingest", site.write("new.psv", rows))
    until(lambda: jobs_known() == known + len(jobs))
    site.wait_for_sync()


def test_enforcing_starts_from_the_limits_that_jobs_really_ran_under(site):
    site.configure(cluster="demo", require_guardian=False, mode="shadow", time={"cap": False})
    server = site.learn().pretend_slurm().serve()
    for _ in range(5):
        complete(site, submitted(site, 3))
    in_shadow = [entry["memory_mib"] for entry in site.json("log")]

    site.reload(server, mode="enforce")
    jobs = submitted(site, 100)
    sizes = [mib for _, mib in jobs]
    assert sizes == [ASKED_MIB // 4] * 3 + [ASKED_MIB] * 97
    # The first three are forecast from their owner's other jobs.
    assert set(in_shadow[3:]) == {ASKED_MIB}
    complete(site, jobs[:3])
    assert submitted(site, 1)[0][1] == ASKED_MIB // 16
