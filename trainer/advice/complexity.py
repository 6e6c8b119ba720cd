"""A family's complexity in its size hints, such as `n log n / cpus`. Parsed by a fixed grammar, never executed.

formula = factor { ["*" | "/"] factor }
factor  = ["log" | "sqrt"] (NAME | "(" NAME ")") ["^" NUMBER]
"""

import re
from collections.abc import Mapping
from math import log
from typing import NamedTuple

MAX_LENGTH = 200
_NAME = r"(?!log\b|sqrt\b)[a-z_]{1,20}\b"
_FACTOR = re.compile(
    rf"\s*([*/])?\s*(?:(log|sqrt)\b\s*)?(?:({_NAME})|\(\s*({_NAME})\s*\))\s*(?:\^\s*(\d(?:\.\d{{1,3}})?)\s*)?"
)


class Factor(NamedTuple):
    name: str
    logarithm: bool
    power: float


def parse_complexity(text: str) -> tuple[Factor, ...]:
    factors: list[Factor] = []
    position = 0
    while position < len(text) or not factors:
        match = _FACTOR.match(text, position) if len(text) <= MAX_LENGTH else None
        if not match or (match[1] and not factors):
            raise ValueError('write names with log, sqrt, ^, * and /, like "n log n / cpus" or "atoms^1.5 * steps".')
        operator, function, name, bracketed, power = match.groups()
        scale = (-1 if operator == "/" else 1) * (0.5 if function == "sqrt" else 1)
        factors.append(Factor(name or bracketed, function == "log", scale * float(power or 1)))
        position = match.end()
    return tuple(factors)


def log_work(factors: tuple[Factor, ...], sizes: Mapping[str, float]) -> float | None:
    """The logarithm of the formula's value, or None if a size is missing or too small."""
    total = 0.0
    for name, logarithm, power in factors:
        size = sizes.get(name, 0)
        if size <= (1 if logarithm else 0):
            return None
        total += power * log(log(size) if logarithm else size)
    return total
