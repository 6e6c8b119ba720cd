"""Checks that slurmctld can run the Lua module."""

import re
from collections.abc import Iterator
from pathlib import Path

from job_submit.admin.checks.findings import PROBLEM, WARNING, Finding, finding
from job_submit.admin.hook_files import MODULE_NAME, SITE_HOOK_NAME, module_text
from job_submit.policy.config import Config

_LUA_DIRECTORIES = ("usr/lib/*/lua", "usr/lib*/lua", "usr/local/lib*/lua")


def check_hook(settings: dict[str, str], config: Config) -> Iterator[Finding]:
    directory = Path(settings.get("SLURM_CONF", "/etc/slurm/slurm.conf")).parent
    site_hook, fix = (
        directory / SITE_HOOK_NAME,
        f"Run `slurmfit hook install {directory}`, and add the lines that it prints.",
    )
    loaded = (
        re.search(rf'^[^-\n]*"([^"\n]*{MODULE_NAME})"', site_hook.read_text(errors="replace"), re.MULTILINE)
        if site_hook.exists()
        else None
    )
    if not loaded or not Path(loaded[1]).exists():
        yield Finding("hook", PROBLEM, f"{site_hook} does not load {MODULE_NAME}", fix)
    else:
        current = Path(loaded[1]).read_text(errors="replace") == module_text(config)
        yield finding("hook", current, loaded[1], "written for another configuration or release", fix, WARNING)
    plugins = [Path(each) / "job_submit_lua.so" for each in settings.get("PluginDir", "").split(":")]
    linked = next((re.search(rb"liblua-?(5\.\d)", path.read_bytes()) for path in plugins if path.exists()), None)
    version = linked[1].decode() if linked else "5.?"
    libraries = [path for pattern in _LUA_DIRECTORIES for path in Path("/").glob(f"{pattern}/{version}/socket/unix.so")]
    yield finding(
        "LuaSocket", libraries, f"installed for Lua {version}", f"not found for Lua {version}", "Install lua-socket."
    )
