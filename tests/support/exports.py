import io
from pathlib import Path
from typing import NamedTuple

from feature_store.readers.exports import Export
from feature_store.readers.tally import Tally

SACCT = Path(__file__).parent.parent / "data" / "sacct"


class Reading(NamedTuple):
    runs: list
    tally: Tally


def read(content, **options):
    data = content.encode() if isinstance(content, str) else content
    export = Export("export", io.BufferedReader(io.BytesIO(data)), **options)
    return Reading(list(export.runs()), export.tally)
