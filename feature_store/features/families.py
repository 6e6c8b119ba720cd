"""Which jobs count as similar."""

import re
from functools import lru_cache
from hashlib import blake2b
from math import log

from feature_store.records import Submission

MAX_NAME_LENGTH = 200
MAX_HINTS = 8
# Every job belongs to so many groups. One with size hints has one more.
USUAL_GROUPS = 6

_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_RUN_ID = re.compile(_UUID + "$")
_SNAKEMAKE_RULE = re.compile(r"((?:rule|group)_.+?)(?:_wildcards_|$)", re.DOTALL)
_TAGS = re.compile(rf"{_UUID}|(?<![a-z])[0-9a-f]{{8,}}(?![a-z])|\d+|\(.*".encode())
_HEX_AS_ZEROS, _SHORTEST_HASH = bytes.maketrans(b"123456789abcdef", b"0" * 15), b"0" * 8
_SEPARATORS_AS_SPACES = bytes.maketrans(b"-_.", b"   ")
# slurmdbd may store quotes as backticks and other scripts as question marks.
_ALTERED_BY_ACCOUNTING = bytes([*range(32), *b"\"'`\\", *range(127, 256)])
_AS_QUESTION_MARKS = bytes.maketrans(_ALTERED_BY_ACCOUNTING, b"?" * len(_ALTERED_BY_ACCOUNTING))
_HINT = re.compile(r"([a-z_]{1,20})=(-?\d{1,15}(?:\.\d{1,9})?(?:e[-+]?\d{1,2})?)(?![^\s,;])")
_HINT_IN_COMMENT = re.compile(r"(?<![^\s,;])size\." + _HINT.pattern)
_EMPTY_HASH = blake2b(digest_size=8)


def _digest(text: bytes) -> int:
    hashed = _EMPTY_HASH.copy()
    hashed.update(text)
    return int.from_bytes(hashed.digest()) >> 1


_common_digest = lru_cache(maxsize=2**14)(_digest)


def _plain(name: str) -> bytes:
    plain = name.encode(errors="replace").translate(_AS_QUESTION_MARKS)
    return (re.sub(rb"\?+", b"?", plain) if plain.count(b"??") else plain)[:MAX_NAME_LENGTH]


def family_of(user: str, name: str, comment: str = "") -> int:
    """Of the user, and of the name without its digits and tags."""
    # Snakemake names jobs after the run and puts the rule in the comment.
    if comment and _RUN_ID.search(name) and (rule := _SNAKEMAKE_RULE.match(comment)):
        name = rule[1]
    plain = _plain(name)
    # The search is slow, and most names have no tags but their digits.
    if plain.count(b"(") or plain.translate(_HEX_AS_ZEROS).count(_SHORTEST_HASH):
        plain = _TAGS.sub(b"", plain)
    words = plain.translate(_SEPARATORS_AS_SPACES, b"0123456789").split()
    return _digest(user.encode() + b"\0" + b"_".join(words))


def keys_of(job: Submission) -> tuple[int, ...]:
    """User; user and CPUs; user and request; family; exact name; family and request; and family and hints, if any."""
    user, cpus = _common_digest(b"u" + job.user.encode()), _common_digest(b"c%d" % job.cpus)
    # Two significant digits, because sacct rounds sizes that the hook sees exactly.
    request = _common_digest(b"r%d %.1e %a" % (job.cpus, (job.memory_mib or 0) * job.nodes, job.time_limit_s))
    # Digests are independent, so the exclusive or of two is as good as a digest of both.
    family = job.family
    keys = user, user ^ cpus, user ^ request, family, family ^ _digest(b"n" + _plain(job.name)), family ^ request
    hints = job.size_hints and hint_logarithms(job.size_hints)
    return (*keys, family ^ _common_digest(b"h" + ",".join(hints).encode())) if hints else keys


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
