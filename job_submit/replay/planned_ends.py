"""When a scheduler expects the running jobs to end, and so when a waiting job can start."""

from bisect import bisect_left

# The end, CPUs, MiB and number of a job.
Row = tuple[int, int, int, int]
# Beyond any end, even when halved.
_NEVER = 2**60


class _Ends:
    """Rows in order, and what those up to some time hold. That time moves little, so the sums are kept."""

    def __init__(self) -> None:
        self._rows: list[Row] = []
        self._counted = self.cpus = self.mib = 0

    def add(self, row: Row) -> None:
        self._rows.insert(position := bisect_left(self._rows, row), row)
        if position < self._counted:
            self._count(row, 1)

    def remove(self, row: Row) -> None:
        del self._rows[(position := bisect_left(self._rows, row))]
        if position < self._counted:
            self._count(row, -1)

    def count_until(self, time: int) -> tuple[int, int]:
        """Returns the last end that is counted, and the first that is not."""
        rows = self._rows
        while (last := rows[self._counted - 1][0] if self._counted else -_NEVER) > time:
            self._count(rows[self._counted - 1], -1)
        while (following := rows[self._counted][0] if self._counted < len(rows) else _NEVER) <= time:
            self._count(rows[self._counted], 1)
            last = following
        return last, following

    def _count(self, row: Row, times: int) -> None:
        self._counted += times
        self.cpus += times * row[1]
        self.mib += times * row[2]


class PlannedEnds:
    """A job that is past its plan is taken, as in Slurm, to need half of what remains of its limit."""

    def __init__(self) -> None:
        self._in_plan, self._past_plan = _Ends(), _Ends()
        self._jobs: dict[int, tuple[_Ends, Row]] = {}
        self._time = 0

    def add(self, number: int, end: int, cpus: int, mib: int, past_plan: bool = False) -> None:
        ends, row = self._jobs[number] = self._past_plan if past_plan else self._in_plan, (end, cpus, mib, number)
        ends.add(row)

    def remove(self, number: int) -> tuple[int, int]:
        """Returns its CPUs and memory."""
        ends, row = self._jobs.pop(number)
        ends.remove(row)
        return row[1], row[2]

    def first_freeing(self, cpus: int, mib: int, now: int) -> tuple[int, int, int]:
        """The first end by which so much is freed, and the CPUs and memory that are freed beyond that."""
        last, following = self._count_until(self._time, now)
        while last >= 0 and min(self._spare(cpus, mib)) >= 0:
            last, following = self._count_until(last - 1, now)
        while True:
            self._time = following
            _, following = self._count_until(following, now)
            if min(spare := self._spare(cpus, mib)) >= 0:
                return self._time, *spare

    def _count_until(self, time: int, now: int) -> tuple[int, int]:
        last, following = self._in_plan.count_until(time)
        last_limit, following_limit = self._past_plan.count_until(2 * time - now + 1)
        return max(last, (now + last_limit) // 2), min(following, (now + following_limit) // 2)

    def _spare(self, cpus: int, mib: int) -> tuple[int, int]:
        return self._in_plan.cpus + self._past_plan.cpus - cpus, self._in_plan.mib + self._past_plan.mib - mib
