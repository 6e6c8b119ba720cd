"""The agent's loop."""

import resource
import signal
import threading
import time
from pathlib import Path

from feature_store.node_report import NodeReport
from job_submit.config.settings import Agent
from job_submit.node.agent.gpus import Gpus
from job_submit.node.agent.hardware import Hardware
from job_submit.node.agent.lender import Lender
from job_submit.node.agent.perf import CYCLES, INSTRUCTIONS, CpuCounters
from job_submit.node.agent.rapl import Rapl
from job_submit.node.agent.sampler import TICK_S, Sampler
from job_submit.node.agent.sender import Send, Sender
from job_submit.node.agent.spool import Spool
from job_submit.node.cgroup_conf import mount_point
from job_submit.state.problem_log import ProblemLog, log


def run_agent(settings: Agent, state_dir: Path, send: Send) -> None:
    """Until SIGTERM. What it has not sent by then goes at its next start."""
    stopping, problems = threading.Event(), ProblemLog()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    # It keeps a file open for each job, and two for each CPU.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    spool = Spool(state_dir / settings.spool, settings.spool_size * 2**20)
    hardware = Hardware(Gpus(), Rapl(), CpuCounters((INSTRUCTIONS, CYCLES) if settings.counters else ()))
    cgroups = mount_point()
    sampler = Sampler(cgroups, settings.node, settings.interval, hardware)
    sender = Sender(spool, send, settings.interval)
    sender.start()
    threading.Thread(target=Lender(cgroups, settings.node).run, daemon=True).start()

    def keep(reports: list[NodeReport]) -> None:
        for report in reports:
            with problems.catching("spooling"):
                spool.append(report)
            sender.has_work.set()

    log.info("sampling the jobs under %s every %d s (%s)", cgroups, settings.interval, hardware)
    while not stopping.is_set():
        next_tick = time.monotonic() + TICK_S
        with problems.catching("sampling"):
            keep(sampler.tick(time.time()))
            sampler.wait(next_tick - time.monotonic())
        if "sampling" in problems.current:
            time.sleep(TICK_S)
    keep(sampler.stop(time.time()))
