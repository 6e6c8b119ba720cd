"""Slurm's lists of nodes, such as n[01-03,07],gpu1."""

import re
from functools import lru_cache
from itertools import product
from math import prod

MAX_NODES = 100_000
_NAME = r"(?:[\w.-]|\[\d{1,9}(?:-\d{1,9})?(?:,\d{1,9}(?:-\d{1,9})?)*\])+"
_LIST = re.compile(rf"{_NAME}(?:,{_NAME})*", re.ASCII)


@lru_cache(maxsize=2**14)
def whole_list(text: str) -> str:
    """Empty for what a fixed width has cut short, and for "None assigned"."""
    return text if _LIST.fullmatch(text) else ""


@lru_cache(maxsize=256)
def node_names(text: str, count: int) -> frozenset[str] | None:
    """None unless it is a list of just so many nodes. It is counted first, since a damaged one can name billions."""
    if count > MAX_NODES or not _LIST.fullmatch(text):
        return None
    # Plain text and the insides of brackets take turns.
    patterns = [re.split(r"[\[\]]", name) for name in re.findall(_NAME, text, re.ASCII)]
    sizes = [prod(sum(len(span) for span, _ in _spans(part)) for part in parts[1::2]) for parts in patterns]
    if not all(sizes) or sum(sizes) != count:
        return None
    return frozenset("".join(name) for parts in patterns for name in product(*map(_choices, range(len(parts)), parts)))


def _spans(text: str) -> list[tuple[range, int]]:
    """Each with the width to which its numbers are padded."""
    ends = (span.split("-") for span in text.split(","))
    return [(range(int(each[0]), int(each[-1]) + 1), len(each[0])) for each in ends]


def _choices(index: int, part: str) -> list[str]:
    return [f"{number:0{width}}" for span, width in _spans(part) for number in span] if index % 2 else [part]
