"""Twenty borrowers grow at full speed beside unchanged jobs, while more jobs arrive and the agent is killed at random.

    stress.py SEED NODE_MIB TOKEN AGENT...

Run it in the work directory of a lending cluster with the marking hook.
It prints what happened as JSON. It needs only the standard library, since it also runs on the guest kernel.
"""

import json
import os
import random
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

BORROWERS, UNCHANGED, LATE = 20, 3, 6
# On a slow guest, restarts without end would leave the jobs no processor.
MOST_AGENT_KILLS = 8
# These grow inside one system call, which can only be slowed. On the guest's tiny node many of them would add up.
IN_ONE_CALL = ["populate", "fallocate"] * (1 if os.environ.get("LAB_GUEST") else 4)
WAYS = ("touch", "read", "write")


def slurm(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def submit(draw, node_mib, token, borrows, way=None):
    request = int(node_mib * (draw.uniform(0.12, 0.28) if borrows else draw.uniform(0.08, 0.2)))
    booking = node_mib // 50 if borrows else request
    # The rest is for the shell, srun and slurmstepd.
    grow = f"./grow {way or draw.choice(WAYS)} {int(draw.uniform(0.5, 1) * (request - 12))} {draw.uniform(0.2, 1):.1f}"
    script = draw.choice([grow, grow, grow, f"srun {grow}"])
    name = f"mark {token}:m{request}n-{booking}:lent" if borrows else "plain"
    # They begin to grow together.
    script = f"flock -s gate true; {script}"
    command = ["sbatch", "--parsable", "-J", name, f"--mem={booking}", "-t", "5", "--wrap", script]
    return slurm(*command, user="games").strip()


def all_jobs_cgroup():
    settings = Path(os.environ["SLURM_CONF"]).with_name("cgroup.conf").read_text()
    mount = re.search(r"CgroupMountpoint=(.*)|$", settings)[1]
    while not (found := [*Path(mount or "/sys/fs/cgroup").glob("memory/slurm*" if mount else "*/*slurmstepd.scope")]):
        time.sleep(0.1)
    return found[0], bool(mount)


def watch_memory(node_mib, results):
    """Also stands in for the node's RAM: past it, with a tenth for the kernel and slurmstepd, a job is killed."""
    cgroup, v1 = all_jobs_cgroup()
    (cgroup / ("memory.limit_in_bytes" if v1 else "memory.max")).write_text(str(int(1.1 * node_mib) << 20))
    while True:
        counts = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        held = sum(int(counts[name]) for name in (("total_rss", "total_shmem") if v1 else ("anon", "shmem")))
        results["most_held_mib"] = max(results["most_held_mib"], held >> 20)
        time.sleep(0.02)


def main(seed, node_mib, token, *agent_command):
    draw, node_mib, results = random.Random(int(seed)), int(node_mib), {"most_held_mib": 0, "agent_kills": 0}
    job = (draw, node_mib, token)
    threading.Thread(target=watch_memory, args=(node_mib, results), daemon=True).start()
    agent, suspended, started = subprocess.Popen(agent_command), set(), time.monotonic()
    try:
        with subprocess.Popen(["flock", "gate", "cat"], stdin=subprocess.PIPE, umask=0o022):
            ways = IN_ONE_CALL + [None] * (BORROWERS - len(IN_ONE_CALL))
            draw.shuffle(ways)
            ids = [submit(*job, False) for _ in range(UNCHANGED)] + [submit(*job, True, way) for way in ways]
            time.sleep(3)
        late = [draw.random() < 0.5 for _ in range(LATE)]
        left, changed_at = 0, started
        while rows := slurm("squeue", "-h", "-o", "%i %t").splitlines():
            suspended |= {row.split()[0] for row in rows if row.endswith(" S")}
            if len(rows) != left:
                left, changed_at = len(rows), time.monotonic()
            if time.monotonic() - changed_at > 200:
                sys.exit(f"these jobs never ended: {rows}")
            if late:
                ids.append(submit(*job, late.pop()))
            if agent.poll() is not None:
                agent = subprocess.Popen(agent_command)
            elif draw.random() < 0.25 and results["agent_kills"] < MOST_AGENT_KILLS:
                agent.kill()
                results["agent_kills"] += 1
            time.sleep(draw.uniform(0.5, 1.5))
    finally:
        agent.kill()
        agent.wait()
    ends = slurm("squeue", "-h", "-t", "all", "-j", ",".join(ids), "-O", "state,restartcnt").splitlines()
    results |= {"ends": [end.split() for end in ends], "suspended": len(suspended), "submitted": len(ids)}
    results["output"] = {job_id: text for job_id in ids if (text := Path(f"slurm-{job_id}.out").read_text())}
    print(json.dumps(results | {"seconds": round(time.monotonic() - started)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
