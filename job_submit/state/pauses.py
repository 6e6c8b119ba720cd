"""The pauses that admins have set: one for the whole site, and any number for some of its jobs."""

import re
import time

from msgspec import Struct
from msgspec.structs import astuple, replace

from feature_store.units import format_time
from job_submit.state.directory import StateDir, read_published

# Where two controllers' clocks differ, a command still wins over all that it has seen.
_LATER_S = 0.001


class Selection(Struct, frozen=True, order=True, kw_only=True, omit_defaults=True):
    """The jobs that have all of these. An empty field selects any."""

    job_id: str = ""
    user: str = ""
    account: str = ""
    partition: str = ""

    def selects(self, *, job_ids: tuple[str, ...], user: str, account: str, partition: str) -> bool:
        """A job goes by several ids, and may wait in several partitions."""
        return (
            (not self.job_id or self.job_id in job_ids)
            and self.user in ("", user)
            and self.account in ("", account)
            and (not self.partition or self.partition in partition.split(","))
        )

    def includes(self, other: "Selection") -> bool:
        return all(mine in ("", theirs) for mine, theirs in zip(astuple(self), astuple(other), strict=True))

    def __str__(self) -> str:
        named = zip(("job", "user", "account", "partition"), astuple(self), strict=True)
        return ", ".join(f"{word} {value}" for word, value in named if value) or "all jobs"


ALL_JOBS = Selection()


def whole_job_id(job_id: str) -> str:
    """The id that sbatch printed, for an array's task or a part of a heterogeneous job."""
    return re.split(r"[_+]", job_id)[0]


class Switch(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The last `pause` or `resume` of one selection. A resume is kept, so that it overrides older copies."""

    selection: Selection
    paused: bool
    at: float
    until: float | None = None
    note: str = ""

    def __str__(self) -> str:
        until = f", until {format_time(self.until)[:19]}" if self.until else ""
        return f"{self.selection}{until}" + (f" ({self.note})" if self.note else "")


class Pause(Struct, frozen=True):
    # For the whole site. Its switch is also among the others if it has an end or a note.
    paused: bool = False
    at: float = 0
    switches: tuple[Switch, ...] = ()

    def _latest(self) -> dict[Selection, Switch]:
        whole_site = Switch(selection=ALL_JOBS, paused=self.paused, at=self.at)
        return {each.selection: each for each in (whole_site, *self.switches)}

    @staticmethod
    def _of(latest: dict[Selection, Switch]) -> "Pause":
        whole_site, *others = (latest[selection] for selection in sorted(latest))
        own = [whole_site] if whole_site.until or whole_site.note else []
        return Pause(paused=whole_site.paused, at=whole_site.at, switches=(*own, *others))

    @property
    def in_force(self) -> list[Switch]:
        now = time.time()
        return [each for each in self._latest().values() if each.paused and (each.until is None or now < each.until)]

    def merged(self, other: "Pause | None") -> "Pause":
        """For each selection, the later of the two."""
        both = [*self._latest().values(), *(other._latest().values() if other else ())]
        return self._of({each.selection: each for each in sorted(both, key=lambda each: each.at)})

    def switched(
        self, selections: list[Selection], paused: bool, now: float, until: float | None = None, note: str = ""
    ) -> "Pause":
        """A resume also ends every narrower pause."""
        latest = self._latest()
        narrower = [] if paused else [each for each in latest if any(given.includes(each) for given in selections)]
        for selection in (*selections, *narrower):
            before = latest.get(selection, Switch(selection=selection, paused=False, at=0))
            latest[selection] = replace(
                before, paused=paused, at=max(now, before.at + _LATER_S), until=until, note=note
            )
        return self._of(latest)


class _StoresCopy(Struct):
    pause: Pause = Pause()


def known_pauses(state: StateDir) -> Pause:
    """This controller's own, and those that its server last saw in the store."""
    from_store = read_published(state.store_summary, _StoresCopy) or _StoresCopy()
    return from_store.pause.merged(read_published(state.pause, Pause))
