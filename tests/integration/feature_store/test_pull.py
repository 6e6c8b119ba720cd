"""Reading from sacct. tests/slurm covers the real one; this one has a clock that the test can move."""

import itertools
import json
import os
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from feature_store.db.clusters import read_state
from feature_store.db.ingest import refresh_all_features
from feature_store.db.pull import pull
from feature_store.db.run_table import read_runs
from feature_store.errors import SlurmfitError
from feature_store.readers import accounting
from feature_store.readers.columns import WANTED
from feature_store.readers.counts import ReadCounts
from tests.support.runs import START
from tests.support.waiting import needs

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
        stored = pull(store, "north", 30, now, ReadCounts())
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


REPEATING_SACCT = """#!/bin/sh
case "$1" in --helpformat) exec cat "${0%/*}/columns";; esac
for word; do case "$word" in --delimiter=*) delimiter=${word#*=};; esac; done
sed "s/\x1f/$delimiter/g" "${0%/*}/rows"
"""
COLUMNS = [*WANTED, "SubmitLine"]
GOOD = {"User": "ada", "State": "COMPLETED", "Submit": START - 900, "Start": START - 900, "ElapsedRaw": 600}


@pytest.fixture
def pull_rows(store, tmp_path, monkeypatch):
    """Pulls from a sacct that prints the given rows, and returns the stored runs by id, and the counts."""
    needs("sh", "sed", "cat")
    (tmp_path / "sacct").write_text(REPEATING_SACCT)
    (tmp_path / "sacct").chmod(0o755)
    (tmp_path / "columns").write_text(" ".join(COLUMNS))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def pull_rows(*rows):
        lines = ("\x1f".join(str((GOOD | row).get(name, "")) for name in COLUMNS) + "\n" for row in rows)
        (tmp_path / "rows").write_text("".join(lines))
        pull(store, "north", 30, START, counts := ReadCounts(), since=START - HOUR)
        refresh_all_features(store)
        with store.transaction() as connection:
            return {run.job_id: run for run in read_runs(connection)}, counts

    return pull_rows


def test_no_size_of_row_or_job_stops_a_pull(pull_rows, monkeypatch):
    monkeypatch.setattr(accounting, "MAX_STEPS", 100)
    runs, counts = pull_rows(
        {"JobID": 1, "SubmitLine": f"sbatch --wrap {'hunter2 ' * 500_000} --signal=USR1@600"},
        {"JobID": 2, "JobName": "a\nb", "SubmitLine": "sbatch --wrap " + "9|hunter2\n\n" * 50_000 + " --deadline 9:00"},
        {"JobID": 3},
        *({"JobID": f"3.{step}", "User": "", "MaxRSS": "1G"} for step in range(200)),
        {"JobID": 4},
    )
    facts = [(run.uses_signal, run.has_deadline) for run in runs.values()]
    assert facts == [(True, False), (False, True), (False, False), (False, False)]
    assert (runs["2"].name, runs["3"].peak_memory_mib, counts.skipped.total()) == ("a\nb", None, 1)
    assert "hunter2" not in f"{runs} {counts}"


def test_a_window_of_unreadable_jobs_is_reported_and_passed(pull_rows):
    runs, counts = pull_rows(*({"JobID": number, "NCPUS": "1.000"} for number in range(1500)))
    assert (runs, counts.skipped) == ({}, {"unreadable count": 1500})


NUMBERS = st.sampled_from([0, 1, 2**31 - 1, 2**31, 2**32 - 2, 2**63, 2**64 - 2, 10**19, 10**400, -1])
FORMS = ["{}", "{}M", "{}P", "{}Pc", "{}-00:00:00", "{}:00:00", "cpu={0},mem={0}P,node={0}", "1_[{}]", "1.{}"]
FORMS += ["slurmfit:67f3a2a089051f66ea:121f617450a28f4c:m{0}c-{0}:t9999999-9999999"]
CELLS = st.builds(str.format, st.sampled_from(FORMS), NUMBERS) | st.text(st.characters(codec="utf-8"), max_size=9)
JOB_IDS = itertools.count(100)
ODD_ROWS = st.dictionaries(st.sampled_from([name for name in COLUMNS if name != "Cluster"]), CELLS, max_size=3)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(ODD_ROWS, ODD_ROWS), min_size=10, max_size=20))
def test_no_value_blocks_the_rows_behind_it(pull_rows, pairs):
    rows = []
    for job, step in pairs:
        number = next(JOB_IDS)
        rows += [{"JobID": number} | job, {"JobID": f"{number}.0", "User": ""} | step]
    last = str(next(JOB_IDS))
    assert last in pull_rows(*rows, {"JobID": last})[0]
