"""Sizes, durations and times as Slurm spells them. Parsers raise ValueError."""

import re
from datetime import datetime
from functools import lru_cache

MINUTE = 60
HOUR = 3600
DAY = 86400

_MIB_PER_UNIT = {"B": 2.0**-20, "K": 2.0**-10, "M": 1.0, "G": 2.0**10, "T": 2.0**20, "P": 2.0**30}
# A comma before one or two digits is a spreadsheet's decimal mark.
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20}|,\d{1,2})?) ?(?:([KMGTP])(?:I?B)?)?", re.ASCII)
_DURATION = re.compile(r"(?:(\d{1,5})-)?(\d{1,9})(?::(\d{1,2}))?(?::(\d{1,2}))?(?:[.,]\d+)?", re.ASCII)
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d", re.ASCII)
_LAST_TIME = 2**32 - 1


def parse_mib(text: str, bare_unit: str = "M") -> float:
    """Read `4G` or `1500K`. A bare number is MiB in a request but bytes in a measurement."""
    match = _SIZE.fullmatch(text.strip().upper())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 512M or 4G")
    return float(match[1].replace(",", ".")) * _MIB_PER_UNIT[match[2] or bare_unit]


def parse_seconds(text: str) -> int:
    """Read sbatch's and sacct's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    match = _DURATION.fullmatch(text.strip())
    if not match or _is_bare_fraction(match):
        raise ValueError(f"{text!r} is not a duration such as 00:05:00 or 1-12:00:00")
    days, first, second, third = match.groups()
    if days is None and third is None:
        return int(first) * MINUTE + int(second or 0)
    return int(days or 0) * DAY + int(first) * HOUR + int(second or 0) * MINUTE + int(third or 0)


def _is_bare_fraction(match: re.Match[str]) -> bool:
    # Spreadsheets keep a duration as a fraction of a day, which must not pass for minutes.
    return match[3] is None and match.end(2) != match.end()


def parse_time(text: str) -> int:
    """Read an ISO time, in the local zone unless it has an offset, or seconds since 1970."""
    if text.isdigit() and len(text) >= 9:
        seconds = int(text)
    elif _ISO_TIME.match(text):
        seconds = int(datetime.fromisoformat(text).timestamp())
    else:
        raise ValueError(f"{text!r} is not a time such as 2025-03-03T08:00:00")
    if not 0 <= seconds <= _LAST_TIME:
        raise ValueError(f"{text!r} is not between 1970 and 2106")
    return seconds


def parse_tres(text: str) -> dict[str, str]:
    """Split `cpu=4,mem=16G`."""
    return dict(item.split("=", 1) for item in text.split(",") if "=" in item)


@lru_cache(maxsize=4096)
def format_mib(mib: float | None) -> str:
    if mib is None:
        return ""
    whole = round(mib)
    if whole and whole % 1024 == 0:
        return f"{whole // 1024}G"
    return f"{whole}M"


@lru_cache(maxsize=4096)
def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    days, rest = divmod(round(seconds), DAY)
    clock = f"{rest // HOUR:02}:{rest % HOUR // MINUTE:02}:{rest % MINUTE:02}"
    return f"{days}-{clock}" if days else clock


def format_time(seconds: float) -> str:
    return datetime.fromtimestamp(int(seconds)).astimezone().isoformat()
