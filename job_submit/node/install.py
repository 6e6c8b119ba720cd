"""Builds the lending plugin for one Slurm, and writes it with its line for plugstack.conf."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from feature_store.errors import SlurmfitError
from feature_store.slurm import commands as slurm
from job_submit.state.directory import replace_file

PLUGIN_NAME, PLUGSTACK_NAME = "slurmfit_lend.so", "slurmfit-plugstack.conf"
# For plugstack.conf. The node package builds into this directory each time that slurmd starts.
PACKAGED_LINE = "include /var/lib/slurmfit-plugin/*.conf"
SOURCES = Path(__file__).with_name("plugin")
OLDEST_SLURM = (22, 5)
_FLAGS = "-std=gnu11 -O2 -shared -fPIC -pthread -D_GNU_SOURCE -DSLURM_BACKWARD_COMPAT".split()
_BUILD_TIMEOUT_S = 300


def default_prefix() -> Path:
    """That of the Slurm on PATH."""
    command = shutil.which("slurmd") or shutil.which("scontrol")
    return Path(command).resolve().parents[1] if command else Path("/usr")


def release_of(prefix: Path) -> tuple[int, int]:
    headers = prefix / "include/slurm"
    texts = [path.read_text(errors="replace") for path in headers.glob("slurm*.h")]
    match = re.search(r"define\s+SLURM_VERSION_NUMBER\s+0x([0-9a-fA-F]{2})([0-9a-fA-F]{2})", "".join(texts))
    if not match or not (headers / "spank.h").exists():
        raise SlurmfitError(
            f"Slurm's headers are not in {headers}. Install libslurm-dev or slurm-devel, or give --slurm-prefix."
        )
    return int(match[1], 16), int(match[2], 16)


def install(directory: Path, prefix: Path, min_ram_space_mib: int) -> None:
    if re.search(r"[\s#*?[]", str(directory)):
        raise SlurmfitError(f"plugstack.conf cannot name {directory}. Choose a path with no spaces and none of #*?[.")
    plugstack, running = directory / PLUGSTACK_NAME, None
    # Without an answer the headers are trusted. At worst Slurm then skips the plugin.
    with suppress(slurm.SlurmError):
        running = re.findall(r"\d+\.\d+", slurm.run(str(prefix / "sbin/slurmd"), "-V"))[0]
    # Should the build fail, Slurm would skip the old plugin, but with an error from every srun.
    if running and plugstack.exists() and re.match(rf".* # Slurm (?!{running})", plugstack.read_text()):
        plugstack.unlink()
    release = release_of(prefix)
    name = f"{release[0]}.{release[1]:02}"
    if running not in (None, name):
        raise SlurmfitError(f"slurmd is of Slurm {running}, but the headers in {prefix} are of {name}. Upgrade them.")
    if release < OLDEST_SLURM:
        raise SlurmfitError(f"the Slurm in {prefix} is older than 22.05, which lending needs. Keep to hard caps.")
    with tempfile.TemporaryDirectory() as scratch:
        plugin = _build(prefix, Path(scratch))
    _make_readable(directory)
    # Running steps have the old plugin mapped, and writing into it would crash them.
    replace_file(directory / PLUGIN_NAME, plugin)
    line = f"optional {directory / PLUGIN_NAME} min_ram_space={min_ram_space_mib} # Slurm {name}\n"
    replace_file(plugstack, os.fsencode(line))


def _build(prefix: Path, scratch: Path) -> bytes:
    compiler = shlex.split(os.environ.get("CC", "")) or ["gcc" if shutil.which("gcc") else "cc"]
    if not shutil.which(compiler[0]):
        raise SlurmfitError(f"there is no C compiler named {compiler[0]}. Install gcc, or name another in CC.")
    # The prefix may hold other headers, such as those of another libc.
    (scratch / "slurm").symlink_to(prefix.absolute() / "include/slurm")
    output, sources = scratch / PLUGIN_NAME, sorted(SOURCES.glob("*.c"))
    result = subprocess.run(
        [*compiler, *_FLAGS, f'-DPLUGIN_NAME="{PLUGIN_NAME}"', "-I", scratch, "-o", output, *sources],
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_BUILD_TIMEOUT_S,
    )
    if result.returncode:
        lines = result.stderr.splitlines() or ["no message"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise SlurmfitError(
            f"the plugin does not build for the Slurm in {prefix} ({cause}). "
            "Install the C library's headers. If they are there, please report it."
        )
    return output.read_bytes()


def _make_readable(directory: Path) -> None:
    # Every user's sbatch loads the plugin, and fails if it cannot, whatever the admin's umask.
    if not directory.exists():
        _make_readable(directory.parent)
        directory.mkdir()
        directory.chmod(0o755)
