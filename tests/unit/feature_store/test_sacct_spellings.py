"""Dates and numbers as spreadsheets save them, and memory as Slurm's releases print it."""

import json
from datetime import datetime, timedelta

import pytest

from tests.support.exports import SACCT, read

FIRST = datetime(2025, 4, 7, 10, 0, 13)


def export(time=datetime.isoformat, count=str, days=(0, 1, 11), job_id=str):
    lines = ["JobID;User;State;Submit;Start;ElapsedRaw;TimelimitRaw;NCPUS;ReqMem;MaxRSS"]
    for number, day in enumerate(days, 3141):
        submit, start = (time(FIRST + timedelta(days=day, hours=hours)) for hours in (0, 5))
        lines.append(f"{job_id(number)};ada;COMPLETED;{submit};{start};{count(3600)};{count(2880)};{count(4)};2G;")
        lines.append(f"{number}.batch;;COMPLETED;{start};{start};{count(3600)};;{count(4)};;{count(512_000_000)}")
    return "\n".join(lines) + "\n"


def written(form):
    return lambda time: time.strftime(form)


@pytest.mark.parametrize(
    "form",
    [
        "%Y/%m/%d %H:%M:%S",
        "%Y.%m.%d %H:%M:%S",
        "%-d %b %Y %H:%M:%S",
        "%d-%b-%y %H:%M:%S",
        "%A, %B %-d, %Y %-I:%M:%S %p",
        "%a %b %e %H:%M:%S UTC %Y",
        "%d.%m.%Y %H:%M:%S",
        "%d/%m/%Y %H:%M:%S",
        "%d/%m/%y %H:%M:%S",
        "%m-%d-%Y %H:%M:%S",
        "%-m/%-d/%y %-I:%M:%S %p",
        "%Y-%m-%d %I:%M:%S %p",
    ],
)
def test_a_date_reads_in_the_order_that_a_later_line_shows(form):
    assert read(export(written(form))) == read(export())


@pytest.mark.parametrize(
    ("form", "order"), [("%d/%m/%Y", "dmy"), ("%m/%d/%Y", "mdy"), ("%y/%m/%d", "ymd"), ("%d.%m.%Y", None)]
)
def test_an_order_that_no_line_shows_is_given_or_customary(form, order):
    assert read(export(written(f"{form} %T"), days=(0, 1)), date_order=order) == read(export(days=(0, 1)))


def test_a_spreadsheets_day_numbers():
    assert read(export(lambda time: f"{(time - datetime(1899, 12, 30)) / timedelta(1):.8f}")) == read(export())


@pytest.mark.parametrize(
    ("form", "marks"), [(",", ",."), (",", " ."), (",", "'."), (",.2f", ",."), (".1f", ".,"), (".3E", ",.")]
)
def test_counts_and_sizes(form, marks):
    assert read(export(count=lambda count: format(count, form).translate(str.maketrans(",.", marks)))) == read(export())


def test_an_exponent_is_read_unless_digits_were_lost():
    assert read(export().replace(";4;", ";4.0E+00;")) == read(export())
    assert read(export().replace("512000000", "5E+08")).counts.skipped == {"unreadable size": 3}


@pytest.mark.parametrize("form", [",", ".1f"])
def test_job_ids_as_numbers(form):
    assert read(export(job_id=lambda number: format(number, form))) == read(export())


@pytest.mark.parametrize(
    ("request_text", "mib"),
    [
        (f"{2**31 + 2000}Mn", 8000),
        (f"{2**63 + 2000}Mn", 8000),
        (f"{2**63 + 2000}M", 8000),
        ("2.00Pn", None),
        ("8589934592.00P", None),
    ],
)
def test_the_per_cpu_flag_is_no_part_of_a_request(request_text, mib):
    assert read(export().replace("2G", request_text)).runs[0].requested_memory_mib == mib


def test_json_with_the_flag_an_extern_kill_and_an_absurd_number():
    document = json.loads((SACCT / "cases/041-json-24-05.json").read_text())
    good = document["jobs"][0]
    good["tres"] = {"requested": [{"type": "cpu", "count": 4}, {"type": "mem", "count": 2**63 + 2000}]}
    good["steps"].append(good["steps"][0] | {"step": {"id": "1411.extern"}, "state": ["OUT_OF_MEMORY"]})
    document["jobs"] = [good | {"time": good["time"] | {"submission": 10**30}}, good]
    (run,), counts = read(json.dumps(document))
    assert (run.requested_memory_mib * run.nodes, run.out_of_memory) == (8000, False)
    assert counts.skipped == {"a number out of range": 1}
