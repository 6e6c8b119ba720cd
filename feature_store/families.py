"""Which jobs count as similar."""

import re
from functools import lru_cache
from hashlib import blake2b

from feature_store.records import Submission

MAX_NAME_LENGTH = 200
# From wide to narrow.
KEY_NAMES = ("user", "user and CPUs", "user and request", "family", "exact name", "family and request")
USER, USER_CPUS, USER_REQUEST, FAMILY, EXACT_NAME, FAMILY_REQUEST = range(len(KEY_NAMES))

_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_RUN_ID = re.compile(_UUID + "$")
_SNAKEMAKE_RULE = re.compile(r"((?:rule|group)_.+?)(?:_wildcards_|$)", re.DOTALL)
_TAGS = re.compile(rf"{_UUID}|(?<![a-z])[0-9a-f]{{8,}}(?![a-z])|\d+|\(.*")
_SEPARATORS = re.compile(r"[-_. ]+")
# slurmdbd may store quotes as backticks and other scripts as question marks.
_ALTERED_BY_ACCOUNTING = re.compile(r"""(?:[^ -~]|["'`?\\])+""")
_SIZE_HINT = re.compile(r"(?<![^\s,;])size\.([a-z_]{1,20})=(\d{1,15}(?:\.\d{1,9})?(?:e\d{1,2})?)(?![^\s,;])")


def _digest(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest()) >> 1


_common_digest = lru_cache(maxsize=2**14)(_digest)


@lru_cache(maxsize=16)
def _plain(name: str) -> str:
    return _ALTERED_BY_ACCOUNTING.sub("?", name)[:MAX_NAME_LENGTH]


def stem_of(name: str, comment: str = "") -> str:
    """The name without its digits and tags. Snakemake names jobs after the run and puts the rule in the comment."""
    if comment and _RUN_ID.search(name) and (rule := _SNAKEMAKE_RULE.match(comment)):
        name = rule[1]
    return _SEPARATORS.sub("_", _TAGS.sub("", _plain(name))).strip("_")


@lru_cache(maxsize=2**15)
def family_of(user: str, name: str, comment: str = "") -> int:
    return _digest(f"{user}\0{stem_of(name, comment)}")


@lru_cache(maxsize=4096)
def keys_of(job: Submission) -> tuple[int, ...]:
    """One key for each of KEY_NAMES."""
    user, cpus = _common_digest(f"u{job.user}"), _common_digest(f"c{job.cpus}")
    # Two significant digits, because sacct rounds sizes that the hook sees exactly.
    request = _common_digest(f"r{job.cpus} {(job.memory_mib or 0) * job.nodes:.1e} {job.time_limit_s}")
    # Digests are independent, so the exclusive or of two is as good as a digest of both.
    return (
        user,
        user ^ cpus,
        user ^ request,
        job.family,
        job.family ^ _digest(f"n{_plain(job.name)}"),
        job.family ^ request,
    )


def size_hints_in(comment: str) -> str | None:
    """Keep only the `size.NAME=NUMBER` words of a comment, which may otherwise hold anything."""
    if "size." not in comment:
        return None
    return ",".join(f"{name}={value}" for name, value in _SIZE_HINT.findall(comment)[:8]) or None
