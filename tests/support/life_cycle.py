"""What an admin does on a private host, from `setup` to `uninstall`."""

import json
import subprocess
import time

from tests.support.cluster import kind
from tests.support.history import generated_export
from tests.support.loans import holding, waiting_for
from tests.support.waiting import until

AS_ASKED = ("8G", "02:00:00")
LIMIT = "cat {}/cg/memory/slurm*/uid_*/job_$SLURM_JOB_ID/memory.limit_in_bytes"


def slurms_files(host):
    return {path.name: path.read_bytes() for path in host.etc.iterdir() if path.suffix != ".bak"}


def findings(host):
    output = host.run("slurmfit", "doctor", "--json", user="slurmfit", check=False).stdout
    return {each["check"]: each for each in map(json.loads, output.splitlines())}


def problems(host):
    return {check: each["found"] for check, each in findings(host).items() if each["status"] == "problem"}


def limit_mib(host, mem):
    job_id = host.sbatch("limit", mem=mem, script=f"# slurmfit: off\n{LIMIT.format(host.directory)}")
    assert host.wait(job_id)["JobState"] == "COMPLETED"
    return int((host.work / f"slurm-{job_id}.out").read_text()) >> 20


def admin_comment(host, job_id):
    return host.run("squeue", "-h", "-t", "all", "-j", job_id, "-O", "admin_comment:").stdout.strip()


def lends(host):
    return ",lends" in host.run("scontrol", "show", "node").stdout


def decline_and_interrupt(host):
    """Returns the files that a dry run promised."""
    before = slurms_files(host)
    plan = [json.loads(line) for line in host.run("slurmfit", "setup", "--dry-run", "--json").stdout.splitlines()]
    refused = host.run("slurmfit", "setup", input="n\n", check=False)
    assert refused.returncode and "\n+PrologSlurmctld=" in refused.stdout
    assert slurms_files(host) == before

    # Killed between its change to slurm.conf and the reconfigure.
    command = host.command("slurmfit", "setup", "-y")
    with subprocess.Popen(command, env=host.environment, stdout=subprocess.PIPE, text=True) as first:
        assert any(line.startswith("kept") and "slurm.conf" in line for line in first.stdout)
        first.kill()
    assert any(path.read_bytes() == before["slurm.conf"] for path in host.etc.glob("slurm.conf.*.bak"))
    return {each["path"]: each["content"] for each in plan if "path" in each}


def set_up(host):
    # A new cluster has no history, which doctor calls a problem.
    output = host.run("slurmfit", "setup", input="y\n", check=False)
    assert "slurmfit is in shadow mode" in output.stdout, output.stdout + output.stderr
    assert host.run("slurmfit", "setup", "--dry-run").stdout == "Nothing needs to change.\n"
    (host.work / "history").write_text("\n".join(generated_export(200, time.time(), (kind("steady"),))) + "\n")
    host.run("slurmfit", "ingest", "history", user="slurmfit")
    host.run("slurmfit", "train", user="slurmfit")
    assert problems(host) == {}
    assert "\nEpilog=/bin/true\n" in (host.etc / "slurm.conf").read_text() and "node epilog" not in findings(host)
    assert "slurmfit" not in admin_comment(host, host.sbatch("steady", "-H"))


def lend(host):
    host.run("scontrol", "update", "NodeName=n1", "Comment=new fan")
    host.install_node_package()
    until(lambda: lends(host), interval=1)
    assert limit_mib(host, "500M") == 500
    policy = host.path("/etc/slurmfit/slurmfit.toml")
    policy.write_text(f"control_share = 0\nhook.deadline_ms = 1000\n{policy.read_text()}")
    host.run("slurmfit", "setup", "--yes")
    assert "Memory in main: less is booked" in host.run("slurmfit", "mode", "enforce").stdout
    wait_for_loans(host)


def wait_for_loans(host):
    until(lambda: ":lent" in admin_comment(host, host.sbatch("steady", "-H")), interval=2)


def uninstall_under_jobs(host, files_before):
    script = f"{holding(900, 'held')}; {waiting_for('go')}; srun --mem=8G ./eat 100 0"
    running, queued = host.sbatch("steady", script=script), host.sbatch("steady", "-H")
    assert int(host.limits(running)[0].removesuffix("M")) < 900 and host.limits(queued) != AS_ASKED
    until((host.work / "held").exists)
    assert "slurmfit restore --wait" in host.run("slurmfit", "uninstall", "--dry-run").stdout

    log = host.work / "uninstall.log"
    with log.open("w") as file:
        leaving = subprocess.Popen(host.command("slurmfit", "uninstall", "-y"), env=host.environment, stdout=file)
    until(lambda: f"to end: {running}." in log.read_text() or leaving.poll() is not None)
    assert (host.limits(queued), host.limits(running)[1], lends(host)) == (AS_ASKED, AS_ASKED[1], True)
    (host.work / "go").touch()
    assert leaving.wait(120) == 0, log.read_text()

    assert (host.show(running)["JobState"], host.show(running)["Restarts"]) == ("COMPLETED", "0")
    assert slurms_files(host) == files_before
    assert "slurmfit" not in host.run("scontrol", "show", "config").stdout.replace(str(host.prefix), "")
    assert "Comment=new fan\n" in host.run("scontrol", "show", "node").stdout
    assert limit_mib(host, "500M") == 500
    host.run("scontrol", "release", queued)
    assert host.wait(queued)["JobState"] == "COMPLETED"
    assert host.run("slurmfit", "uninstall", "--dry-run").stdout == "Nothing needs to change.\n"
