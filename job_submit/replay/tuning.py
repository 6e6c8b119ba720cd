"""Several policies on one history: a range of budgets, or a proposal against the current one."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from msgspec import Struct

from feature_store.errors import SlurmfitError
from job_submit.config.loading import Config, parse_config
from job_submit.config.rules import overlaid
from job_submit.config.settings import Memory, Settings
from job_submit.replay.scores import Fitted, MemoryScore, TimeScore, job_table, memory_score, time_score
from job_submit.replay.simulator import QueueScore, simulate, simulated_cluster
from job_submit.replay.ways import WITH_HARD_CAPS, WITH_LOANS

KILL_BUDGETS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02)


class BudgetPoint(Struct, frozen=True, kw_only=True):
    max_killed: float
    max_core_hours_lost: float
    # Under the configuration's own memory.lend, and under the opposite.
    score: MemoryScore
    lend: bool
    other_score: MemoryScore

    def score_with(self, lend: bool) -> MemoryScore:
        return self.score if lend == self.lend else self.other_score

    @property
    def lines(self) -> list[str]:
        return ["[memory]", f"max_killed = {self.max_killed}", f"max_core_hours_lost = {self.max_core_hours_lost}"]


def budget_range(config: Config, also: float | None) -> list[Config]:
    """For each budget, the current one first: the configuration with it, then the same with memory.lend reversed.

    Hard caps are played as if every job may be rerun. The budget of core-hours keeps its proportion to that of kills.
    """
    current = config.settings.memory
    basis = current if current.max_killed else Memory()
    others = sorted({*KILL_BUDGETS, current.max_killed if also is None else also} - {current.max_killed})
    budgets = [
        {
            "max_killed": killed,
            "max_core_hours_lost": min(1, round(killed * basis.max_core_hours_lost / basis.max_killed, 5)),
        }
        for killed in others
    ]
    sides = (WITH_LOANS, WITH_HARD_CAPS) if current.lend else (WITH_HARD_CAPS, WITH_LOANS)
    changes = [overlaid(side, {"memory": budget}) for budget in ({}, *budgets) for side in sides]
    return [parse_config(overlaid(config.values, change), config.path) for change in changes]


def budget_points(configs: Sequence[Config], results: Sequence[Sequence[Fitted]]) -> list[BudgetPoint]:
    points = []
    for at in range(0, len(configs), 2):
        memory = configs[at].settings.memory
        score, other_score = (memory_score(job_table(jobs)) for jobs in results[at : at + 2])
        if not (score and other_score):
            raise SlurmfitError(
                "no job has a memory peak, so there is no budget to tune. Export with step rows (no -X)."
            )
        points.append(
            BudgetPoint(
                max_killed=memory.max_killed,
                max_core_hours_lost=memory.max_core_hours_lost,
                score=score,
                lend=memory.lend,
                other_score=other_score,
            )
        )
    return sorted(points, key=lambda point: point.max_killed)


class Comparison(Struct, frozen=True, kw_only=True):
    memory: dict[str, MemoryScore]
    time: dict[str, TimeScore]
    queue: dict[str, QueueScore]
    # The user, jobs, killed_now and killed_as_proposed of each user whose jobs would get other limits.
    affected: list[dict[Any, Any]]


def compare(
    current: Sequence[Fitted], proposed: Sequence[Fitted], settings: Settings, logged_cpus: int | None
) -> Comparison:
    sides = {"current": current, "proposed": proposed}
    tables = {name: job_table(jobs) for name, jobs in sides.items()}
    now, then = tables.values()
    size, limits = simulated_cluster(now, settings.replay, logged_cpus), ["given_mib", "given_s"]
    differs = now[limits].fillna(0).ne(then[limits].fillna(0)).any(axis="columns")
    users = pd.DataFrame({"jobs": differs, "killed_now": now.killed, "killed_as_proposed": then.killed})
    affected = users.groupby(now.user).sum().query("jobs > 0").sort_values("jobs", ascending=False, kind="stable")
    return Comparison(
        memory={name: memory for name, table in tables.items() if (memory := memory_score(table))},
        time={name: time for name, table in tables.items() if (time := time_score(table))},
        queue={name: queue for name, jobs in sides.items() if (queue := simulate(jobs, size))},
        affected=affected.reset_index().to_dict("records"),
    )
