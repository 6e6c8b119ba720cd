"""The reports, in headless Chromium."""

import os
import re
import shutil
import subprocess
import time

import pytest

from job_submit.cli.demo.history import HEADER, KINDS
from tests.support.site import Site
from tests.support.waiting import needs

HOSTILE = "<script>document.title='run'</script><img src=x onerror=alert(1)>"
SECTIONS = ("Harm", "Savings over time", "How wrong requests are", "Predicted against actual risk", "Largest wasters")
SECTIONS += ("node-days", "Waste left, by reason", "idle CPUs, by account", "Idle GPUs")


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
        (["report"], 8, (*SECTIONS, "control group</td>", "#SBATCH --mem=", "&lt;script&gt;")),
        (["report", "-u", "user1"], 8, ("Report for user1",)),
        (["report", "-j", "9001"], 2, ("Job 9001", "Chance of needing more memory")),
        (["replay", "history.psv"], 8, (*SECTIONS, "krr_14_day_max", "Simulated queue", "&lt;script&gt;")),
        (["tune"], 1, ("max_killed = 0.005", "loans: evicted")),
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


def test_a_report_prints_to_a_few_pages(site):
    needs("pdftotext")
    site.run("report", "--html", "page.html")
    browse(site.directory / "page.html", f"--print-to-pdf={site.directory}/page.pdf", "--no-pdf-header-footer")
    text = subprocess.run(["pdftotext", site.directory / "page.pdf", "-"], capture_output=True, text=True).stdout
    assert [section for section in SECTIONS if section not in text] == []
    assert text.count("\f") <= 5
