"""Writes the Lua module and the epilog, set up for one configuration."""

import os
import shlex
import shutil
import sys
from importlib.resources import files
from pathlib import Path

from feature_store.limits_survey import EPILOG_NAME
from job_submit.policy.config import Config

MODULE_NAME, SITE_HOOK_NAME = "slurmfit.lua", "job_submit.lua"
_NEW_SITE_HOOK = """function slurm_job_submit(job_desc, part_list, submit_uid)
  return slurm.SUCCESS
end

function slurm_job_modify(job_desc, job_rec, part_list, modify_uid)
  return slurm.SUCCESS
end

"""


def lua_text(text: str) -> str:
    """The inside of a Lua string literal."""
    return "".join(
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03}" for byte in os.fsencode(text)
    )


def loading_lines(directory: Path) -> str:
    module = lua_text(str(directory / MODULE_NAME))
    return (
        "-- Keep these lines last, so that slurmfit sees each job as this file leaves it.\n"
        f'local slurmfit_ok, slurmfit_problem = pcall(function() dofile("{module}").attach() end)\n'
        'if not slurmfit_ok then pcall(slurm.log_info, "slurmfit is not loaded: %s", tostring(slurmfit_problem)) end\n'
    )


def module_text(config: Config) -> str:
    template = files("job_submit").joinpath("lua", MODULE_NAME).read_text(encoding="utf-8")
    deadline_s = config.settings.hook.deadline_ms / 1000
    return template.replace("@DEADLINE_S@", str(deadline_s)).replace("@SOCKET@", lua_text(config.settings.socket))


def epilog_text(config: Config) -> str:
    # slurmctld gives its epilog no PATH.
    squeue, slurm_conf = shutil.which("squeue"), os.environ.get("SLURM_CONF")
    directories = dict.fromkeys([*([str(Path(squeue).absolute().parent)] if squeue else []), "/usr/bin", "/bin"])
    text = files("job_submit").joinpath("guardian", EPILOG_NAME).read_text(encoding="utf-8")
    for name, value in {
        "@PATH@": shlex.quote(":".join(directories)),
        "@EXPORT_SLURM_CONF@": f"export SLURM_CONF={shlex.quote(slurm_conf)}" if slurm_conf else "",
        "@PYTHON@": shlex.quote(sys.executable),
        "@STATE_DIR@": shlex.quote(config.settings.state_dir),
    }.items():
        text = text.replace(name, value)
    return text


def install(config: Config, directory: Path) -> str | None:
    """Returns the lines that the site must add to its own job_submit.lua, if there are any."""
    directory.mkdir(parents=True, exist_ok=True)
    _write(directory / MODULE_NAME, module_text(config), 0o644)
    _write(directory / EPILOG_NAME, epilog_text(config), 0o755)
    site_hook = directory / SITE_HOOK_NAME
    if not site_hook.exists():
        _write(site_hook, _NEW_SITE_HOOK + loading_lines(directory), 0o644)
    elif MODULE_NAME in site_hook.read_text(encoding="utf-8", errors="replace"):
        # slurmctld loads the module again only when job_submit.lua is newer.
        site_hook.touch()
    else:
        return loading_lines(directory)
    return None


def _write(path: Path, text: str, mode: int) -> None:
    # slurmctld may read the file at any moment, and newer Slurm dies on one that does not load.
    draft = path.with_name(f".{path.name}.new")
    draft.write_text(text, encoding="utf-8")
    draft.chmod(mode)
    draft.replace(path)
