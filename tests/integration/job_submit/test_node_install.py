import os
import shutil
import subprocess
import sys

from job_submit.node.install import PLUGIN_NAME, PLUGSTACK_NAME
from tests.support.cluster import NEWEST, prefix_of
from tests.support.waiting import needs


def test_the_plugin_builds_with_no_warning_and_every_user_can_load_it(site, tmp_path):
    needs("cc", "as", "ld")
    # The compiler's own programs are on this PATH, and none of Slurm's.
    site.environment |= {"CC": "cc -Wall -Werror", "PATH": str(tmp_path)}
    for name in ("cc", "as", "ld"):
        (tmp_path / name).symlink_to(shutil.which(name))
    directory, before = tmp_path / "new/plugin", os.umask(0o077)
    try:
        result = site.run("node", "install", directory, "--slurm-prefix", prefix_of(NEWEST), "--min-ram-space", 64)
    finally:
        os.umask(before)
    assert f"for Slurm {NEWEST}." in result.stdout
    assert f"  include {directory}/slurmfit-plug*.conf\n" in result.stdout
    line = f"optional {directory / PLUGIN_NAME} min_ram_space=64 # Slurm {NEWEST}\n"
    assert (directory / PLUGSTACK_NAME).read_text() == line
    modes = [path.stat().st_mode & 0o777 for path in (directory.parent, directory, *directory.iterdir())]
    assert modes == [0o755, 0o755, 0o644, 0o644]


def test_what_is_missing_is_named_and_nothing_is_written(site, tmp_path):
    def refusal(name="plugin"):
        return site.refusal("node", "install", tmp_path / name, "--slurm-prefix", tmp_path)

    headers = tmp_path / "include/slurm"
    assert f"Slurm's headers are not in {headers}. Install libslurm-dev" in refusal()
    headers.mkdir(parents=True)
    (headers / "spank.h").touch()
    (headers / "slurm.h").write_text("#define SLURM_VERSION_NUMBER 0x150808\n")
    assert "older than 22.05" in refusal()
    (headers / "slurm.h").write_text("#define SLURM_VERSION_NUMBER 0x180b05\n")
    assert "no C compiler named cc. Install gcc" in refusal()
    assert "no spaces" in refusal("my plugin")
    needs("cc")
    site.environment = os.environ
    assert "does not build for the Slurm in" in refusal()
    assert not (tmp_path / "plugin").exists()

    (daemon := tmp_path / "sbin/slurmd").parent.mkdir()
    daemon.write_text("#!/bin/sh\necho slurm 26.05.3")
    daemon.chmod(0o755)
    (stale := tmp_path / PLUGSTACK_NAME).write_text(f"optional /a/{PLUGIN_NAME} # Slurm 24.11\n")
    assert "slurmd is of Slurm 26.05, but the headers in" in refusal(".")
    assert not stale.exists()


def test_the_command_imports_no_model_or_database_library():
    code = "import sys, job_submit.cli.commands.node; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"lightgbm", "pandas", "sqlalchemy", "psycopg"} & set(modules)
