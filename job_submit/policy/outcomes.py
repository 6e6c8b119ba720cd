"""How jobs ended, and what follows from that: the risk budget's spending, and which families are left alone."""

from heapq import nlargest
from operator import add, neg

from msgspec import Struct
from msgspec.structs import astuple

from feature_store.journal.records import HARM_EVENTS, Event, EventKind
from feature_store.records import Run
from feature_store.units import DAY
from job_submit.config.settings import JobSettings
from job_submit.policy.brief_runs import BriefRun, BriefRuns, brief_run_of

# Spending is counted over this many days, or over the latest jobs if those reach further back.
WINDOW_DAYS, WINDOW_JOBS = 30, 20_000
# Kills of so many users' jobs among so many capped jobs in a row are no chance: something changed for the whole site.
USERS_IN_WAVE, JOBS_IN_WAVE = 3, 10
# Each of the most harmed users counts for half of a budget at most, so any more of them have overspent it anyway.
MOST_HARMED = 3


class Spending(Struct, frozen=True, gc=False, array_like=True):
    """Jobs, and the harm that slurmfit did them. The first three count only jobs known to be killed or spared."""

    measured_jobs: int = 0
    core_seconds: int = 0
    # As requested.
    mib_seconds: float = 0
    jobs: int = 0
    run_seconds: int = 0
    killed: int = 0
    # In runs that were killed, and in pauses.
    core_seconds_lost: int = 0
    extended: int = 0
    # Jobs with a loan that used more than their booking, and jobs that were paused.
    borrowed: int = 0
    paused: int = 0

    def plus(self, other: "Spending") -> "Spending":
        return Spending(*map(add, astuple(self), astuple(other)))

    def negated(self) -> "Spending":
        return Spending(*map(neg, astuple(self)))

    @property
    def killed_share(self) -> float:
        return self.killed / max(1, self.measured_jobs)

    @property
    def lost_share(self) -> float:
        return self.core_seconds_lost / max(1, self.core_seconds)

    @property
    def extended_share(self) -> float:
        return self.extended / max(1, self.jobs)

    def passes_memory_budget(self, settings: JobSettings) -> bool:
        # One kill or pause says nothing about a rate.
        budget = settings.memory
        return self.killed + self.paused > 1 and (
            self.killed_share > budget.max_killed or self.lost_share > budget.max_core_hours_lost
        )


class Ending(Struct, frozen=True, gc=False, kw_only=True):
    """One job, or one task of an array, has ended."""

    # Of its decision; empty if it had none.
    token: str
    job_id: str
    user: str
    family: int
    time: float
    spending: Spending
    capped: bool = False
    # It failed under a hard memory cap, so it is rerun, whether or not the cap is to blame.
    is_rerun: bool = False
    # The hard cap that really killed it, if one did, and whatever Slurm read of its memory.
    killed_at_mib: float = 0
    peak_mib: float = 0
    # Only if it was too brief for Slurm to measure.
    brief: BriefRun | None = None


def outgrows(run: Run, memory_mib: float | None) -> bool:
    """Whether the run needed more than this lower limit. One that it really had killed it only if `killed_by_cap`."""
    given_mib = memory_mib or 0
    return given_mib < (run.requested_memory_mib or 0) and (run.out_of_memory or (run.peak_memory_mib or 0) > given_mib)


def ending_of(run: Run, token: str, memory_mib: float | None, time_limit_s: float | None, lent: bool = False) -> Ending:
    """Under the limits that its decision gave it. In shadow mode and in a replay it did not really run under them."""
    time_capped, memory_capped = (
        (time_limit_s or 0) < (run.time_limit_s or 0),
        (memory_mib or 0) < (run.requested_memory_mib or 0),
    )
    untried = memory_capped and (memory_mib or 0) < (run.applied_memory_mib or run.requested_memory_mib or 0)
    outgrew = outgrows(run, memory_mib)
    killed = outgrew if untried and not lent else run.killed_by_cap
    # An admin or a preemption may suspend any job.
    paused_s = run.paused_s if lent and run.memory_capped else 0
    if untried:
        # Only a trusted peak within the limit shows that it would have done no harm.
        measured = killed or (run.peak_trusted and not outgrew)
    else:
        measured = bool(run.peak_memory_mib or run.out_of_memory or memory_capped)
    return Ending(
        token=token,
        job_id=run.job_id,
        user=run.user,
        family=run.family,
        time=run.end_time,
        spending=Spending(
            measured_jobs=int(measured),
            core_seconds=measured * run.cpus * run.elapsed_s,
            mib_seconds=measured * (run.requested_memory_mib or 0) * run.nodes * max(1, run.elapsed_s),
            jobs=1,
            run_seconds=run.elapsed_s,
            killed=int(killed),
            core_seconds_lost=run.cpus * (killed * run.elapsed_s + paused_s),
            extended=int(time_capped and run.elapsed_s > (time_limit_s or 0)),
            borrowed=int(lent and outgrew),
            paused=int(paused_s > 0),
        ),
        capped=time_capped or (memory_capped and not lent),
        is_rerun=memory_capped and not lent and run.failed,
        killed_at_mib=(run.killed_at_mib or 0) if run.killed_by_cap and not lent else 0,
        peak_mib=run.peak_memory_mib or 0,
        brief=brief_run_of(run, lent),
    )


