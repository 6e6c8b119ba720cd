"""Jobs with hand-made markers, and what every lending node must do with them on either version of cgroups."""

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
