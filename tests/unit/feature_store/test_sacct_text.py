"""Exports as people save, damage and cut them."""

import csv
import gzip
import io
import json
import re
import subprocess
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from feature_store.errors import SlurmfitError
from feature_store.readers import accounting, chunks
from feature_store.readers.columns import EXPORT_COMMAND
from feature_store.readers.rows import MAX_LINE_LENGTH, MAX_LINES_IN_ROW
from feature_store.units import format_mib, format_seconds, parse_mib, parse_seconds
from tests.support.exports import SACCT, read

COLUMNS = (
    "JobID User JobName State Submit Start End Elapsed Timelimit NNodes NCPUS NTasks AllocTRES ReqMem MaxRSS".split()
)
TIMES = ["2025-03-03T08:00:00", "2025-03-03T08:01:00", "2025-03-03T08:31:00", "00:30:00"]


def rows_of(number, name="fit", peak="900000K"):
    tres = "cpu=2,mem=4G,node=1"
    return [
        [f"{number}", "ada", name, "COMPLETED", *TIMES, "02:00:00", "1", "2", "", tres, "4G", ""],
        [f"{number}.batch", "", "batch", "COMPLETED", *TIMES, "", "1", "2", "1", tres, "", "4096K"],
        [f"{number}.0", "", "solver", "COMPLETED", *TIMES, "", "1", "2", "2", tres, "", peak],
    ]


ROWS = [COLUMNS, *rows_of(1), *rows_of(2, "a, b"), *rows_of(3, peak="1.50G")]


def text_of(rows, delimiter="|", end="\n"):
    return "".join(delimiter.join(row) + end for row in rows)


def saved_by_spreadsheet(delimiter, quoting=csv.QUOTE_MINIMAL, rows=ROWS):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(rows)
    return file.getvalue()


CLEAN = text_of(ROWS)
VARIANTS = {
    "sacct -p": text_of(ROWS, end="|\n"),
    "tabs": text_of(ROWS, "\t"),
    "a long delimiter": text_of(ROWS, "@@"),
    "sacct's own commas": text_of(ROWS, ","),
    "gzip": gzip.compress(CLEAN.encode()),
    "commas": saved_by_spreadsheet(","),
    "semicolons, all quoted": saved_by_spreadsheet(";", csv.QUOTE_ALL),
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "no last newline": CLEAN.rstrip(),
    "a title and blank rows": "March jobs;;;\n\n" + saved_by_spreadsheet(";").replace("\r\n", "\r\n;;;;\r\n"),
    "header case": CLEAN.replace("JobID|User", "JOBID|user"),
    "padding": text_of(ROWS, " | "),
    "step 0 as a number": CLEAN.replace(".0|", "|"),
    "times with a space": CLEAN.replace("03T08", "03 08").replace("|00:30:00", "|0:30:00"),
    "a decimal comma": saved_by_spreadsheet(";").replace("1.50G", "1,50G"),
    "columns reversed": text_of([row[::-1] for row in ROWS]),
}


def test_the_clean_export():
    assert [(run.name, round(run.peak_memory_mib)) for run in read(CLEAN).runs] == [
        ("fit", 1762),
        ("a, b", 1762),
        ("fit", 3076),
    ]


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_reads_like_the_clean_export(name):
    reading = read(VARIANTS[name])
    assert reading.runs == read(CLEAN).runs
    assert not reading.counts.skipped