class Outcomes(Struct):
    """The sum of recent endings. It is small, so it can be saved and sent whole."""

    spent: Spending = Spending()
    spent_by_user: dict[str, Spending] = {}
    # The few users with the most kills, or who lost the most to them.
    most_harmed: set[str] = set()
    # By day and user, so that a day can leave the sums above.
    spent_by_day: dict[int, dict[str, Spending]] = {}
    # By token and job id. A kill is heard of from the epilog, from accounting, and again as its rerun.
    killed_at: dict[str, float] = {}
    # The same, until the rerun has ended: the hard cap that killed the job.
    killed_at_mib: dict[str, float] = {}
    # For each of the latest capped jobs to end, its owner if it was killed. And when those last made a wave of kills.
    latest_victims: list[str | None] = []
    wave_at: float = 0
    # The rest are by family.
    harmed_at: dict[int, float] = {}
    # A kill shows only that its cap was too low. This is when its rerun can have shown the real need.
    need_unknown_until: dict[int, float] = {}
    brief_runs: dict[int, BriefRuns] = {}
    # When a cap last killed a job whose rerun then peaked within it, and the highest such cap. Peaks do not show what
    # such a family needs, as when a program takes a share of its limit for its heap.
    too_low: dict[int, tuple[float, float]] = {}

    def has_kill_of(self, job: Ending | Event) -> bool:
        return f"{job.token} {job.job_id}" in self.killed_at

    def add_event(self, event: Event) -> None:
        """The same one may come any number of times."""
        if event.kind not in HARM_EVENTS:
            return
        self._note_harm(event.family, event.time)
        if event.kind != EventKind.RERUN and not self.has_kill_of(event):
            lost = event.core_seconds
            spending = Spending(jobs=1, measured_jobs=1, killed=1, core_seconds=lost, core_seconds_lost=lost)
            self.add(
                Ending(
                    token=event.token,
                    job_id=event.job_id,
                    user=event.user,
                    family=event.family,
                    time=event.time,
                    spending=spending,
                )
            )

    def add(self, ending: Ending) -> None:
        self._learn_of_family(ending)
        if self.has_kill_of(ending):
            return
        if ending.spending.killed:
            self.killed_at[f"{ending.token} {ending.job_id}"] = ending.time
        if ending.spending.killed or ending.is_rerun:
            self._note_harm(ending.family, ending.time)
        if ending.capped or ending.spending.killed:
            self._watch_for_wave(ending)
        self.spend(ending.user, ending.time, ending.spending)

    def spend(self, user: str, time: float, spending: Spending) -> None:
        day = int(time // DAY)
        is_new_day, by_user = day not in self.spent_by_day, self.spent_by_day.setdefault(day, {})
        by_user[user] = by_user.get(user, Spending()).plus(spending)
        self._count(user, spending)
        if is_new_day:
            self._drop_days_before(day - WINDOW_DAYS)
        if is_new_day or spending.killed:
            harmed = {user: spent for user, spent in self.spent_by_user.items() if spent.killed}
            self.most_harmed = {
                *nlargest(MOST_HARMED, harmed, key=lambda user: harmed[user].killed),
                *nlargest(MOST_HARMED, harmed, key=lambda user: harmed[user].core_seconds_lost),
            }

    def too_low_mib(self, family: int) -> float:
        return self.too_low.get(family, (0, 0))[1]

    def _note_harm(self, family: int, time: float) -> None:
        self.harmed_at[family] = max(time, self.harmed_at.get(family, 0))

    def _watch_for_wave(self, ending: Ending) -> None:
        victim = ending.user if ending.spending.killed else None
        self.latest_victims = [*self.latest_victims, victim][-JOBS_IN_WAVE:]
        if victim and len(set(self.latest_victims) - {None}) >= USERS_IN_WAVE:
            self.wave_at = max(self.wave_at, ending.time)

    def _learn_of_family(self, ending: Ending) -> None:
        family, killed = ending.family, bool(ending.spending.killed)
        if killed:
            self.need_unknown_until[family] = ending.time + ending.spending.run_seconds
        else:
            self.need_unknown_until.pop(family, None)
        job = f"{ending.token} {ending.job_id}"
        if ending.killed_at_mib:
            self.killed_at_mib[job] = ending.killed_at_mib
        elif not killed and (cap_mib := self.killed_at_mib.pop(job, 0)) and ending.peak_mib <= cap_mib:
            self.too_low[family] = (ending.time, max(cap_mib, self.too_low_mib(family)))
        if ending.brief:
            self.brief_runs.setdefault(family, BriefRuns()).add(ending.time, ending.brief)
        elif not killed:
            self.brief_runs.pop(family, None)

    def _count(self, user: str, spending: Spending) -> None:
        self.spent = self.spent.plus(spending)
        total = self.spent_by_user.pop(user, Spending()).plus(spending)
        if total.jobs:
            self.spent_by_user[user] = total

    def _drop_days_before(self, first_day: int) -> None:
        for day, by_user in sorted(self.spent_by_day.items()):
            if day >= first_day or self.spent.jobs - sum(each.jobs for each in by_user.values()) < WINDOW_JOBS:
                break
            for user, spending in self.spent_by_day.pop(day).items():
                self._count(user, spending.negated())
        start = min(self.spent_by_day) * DAY
        self.killed_at = {job: time for job, time in self.killed_at.items() if time >= start}
        self.killed_at_mib = {job: mib for job, mib in self.killed_at_mib.items() if job in self.killed_at}
        self.too_low = {family: known for family, known in self.too_low.items() if known[0] >= start}
        self.harmed_at = {family: time for family, time in self.harmed_at.items() if time >= start}
        self.need_unknown_until = {family: time for family, time in self.need_unknown_until.items() if time >= start}
        self.brief_runs = {family: runs for family, runs in self.brief_runs.items() if runs.last_end >= start}
