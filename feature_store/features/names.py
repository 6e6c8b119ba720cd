"""The words of a job's name, or of its command, that say what it runs and not which run it is."""

import re
from functools import lru_cache

MAX_NAME_LENGTH, MAX_COMMAND_LENGTH = 200, 1024
Words = tuple[str, ...]

# slurmdbd may store quotes as backticks and other scripts as question marks.
_ALTERED_BY_ACCOUNTING = re.compile(r"""[^ !#-&(->@-\[\]-_a-~]+""")
# What a tool sets apart as the input: in brackets, in the underscores that stand for them, or after a key.
_INPUT = re.compile(r"\(.*|\[.*?]|(?<=[^_])__.*_$|(?<==)(?![-\d.]+(?:_|\b))[^,; ]+")
_RANDOM = re.compile(
    r"""(?i:[0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})  # a UUID
    | (?<![a-z])[0-9a-f]{7,}(?![a-z]) | (?:[0-9a-f]{8}){2,}(?![0-9a-f])  # a hash, alone or at the end of a word
    | (?<=[-_.])(?:[0-9A-F]{8,}|[A-Z]{2,3}\d{5,})(?![^\W_])  # after a word, one in capitals, or an id like SRR1234567
    | \btmp(?:\.[^\W_]{6,}|[^\W_]\w{7})\b  # a temporary file
    | (?<![^\W_])(?=[^\W_]{6,15}(?![^\W_])|[A-Z\d]{16})(?![^\W_]*[a-z]{4})
      [A-Za-z]*\d+[A-Za-z]+\d[^\W_]*  # others like k2x9q1
    """,
    re.VERBOSE,
)
# Most numbers count runs, but a stage or a dimension names the work. So does any digit that ends a word, where the
# input is set apart.
_STAGE_OR_DIMENSION = r"(?:pass|step|stage|phase)[-_]?\d(?!\d)|\dd(?![a-z])"
_NUMBER = re.compile(rf"(?i)({_STAGE_OR_DIMENSION})|\d+(?:e[-+]\d+)?")
_NUMBER_BESIDE_INPUT = re.compile(rf"(?i)({_STAGE_OR_DIMENSION}|(?<=[a-z])\d(?!\d))|\d+")
_DIGITS_AS_ZEROS = str.maketrans("123456789", "0" * 9)
_WORD = re.compile(r"[^-_. ]+")
_EMPTY_WORDS = frozenset(
    "bash batch default job jobs jobscript main my myjob name run sbatch script sh slurm sub submit task temp test tmp "
    "untitled wrap".split()
)

# Commands that only prepare for the work, and those that start another program.
_PREPARATIONS = frozenset(
    ". [ cd conda cp date done echo exit export fi for hostname mamba micromamba mkdir ml module mv printf pwd rm set "
    "source spack touch ulimit umask unset wait".split()
)
_LAUNCHERS = frozenset(
    "apptainer bash do else env exec if java julia mpiexec mpirun nice nohup perl python Rscript run sh singularity "
    "srun then time timeout".split()
)
_NO_PROGRAM = re.compile(r"[-\d<>$]|.*=")
_SCRIPT, _IMAGE = (
    re.compile(r"[^-=<>$][^=]*\.(?:py|[Rr]|sh|jl|pl|rb|m|jar)"),
    re.compile(r".*\.(?:sif|simg|img)|docker:.*"),
)
# Quotes and brackets, and a variable's whole value if it is within them.
_QUOTING = re.compile(r"""(?<==)(?:["'`][^"'`;|&\n]*["'`]|\$\([^()]*\))|["'`\\(){}]""")


def plain(name: str) -> str:
    """The same for the hook's text as for accounting's."""
    return _ALTERED_BY_ACCOUNTING.sub("?", name)[:MAX_NAME_LENGTH]


def words_of(name: str, keep_numbers: bool = False) -> Words:
    # Few names differ in more than digits and brackets, so most come from the cache.
    name = name[: name.find("(") + 1] or name
    words = _words_of(name.translate(_DIGITS_AS_ZEROS), keep_numbers)
    return _words_of(name, keep_numbers) if "0" in "".join(words) else words


@lru_cache(maxsize=2**14)
def _words_of(name: str, keep_numbers: bool) -> Words:
    name, inputs = _INPUT.subn("", plain(name))
    name = _RANDOM.sub("", name)
    if not keep_numbers:
        name = "".join(filter(None, (_NUMBER_BESIDE_INPUT if inputs else _NUMBER).split(name)))
    return tuple(_WORD.findall(name))


@lru_cache(maxsize=2**14)
def telling(words: Words) -> frozenset[str]:
    """Those that tell one kind of job from another."""
    return frozenset(word for word in map(str.lower, words) if word.strip("?/:=,+")) - _EMPTY_WORDS


def programs_in(command: str) -> list[str]:
    """What a line of shell runs, such as ["zcat", "samtools sort", "train.py"]. Arguments are left out.

    Accounting does not show where a --wrap ends, so options after a program must make no difference.
    """
    parts = re.split(r"[;|\n]|(?<![<>])&", _QUOTING.sub("", command[:MAX_COMMAND_LENGTH]))
    return list(dict.fromkeys(filter(None, (_program_of(part.split()) for part in parts))))


def _program_of(words: list[str]) -> str | None:
    """Whatever starts a script or a container, the work is that script, or what follows the image."""
    found = None
    for before, word, following in zip(["", *words], words, [*words[1:], ""], strict=False):
        program = word.rpartition("/")[2]
        if not found and program in _PREPARATIONS and following != "run":
            break
        if _SCRIPT.fullmatch(word) and before not in ("-J", "--job-name"):
            return program
        if _IMAGE.fullmatch(word):
            found = None if words[0] in _LAUNCHERS else found
        elif found or _NO_PROGRAM.match(word if word[0] == "-" or "=" in word else program):
            continue
        elif program not in _PREPARATIONS and program.rstrip("0123456789.") not in _LAUNCHERS:
            # A word after someone's own program is more often its input than a subcommand.
            has_subcommand = "." not in word[:1] + program and re.fullmatch(r"[A-Za-z][A-Za-z_-]*", following)
            found = f"{program} {following}" if has_subcommand else program
    return found
