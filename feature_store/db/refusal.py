"""Which records the store refuses, and how the rest of a batch is stored without them.

The ranges are narrower than the databases' own. They are the same on both, and leave room for the sums, products
and logarithms that are later taken of what was stored.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Annotated, Any, TypeVar, get_args

import msgspec
from msgspec import Meta, Struct

from feature_store.db.store import DataRefused
from feature_store.journal.records import Event
from feature_store.records import Run

R = TypeVar("R", bound=Struct)

# A million CPUs for fifty days. SQLite's sums fail at 2**63.
MOST_CORE_SECONDS = 2**42
# Peaks are divided by requests.
LEAST_REQUEST_MIB = 2**-20
# Postgres takes no NUL, and neither database takes half of a surrogate pair.
_TEXT = r"\A[^\x00\ud800-\udfff]*\Z"
_BY_TYPE = {int: Meta(ge=0, le=2**63 - 1), float: Meta(ge=0, le=2.0**63), str: Meta(pattern=_TEXT)}
_BY_NAME = {
    name: bounds
    for names, bounds in (
        # An entry in one of Postgres's indexes holds 2,700 bytes, and a character takes up to four.
        ("cluster job_id user detail", Meta(pattern=_TEXT, max_length=255)),
        ("token", Meta(pattern=_TEXT, max_length=64)),
        ("time loaded_at outcome_time submit_time start_time end_time elapsed_s", Meta(ge=0, lt=2**32)),
        ("tasks model", Meta(ge=0, lt=2**31)),
        ("nodes requested_cpus", Meta(ge=1, lt=2**31)),
        # These multiply the ten digits of a marker's memory per CPU.
        ("cpus", Meta(ge=1, lt=2**29)),
        ("cpus_per_node", Meta(ge=0, lt=2**29)),
    )
    for name in names.split()
}


def write_acceptable(records: Sequence[R], write: Callable[[Sequence[R]], object]) -> dict[int, str]:
    """Gives the cause for each record that was left out, by its position. `write` is one transaction.

    Any other fault of the store is raised, so that nothing is refused because the store is down.
    """
    causes = {index: cause for index, record in enumerate(records) if (cause := _fault(record))}
    acceptable = [index for index in range(len(records)) if index not in causes]
    # A loop, since a nested function that calls itself would keep the records until the next full collection.
    untried = [acceptable] if acceptable else []
    while untried:
        indexes = untried.pop()
        try:
            write([records[index] for index in indexes])
        except DataRefused as error:
            # A database may have objections of its own, such as a character that its encoding lacks.
            if half := len(indexes) // 2:
                untried += [indexes[half:], indexes[:half]]
            else:
                causes[indexes[0]] = error.cause
    return causes


def _fault(record: Struct) -> str | None:
    try:
        msgspec.convert(record, _bounded(record.__class__), from_attributes=True)
    except (msgspec.ValidationError, UnicodeError) as error:
        return str(error).replace(repr(_TEXT), "of text without NUL")
    core_seconds = record.core_seconds if isinstance(record, Event) else 0
    if isinstance(record, Run):
        core_seconds = record.cpus * record.elapsed_s
        if 0 < (record.requested_memory_mib or 0) < LEAST_REQUEST_MIB:
            return "a request for less than a byte"
    return "more core-seconds than any job has" if core_seconds > MOST_CORE_SECONDS else None


@cache
def _bounded(kind: type[Struct]) -> type[Struct]:
    """The same fields, each with its range."""
    fields = []
    for field in msgspec.structs.fields(kind):
        plain, *optional = get_args(field.type) or [field.type]
        bounded: Any = Annotated[plain, _BY_NAME.get(field.name, _BY_TYPE[plain])] if plain in _BY_TYPE else plain
        fields.append((field.name, bounded | None if optional else bounded))
    return msgspec.defstruct(kind.__name__, fields, gc=False)
