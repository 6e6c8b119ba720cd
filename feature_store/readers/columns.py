"""sacct's columns: their names, and what a value in each may look like."""

import re
from functools import cache

WANTED = (
    "JobID Cluster User Account Partition QOS State Flags Submit Start End ElapsedRaw Timelimit NNodes NCPUS ReqCPUS "
    "NTasks ReqMem ReqTRES AllocTRES MaxRSS TRESUsageInTot TotalCPU NodeList AdminComment Comment JobName"
).split()
# Without SubmitLine, which holds whatever secrets users typed. sacct does not escape its delimiter, so with the usual
# one a piece of a comment could pass for the job's name, and be stored.
EXPORT_COMMAND = f"sacct -a -D -P --noconvert --delimiter=$'\\x1f' -S now-90days -o {','.join(WANTED)}"

# Spreadsheets turn step 12.0 into 12 or 12,0. A fixed-width export ends a cut value with +.
JOB_ID = re.compile(r"\d{1,10}(?:_(?:\d{1,10}|\[[^\]]*\]?)|\+\d{1,4})?(?:[.,][\w+]{0,20}|_?\+)?", re.ASCII)
# Users write these, and sacct does not escape its delimiter or a newline in them.
FREE_TEXT = frozenset(
    "jobname comment admincomment systemcomment submitline workdir constraints container extra "
    "stdin stdout stderr wckey".split()
)
# These may hold secrets. None is stored or shown, even in part.
PRIVATE_TEXT = FREE_TEXT - {"jobname"}

_TIME = r"[\d:/ T.+Z-]*|Unknown|None|[\w ,./-]{6,40}\d:\d\d[\w :+-]{0,16}"
_TRES = r"(?:[\w/:.-]+=[^,=]*(?:,[\w/:.-]+=[^,=]*)*)?"
_SHAPES = {
    "jobid jobidraw": JOB_ID.pattern,
    "state": r"[A-Z_]{2,}(?: by \d+)?",
    "submit eligible start end": _TIME,
    "elapsed timelimit totalcpu usercpu systemcpu cputime suspended": r"[\d:.-]*|UNLIMITED|Partition_Limit|INVALID",
    "elapsedraw timelimitraw": r"\d*|UNLIMITED|Partition_Limit|INVALID",
    "nnodes ncpus alloccpus allocnodes reqcpus reqnodes ntasks uid gid": r"[\d.]*[KMG]?",
    "reqmem maxrss averss maxvmsize avevmsize": r"(?:[\d.]+[KMGTP]?[nc?]?)?",
    "exitcode derivedexitcode": r"(?:\d+:\d+)?",
    "flags": r"[A-Za-z,]*",
    "nodelist": r"None assigned|[\w\[\],.-]*",
    "workdir": r"(?:/.*)?",
    "submitline": r"(?:\S*(?:sbatch|srun|salloc|scrontab)\b.*)?",
}
_SHAPE_OF = {name: re.compile(shape, re.DOTALL) for names, shape in _SHAPES.items() for name in names.split()}
_OTHERS = {"user", "account", "partition", "qos", "cluster", "group"}


def canonical(name: str) -> str:
    """`JobName%30` and `Job Name` are `jobname`."""
    return re.sub(r"%.*|[^a-z0-9]", "", name.lower())


@cache
def shape_of(column: str) -> re.Pattern[str] | None:
    if "tres" in column:
        return re.compile(_TRES)
    return _SHAPE_OF.get(column)


def is_known(column: str) -> bool:
    return column in FREE_TEXT or column in _OTHERS or shape_of(column) is not None


def may_hold(column: str, delimiter: str) -> bool:
    return column in FREE_TEXT or (delimiter == "," and ("tres" in column or column in ("flags", "nodelist")))
