import os
import shutil
import subprocess
import sys

import pytest

from job_submit.node import cgroup_conf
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
    assert f"  include {directory / PLUGSTACK_NAME}\n" in result.stdout
    assert "MinRAMSpace=<the largest RealMemory of any node>" in result.stdout
    assert (directory / PLUGSTACK_NAME).read_text() == f"required {directory / PLUGIN_NAME} min_ram_space=64\n"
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


def test_the_command_imports_no_model_or_database_library():
    code = "import sys, job_submit.cli.commands.node; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"lightgbm", "pandas", "sqlalchemy", "psycopg"} & set(modules)


def test_nodes_of_unequal_size_get_a_swap_limit_that_slurm_can_write():
    swap, common = (
        {"ConstrainSwapSpace": "yes", "MaxRAMPercent": "95.0%"},
        ["ConstrainRAMSpace=yes", "MinRAMSpace=8000"],
    )
    assert cgroup_conf.lines_for(swap, [1000, 8000]) == [*common, "MaxSwapPercent=705"]
    assert cgroup_conf.lines_for(swap, [5000, 8000]) == cgroup_conf.lines_for({}, [1000, 8000]) == common


@pytest.mark.parametrize(
    ("text", "constrains", "min_ram"),
    [
        ('constrainramspace = True\r\nMinRAMSpace=1\r\nMINRAMSPACE="64000" # the node\r\n', "yes", "64000"),
        ("#MinRAMSpace=64000\n", "no", "30"),
        ("Include other.conf\nConstrainRAMSpace=yes", "yes", "500MB"),
        (None, "old", "500MB"),
    ],
)
def test_cgroup_conf_is_read_as_slurmd_will_read_it(tmp_path, text, constrains, min_ram):
    if text:
        (tmp_path / "cgroup.conf").write_text(text)
    shown = {"SLURM_CONF": str(tmp_path / "slurm.conf"), "ConstrainRAMSpace": "old", "MinRAMSpace": "500MB"}
    found = cgroup_conf.as_on_disk(shown)
    assert (found["ConstrainRAMSpace"], found["MinRAMSpace"]) == (constrains, min_ram)
