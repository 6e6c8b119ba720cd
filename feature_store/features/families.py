"""Which jobs count as similar."""

import re
from functools import lru_cache
from hashlib import blake2b
from math import log

from msgspec import Struct

from feature_store.features.names import Words, plain, programs_in, telling, words_of
from feature_store.request import Request

MAX_HINTS = 8
# Every job has so many keys, and one with size hints has one more. NO_KEY stands for a group that it is not in.
USUAL_GROUPS, NO_KEY = 9, 0

# Snakemake names jobs after the run and puts the rule in the comment.
_RUN_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}$")
_SNAKEMAKE_RULE = re.compile(r"((?:rule|group)_.+?)(?:_wildcards_|$)", re.DOTALL)
_NO_DIGITS = str.maketrans("", "", "0123456789")
_HINT = re.compile(r"([a-z_]{1,20})=(-?\d{1,15}(?:\.\d{1,9})?(?:e[-+]?\d{1,2})?)(?![^\s,;])")
_HINT_IN_COMMENT = re.compile(r"(?<![^\s,;])size\." + _HINT.pattern)
_EMPTY_HASH = blake2b(digest_size=8)


def _digest(text: bytes) -> int:
    hashed = _EMPTY_HASH.copy()
    hashed.update(text)
    return int.from_bytes(hashed.digest()) >> 1


@lru_cache(maxsize=2**14, typed=True)
def _common_digest(form: bytes, *values: object) -> int:
    return _digest(form % values)


@lru_cache(maxsize=2**14)
def _name_digest(name: str) -> int:
    return _digest(b"n" + plain(name).encode())


class Identity(Struct, frozen=True, gc=False, kw_only=True):
    """Digests of what a job is, as in Request."""

    family: int
    program: int
    script: int
    wider_family: int


def identify(user: str, name: str, comment: str = "", script_path: str = "", wrap: str = "") -> Identity:
    """From only what the hook and accounting both see.

    A name that says something decides alone, since not every export has the command line.
    """
    rule = comment and _RUN_ID.search(name) and _SNAKEMAKE_RULE.match(comment)
    named = words_of(rule[1], keep_numbers=True) if rule else words_of(name)
    said, programs = telling(named), programs_in(wrap) if wrap else []
    command = words_of(" ".join(programs) or script_path.rpartition("/")[2]) if programs or not said else ()
    # A name can also be just that of a program with many subcommands.
    is_vague = not said or any(" " in each and said <= telling(words_of(each.split()[0])) for each in programs)
    return _identity(user, command if is_vague and telling(command) else named, named, command if programs else ())


@lru_cache(maxsize=2**14)
def _identity(user: str, words: Words, named: Words, wrapped: Words) -> Identity:
    def digest(owner: str, words: Words) -> int:
        return _digest(f"{owner}\0{'_'.join(words)}".encode())

    wider = tuple(" ".join(named).translate(_NO_DIGITS).split())
    return Identity(
        family=digest(user, words),
        program=digest("", words) if telling(words) else NO_KEY,
        script=digest("\0", wrapped) if wrapped else NO_KEY,
        wider_family=NO_KEY if wider == words else digest(user, wider),
    )


def keys_of(job: Request) -> tuple[int, ...]:
    """In the order of trainer.features.job.Group, and then that of the family and its hints, if it has any."""
    user, cpus = _common_digest(b"u%b", job.user.encode()), _common_digest(b"c%d", job.cpus)
    # Two significant digits, because sacct rounds sizes that the hook sees exactly.
    request = _common_digest(b"r%d %.1e %a", job.cpus, (job.memory_mib or 0) * job.nodes, job.time_limit_s)
    # Digests are independent, so the exclusive or of two is as good as a digest of both.
    family, name = job.family, _name_digest(job.name)
    script = job.script and _common_digest(b"s%d", job.script)
    by_script = (family ^ script ^ request, user ^ script) if script else (NO_KEY, NO_KEY)
    keys = (user, user ^ cpus, user ^ request, family, family ^ name, family ^ request, *by_script, job.program)
    hints = job.size_hints and hint_logarithms(job.size_hints)
    return (*keys, family ^ _common_digest(b"h%b", ",".join(hints).encode())) if hints else keys


def size_hints_in(comment: str) -> str | None:
    """Keep only the `size.NAME=NUMBER` words of a comment, which may otherwise hold anything."""
    if "size." not in comment:
        return None
    return ",".join(f"{name}={value}" for name, value in _HINT_IN_COMMENT.findall(comment)[:MAX_HINTS]) or None


def ignored_hints_in(comment: str) -> list[str]:
    """The words of a comment that start as a hint does, but that `size_hints_in` leaves out."""
    kept = [match[0] for match in _HINT_IN_COMMENT.finditer(comment)][:MAX_HINTS]
    return [word for word in re.split(r"[\s,;]", comment) if word.startswith("size.") and word not in kept]


def hint_values(size_hints: str | None) -> dict[str, float]:
    """In the order of their names."""
    found = sorted(_HINT.findall(size_hints)[:MAX_HINTS]) if size_hints else ()
    return {name: float(value) for name, value in found}


def hint_logarithms(size_hints: str | None) -> dict[str, float]:
    """In the order of their names. A size of 0 or less has no logarithm, and so counts as not given."""
    return {name: log(value) for name, value in hint_values(size_hints).items() if value > 0}
