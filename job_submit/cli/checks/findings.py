"""The result of one check."""

from typing import NamedTuple

from job_submit.config.loading import Config

OK, WARNING, PROBLEM = "ok", "warning", "problem"


class Finding(NamedTuple):
    check: str
    status: str
    found: str
    fix: str = ""


def finding(check: str, good: object, found: str, otherwise: str, fix: str, status: str = PROBLEM) -> Finding:
    return Finding(check, OK, found) if good else Finding(check, status, otherwise, fix)


def status_when_enforcing(config: Config) -> str:
    enforces = config.settings.mode == "enforce" or any(
        rule.overrides.get("mode") == "enforce" for rule in config.rule_set.rules
    )
    return PROBLEM if enforces and config.settings.require_guardian else WARNING
