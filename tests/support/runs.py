from msgspec.structs import replace

from feature_store.features.families import identify
from feature_store.records import Run
from job_submit.cli.demo.history import KINDS
from tests.support.exports import read
from tests.support.history import generated_export

START = 1_750_000_000


def run(number=1, **changes):
    """One of a series of hourly jobs that ask for 8G and two hours, and use 200M for a minute."""
    submit = changes.pop("submit_time", START + 3600 * number)
    user, name, elapsed_s = changes.pop("user", "user1"), changes.pop("name", "align"), changes.pop("elapsed_s", 60)
    plain, identity = Run("", str(number), submit, submit, submit + elapsed_s, user, name=name), identify(user, name)
    plain = replace(plain, family=identity.family, program=identity.program)
    usual = {"requested_memory_mib": 8192.0, "time_limit_s": 7200, "peak_memory_mib": 200.0, "peak_trusted": True}
    return replace(plain, elapsed_s=elapsed_s, **usual | changes)


def generated_runs(count, kinds=KINDS, seed=0):
    return read("\n".join(generated_export(count, START, kinds, seed)) + "\n").runs


def family_of(user, name):
    return identify(user, name).family
