"""What the note in a rerun job's output may be written to. tests/slurm has the whole path."""

import os
import pwd
import subprocess
from types import SimpleNamespace

import pytest

from feature_store.marker import Change, Marker
from feature_store.resource import MEMORY
from job_submit.guardian.rerun_note import append_note
from tests.support.waiting import needs

OWNER = pwd.getpwnam("daemon")
MARKER = Marker("1" * 18, 1, Change(8192, 400), lent=True)
JOB = SimpleNamespace(raw_id="7", job_id="7", user=OWNER.pw_name, marker=MARKER)


@pytest.fixture
def note(site, monkeypatch):
    """Writes the note to a file of the site's directory, and waits for the process that does it."""
    needs("setpriv", "timeout", root=True)
    started, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *given, **options: started.append(start(*given, **options)))

    def write(name, uid=OWNER.pw_uid):
        facts = [str(uid), str(OWNER.pw_gid), "$(touch x)", "n1", "7", str(site.directory)]
        append_note(JOB, MEMORY, name, "", facts)
        return [process.wait() for process in started]

    return write


def owned(path, mode=0o644):
    path.touch()
    path.chmod(mode)
    os.chown(path, OWNER.pw_uid, OWNER.pw_gid)
    return path


def test_the_note_goes_to_the_owners_file_whatever_its_name(site, note):
    output = owned(site.directory / "$(touch x)-007.out")
    assert note("%x-%3j.out") == [0]
    assert "booked 400M of the 8G that you asked for" in output.read_text()


def test_nothing_is_written_where_the_owner_could_not_or_as_root(site, note):
    roots = site.write("roots", "")
    (site.directory / "link").symlink_to(roots)
    (site.directory / "closed").mkdir(0o700)
    files = [roots, owned(site.directory / "closed/own"), owned(site.directory / "read-only", 0o444)]
    os.mkfifo(site.directory / "fifo")
    owned(site.directory / "fifo")
    for name in ("link", "closed/own", "read-only", "fifo", "missing"):
        # A positive status below 124 is a refusal, and not the time limit.
        assert 0 < note(name)[-1] < 124
    assert len(note("roots", uid=0)) == 5
    assert [path.read_text() for path in files] == [""] * 3
    assert not (site.directory / "missing").exists()
