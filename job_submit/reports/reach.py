"""How many tasks, and how much of their memory, slurmfit changed. Doctor asks too, so this needs no pandas."""

from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

from job_submit.reports.next_steps import words_for


class Reach(Struct, frozen=True, kw_only=True):
    tasks: int
    # Those whose memory was changed, and their share of the GiB-hours that were asked for.
    share_of_tasks: float
    share_of_gib_hours: float
    # The reason that left the most GiB-hours alone and the one that left the most tasks, each with both figures.
    largest_reasons: dict[str, tuple[int, float]]

    def words(self, verb: str) -> str:
        text = (
            f"slurmfit {verb} the memory of {self.share_of_tasks:.0%} of the {self.tasks:,} tasks, "
            f"which asked for {self.share_of_gib_hours:.0%} of the GiB-hours."
        )
        for reason, (tasks, share) in self.largest_reasons.items():
            text += f" It left {tasks:,} alone, with {share:.0%} of the GiB-hours, for one reason: {words_for(reason)}."
        return text


def reach_of(groups: Iterable[tuple[str | None, int, float]]) -> Reach:
    """Each group has the reason why its memory was left alone, or else None, then its tasks and their GiB-hours."""
    tasks, gib_hours = Counter[str | None](), Counter[str | None]()
    for reason, count, asked in groups:
        tasks.update({reason: int(count)})
        gib_hours.update({reason: float(asked)})
    all_gib_hours, reasons = gib_hours.total() or 1, [reason for reason in tasks if reason and tasks[reason]]
    largest = [max(reasons, key=by.__getitem__) for by in (gib_hours, tasks) if reasons]
    return Reach(
        tasks=tasks.total(),
        share_of_tasks=tasks[None] / (tasks.total() or 1),
        share_of_gib_hours=gib_hours[None] / all_gib_hours,
        largest_reasons={reason: (tasks[reason], gib_hours[reason] / all_gib_hours) for reason in largest},
    )
