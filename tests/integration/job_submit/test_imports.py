import subprocess
import sys

import pytest

from tests.support.exports import SACCT


@pytest.mark.parametrize(
    "arguments",
    [["--help"], ["config", "check"], ["log"], ["jobs"], ["ingest", SACCT / "cases/001-reqmem-per-cpu.txt"]],
    ids=lambda arguments: arguments[0],
)
def test_a_command_that_needs_no_data_frame_does_not_wait_for_pandas(site, arguments):
    environment = site.environment | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = subprocess.run(site.command(*arguments), env=environment, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not {"pandas", "matplotlib", "fpdf"} & imported


def test_the_server_and_its_background_process_start_without_pandas():
    program = "import sys, job_submit.guardian.watcher, job_submit.server.daemon; print(*sys.modules)"
    imported = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "trainer.training.registry" in imported
    assert not {"pandas", "matplotlib"} & set(imported)


def test_the_agent_imports_only_the_libraries_of_its_package(site):
    site.environment = site.environment | {"PYTHONPROFILEIMPORTTIME": "1"}
    agent = site.start("agent").wait_for("sampling the jobs")
    imported = {line.split()[-1].partition(".")[0] for line in agent.log.splitlines() if "|" in line}
    assert "pynvml" in imported
    assert not {"numpy", "pandas", "lightgbm", "sqlalchemy", "psycopg", "sqlite3", "rich"} & imported
