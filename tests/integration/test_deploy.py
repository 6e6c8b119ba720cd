"""The wheel, the packages, the units and the alert rules."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.exports import SACCT
from tests.support.waiting import needs

ROOT = Path(__file__).parents[2]
UNITS = sorted((ROOT / "deploy").rglob("*.service"))
# A throw-away view of this system, with no network, in which a package can really be installed.
INSTALL = """
set -e -o pipefail
mount -t tmpfs tmpfs layers
for directory in etc opt usr var; do
    mkdir layers/$directory layers/$directory.work
    mount -t overlay none -o lowerdir=/$directory,upperdir=layers/$directory,workdir=layers/$directory.work /$directory
done
mount -t tmpfs tmpfs /run
dpkg -i slurmfit-agent_*.deb
mkfifo layers/log
slurmfit-agent 2>layers/log &
head -n 1 layers/log
kill $!
wait $!
dpkg -i slurmfit_*.deb
slurmfit config check
slurmfit mode enforce >/dev/null
grep '^mode' /etc/slurmfit/slurmfit.toml | tr '\\n' ';'
runuser -u slurmfit -- slurmfit demo --runs=300 --html /var/lib/slurmfit/demo.html
sed -i /^database/d /etc/slurmfit/slurmfit.toml
slurmfit ingest $EXPORT
slurmfit jobs --parquet layers/jobs.parquet
slurmfit ingest layers/jobs.parquet
/opt/slurmfit/bin/python -c 'import psycopg; print("libpq through", psycopg.pq.__impl__)'
grep '^==== ' /usr/share/doc/slurmfit/NOTICES
stat -c '%U %G %a' /run/slurmfit
COMP_WORDS='slurmfit rep' COMP_CWORD=1 _SLURMFIT_COMPLETE=bash_complete slurmfit
systemd-analyze verify /usr/lib/systemd/system/slurmfit-*.service /usr/lib/systemd/system/slurmfit-*.timer
for unit in /usr/lib/systemd/system/slurmfit-*.service; do
    # Out of 100. The digest runs sendmail, which is setuid, and the node's two units are root.
    case $unit in *-digest.*) most=85 ;; *-plugin.* | *-agent.*) most=40 ;; *) most=25 ;; esac
    systemd-analyze security --offline=true --threshold=$most $unit | tail -n 1
done
find layers/etc -path '*/slurm/*' -o -name 'slurmfit-*' ! -name slurmfit-agent.service | sed 's/^/switched on: /'
dpkg --purge slurmfit slurmfit-agent
test ! -e /opt/slurmfit -a ! -e /opt/slurmfit-agent
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert not result.returncode, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    needs("bash", "cc", "dpkg", "dpkg-deb", "rpmbuild", "pg_config", "/usr/bin/python3.11", root=True)
    directory = tmp_path_factory.mktemp("packages")
    environment = os.environ | {"BUILD_PYTHON": sys.executable, "PYTHON": "/usr/bin/python3.11"}
    run(ROOT / "deploy/packaging/build.sh", directory, "deb", "rpm", env=environment)
    yield directory
    shutil.rmtree(directory)


@pytest.mark.root
def test_the_deb_installs_without_a_network_runs_and_switches_on_only_the_agent(packages):
    needs("unshare", "mount", "runuser", "systemd-analyze", "systemd-sysusers", "systemd-tmpfiles")
    (packages / "layers").mkdir()
    environment = os.environ | {"EXPORT": str(SACCT / "cases/001-reqmem-per-cpu.txt")}
    output = run("unshare", "--mount", "--net", "bash", "-c", INSTALL, cwd=packages, env=environment)
    assert "libpq through c\n" in output and "==== numpy " in output
    assert '\nmode = "enforce";This history' in output
    assert "/etc/slurmfit/slurmfit.toml: valid; shadow mode" in output
    assert "slurmfit: memory 8G ->" in output
    assert "sampling the jobs under" in output
    assert "slurmfit slurm 2750" in output
    assert "plain,replay" in output
    assert output.count("Overall exposure level") == len(UNITS)
    assert "switched on" not in output


@pytest.mark.root
def test_the_agents_package_has_only_three_libraries(packages):
    (deb,) = packages.glob("slurmfit-agent_*.deb")
    libraries = set(re.findall(r"site-packages/(\w+)-[^/]*dist-info", run("dpkg-deb", "-c", deb)))
    assert libraries == {"slurmfit", "click", "msgspec", "nvidia_ml_py"}


@pytest.mark.parametrize(
    ("name", "step"), [("slurmfit", "systemd-sysusers"), ("slurmfit-agent", "slurmfit-agent.service")]
)
@pytest.mark.root
def test_the_rpm_has_the_same_files(packages, name, step):
    needs("rpm")
    (rpm,), (deb,) = packages.glob(f"{name}-[0-9]*.rpm"), packages.glob(f"{name}_*.deb")
    in_deb = {line.split(None, 5)[5][1:] for line in run("dpkg-deb", "-c", deb).splitlines() if line[0] == "-"}
    assert in_deb <= set(run("rpm", "-qlp", rpm).splitlines())
    assert step in run("rpm", "-qp", "--scripts", rpm)


def test_the_wheel_and_an_install_from_git_are_pure_python_and_have_every_file(tmp_path):
    """The deb is built from such a wheel, and its test runs the demonstration."""
    needs("git")
    copy, target, ignored = tmp_path / "copy", tmp_path / "installed", ("__pycache__", "*_cache", "*.egg-info")
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".git", ".venv", "tests", "dist", "build", *ignored))
    packages = ("feature_store", "trainer", "job_submit")
    sources = {str(path.relative_to(copy)) for name in packages for path in (copy / name).rglob("*") if path.is_file()}
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *arguments, cwd=copy)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", copy)
    (wheel,) = copy.glob("dist/*.whl")
    assert wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == sources
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    run(*pip, "--target", target, f"git+{copy.as_uri()}")
    assert [name for name in sources if not (target / name).exists()] == []
    options = {"cwd": "/", "env": os.environ | {"PYTHONPATH": str(target)}}
    assert str(target) in run(sys.executable, "-c", "import job_submit; print(job_submit.__file__)", **options)
    assert "replay" in run(target / "bin/slurmfit", "--help", **options)


def test_the_alert_rules_fire_when_they_should():
    needs("promtool")
    assert "SUCCESS: 7 rules" in run("promtool", "check", "rules", ROOT / "deploy/monitoring/alerts.yml")
    assert "SUCCESS" in run("promtool", "test", "rules", ROOT / "deploy/monitoring/alerts_test.yml")
