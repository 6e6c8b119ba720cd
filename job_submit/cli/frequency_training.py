"""The part of `slurmfit train` that chooses CPU frequencies."""

import time

from job_submit.cli.invocation import Invocation
from job_submit.reports.output import say, warn


def train_frequencies(invocation: Invocation, cluster: str) -> None:
    """Whether or not a model is due, so that a frequency which proved too slow is soon given up."""
    config = invocation.config
    in_rules = (rule.overrides.get("energy", {}).get("mode", "off") for rule in config.rule_set.rules)
    if {config.settings.energy.mode, *in_rules} == {"off"}:
        return
    from trainer.energy.from_store import learn_frequencies

    outcomes = learn_frequencies(invocation.store, cluster, config.settings.energy.max_slowdown, time.time())
    for partition, outcome in outcomes.items():
        say(f"{cluster}: in partition {partition}, {outcome}")
    if not outcomes:
        warn(
            f"{cluster}: no recent run has whole nodes, a measured energy and counters, so no frequency is lowered. "
            "Run `slurmfit serve`, and `slurmfit agent` on the nodes."
        )
