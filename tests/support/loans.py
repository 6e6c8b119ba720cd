"""Jobs whose markers a test writes, for trying the plugin without a server."""

from tests.support.cluster import Cluster

NODE_MIB = 800
PAUSE_NOTE = "slurmfit paused this job until its node has memory for it"
TOKEN = "slurmfit:00000000000000abcd:0123456789abcdef"
# Stands in for slurmfit's hook. Only a test would copy a user's text into AdminComment.
HOOK = """
function slurm_job_submit(job)
  if job.name:find("^mark ") then job.admin_comment = job.name:sub(6) end
  return slurm.SUCCESS
end
function slurm_job_modify() return slurm.SUCCESS end
"""


def marked(parts):
    """A job name that HOOK turns into a marker with these parts, between a site's own words."""
    return f"mark before {TOKEN}{parts} after"


def marking_cluster(directory, release, extra="", lending=True, **knobs):
    (directory / "hook.lua").write_text(HOOK)
    knobs = {"LAB_HOOK": directory / "hook.lua", "LAB_MEMORY": str(NODE_MIB), "LAB_NO_ACCOUNTING": "1"} | knobs
    return Cluster(extra, epilog=False, knobs=knobs, release=release, lending=lending, memory={"lend": True})


def waiting_for(name):
    return f"until [ -e {name} ]; do sleep 0.2; done"


def is_closed(cluster):
    return "slurmfit_n1" in cluster.run("scontrol", "show", "reservation").stdout


def held_mib(cluster, job_id=None):
    """By one job, or by all and the files that they left."""
    (path,) = cluster.directory.glob(f"cg/memory/slurm*{f'/uid_*/job_{job_id}' if job_id else ''}/memory.stat")
    counts = dict(line.split() for line in path.read_text().splitlines())
    return (int(counts["total_rss"]) + int(counts["total_shmem"])) >> 20


def holding(mib, name):
    """Takes memory in the background, and goes on once it has it."""
    return f"./eat {mib} 300 {name} & until [ -e {name} ]; do sleep 0.1; done"
