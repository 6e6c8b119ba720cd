"""A job's report: from the store, as a PDF, and through the advice service."""

import json
import os
import resource
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from falcon.testing import TestClient as Client

from feature_store.db import schema
from feature_store.db.node_reports import write_reports
from feature_store.db.store import Store
from feature_store.errors import SlurmfitError
from feature_store.units import DAY
from job_submit.advice.munge import seal
from job_submit.advice.service import advice_app
from job_submit.config.loading import parse_config
from job_submit.reports import fonts
from job_submit.reports.document import Document, Part, Section, html_of
from job_submit.reports.files import write_report
from job_submit.reports.job_report import report_job
from job_submit.reports.pages import job_document
from job_submit.reports.pdf import pdf_of
from job_submit.reports.tables import Table
from tests.integration.job_submit.test_report import CAP, job, stored
from tests.support.runs import START
from tests.support.site import Site
from tests.support.timelines import healthy_run, node_report, store_with_reports
from tests.support.waiting import needs, until

USER, OTHER_USER = "daemon", "bin"
NAME = "<b>Привет</b> {nb} **x**\x1b[2J\n"


def report_on(store, reference, owner=None):
    with store.transaction() as connection:
        return report_job(connection, parse_config({}).settings, "demo", reference, owner).job


def poppler(program, content, *arguments):
    needs(program)
    return subprocess.run([program, *arguments], input=content, capture_output=True, check=True).stdout.decode()


def text_of(pdf):
    return " ".join(poppler("pdftotext", pdf, "-raw", "-", "-").split())


def test_each_run_of_a_rerun_job_has_its_own_booking_and_timeline(store):
    killed = job(1, CAP | {"job_id": "1", "user": "user1"}, applied_memory_mib=2048.0, killed_at_mib=2048.0)
    rerun = job(1, killed[1], submit_time=START + 4000, peak_memory_mib=6000.0)
    stored(store, killed, rerun)
    store_with_reports(store, [], [node_report(killed[0], memory_mib=2000), node_report(rerun[0], part=(0, 0.5))])
    report = report_on(store, "1")
    assert [(run.booked_memory_mib, run.timeline.series["memory_mib"].peak) for run in report.runs] == [
        (2048, 2000),
        (8192, 6144),
    ]
    assert report_on(store, report.decision.token) == report
    page = html_of(job_document(report))
    words = ("Timeline of run 2", "booked 2G", "requested 8G", "saw only part", "capped its memory from 8G to 2G")
    assert [each for each in words if each not in page] == []
    assert "<h1>Job 1</h1>\n<p>Job 1 was changed: slurmfit capped" in page


def test_a_job_that_has_not_ended_has_a_page_with_its_decision(store):
    stored(store, job(1, CAP | {"job_id": "1", "user": "user1"}))
    with store.transaction() as connection:
        connection.execute(schema.runs.delete())
    report = report_on(store, "1", "user1")
    page = html_of(job_document(report))
    assert "no finished run of it yet" in page
    assert "Memory per node: asked 8G" in page
    with pytest.raises(SlurmfitError, match="the store has no job 1 of eve"):
        report_on(store, "1", "eve")


def test_an_array_is_advised_by_the_tasks_that_needed_most(store):
    peaks, busy = [100, 5000, 100, 100], [1, 1, 3, 1]
    tasks = [
        healthy_run(7, job_id=f"7_{task}", peak_memory_mib=float(peaks[task]), cpu_time_s=3600 * busy[task])
        for task in range(4)
    ]
    store_with_reports(store, [*tasks, healthy_run(70)])
    array = report_on(store, "7")
    assert (array.parts, [(each.kind, each.job_id) for each in array.findings]) == (4, [("idle_cpus", "7_2")])
    assert "Timeline of 7_1, which used the most memory" in html_of(job_document(array))
    assert [each.kind for each in report_on(store, "7_3").findings] == ["idle_cpus", "unused_memory"]


