"""Reads sacct's text formats: delimited and fixed width."""

import re
from collections.abc import Iterator

from feature_store.errors import SlurmfitError
from feature_store.readers.accounting import Job
from feature_store.readers.cells import CellReader, UnreadableCell
from feature_store.readers.columns import EXPORT_COMMAND, PRIVATE_TEXT
from feature_store.readers.counts import ReadCounts
from feature_store.readers.layout import Layout
from feature_store.readers.peaks import LIFELONG_STEPS
from feature_store.readers.rows import Damaged, Item

# With this many unreadable jobs and no good one, the fault is the export's and not a row's.
HOPELESS_AFTER_JOBS = 1000
_NAMES = {"jobname": "JobName", "account": "Account", "partition": "Partition", "qos": "QOS"}
_TIME_FIX = (
    "A time needs its year, month, day and time of day. In a spreadsheet, format it as yyyy-mm-dd hh:mm:ss; "
    "if sacct printed it so, unset SLURM_TIME_FORMAT."
)


def read_jobs(
    layout: Layout, rows: Iterator[tuple[int, Item]], counts: ReadCounts, sound: bool = False
) -> Iterator[Job]:
    """Unless the source is known to be `sound`, it is refused if a cell is ambiguous or no job can be read."""
    date_order = layout.date_order
    reader = CellReader(layout.columns, date_order)
    job: Job | None = None
    first_fault = ""
    # Runs from an earlier part of the export show that it is sound.
    good, bad = counts.runs + sound, 0
    for number, cells in rows:
        if isinstance(cells, Layout):
            layout, reader = cells, CellReader(cells.columns, date_order)
            counts.new_headers += 1
            continue
        counts.rows += 1
        if isinstance(cells, Damaged):
            counts.skip("the file is cut short" if cells.cut_short else "not a whole row", f"line {number}")
            if job and not _is_of_another_job(layout, cells, job):
                job.lost_a_step = True
                if cells.cut_short:
                    counts.skip("the file is cut short", job.place)
                    job = None
            continue
        job_id, step_name = _split_id(cells[layout.id_index].strip())
        cells.append("")
        if job and _is_cut_step(job, job_id, step_name) and not reader.owner(cells):
            # JobName has the step's name too, unless that is a number.
            job_id, name = job.job_id, reader.name(cells)
            step_name = name if name in LIFELONG_STEPS else "0" if name else "+"
        # A spreadsheet shortens step 12.0 to 12, but only jobs have a user.
        elif step_name is None and job and job.job_id == job_id and not reader.owner(cells):
            step_name = "0"
        # It may also write job 1200 as 1200.0 or 1,200.
        elif step_name and step_name.isdigit() and not (job and job.job_id == job_id) and reader.owner(cells):
            if re.fullmatch(r"\d{1,3},\d{3}", cells[layout.id_index].strip()):
                job_id, step_name = job_id + step_name, None
            elif not int(step_name):
                step_name = None
        if step_name is None and job:
            yield job
            job = None
        try:
            if step_name is None:
                if job_id.endswith("+"):
                    raise UnreadableCell("job id", job_id)
                job = reader.job(job_id, cells, f"line {number}")
                if not sound:
                    _check_names(job, layout.cut_columns(cells), counts)
                good += 1
            elif step_name == "+":
                raise UnreadableCell("step id", f"{job_id}.+")
            elif job and job.job_id == job_id:
                job.add(reader.step(step_name, cells))
            else:
                counts.skip("a step that does not follow its job's row", f"line {number}")
        except UnreadableCell as error:
            if error.doubt and not sound:
                raise SlurmfitError(f"line {number} has {error.text!r}, {error.doubt}") from None
            # Where a row was split wrongly, the cell may be a piece of its submit line or its comment.
            shown = repr(error.text) if sound or PRIVATE_TEXT.isdisjoint(layout.columns) else "not shown"
            counts.skip(f"unreadable {error.kind}", f"line {number} ({shown})")
            if job:
                job.lost_a_step = True
            else:
                bad += 1
                fix = _TIME_FIX if error.kind == "time" else "Export it again with sacct -P."
                first_fault = first_fault or f"line {number} has the unreadable {error.kind} ({shown}). {fix}"
                if bad == HOPELESS_AFTER_JOBS and not good:
                    break
    if job:
        yield job
    if bad and not good:
        raise SlurmfitError(first_fault)


def _is_cut_step(job: Job, job_id: str, step_name: str | None) -> bool:
    """Whether a fixed width left nothing of the step's name in the id, as in 24000121_7.+ or 24000121_77+."""
    return job.job_id.startswith(job_id[:-1]) if job_id.endswith("+") else (job_id, step_name) == (job.job_id, "+")


def _check_names(job: Job, cut_columns: list[str], counts: ReadCounts) -> None:
    # No user's or cluster's name ends so, which also tells where a fixed-width export was turned into another form.
    for kind, name in (("user", job.user), ("cluster", job.cluster)):
        if name.endswith("+"):
            raise SlurmfitError(
                f"{job.place} has the {kind} {name[:40]!r}, which sacct cut short, so {kind}s cannot be told apart. "
                f"Export it again with: {EXPORT_COMMAND}"
            )
    counts.cut_columns.update(_NAMES[column] for column in cut_columns if column in _NAMES)


def times_in(layout: Layout, rows: Iterator[tuple[int, Item]]) -> Iterator[tuple[int, str]]:
    """Each time, with the number of its line."""
    for number, cells in rows:
        if isinstance(cells, Layout):
            layout = cells
        elif isinstance(cells, list):
            for column, cell in zip(layout.columns, cells, strict=True):
                if column in ("submit", "start", "end") and re.search(r"\d", cell):
                    yield number, cell.strip()


def starts_a_job(layout: Layout, previous: str, line: str) -> bool:
    """Whether the line surely does, whatever came before and comes after."""
    before, cells = layout.plain_row(previous), layout.plain_row(line)
    if not (before and cells and layout.makes_sense(before) and layout.makes_sense(cells)):
        return False
    job_id, step_name = _split_id(cells[layout.id_index])
    return step_name is None and job_id != _split_id(before[layout.id_index])[0]


def _split_id(text: str) -> tuple[str, str | None]:
    job_id, dot, step = text.partition("," if "," in text and "[" not in text else ".")
    if not dot:
        return job_id, None
    if len(step) > 1 and step[-1] == "+":
        step = next((name for name in LIFELONG_STEPS if name.startswith(step[:-1])), step)
    return job_id, step


def _is_of_another_job(layout: Layout, damaged: Damaged, job: Job) -> bool:
    cells = layout.split(damaged.text)
    if len(cells) <= layout.id_index + 1:
        # Even the id may be cut.
        return not damaged.cut_short or (len(cells) > layout.id_index and not _may_start_step(cells[-1], job))
    return not cells[layout.id_index].startswith(job.job_id + ".")


def _may_start_step(text: str, job: Job) -> bool:
    prefix = job.job_id + "."
    return prefix.startswith(text) or text.startswith(prefix)
