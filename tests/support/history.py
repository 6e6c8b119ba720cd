"""Exports of the demonstration's kinds of job."""

import random

from feature_store.units import DAY
from job_submit.cli.demo.history import HEADER, KINDS, accounting_rows, drawn_run


def generated_export(count, until, kinds=KINDS, seed=0):
    """Lines as `sacct -P` prints them, for jobs over the 30 days before `until`."""
    generator = random.Random(seed)
    yield HEADER
    for number in range(1, count + 1):
        run, state = drawn_run(generator.choice(kinds), generator)
        submit = int(until - 3 * DAY - 27 * DAY * (1 - number / count))
        start = submit + generator.randrange(600)
        yield from accounting_rows(number, run, state, submit, start)