def test_a_reused_id_means_the_latest_job_that_the_asker_may_see(store):
    old, _ = decided = job(1, CAP | {"job_id": "1", "user": "user1"})
    stored(store, decided)
    later = [healthy_run(1, submit_time=START + days * DAY, user=user) for days, user in ((9, "user1"), (20, "eve"))]
    store_with_reports(store, later)
    assert report_on(store, "1").user == "eve"
    own = report_on(store, "1", old.user)
    assert (own.user, own.run_count, own.decision) == (old.user, 1, None)
    assert "no node of this cluster has reported" in own.runs[0].why_no_timeline
    for reference in ("1", old.token, "%", "\0\ud800"):
        with pytest.raises(SlurmfitError, match="the store has no job"):
            report_on(store, reference, "mallory")


def test_a_report_that_came_after_its_run_is_said_to_wait_for_ingest(store):
    late, unreported = healthy_run(1), healthy_run(2, submit_time=START + DAY)
    store_with_reports(store, [late, unreported])
    with store.transaction() as connection:
        write_reports(connection, "demo", [("", node_report(late))])
    assert "after the next `slurmfit ingest`" in report_on(store, "1").runs[0].why_no_timeline
    assert "No agent has reported this run" in report_on(store, "2").runs[0].why_no_timeline
    store_with_reports(store, [])
    assert report_on(store, "1").runs[0].timeline.whole


def test_a_thousand_nodes_make_a_small_page(tmp_path):
    run, store = healthy_run(nodes=1000), Store(f"sqlite:///{tmp_path}/store.db")
    reports = [node_report(run, f"n{node}", points=8, cpus=7.9 if node == 617 else 0.01) for node in range(1000)]
    store_with_reports(store, [run], reports)
    report = report_on(store, "1")
    store.close()
    page = html_of(job_document(report))
    assert "One busy node among many" in page
    assert (page.count('<td class="">n'), report.runs[0].node_use[0].node) == (10, "n617")
    assert len(msgspec.json.encode(report)) < 10_000
    assert len(page) < 100_000


