"""Writes the Lua module, the epilog and the prologs, set up for one configuration."""

import os
import shlex
import shutil
import sys
from importlib.resources import files
from pathlib import Path

from feature_store.marker import FREQUENCY_NOTE, RERUN_NOTE
from feature_store.slurm.limits_reader import EPILOG_NAME, PROLOG_NAME, TASK_PROLOG_NAME
from job_submit.config.loading import Config
from job_submit.hook.site_script import MODULE_NAME, NEW_SITE_HOOK, SITE_HOOK_NAME, last_lines, lua_text, with_slurmfit
from job_submit.hook.writes import Write


def module_text(config: Config) -> str:
    template = files("job_submit").joinpath("hook", MODULE_NAME).read_text(encoding="utf-8")
    deadline_s = config.settings.hook.deadline_ms / 1000
    return template.replace("@DEADLINE_S@", str(deadline_s)).replace("@SOCKET@", lua_text(config.settings.socket))


def script_text(script: str, config: Config) -> str:
    # slurmctld gives its epilog no PATH.
    squeue, slurm_conf = shutil.which("squeue"), os.environ.get("SLURM_CONF")
    directories = dict.fromkeys([*([str(Path(squeue).absolute().parent)] if squeue else []), "/usr/bin", "/bin"])
    text = files("job_submit").joinpath("hook", script).read_text(encoding="utf-8")
    for name, value in {
        "@PATH@": shlex.quote(":".join(directories)),
        "@EXPORT_SLURM_CONF@": f"export SLURM_CONF={shlex.quote(slurm_conf)}" if slurm_conf else "",
        "@FREQUENCY_NOTE@": FREQUENCY_NOTE,
        "@RERUN_NOTE@": RERUN_NOTE,
        "@PYTHON@": shlex.quote(sys.executable),
        "@STATE_DIR@": shlex.quote(config.settings.state_dir),
    }.items():
        text = text.replace(name, value)
    return text


def hook_writes(config: Config, directory: Path, edit: bool) -> list[Write]:
    """A site's own job_submit.lua is left as it is, unless `edit` is set. It comes last, as it loads the module."""
    writes = [Write(directory / MODULE_NAME, module_text(config).encode(), generated=True)]
    for name in (EPILOG_NAME, PROLOG_NAME, TASK_PROLOG_NAME):
        writes.append(Write(directory / name, os.fsencode(script_text(name, config)), 0o755, generated=True))
    path = directory / SITE_HOOK_NAME
    # With `>> job_submit.lua`, the shell has just made an empty one.
    if not path.exists() or not path.stat().st_size:
        writes.append(Write(path, NEW_SITE_HOOK + last_lines(directory).encode()))
    elif edit and (edited := with_slurmfit(path)):
        writes.append(Write(path, edited))
    return writes
