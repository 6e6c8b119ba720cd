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
from job_submit.hook.site_script import MODULE_NAME, SITE_HOOK_NAME, last_lines, lua_text, names_module

_NEW_SITE_HOOK = """function slurm_job_submit(job_desc, part_list, submit_uid)
  return slurm.SUCCESS
end

function slurm_job_modify(job_desc, job_rec, part_list, modify_uid)
  return slurm.SUCCESS
end

"""


def module_text(config: Config) -> str:
    template = files("job_submit").joinpath("hook", MODULE_NAME).read_text(encoding="utf-8")
    deadline_s = config.settings.hook.deadline_ms / 1000
    return template.replace("@DEADLINE_S@", str(deadline_s)).replace("@SOCKET@", lua_text(config.settings.socket))


def epilog_text(config: Config) -> str:
    return _script_text(EPILOG_NAME, config)


def _script_text(script: str, config: Config) -> str:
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


def write_files(config: Config, directory: Path) -> None:
    """A site's own job_submit.lua is left as it is."""
    directory.mkdir(parents=True, exist_ok=True)
    _write(directory / MODULE_NAME, module_text(config), 0o644)
    _write(directory / EPILOG_NAME, epilog_text(config), 0o755)
    _write(directory / PROLOG_NAME, _script_text(PROLOG_NAME, config), 0o755)
    _write(directory / TASK_PROLOG_NAME, _script_text(TASK_PROLOG_NAME, config), 0o755)
    site_hook = directory / SITE_HOOK_NAME
    # With `>> job_submit.lua`, the shell has just made an empty one.
    if not site_hook.exists() or not site_hook.stat().st_size:
        _write(site_hook, _NEW_SITE_HOOK + last_lines(directory), 0o644)
    elif names_module(site_hook.read_bytes()):
        # slurmctld loads the module again only when job_submit.lua is newer.
        site_hook.touch()


def _write(path: Path, text: str, mode: int) -> None:
    # slurmctld may read the file at any moment, and newer Slurm dies on one that does not load.
    draft = path.with_name(f".{path.name}.new")
    draft.write_text(text, encoding="utf-8")
    draft.chmod(mode)
    draft.replace(path)
