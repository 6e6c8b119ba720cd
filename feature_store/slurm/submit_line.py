"""What a job's SubmitLine tells that the hook cannot see. The line can hold secrets, so only these facts leave here."""

import re

from msgspec import Struct

DEFAULT_SIGNAL_LEAD_S = 60
# Slurm takes any unambiguous start of an option. The line is argv joined by spaces, without quotes, so a script's own
# arguments match too, which errs on the safe side.
_SIGNAL = re.compile(r"\s--si(?:g|gn|gna|gnal)?[=\s]\s*(?:[\w:]{1,20}\s*@\s*\+?0*(\d{1,5}))?", re.ASCII)
_DEADLINE = re.compile(r"\s--dea(?:d|dl|dli|dlin|dline)?[=\s]", re.ASCII)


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
