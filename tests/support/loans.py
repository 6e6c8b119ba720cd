"""Jobs whose markers a test writes, for trying the plugin without a server."""

from tests.support.cluster import Cluster

NODE_MIB = 800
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


def holding(mib, name):
    """Takes memory in the background, and goes on once it has it."""
    return f"./eat {mib} 300 {name} & until [ -e {name} ]; do sleep 0.1; done"
