"""The reports, in headless Chromium."""

import html
import os
import re
import shutil
import subprocess
import time
from contextlib import closing

import pytest

from feature_store.db.store import Store
from job_submit.cli.demo.history import HEADER, KINDS
from tests.support.site import Site
from tests.support.timelines import healthy_run, node_report, store_with_reports
from tests.support.waiting import needs

HOSTILE = "<script>document.title='run'</script><img src=x onerror=alert(1)>"
SECTIONS = ("Harm", "Waits", "Use against requests and limits", "Predicted against actual risk", "should ask for less")
SECTIONS += ("Each way to lower a request", "node-days", "idle CPUs, by user")


@pytest.fixture(scope="module")
def site():
    kinds = (*KINDS, KINDS[-1]._replace(name=HOSTILE))
    with Site(cluster="demo", mode="enforce", require_guardian=False, burst=100, control_share=0.3) as site:
        site.learn(kinds=kinds).pretend_slurm().serve()
        rows, now = [HEADER + "|AdminComment"], int(time.time())
        for number in range(9001, 9041):
            _, memory, minutes, marker, _ = site.ask().split(" ", 4)
            request = f"{minutes[1:] or 120}|1|4||{memory[1:-1] or 8192}M"
            rows.append(f"{number}|user1|proj|main|COMPLETED|{now}|{now}|{now + 70}|70|{request}||02:00|align|{marker}")
            rows.append(f"{number}.batch||proj||COMPLETED|{now}|{now}|{now + 70}|70||1|4|1||204800K|02:00|batch|")
        site.run("ingest", site.write("new.psv", rows))
        with closing(Store(site.config.database_url)) as store:
            watched = healthy_run(9001, submit_time=now, elapsed_s=70)
            store_with_reports(store, [], [node_report(watched, memory_mib=200, cpus=1)])
        yield site


def browse(path, *options):
    needs("chromium")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update"
    command = [shutil.which("chromium"), *flags.split(), "--disable-sync", f"--user-data-dir={path.parent}/browser"]
    command += ["--no-sandbox"] * (os.geteuid() == 0)
    return subprocess.run([*command, *options, path.as_uri()], capture_output=True, text=True, timeout=120).stdout


@pytest.mark.parametrize(
    ("arguments", "plots", "words"),
    [
        (["report"], 4, (*SECTIONS, "Work gained", "#SBATCH --mem=", "&lt;script&gt;")),
        (["report", "-u", "user1"], 3, ("Report for user1",)),
        (["report", "-j", "9001"], 4, ("Job 9001", "Chance of needing more memory", "requested 8G", "Idle cores")),
        (["replay", "history.psv"], 4, (*SECTIONS, "most in 14 days", "Simulated queue", "&lt;script&gt;")),
        (["tune"], 1, ("max_killed = 0.005", "loans: paused")),
        (["report", "-u", HOSTILE], 0, ("Report for &lt;script&gt;", "There is nothing to show")),
    ],
    ids=["site", "user", "job", "replay", "tune", "no jobs"],
)
def test_a_page_is_self_contained_has_its_plots_and_runs_no_users_text(site, arguments, plots, words):
    site.run(*arguments, "--html", "page.html")
    document = browse(site.directory / "page.html", "--dump-dom")
    assert document.count("<svg") == plots
    assert [word for word in words if word not in document] == []
    assert "<title>slurmfit: " in document
    assert not re.search(r'<script|<img|<link|(src|href)="[^#]', document)


def text_of(path):
    needs("pdftotext")
    return subprocess.run(["pdftotext", path, "-"], capture_output=True, text=True).stdout


def test_a_report_prints_to_one_page_and_its_own_pdf_opens_with_the_same_and_has_the_rest(site):
    site.run("report", "--html", "page.html", "--pdf", "own.pdf")
    browse(site.directory / "page.html", f"--print-to-pdf={site.directory}/page.pdf", "--no-pdf-header-footer")
    printed, own = text_of(site.directory / "page.pdf"), text_of(site.directory / "own.pdf")
    assert printed.count("\f") == 1
    for first_page in (printed, own.partition("\f")[0]):
        assert all(words in first_page for words in ("Work gained", "Waits", "Harm", "Busy CPUs", "with slurmfit"))
        assert "Reach" not in first_page
    page = (site.directory / "page.html").read_text()
    labels = set(map(html.unescape, re.findall(r">([^<]+)</(?:h2|h3|dt|text)>", page)))
    assert {"Harm", "Reach", "Memory used"} < labels
    assert [label for label in (*labels, "<script>document") if label not in own] == []
    assert all(table.count("<tr>") > 2 for table in page.split("<table>")[1:])