@pytest.mark.parametrize("end", ["\n", "|\n"])
def test_columns_can_be_named_for_an_export_with_no_header(end):
    assert read(text_of(ROWS[1:], end=end), columns=[f"{name}%30" for name in COLUMNS]).runs == read(CLEAN).runs


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (text_of([COLUMNS]), "no jobs"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.replace("2025-03-03T", "3/4/2025 "), "line 2 has '3/4/2025 08:01:00', .* --date-order"),
        (CLEAN.replace("2025-03-03T", "18/04/25 "), "more than one date"),
        (CLEAN.replace("2025-03-03T", "13/4/2025 ", 3).replace("2025-03-03T", "4/13/2025 "), "line 3 .* another order"),
        (CLEAN.replace("2025-03-03T", "3 Mar "), "line 2 has the unreadable time .* needs its year"),
        (re.sub("2025-03-03T[0-9:]*", "3 Mar 2025", CLEAN), "unreadable time .* time of day"),
        (re.sub("2025-03-03T([0-9:]*)", r"3 Mar 2025 \1 AEST", CLEAN), "unreadable time"),
        (CLEAN.replace("1.50G", "1.500"), "line 10 has '1.500', .* thousands"),
        (CLEAN.replace("02:00:00", "02:00"), "line 2 has '02:00', which may be hours or minutes"),
        (CLEAN.replace("00:30:00", "0.0208333"), "unreadable duration"),
        ("JobID|JobName|State\n1|a|COMPLETED\n", "no User or Submit or Elapsed column"),
        (CLEAN + "x" * (MAX_LINE_LENGTH + 1), "line 11 is longer"),
        ('{"jobs": [{', "not valid JSON"),
        (b"\x1f\x8bnot gzip at all", "compression"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_refusal_names_its_cause(content, cause):
    with pytest.raises(SlurmfitError, match=cause):
        read(content)


def test_a_job_with_too_many_steps_loses_only_its_peak(monkeypatch):
    monkeypatch.setattr(accounting, "MAX_STEPS", 3)
    killed = [*ROWS[3][:3], "OUT_OF_MEMORY", *ROWS[3][4:]]
    runs, counts = read(text_of([*ROWS[:4], *ROWS[3:4] * 3, killed, *ROWS[4:]]))
    assert (runs[0].peak_memory_mib, runs[0].out_of_memory, runs[1:]) == (None, True, read(CLEAN).runs[1:])
    assert counts.skipped_lines() == ["skipped 1, the peak of a job with over 3 steps: line 2"]


@pytest.mark.parametrize(
    "last", [["SubmitLine", "JobName"], ["SubmitLine", "Comment", "JobName"], ["JobName", "SubmitLine"]]
)
@pytest.mark.parametrize("script", ["a|hunter2", "a|b|hunter2|c\nhunter2", "a\n" * 300 + "hunter2|hunter2"], ids=len)
def test_no_piece_of_a_submit_line_is_kept_or_shown(last, script):
    texts = {"SubmitLine": f"sbatch --signal=USR1 --wrap {script}", "JobName": "fit", "Comment": ""}
    rows = [["JobID", "User", "State", "Submit", "Elapsed", *last]]
    rows += [[f"{n}", "ada", "COMPLETED", TIMES[0], TIMES[3], *(texts[name] for name in last)] for n in (1, 2)]
    runs, counts = read(text_of(rows))
    assert "hunter2" not in f"{runs} {counts.skipped_lines()}"
    jobs, lines_skipped = [("1", "fit", True), ("2", "fit", True)], 0
    if script.count("\n") > MAX_LINES_IN_ROW:
        # Such a row is whole only if its other cells are on its first line.
        jobs, lines_skipped = (jobs, 200) if last[-1] == "SubmitLine" else ([], 602)
    assert [(run.job_id, run.name, run.uses_signal) for run in runs] == jobs
    assert counts.skipped == Counter({"not a whole row": lines_skipped})


@pytest.mark.parametrize("column", ["SubmitLine", "Comment", "AdminComment", "WorkDir"])
def test_no_message_quotes_a_cell_that_may_be_a_piece_of_private_text(column):
    header = f"JobID|User|State|Submit|Elapsed|{column}|ReqMem\n"
    torn = f"1|ada|COMPLETED|{TIMES[0]}|{TIMES[3]}|/a|hunter2\n"
    with pytest.raises(SlurmfitError, match=r"line 2 has the unreadable size \(not shown\)"):
        read(header + torn)
    counts = read(header + torn + torn.replace("hunter2", "4G")).counts
    assert counts.skipped_lines() == ["skipped 1, unreadable size: line 2 (not shown)"]


@pytest.mark.parametrize("padding", range(3))
def test_broken_json_is_not_quoted(padding):
    with pytest.raises(SlurmfitError, match="not valid JSON") as error:
        read('{"jobs": [{"submit_line": "' + "€" * 30 + "x" * padding + ' hunter2" oops')
    assert "hunter2" not in str(error.value)


def test_the_recommended_export_has_no_command_lines_and_keeps_comments_out_of_names():
    assert f"{EXPORT_COMMAND} > history.psv" in (SACCT.parents[2] / "docs/replay.md").read_text()
    echoed = subprocess.check_output(["bash", "-c", f"printf '%s\\n' {EXPORT_COMMAND}"], text=True).split("\n")
    columns = echoed[echoed.index("-o") + 1].split(",")
    assert not {"SubmitLine", "WorkDir"} & set(columns)
    (delimiter,) = [word.removeprefix("--delimiter=") for word in echoed if word.startswith("--delimiter=")]
    cells = dict(zip(COLUMNS, ROWS[1], strict=True)) | {"Comment": "a|hunter2", "AdminComment": "b|hunter2"}
    (run,) = read(text_of([columns, [cells.get(name, "") for name in columns]], delimiter)).runs
    assert run.name == "fit"
    assert "hunter2" not in str(run)


def test_a_bad_row_is_reported_and_shifts_no_other():
    rows = [
        COLUMNS,
        *rows_of(1, peak="lots"),
        rows_of(2)[0][:5],
        *rows_of(2)[1:],
        *rows_of(3),
        ["rubbish"],
        *rows_of(4),
    ]
    runs, counts = read(text_of(rows))
    assert [(run.job_id, run.peak_memory_mib and round(run.peak_memory_mib)) for run in runs] == [
        ("1", None),
        ("3", 1762),
        ("4", 1762),
    ]
    assert set(counts.skipped_lines()) == {
        "skipped 1, unreadable size: line 4 ('lots')",
        "skipped 2, not a whole row: line 5, line 11",
        "skipped 2, a step that does not follow its job's row: line 6, line 7",
    }


def test_a_file_cut_anywhere_inside_a_row_keeps_only_whole_jobs():
    whole = read(CLEAN).runs
    last_row = CLEAN.rindex("\n", 0, -1) + 1
    # A row that ends just before its last cell cannot be told from one in which that cell is empty.
    for length in set(range(last_row + 1, len(CLEAN) - 1)) - {CLEAN.rindex("|") + 1}:
        assert read(CLEAN[:length]).runs == whole[:2], CLEAN[last_row:length]


def test_a_cut_gzip_or_json_file_keeps_its_complete_jobs():
    rows = [COLUMNS, *(row for number in range(1, 3000) for row in rows_of(number, peak=f"{number * 7919}K"))]
    packed, whole = gzip.compress(text_of(rows).encode()), read(text_of(rows)).runs
    runs, counts = read(packed[: len(packed) // 2])
    assert 500 < len(runs) < 2999
    assert runs == whole[: len(runs)]
    assert "the file is cut short" in counts.skipped
    content = (SACCT / "cases" / "041-json-24-05.json").read_bytes()
    assert [run.job_id for run in read(content[:-500]).runs] == ["1411", "1412"]


def test_steps_on_different_nodes_are_not_added():
    job, batch, step = rows_of(1)
    job[9] = "2"
    rows = [[*COLUMNS, "NodeList"], [*job, "n[1-2]"], [*batch, "n1"], [*step, "n1"], ["1.1", *step[1:], "n2"]]
    assert round(read(text_of(rows)).runs[0].peak_memory_mib) == 1762


def test_a_peak_is_not_trusted_where_most_of_the_job_went_unmeasured():
    job, batch, _ = rows_of(1)
    job[9] = "2"
    assert not read(text_of([COLUMNS, job, batch])).runs[0].peak_trusted
    assert not read(CLEAN.replace("NTasks", "Layout")).runs[0].peak_trusted


def test_exports_with_different_columns_can_follow_each_other():
    assert len(read(CLEAN + text_of([row[::-1] for row in [COLUMNS, *rows_of(9)]], ";")).runs) == 4


NAMES = st.text(st.sampled_from("ab1 |,;\"'%\\\né"), min_size=1, max_size=12).filter(lambda name: name == name.strip())


def is_unambiguous(name):
    """A delimiter between two quotes is just how a spreadsheet saves a name without those quotes."""
    return not (name[0] == name[-1] == '"' and "|" in name)


@given(st.lists(NAMES.filter(is_unambiguous), min_size=1, max_size=4), st.permutations(range(1, len(COLUMNS))))
def test_any_name_in_any_column_order_comes_back_whole(names, order):
    rows = [COLUMNS, *(row for number, name in enumerate(names, 1) for row in rows_of(number, name))]
    runs = read(text_of([[row[0], *(row[index] for index in order)] for row in rows])).runs
    assert [(run.job_id, round(run.peak_memory_mib or 0)) for run in runs] == [
        (str(n), 1762) for n in range(1, len(names) + 1)
    ]
    # A line of a name that holds only delimiters and quotes cannot be told from an empty row.
    assert all(run.name == name or "\n" in name for run, name in zip(runs, names, strict=True))
    assert all(
        run.name.split("\n")[0].strip() == name.split("\n")[0].strip() for run, name in zip(runs, names, strict=True)
    )


def check_damage(position, junk):
    line = CLEAN.count("\n", 0, position) + 1
    others = [run for index, run in enumerate(read(CLEAN).runs) if index != (line - 2) // 3]
    try:
        runs = read((CLEAN[:position] + junk + CLEAN[position:]).encode(errors="replace")).runs
    except SlurmfitError as error:
        # Only a value with two meanings stops the import.
        assert re.match(rf"export: line {line} has '[\d.]+G', whose point may mark thousands", str(error))
    else:
        assert [run for run in runs if run in others] == others
        # With a delimiter inside its id, a step's row reads as one more job's.
        assert len(runs) <= 3 + ("|" in junk)


@pytest.mark.parametrize("junk", ["x", "7", "|", '"', "\n", "\0"])
def test_one_stray_character_anywhere_below_the_header_changes_no_other_job(junk):
    for position in range(len(text_of([COLUMNS])), len(CLEAN) + 1):
        check_damage(position, junk)


@given(st.integers(len(text_of([COLUMNS])), len(CLEAN)), st.text(max_size=20))
def test_any_damage_to_a_row_changes_no_other_job(position, junk):
    check_damage(position, junk)


@given(st.integers(0, len(text_of([COLUMNS])) - 1), st.text(st.characters(exclude_characters="|\r\n"), max_size=20))
def test_a_damaged_header_gives_every_job_or_a_message_with_the_fix(position, junk):
    try:
        runs = read((CLEAN[:position] + junk + CLEAN[position:]).encode(errors="replace")).runs
    except SlurmfitError as error:
        assert re.match(r"export: .*\. (Export|Save) ", str(error))
    else:
        assert [(run.job_id, run.user) for run in runs] == [("1", "ada"), ("2", "ada"), ("3", "ada")]


@given(st.integers(0, 10**8), st.integers(1, 10**8))
def test_sizes_and_durations_survive_printing(seconds, mib):
    assert parse_seconds(format_seconds(seconds)) == seconds
    assert parse_mib(format_mib(mib)) == mib


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 5400), ("1:30", 90), ("2-3", 183600), ("2-3:04", 183840), ("05:01.250", 301)]
)
def test_every_spelling_of_a_duration(text, seconds):
    assert parse_seconds(text) == seconds


@pytest.mark.parametrize(
    "ending", ["", "JobID|State|User|Submit|End\n900|FAILED|bo|1741000000|1741000060\n" * 40, "901|ada|cu"]
)
def test_an_export_read_in_chunks_equals_one_read_whole(monkeypatch, ending):
    names = ["fit", "a|b", "two\nlines", 'say "x"']
    rows = [
        row
        for number in range(1, 200)
        for row in rows_of(number, names[number % 4], "?!" if number % 31 == 0 else "9K")
    ]
    lines = text_of([COLUMNS, *rows]).splitlines(keepends=True)
    lines[300:300] = ["torn|row\n", "\n", lines[0]]
    text = "".join(lines) + ending
    whole = read(text)
    monkeypatch.setattr(chunks, "CHUNK_CHARACTERS", 700)
    parts = read(text)
    assert len(whole.runs) > 190
    assert whole.counts.skipped.total() > 5
    assert parts == whole


def fixed_width(rows, **widths):
    """As sacct prints it without -P."""
    sizes = [widths.get(name, 20) for name in rows[0]]
    lines = [rows[0], ["-" * size for size in sizes], *rows[1:]]
    cut = ([c if len(c) <= size else c[: size - 1] + "+" for c, size in zip(row, sizes, strict=True)] for row in lines)
    return "".join(" ".join(map(str.rjust, row, sizes)) + " \n" for row in cut)


@pytest.mark.parametrize("width", range(11, 18))
def test_steps_are_known_however_much_of_their_ids_is_cut(width):
    job, batch, step = rows_of("24000121_77")
    extern = ["24000121_77.extern", "", "extern", "OUT_OF_MEMORY", *batch[4:-1], "0"]
    rows = [COLUMNS, job, batch, extern, step]
    assert read(fixed_width(rows, JobID=width, AllocTRES=30)).runs == read(text_of(rows)).runs


def test_a_step_that_cannot_be_named_costs_the_peak():
    rows = [[*row[:2], *row[3:]] for row in [COLUMNS, *rows_of("24000121_7")]]
    (run,), counts = read(fixed_width(rows[:3], JobID=12))
    assert (run.peak_memory_mib, dict(counts.skipped)) == (None, {"unreadable step id": 1})


def test_a_cut_user_or_cluster_is_refused_and_other_cut_names_are_counted():
    rows = [["Cluster", *COLUMNS], ["northern-lights", *rows_of(1, "align_reads")[0]], ["a", *rows_of(2, "c++")[0]]]
    with pytest.raises(SlurmfitError, match=r"line 3 has the cluster 'northern-\+'"):
        read(fixed_width(rows, Cluster=10))
    with pytest.raises(SlurmfitError, match=r"line 2 has the user 'worksho\+'"):
        read(CLEAN.replace("ada", "worksho+"))
    assert [read(fixed_width(rows, JobName=width)).counts.cut_columns for width in (10, 11)] == [{"JobName"}, set()]


@pytest.mark.parametrize(
    ("written", "seconds"),
    [("0 days 00:30:00", 1800), ("1 day, 2:00:00", 93600), ("2 days", 172800), ("0 days 00:00:01.5", 1), ("NaT", None)],
)
def test_durations_as_pandas_and_python_write_them(written, seconds):
    (run,) = read(text_of([[*COLUMNS, "TotalCPU"], [*ROWS[1], written]]).replace("02:00:00", written)).runs
    assert (run.time_limit_s, run.cpu_time_s) == (seconds, seconds)


@pytest.mark.parametrize("peak", ["16384P", "0.01T"])
def test_a_wrapped_or_rounded_away_figure_costs_only_itself(peak):
    job, _, step = rows_of(1, peak=peak)
    (run,) = read(text_of([[*COLUMNS, "TotalCPU"], [*job, "213503982334-14:25:51"], [*step, ""]])).runs
    assert (run.peak_memory_mib, run.cpu_time_s, run.elapsed_s) == (None, None, 1800)


def test_json_reads_the_same_with_or_without_its_wrapper():
    content = (SACCT / "cases" / "041-json-24-05.json").read_bytes()
    whole, expected = json.loads(content), read(content).runs
    lines = "\n".join(map(json.dumps, whole["jobs"]))
    for text in (json.dumps(whole["jobs"], indent=1), lines, json.dumps([whole]), json.dumps(whole, sort_keys=True)):
        assert read(text).runs == expected
