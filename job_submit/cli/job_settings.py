"""Which rules match a job, and the settings that result."""

from collections.abc import Iterator

from feature_store.request import Request
from feature_store.slurm.limits import SiteLimits
from job_submit.config.loading import Config, as_written
from job_submit.config.settings import Match
from job_submit.config.text import by_whole_key, toml_value
from job_submit.state.pauses import known_pauses


def _request(config: Config, limits: SiteLimits | None, given: dict[str, str]) -> Request:
    """With Slurm's defaults, as the server would see the job."""
    user, account, partition, qos = given["user"], given["account"].lower(), given["partition"], given["qos"].lower()
    if limits:
        accounts = {each.account for each in limits.associations.get(user, ())}
        account = account or (accounts.pop() if len(accounts) == 1 else "")
        partition = partition or limits.default_partition
        qos = qos or limits.default_qos(user, account) or "normal"
    cluster = config.settings.cluster or (limits.cluster if limits else "")
    return Request(cluster=cluster, partition=partition, account=account, qos=qos, user=user, name=given["name"])


def settings_lines(config: Config, limits: SiteLimits | None, given: dict[str, str]) -> Iterator[str]:
    job = _request(config, limits, given)
    settings, numbers = config.rule_set.resolve(job)
    facts = (f"{field} {getattr(job, field) or '(none)'}" for field in Match.__struct_fields__)
    yield f"For a job with {', '.join(facts)}:"
    set_by: dict[str, int] = {}
    for number in numbers:
        rule = config.rule_set.rules[number - 1]
        set_by |= dict.fromkeys(by_whole_key(rule.overrides), number)
        yield f"rule {number} matches: {toml_value(config.values['rule'][number - 1]['match'])}"
    if not numbers:
        yield "no rule matches, so the site's settings apply"
    for switch in known_pauses(config.state).in_force:
        if switch.selection.selects(job_ids=(), user=job.user, account=job.account, partition=job.partition):
            yield f"it would not be changed now, because of the pause for {switch}"
    yield ""
    values = by_whole_key(as_written(settings))
    # What the rules set comes first.
    for key in sorted(values, key=lambda key: key not in set_by):
        if values[key] is not None:
            yield f"{key} = {toml_value(values[key])}" + (f"  # rule {set_by[key]}" if key in set_by else "")
