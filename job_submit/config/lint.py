"""Finds settings that are valid but cannot be what the admin meant."""

from collections.abc import Iterator
from typing import Any

from feature_store.slurm.limits import SiteLimits
from job_submit.config.loading import Config
from job_submit.config.rules import Rule, matcher


def _leaves(values: dict[str, Any]) -> set[str]:
    return {f"{key}.{name}" for key, value in values.items() for name in (value if isinstance(value, dict) else [""])}


def _covers(later: Rule, earlier: Rule) -> bool:
    """Whether the later rule matches every job that the earlier does, and sets all that it sets."""
    matches_more = all(
        "*" in globs or (field in earlier.patterns and set(earlier.patterns[field]) <= set(globs))
        for field, globs in later.patterns.items()
    )
    return matches_more and _leaves(earlier.overrides) <= _leaves(later.overrides)


def known_names(limits: SiteLimits | None) -> dict[str, list[str]]:
    if not limits:
        return {}
    return {
        "partition": list(limits.partitions),
        "qos": list(limits.qos),
        "user": list(limits.associations),
        "account": sorted({each.account for mine in limits.associations.values() for each in mine}),
    }


def warnings(config: Config, limits: SiteLimits | None) -> Iterator[str]:
    known = known_names(limits)
    if cluster := config.settings.cluster or (limits and limits.cluster):
        known["cluster"] = [cluster]
    rules = config.rule_set.rules
    for number, rule in enumerate(rules, start=1):
        for field, globs in rule.patterns.items():
            if not any(globs):
                yield f"rule {number} can never match: its {field} is empty. Name one, or remove the key."
            elif field != "name" and any("," in glob for glob in globs):
                yield f'rule {number} can never match {field} {globs[0]!r}. Write several as a list, like ["a", "b"].'
            elif known.get(field) and not any(map(matcher(field, globs), known[field])):
                some = ", ".join(known[field][:8])
                yield f"rule {number} can never match: no {field} here is {' or '.join(globs)}. There are {some}."
        if not rule.overrides:
            yield f"rule {number} sets nothing. Put its keys below its `match`, before any other [section]."
        elif later := next((n for n in range(number, len(rules)) if _covers(rules[n], rule)), None):
            yield f"rule {number} has no effect: rule {later + 1} overrides it. Put the narrower rule last."
    if config.settings.mode == "enforce" and not config.settings.require_guardian:
        yield "require_guardian = false lets jobs be capped with nothing to extend or rerun them."
