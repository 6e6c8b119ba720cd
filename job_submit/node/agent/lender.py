"""Keeps the grants in this node's ledger up to date. It remembers nothing, so a new agent just carries on."""

import time
from contextlib import closing
from pathlib import Path

from job_submit.node.agent.grants import with_higher_grants, with_lower_grants
from job_submit.node.agent.ledger import DIRECTORY, SUFFIX, Ledger
from job_submit.state.problem_log import ProblemLog

TURN_S, IDLE_TURN_S = 0.1, 1
# Longer than the plugin ever goes without a look at a job's grant.
LOWER_EVERY_S = 0.4


class Lender:
    def __init__(self, mount_point: str, node_name: str | None) -> None:
        self._mount_point, self._node_name = mount_point, node_name
        self._lowered_at: dict[Path, float] = {}

    def run(self) -> None:
        problems = ProblemLog()
        while True:
            is_busy = False
            with problems.catching("lending"):
                for path in DIRECTORY.glob(f"*{SUFFIX}"):
                    is_busy |= self._turn(path)
            time.sleep(TURN_S if is_busy else IDLE_TURN_S)

    def _turn(self, path: Path) -> bool:
        """Returns whether a job on the node has a loan."""
        with closing(Ledger(path)) as ledger:
            header, now = ledger.header(), time.monotonic()
            if Path(header.mount_point) != Path(self._mount_point) or self._node_name not in (None, header.node):
                return False
            ledger.note_agent(now)
            before = ledger.jobs(header)
            # The agent before this one may have lowered a grant a moment ago.
            lowers = now - self._lowered_at.setdefault(path, now) > LOWER_EVERY_S
            if lowers or any(job.job_id and job.waiting_since for job in before):
                jobs = with_higher_grants(header.room, with_lower_grants(header.room, before) if lowers else before)
                if (jobs == before or ledger.write_grants(header, jobs)) and lowers:
                    self._lowered_at[path] = time.monotonic()
            return any(job.job_id and job.booking for job in before)
