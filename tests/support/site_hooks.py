"""Working job_submit.lua scripts, as sites write them. Each rejects a job named `banned`."""

PLAIN = b"""function slurm_job_submit(job)
  return job.name == "banned" and slurm.ERROR or slurm.SUCCESS
end
function slurm_job_modify() return slurm.SUCCESS end
"""
STRICT = b"""setmetatable(_G, {
  __index = function(_, name) error("no global " .. name) end,
  __newindex = function(_, name) error("no global " .. name) end,
})
"""
# Lines can follow these. DIR stands for a directory whose rules.lua holds PLAIN.
OPEN_ENDED = {
    "plain": PLAIN,
    "no final newline": PLAIN.rstrip(),
    "ends in a comment": PLAIN + b"-- the end",
    "shebang": b"#!/usr/bin/env lua\n" + PLAIN,
    "CRLF": PLAIN.replace(b"\n", b"\r\n"),
    "Latin-1": b"-- caf\xe9\nlocal greeting = 'gr\xfc\xdf'\n" + PLAIN,
    "require": b"package.path = 'DIR/?.lua;' .. package.path\nrequire 'rules'\n",
    "200 locals": PLAIN + b"".join(b"local v%d = 0\n" % number for number in range(200)),
    "strict globals": PLAIN + STRICT,
    "mention": b'-- dofile("DIR/slurmfit.lua").attach()\n--[[\ndofile("DIR/slurmfit.lua").attach()\n]]\n' + PLAIN,
    "must run once": b"assert(not started)\nstarted = true\n" + PLAIN,
}
RETURNING = {
    "return": PLAIN + b"return slurm.SUCCESS\n",
    "return and comments": PLAIN + b"return slurm.SUCCESS; -- done\n--[[ really\n]]",
    "bare return": PLAIN + b"return\n",
    "early return": PLAIN + b"if slurm then return slurm.SUCCESS end\n",
    "return dofile": b"#!/usr/bin/env lua\r\nreturn dofile('DIR/rules.lua')",
}
SCRIPTS = OPEN_ENDED | RETURNING


def write_site_hook(directory, script):
    (directory / "rules.lua").write_bytes(PLAIN)
    (path := directory / "job_submit.lua").write_bytes(script.replace(b"DIR", bytes(directory)))
    return path
