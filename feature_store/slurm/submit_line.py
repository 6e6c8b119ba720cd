"""What a job's SubmitLine tells. The line can hold secrets, so no text from it may be kept."""

import re

from msgspec import Struct

DEFAULT_SIGNAL_LEAD_S = 60
# Slurm takes any unambiguous start of an option. The line is argv joined by spaces, without quotes, so a script's own
# arguments match too, which errs on the safe side.
_SIGNAL = re.compile(r"\s--si(?:g|gn|gna|gnal)?[=\s]\s*(?:[\w:]{1,20}\s*@\s*\+?0*(\d{1,5}))?", re.ASCII)
_DEADLINE = re.compile(r"\s--dea(?:d|dl|dli|dlin|dline)?[=\s]", re.ASCII)
_COMMENT = re.compile(r"\s--comment[=\s](\S+)")
# sbatch's options that take no value, or only one after an equals sign.
_SWITCHES = (
    "consolidate-segments contiguous exclusive external get-user-env hold ignore-pbs nice no-kill no-requeue "
    "oom-kill-step overcommit oversubscribe parsable propagate quiet reboot requeue resv-ports spread-job "
    "spread-segments stepmgr use-min-nodes verbose wait"
).split()
_OPTION = rf"(?:--(?:{'|'.join(_SWITCHES)})|-[HkOQsvW]+|--\S+=\S*|-[HkOQsvW]*+[^-\s]\S+|-\S+\s+\S+)(?!\S)"
_SCRIPT = re.compile(rf"\S*sbatch(?:\s+{_OPTION})*+\s+([^-\s]\S*)")
_WRAP = re.compile(r"\s--wrap[=\s]")


class SubmitFacts(Struct, frozen=True, gc=False):
    # How long before the time limit --signal fires. None without --signal.
    signal_lead_s: int | None = None
    has_deadline: bool = False


_NO_FACTS = SubmitFacts()


def submit_facts(line: str) -> SubmitFacts:
    if "--" not in line:
        return _NO_FACTS
    leads = (int(lead or DEFAULT_SIGNAL_LEAD_S) for lead in _SIGNAL.findall(line))
    return SubmitFacts(signal_lead_s=max(leads, default=None), has_deadline=bool(_DEADLINE.search(line)))


def what_it_runs(line: str) -> tuple[str, str, str]:
    """The comment's first word, the script's path, and all that follows --wrap. Each is empty if there is none."""
    if not line:
        return "", "", ""
    options, *wrap = _WRAP.split(line, 1)
    comment, script = _COMMENT.search(line), None if wrap else _SCRIPT.match(options)
    return comment[1] if comment else "", script[1] if script else "", "".join(wrap)
