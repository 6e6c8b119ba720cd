"""`hook install` and `doctor` on the scripts that sites already have."""

import os
import subprocess

import pytest

from job_submit.cli.checks.hook import check_hook
from tests.support.lua import GOOD, VERSIONS, ScriptedServer, interpreter, submit
from tests.support.site_hooks import OPEN_ENDED, PLAIN, RETURNING, SCRIPTS, write_site_hook

ATTACH = b'dofile("DIR/slurmfit.lua").attach()\n'
CALLS_ADJUST = b"""local slurmfit = dofile("DIR/slurmfit.lua")
function slurm_job_submit(job) return slurmfit.adjust(job) end
function slurm_job_modify() return slurm.SUCCESS end
"""
FIRST_RELEASE = b"""-- Keep these lines last, so that slurmfit sees each job as this file leaves it.
local slurmfit_ok, slurmfit_problem = pcall(function() dofile("DIR/slurmfit.lua").attach() end)
if not slurmfit_ok then pcall(slurm.log_info, "slurmfit is not loaded: %s", tostring(slurmfit_problem)) end
"""


def append_output(site):
    with (site.directory / "job_submit.lua").open("ab") as file:
        subprocess.run(site.command("hook", "install", site.directory), stdout=file, stderr=file, check=True)


def assert_works(path, server, with_slurmfit=True):
    for version in VERSIONS:
        server.requests.clear()
        banned, other = submit(path, {"name": "banned"}, {}, version=version)
        assert (banned["result"], other["result"]) == (1, 0)
        assert (other["time_limit"], len(server.requests)) == ((5, 1) if with_slurmfit else (120, 0))


def doctor(site, version="5.4"):
    site.write("job_submit_lua.so", f"liblua{version}.so")
    settings = {"SLURM_CONF": str(site.directory / "slurm.conf"), "PluginDir": str(site.directory)}
    return next(check_hook(settings, site.config))


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_output_can_be_appended_to_any_script_and_edit_completes_the_job(site, name):
    path, server = write_site_hook(site.directory, SCRIPTS[name]), ScriptedServer(site.socket, GOOD)
    append_output(site)
    assert_works(path, server, with_slurmfit=name in OPEN_ENDED)
    assert doctor(site).status == ("ok" if name in OPEN_ENDED else "problem")
    site.run("hook", "install", "--edit", ".")
    assert_works(path, server)
    assert doctor(site, "5.1").status == "ok"


def test_appending_to_no_script_makes_a_whole_one(site):
    append_output(site)
    append_output(site)
    assert doctor(site).status == "ok"


@pytest.mark.root
def test_an_edit_keeps_a_backup_the_owner_the_mode_and_a_link_and_is_made_once(site):
    link = write_site_hook(site.directory, RETURNING["return"])
    link.symlink_to(path := link.rename(site.directory / "managed.lua"))
    os.chown(path, 12, 34)
    path.chmod(0o640)
    assert "Added slurmfit" in site.run("hook", "install", "--edit", ".").stdout
    edited = path.read_bytes()
    assert "Added slurmfit" not in site.run("hook", "install", "--edit", ".").stdout
    (backup,) = site.directory.glob("*.bak")
    assert (backup.read_bytes(), path.read_bytes(), link.is_symlink()) == (RETURNING["return"], edited, True)
    assert edited.endswith(RETURNING["return"])
    assert {(each.st_uid, each.st_gid, each.st_mode & 0o777) for each in (path.stat(), backup.stat())} == {
        (12, 34, 0o640)
    }


def test_an_edit_replaces_the_first_releases_lines_and_survives_the_modules_removal(site):
    path = write_site_hook(site.directory, PLAIN + b"do return end\n" + FIRST_RELEASE)
    site.run("hook", "install", "--edit", ".")
    assert_works(path, server := ScriptedServer(site.socket, GOOD))
    path.with_name("slurmfit.lua").unlink()
    assert_works(path, server, with_slurmfit=False)
    assert doctor(site).status == "problem"


def test_an_edit_goes_after_a_byte_order_mark(site):
    write_site_hook(site.directory, b"\xef\xbb\xbf" + RETURNING["return"])
    site.run("hook", "install", "--edit", ".")
    assert doctor(site).status == "ok"


@pytest.mark.parametrize(("script", "fails"), [(CALLS_ADJUST, False), (b"function (", True)], ids=["adjust", "broken"])
def test_a_script_that_is_broken_or_calls_slurmfit_itself_is_not_edited(site, script, fails):
    before = (path := write_site_hook(site.directory, script)).read_bytes()
    assert ("not valid Lua" in site.run("hook", "install", "--edit", ".", fails=fails).stderr) == fails
    assert path.read_bytes() == before


DIAGNOSES = {
    "first release": (PLAIN + FIRST_RELEASE, "ok", "slurmfit.lua"),
    "calls adjust": (CALLS_ADJUST, "ok", "slurmfit.lua"),
    "rejects the trial": (PLAIN.replace(b"==", b"~=") + ATTACH, "ok", "slurmfit.lua"),
    "adjusts some": (CALLS_ADJUST.replace(b"return slurmfit", b"return job.qos and slurmfit"), "warning", "trial job"),
    "needs a program": (b"x = io.popen('id'):read() + 1\n" + PLAIN + ATTACH, "warning", "cannot tell"),
    "lines after return": (RETURNING["return"] + FIRST_RELEASE, "problem", "does not load under Lua 5.1"),
    "another Lua": (b"x = 7 // 2\n" + PLAIN + ATTACH, "problem", "does not load under Lua 5.1"),
    "missing module": (b"require 'absent'\n" + PLAIN + ATTACH, "problem", "'absent' not found"),
    "returns an error": (PLAIN + ATTACH + b"return slurm.ERROR", "problem", "returns -1"),
    "no modify": (ATTACH, "problem", "does not define slurm_job_modify"),
    "mention": (OPEN_ENDED["mention"], "problem", "does not call"),
    "attached too early": (ATTACH + PLAIN, "problem", "does not call"),
    "twice": (CALLS_ADJUST + ATTACH, "problem", "more than once"),
}


@pytest.mark.parametrize("name", DIAGNOSES)
def test_doctor_says_whether_a_script_loads_and_calls_slurmfit(site, name):
    script, status, words = DIAGNOSES[name]
    site.run("hook", "install", ".")
    write_site_hook(site.directory, script)
    found = doctor(site, "5.1")
    assert (found.status, words in found.found) == (status, True), found


@pytest.mark.parametrize("version", VERSIONS)
def test_doctors_trial_takes_c_modules_and_has_no_side_effects(site, version):
    interpreter(version)
    effects = b"""require("mime.core").b64("x")
    print("loading")
    assert(io.open("DIR/made", "a")):write("x")
    os.execute("echo > DIR/made")
    os.remove("DIR/rules.lua")
    """
    write_site_hook(site.directory, effects + PLAIN)
    site.run("hook", "install", "--edit", ".")
    assert doctor(site, version).status == "ok"
    assert [(site.directory / name).exists() for name in ("made", "rules.lua")] == [False, True]