def test_any_text_stays_text_in_a_pdf(tmp_path, monkeypatch):
    # DejaVu lacks the rare letters, which STIX has. Neither has Chinese.
    rare, names = "\N{SCRIPT SMALL G}\N{MATHEMATICAL SCRIPT CAPITAL A}", [NAME, "W" * 5000, "a\n" * 500, "分"]
    monkeypatch.setattr(fonts, "_installed_fonts", lambda: [__file__, str(fonts.bundled_font("STIXGeneral"))])
    sections = [Section(Table("Names", ("name", "jobs"), [(name, "1") for name in names]), lines=[rare])]
    text = text_of(pdf_of(Document(NAME, [Part("Heading", "x" * 20_000, sections)])))
    words = (r"<b>Привет</b> {nb} **x**\x1b[2J", "W…", rare, r"\u5206")
    assert [each for each in words if each not in text] == []


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    page, link = tmp_path / "page", tmp_path / "link"
    page.write_text("old")
    page.chmod(0o640)
    link.symlink_to(page)
    write_report(link, b"new")
    assert (page.read_text(), page.stat().st_mode & 0o777, link.is_symlink()) == ("new", 0o640, True)
    for bad in (tmp_path / "absent/page", page / "page", tmp_path / ("x" * 300)):
        with pytest.raises(SlurmfitError, match="cannot write"):
            write_report(bad, b"newer")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        with pytest.raises(SlurmfitError, match="too large"):
            write_report(page, bytes(2**24 + 1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (page.read_text(), len(list(tmp_path.iterdir()))) == ("new", 2)


@pytest.fixture(scope="module")
def site():
    """Has a MUNGE of its own, and a job of each of two users."""
    needs("munged", "munge", "unmunge", "setpriv")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with Site(cluster="demo") as site:
        (programs := site.directory / "bin").mkdir()
        for name in ("munge", "unmunge"):
            (programs / name).symlink_to(shutil.which(name))
        files = {name: site.directory / f"munge.{name}" for name in ("socket", "key-file", "pid-file", "seed-file")}
        site.write(files["key-file"].name, os.urandom(64).hex()).chmod(0o600)
        site.configure(advice={"port": port, "munge_socket": str(files["socket"])})
        site.state.create()
        site.store = Store(site.config.database_url)
        own = healthy_run(1, user=USER, name=NAME, applied_memory_mib=7000.0)
        store_with_reports(site.store, [own, healthy_run(2, user=OTHER_USER)], [node_report(own, cpus=1)])
        options = [f"--{name}={path}" for name, path in files.items()]
        with subprocess.Popen([shutil.which("munged"), "--foreground", "--force", *options]) as munged:
            try:
                until(files["socket"].exists)
                yield site
            finally:
                munged.terminate()
                site.store.close()


@pytest.mark.root
def test_a_user_without_the_store_gets_the_pages_of_their_own_jobs(site):
    site.start("advise").wait_for("advising")
    (out := site.directory / "out").mkdir()
    out.chmod(0o777)
    site.run("report", "-j", "1.batch", "--pdf", out / "1.pdf", "--html", out / "1.html", user=USER)
    pdf = (out / "1.pdf").read_bytes()
    words = ("Job 1", r"<b>Привет</b> {nb} **x**\x1b[2J\n", "Idle cores", "Timeline", "booked 7000M", "allocated 8")
    assert [each for each in words if each not in text_of(pdf)] == []
    assert len(poppler("pdfimages", pdf, "-list", "-").splitlines()) == 2
    assert (out / "1.html").read_text() == html_of(job_document(report_on(site.store, "1")))
    (answer,) = site.json("report", "-j", "1", user=USER)
    assert (answer["jobs"], list(answer["by_user"]), answer["job"]["findings"][0]["kind"]) == (1, [USER], "idle_cpus")
    assert "the store has no job 2 of daemon" in site.refusal("report", "-j", "2", user=USER)
    assert "give -j JOBID alone" in site.refusal("report", "-j", "2", "-u", OTHER_USER, user=USER)


@pytest.mark.root
def test_a_login_to_the_database_is_enough_for_any_job(postgres):
    needs("setpriv")
    with Site(cluster="demo", database=postgres.new_database()) as site:
        store = Store(site.config.database_url)
        store_with_reports(store, [healthy_run(2, user=OTHER_USER)], [])
        store.close()
        assert list(site.json("report", "-j", "2", user=USER)[0]["by_user"]) == [OTHER_USER]


@pytest.mark.root
def test_the_text_has_the_findings(site):
    text = site.run("report", "-j", "1").stdout
    assert "Finding: Idle cores\n  The job kept 1.0 of its 8 CPUs busy" in text
    assert "\x1b" not in text
    assert "name the same file" in site.refusal("report", "--html", "out.pdf", "--pdf", "./out.pdf")


class HeldStore:
    """Keeps its first transaction waiting, as a large report would."""

    def __init__(self, store):
        self._store, self.entered, self.released = store, threading.Event(), threading.Event()

    def transaction(self):
        if not self.entered.is_set():
            self.entered.set()
            self.released.wait(60)
        return self._store.transaction()


@pytest.mark.root
def test_reports_take_one_thread_and_tell_nothing_of_other_users_jobs(site):
    store = HeldStore(site.store)
    client = Client(advice_app(site.config, store, "demo"))

    def post(route, job_id):
        body = seal(json.dumps({"job_id": job_id, "user": USER}).encode(), site.config.settings.advice.munge_socket)
        return client.simulate_post(f"/v1/{route}", body=body)

    with ThreadPoolExecutor() as pool:
        theirs = pool.submit(post, "report", "1")
        assert store.entered.wait(60)
        second, other_route = post("report", "1"), post("explain", "1")
        store.released.set()
    assert (second.status_code, "Retry-After" in second.headers, other_route.status_code) == (503, True, 422)
    absent = post("report", "9")
    assert (theirs.result().status_code, theirs.result().text) == (422, absent.text.replace("job 9", "job 1"))
