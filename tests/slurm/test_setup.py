"""From the package alone to loans and back, at two sites that are not like each other."""

import json

from tests.support import life_cycle
from tests.support.cluster import NEWEST, USUAL
from tests.support.private_host import PrivateHost
from tests.support.waiting import until

FLOOR = """function slurm_job_submit(job)
  job.min_mem_per_node = math.max(job.min_mem_per_node or 0, 400)
  job.admin_comment = '{"site": {"a": 1}}'
  return slurm.SUCCESS
end
function slurm_job_modify() return slurm.SUCCESS end
"""
PRIVATE = "PrivateData=accounts,events,jobs,nodes,partitions,reservations,usage,users\n"


def outcome(host, job_id):
    host.run("slurmfit", "ingest", user="slurmfit")
    return json.loads(host.run("slurmfit", "log", "--json", "-j", job_id, user="slurmfit").stdout or "{}").get(
        "outcome"
    )


def test_a_configless_site_with_private_data_and_scripts_of_its_own(tmp_path):
    (tmp_path / "hook.lua").write_text(FLOOR)
    knobs = {
        "LAB_HOOK": tmp_path / "hook.lua",
        "LAB_CONFIGLESS": 1,
        "LAB_DBD": PRIVATE.replace("nodes,partitions,", ""),
    }
    with PrivateHost(PRIVATE, knobs=knobs, release=USUAL) as host:
        (epilog := host.etc / "epilog").write_text(f"#!/bin/sh\necho $SLURM_JOB_ID >>{host.work}/ended\n")
        epilog.chmod(0o755)
        (host.etc / "scripts.conf").write_text(f"epilogslurmctld = {epilog} # ours\n")
        with (host.etc / "slurm.conf").open("a") as file:
            file.write("Include scripts.conf\n")
        host.run("scontrol", "reconfigure")
        before = life_cycle.slurms_files(host)

        promised = life_cycle.decline_and_interrupt(host)
        life_cycle.set_up(host)
        assert {path: host.path(path).read_text() for path in promised} == promised
        life_cycle.lend(host)
        job_id = host.sbatch("steady", mem="600M", script="sleep 2; ./eat 700 0")
        assert (host.limits(job_id)[0], host.wait(job_id)["JobState"]) == ("400M", "OUT_OF_MEMORY")
        comment = json.loads(life_cycle.admin_comment(host, job_id))
        assert comment["site"] == {"a": 1} and comment["slurmfit"].endswith(":lent:over")
        until(lambda: job_id in (host.work / "ended").read_text().split())
        until(lambda: outcome(host, job_id) == "OUT_OF_MEMORY", interval=2)
        until(lambda: life_cycle.findings(host)["agents"]["status"] == "ok", interval=5)
        host.run("systemctl", "disable", "--now", "slurmfit-advise.service")
        assert list(life_cycle.problems(host)) == ["advice service"]
        life_cycle.uninstall_under_jobs(host, before)
        assert job_id in host.run("slurmfit", "log", user="slurmfit").stdout
        host.run("slurmfit", "uninstall", "--purge", "--yes")
        assert not host.path("/var/lib/slurmfit").exists()


def test_a_site_with_no_munge_and_no_lua():
    with PrivateHost(knobs={"LAB_AUTH": "slurm"}, release=NEWEST) as host:
        (conf := host.etc / "slurm.conf").write_text(conf.read_text().replace("JobSubmitPlugins=lua\n", ""))
        host.run("scontrol", "reconfigure")
        (hook := host.etc / "job_submit.lua").write_text(FLOOR)
        assert "would come into force" in host.run("slurmfit", "setup", "--yes", check=False).stderr
        hook.unlink()
        before = life_cycle.slurms_files(host)

        life_cycle.set_up(host)
        life_cycle.lend(host)
        conf.write_text(f"{conf.read_text()}TaskProlog={host.etc}/slurmfit-task-prolog\n")
        host.run("scontrol", "reconfigure")
        assert "Caps and loans work without it" in life_cycle.findings(host)["MUNGE"]["fix"]
        # The reconfigure restarted slurmd, and nothing is lent until the node is known to lend again.
        life_cycle.wait_for_loans(host)
        life_cycle.uninstall_under_jobs(host, before)
