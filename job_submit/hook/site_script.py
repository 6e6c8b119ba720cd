"""Adds slurmfit to a site's own job_submit.lua. Nothing here runs that script: it is only compiled."""

import os
import re
from importlib import import_module
from pathlib import Path

from feature_store.errors import SlurmfitError

MODULE_NAME, SITE_HOOK_NAME = "slurmfit.lua", "job_submit.lua"
LUA_VERSIONS = ("5.4", "5.3", "5.2", "5.1")
NEW_SITE_HOOK = b"""function slurm_job_submit(job_desc, part_list, submit_uid)
  return slurm.SUCCESS
end

function slurm_job_modify(job_desc, job_rec, part_list, modify_uid)
  return slurm.SUCCESS
end

"""
# What Lua skips at the start of a file: a byte order mark, and a line such as #!/usr/bin/lua.
_HEADER = re.compile(rb"(?:\xef\xbb\xbf)?(?:#.*\n?)?")
# Inside a function, because a script may already have as many local variables as Lua allows.
_ATTACH = """pcall(function()
    local loaded, problem = pcall(function() dofile("{module}").attach() end)
    if not loaded then slurm.log_info("slurmfit is not loaded: %s", tostring(problem)) end
  end)"""
_LAST_LINES = f"""-- Keep these lines last, so that slurmfit sees each job as this file leaves it.
do
  {_ATTACH}
end
"""
# Nothing can follow a `return`, so these go first and run the file themselves.
_FIRST_LINES = f"""-- Keep these lines first. They run the rest of this file, then add slurmfit after it.
if not package.loaded.slurmfit_loading then
  package.loaded.slurmfit_loading = true
  local result = dofile(debug.getinfo(1, "S").source:sub(2))
  package.loaded.slurmfit_loading = nil
  {_ATTACH}
  return result
end
"""
_PREPENDED = re.compile(
    rb"-- Keep these lines first\. They run the rest .*\n.*slurmfit_loading.*\n(?:  .*\n){8}end\r?\n"
)
# Last lines that we printed, in this release or the first.
_APPENDED = re.compile(
    rb"-- Keep these lines last, so that slurmfit .*\n"
    rb"(?:do\r?\n(?:  .*\n){4}end|local slurmfit_ok, .*\nif not slurmfit_ok .* end)\r?\n?"
)


def lua_text(text: str) -> str:
    """The inside of a Lua string literal."""
    return "".join(
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03}" for byte in os.fsencode(text)
    )


def lupa_module(version: str) -> str:
    return f"lupa.lua{version.replace('.', '')}"


def compiled(script: bytes) -> dict[str, bytes]:
    """The script's bytecode under each version of Lua that takes it. Bytecode has its strings but no comments."""
    dump = "local chunk = (loadstring or load)(..., '=') return chunk and string.dump(chunk)"
    source = _HEADER.sub(b"", script, count=1)
    runtimes = {version: import_module(lupa_module(version)).LuaRuntime(encoding=None) for version in LUA_VERSIONS}
    return {version: code for version, runtime in runtimes.items() if (code := runtime.execute(dump, source))}


def names_module(script: bytes) -> bool:
    """Whether the script's code, not only a comment or a message, names the module and one of its functions."""
    return any(b"slurmfit" in code and re.search(rb"attach|adjust", code) for code in compiled(script).values())


def last_lines(directory: Path) -> str:
    return _LAST_LINES.format(module=lua_text(str(directory / MODULE_NAME)))


def still_compiles(script: bytes, changed: bytes) -> bool:
    """We cannot tell which Lua slurmctld links, so the change must suit each one that takes the script."""
    versions = compiled(script).keys()
    return bool(versions) and versions <= compiled(changed).keys()


def with_slurmfit(path: Path) -> bytes | None:
    """The site's script with our lines first. None if it already loads the module, or is one that we wrote."""
    script = path.read_bytes()
    # With both sets of lines, each job would be changed twice.
    own = _APPENDED.sub(b"", script)
    if names_module(own) or script == NEW_SITE_HOOK + last_lines(path.parent).encode():
        return None
    lines = _FIRST_LINES.format(module=lua_text(str(path.with_name(MODULE_NAME)))).encode()
    edited = _HEADER.sub(lambda header: header[0] + lines, own, count=1)
    if not still_compiles(script, edited):
        raise SlurmfitError(f"{path} is not valid Lua, so it was left as it is. Find the fault with `luac -p {path}`.")
    return edited


def without_slurmfit(script: bytes) -> bytes:
    return _PREPENDED.sub(b"", _APPENDED.sub(b"", script))
