import io
from pathlib import Path
from typing import NamedTuple

from feature_store.readers.counts import ReadCounts
from feature_store.readers.exports import Export

SACCT = Path(__file__).parent.parent / "data" / "sacct"


class Reading(NamedTuple):
    runs: list
    counts: ReadCounts


def read(content, **options):
    data = content.encode() if isinstance(content, str) else content
    export = Export("export", io.BufferedReader(io.BytesIO(data)), **options)
    return Reading(list(export.runs()), export.counts)
