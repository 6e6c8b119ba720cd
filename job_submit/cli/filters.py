"""sacct's filters, in sacct's spelling."""

import re
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import wraps
from itertools import product
from typing import TYPE_CHECKING, Any, TypeVar

import click

from job_submit.state.pauses import Selection

if TYPE_CHECKING:
    import sqlalchemy as sa

F = TypeVar("F", bound=Callable[..., Any])

_RELATIVE = re.compile(r"now(?:([+-]\d{1,9})(second|minute|hour|day|week)?s?)?")
_JOB_ID = re.compile(r"[1-9]\d{0,9}([_+]\d{1,9})?(\.\w+)?", re.ASCII)
_NAMED_HOURS = {"today": 0, "midnight": 0, "yesterday": -24, "tomorrow": 24, "noon": 12, "fika": 15, "teatime": 16}
_WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday".split()
_DATES = ("%m/%d/%y", "%m.%d.%y", "%m/%d", "%m.%d", "%m%d", "%m%d%y")
_CLOCKS = ("%H:%M", "%H:%M:%S", "%I:%M%p", "%I:%M:%S%p", "%I:%M %p")
_LISTS = {
    "user": ("-u", "--user"),
    "account": ("-A", "--accounts"),
    "partition": ("-r", "--partition"),
    "qos": ("-q", "--qos"),
    "name": ("--name",),
    "job_id": ("-j", "--jobs"),
    "cluster": ("-M", "--clusters"),
    "state": ("-s", "--state"),
}


def parse_moment(text: str, now: datetime) -> datetime:
    word, midnight = text.strip().lower(), now.replace(hour=0, minute=0, second=0, microsecond=0)
    if match := _RELATIVE.fullmatch(word):
        return now + timedelta(**{f"{match[2] or 'second'}s": int(match[1] or 0)})
    if word in _NAMED_HOURS:
        return midnight + timedelta(hours=_NAMED_HOURS[word])
    if re.match(r"\d{4}-", word):
        return datetime.fromisoformat(word.upper())
    for layout in (*_CLOCKS, *_DATES, *(f"{date}-{clock}" for date in _DATES for clock in _CLOCKS)):
        # What the text leaves out comes from today.
        given, known = (
            ("", "") if "%y" in layout else ("%Y ", f"{now:%Y} ") if "%d" in layout else ("%Y%m%d ", f"{now:%Y%m%d} ")
        )
        try:
            return datetime.strptime(known + word, given + layout)
        except ValueError:
            continue
    raise ValueError(text)


class Moment(click.ParamType[float]):
    name = "time"

    def __init__(self, future: bool = False) -> None:
        self._future = future

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        now, word = datetime.now(), value.strip().lower()
        if self._future and word in _WEEKDAYS:
            value = f"{now + timedelta(days=(_WEEKDAYS.index(word) - now.weekday() - 1) % 7 + 1):%Y-%m-%d}"
        try:
            moment = parse_moment(value, now).timestamp()
        except (ValueError, OverflowError):
            relative = "or now+7days" if self._future else "or now-7days"
            self.fail(f"{value!r} is not a time such as 2026-03-01, 2026-03-01T08:00 {relative}.", param, ctx)
        if self._future and moment <= now.timestamp():
            self.fail(f"{value!r} has passed. Give a later time.", param, ctx)
        return moment


def _list_option(column: str, **options: Any) -> Callable[[F], F]:
    text = f"Only these values of {column}, with commas between."
    return click.option(*_LISTS[column], column, metavar="LIST", help=text, **options)


def _values(text: str | None) -> list[str]:
    return [value.strip() for value in (text or "").split(",") if value.strip()]


def _selected_values(_context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> list[str]:
    # An unset shell variable must not select every job.
    if not all(map(_values, given)):
        raise click.BadParameter("it is empty. Name a value, or leave the option out to select all.")
    values = _values(",".join(given))
    if option.name == "job_id":
        if wrong := next((value for value in values if not _JOB_ID.fullmatch(value)), None):
            raise click.BadParameter(f"{wrong!r} is not a job id such as 1234 or 1234_5.")
        values = [value.partition(".")[0] for value in values]
    # Slurm keeps accounts in lower case, however they were typed.
    return [value.lower() if option.name == "account" else value for value in values]


def users_option(command: F) -> F:
    """Adds -u, and gives the command a list as `user`."""
    return _list_option("user", multiple=True, callback=_selected_values)(command)


def selection_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds -j -u -A -r, and gives the command their every combination as `selections`."""
    fields = Selection.__struct_fields__

    @wraps(command)
    def with_selections(**options: Any) -> None:
        combinations = product(*(options.pop(field) or [""] for field in fields))
        command(selections=[Selection(**dict(zip(fields, each, strict=True))) for each in combinations], **options)

    for field in reversed(fields):
        with_selections = _list_option(field, multiple=True, callback=_selected_values)(with_selections)
    return with_selections


def filter_options(command: F) -> F:
    """Adds keyword arguments that `conditions` takes."""
    command = click.option("-a", "--allusers", is_flag=True, hidden=True, expose_value=False)(command)
    command = click.option("-E", "--endtime", "end", type=Moment(), help="Only up to this time.")(command)
    command = click.option("-S", "--starttime", "start", type=Moment(), help="Only from this time.")(command)
    for column in reversed(_LISTS):
        command = _list_option(column)(command)
    return command


def single_job(filters: dict[str, Any]) -> str | None:
    """The job that -j names, if it names just one. A step stands for its job."""
    ids = {value.partition(".")[0] for value in _values(filters["job_id"])}
    return ids.pop() if len(ids) == 1 else None


def conditions(table: "sa.Table", filters: dict[str, Any]) -> list["sa.ColumnElement[bool]"]:
    """For the runs or the decisions."""
    import sqlalchemy as sa

    from job_submit.reports.job_ids import has_job_id

    of_runs = "end_time" in table.c
    found: list[sa.ColumnElement[bool]] = []
    for column in _LISTS:
        values = _values(filters.get(column))
        if not values or (column, values) == ("cluster", ["all"]):
            continue
        if column == "state":
            from feature_store.db.decision_queries import OUTCOME
            from feature_store.readers.cells import SHORT_STATES

            states = [SHORT_STATES.get(value.upper(), value.upper()) for value in values]
            found.append((table.c.state if of_runs else OUTCOME).in_(states))
        elif column == "job_id":
            found.append(has_job_id(table, values))
        else:
            found.append(table.c[column].in_(values))
    if filters.get("start") is not None:
        found.append(table.c["end_time" if of_runs else "time"] >= filters["start"])
    if filters.get("end") is not None:
        found.append(table.c["submit_time" if of_runs else "time"] <= filters["end"])
    return found
