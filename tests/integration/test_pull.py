"""Reading from sacct. tests/slurm covers the real one; this one has a clock that the test can move."""

import json
import sys

import pytest

from feature_store.clusters import read_state
from feature_store.errors import SlurmfitError
from feature_store.pull import pull
from feature_store.readers.tally import Tally
from tests.support.runs import START

HOUR, DAY = 3600, 86400
SACCT = """
import calendar, json, sys, time
from pathlib import Path
here, words = Path(__file__).parent, sys.argv[1:]
OFFERED = "JobID User State Submit Start End ElapsedRaw JobName"
if "--helpformat" in words:
    sys.exit(print(OFFERED))
first, last = (calendar.timegm(time.strptime(words[words.index(f) + 1], "%Y-%m-%dT%H:%M:%S")) for f in ("-S", "-E"))
site = json.loads((here / "site.json").read_text())
if last > site["fails_after"] or sorted(words[-1].split(",")) != sorted(OFFERED.split()):
    sys.exit("sacct: error: Problem talking to the database")
with (here / "queries").open("a") as queries:
    print(first, last, file=queries)
delimiter = next(word for word in words if word.startswith("--delimiter=")).partition("=")[2]
for number, (start, end) in enumerate(site["jobs"], 1):
    if first <= end <= last:
        forged = "x|1\\n9|bo|COMPLETED|1|1|1|1|y"
        print(number, "ada", "COMPLETED", start, start, end, end - start, forged, sep=delimiter)
"""


def test_pulls_resume_in_small_windows_and_find_late_and_long_jobs(store, tmp_path, monkeypatch):
    (tmp_path / "sacct").write_text(f"#!{sys.executable} -S{SACCT}")
    (tmp_path / "sacct").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    jobs = [(START - 10 * DAY, START - 9 * DAY), (START - 2 * DAY, START - DAY)]

    def pulled(now, fails_after=2**32):
        (tmp_path / "site.json").write_text(json.dumps({"jobs": jobs, "fails_after": fails_after}))
        (tmp_path / "queries").write_text("")
        stored = pull(store, "north", 30, now, Tally())
        return stored, [tuple(map(int, line.split())) for line in (tmp_path / "queries").read_text().splitlines()]

    with pytest.raises(SlurmfitError, match="Problem talking to the database"):
        pulled(START, fails_after=START - 5 * DAY)
    with store.transaction() as connection:
        assert START - 6 * DAY <= read_state(connection, "north").pulled_through <= START - 5 * DAY
    stored, windows = pulled(START)
    assert (stored, windows[0][0] > START - 9 * DAY) == (1, True)
    assert max(last - first for first, last in windows) <= DAY

    jobs += [(START - 60 * DAY, START + 100), (START - HOUR, START - 600), (START - DAY, START - 5 * HOUR)]
    assert pulled(START + 300)[0] == 2
    assert pulled(START + DAY + 600)[0] == 1
