"""Applies the rules that match a job to the site's settings."""

import re
from collections.abc import Callable, Sequence
from fnmatch import translate
from typing import Any

from feature_store.request import Request
from job_submit.config.settings import JobSettings, Match


class Rule:
    def __init__(self, match: Match, overrides: dict[str, Any]) -> None:
        self.overrides = overrides
        self.patterns = {
            field: [value] if isinstance(value, str) else value
            for field in Match.__struct_fields__
            if (value := getattr(match, field)) is not None
        }
        self._tests = [(field, matcher(field, globs)) for field, globs in self.patterns.items()]

    def matches(self, job: Request) -> bool:
        return all(test(getattr(job, field)) for field, test in self._tests)


def matcher(field: str, globs: Sequence[str]) -> Callable[[str], object]:
    # Slurm keeps these three in lower case, however they were typed.
    flags = re.IGNORECASE if field in ("cluster", "account", "qos") else 0
    test = re.compile("|".join(map(translate, globs)) or "(?!)", flags).match
    if field == "partition":
        return lambda listed: any(map(test, listed.split(",")))
    return test


def overlaid(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    return base | {
        key: overlaid(base.get(key, {}), value) if isinstance(value, dict) else value
        for key, value in overrides.items()
    }


class RuleSet:
    """Every matching rule applies, in the file's order, so a later one wins."""

    def __init__(
        self, base: dict[str, Any], rules: list[Rule], convert: Callable[[dict[str, Any]], JobSettings]
    ) -> None:
        self.rules = rules
        self._base, self._convert = base, convert
        self._resolved: dict[tuple[int, ...], JobSettings] = {}

    def resolve(self, job: Request) -> tuple[JobSettings, tuple[int, ...]]:
        """The job's settings, and the numbers of the rules that matched, counted from 1."""
        numbers: tuple[int, ...] = ()
        for number, rule in enumerate(self.rules, start=1):
            if rule.matches(job):
                numbers += (number,)
        if numbers not in self._resolved:
            values = self._base
            for number in numbers:
                values = overlaid(values, self.rules[number - 1].overrides)
            self._resolved[numbers] = self._convert(values)
        return self._resolved[numbers], numbers
