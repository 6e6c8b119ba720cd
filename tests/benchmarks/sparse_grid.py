"""python -m tests.benchmarks.sparse_grid FILE FORMULA: run time from a program's parameters, by each method.

FILE is a CSV with a column for each parameter, then `seconds`, then `split`, which is `train` or `test`.
"""

import argparse
import csv
from functools import partial
from itertools import product
from pathlib import Path

import lightgbm
import numpy as np

from feature_store.db.store import Store
from feature_store.features.families import hint_values
from feature_store.resource import TIME
from job_submit.advice.prediction import predict_job
from job_submit.advice.sbatch import request_of
from tests.support.hinted import comment_of, export_of
from tests.support.runs import run
from tests.support.site import Site
from trainer.advice.complexity import parse_complexity
from trainer.training.size_fitting import RunTable

# Accounting keeps whole seconds, so times are scaled until the shortest is this long.
SHORTEST_S = 60


def read_runs(path):
    """The training runs and the test runs."""
    with path.open() as file:
        rows = list(csv.DictReader(file))
    seconds = [float(row.pop("seconds")) for row in rows]
    scale, parts = SHORTEST_S / min(seconds), {"train": [], "test": []}
    limit_s = round(2 * max(seconds) * scale)
    for number, row in enumerate(rows):
        part, hints = parts[row.pop("split")], ",".join(map("=".join, row.items()))
        part.append(run(number, elapsed_s=round(seconds[number] * scale), time_limit_s=limit_s, size_hints=hints))
    return parts["train"], parts["test"]


def predictions(past, tests, formula):
    """What `predict` answers after an ingest and a training."""
    with Site(rule=[{"match": {"name": "*"}, "complexity": formula}] if formula else []) as site:
        site.run("ingest", site.write("runs.psv", export_of(past)))
        site.run("train")
        ask = partial(predict_job, Store(site.config.database_url), site.config, None, past[0].user)
        flags = [["-J", each.name, f"-t{each.time_limit_s // 60}", "--comment", comment_of(each)] for each in tests]
        return [ask(request_of(each, False))["result"] for each in flags]


def by_lightgbm(past, tests):
    """On the logarithm of the time, with the leaves and the number of trees chosen by five-fold cross-validation."""
    known, wanted = (np.array([[*hint_values(each.size_hints).values()] for each in some]) for some in (past, tests))
    data = partial(lightgbm.Dataset, known, np.log([each.elapsed_s for each in past]))
    trials = []
    for leaves, least in product((4, 8, 16), (2, 5, 10)):
        parameters = {"num_leaves": leaves, "min_data_in_leaf": least, "min_data_in_bin": 1, "learning_rate": 0.05}
        parameters |= {"objective": "l2", "metric": "l1", "num_threads": 1, "verbose": -1}
        errors = lightgbm.cv(parameters, data(), 1000, nfold=5, stratified=False)["valid l1-mean"]
        trials.append((min(errors), int(np.argmin(errors)) + 1, parameters))
    _, trees, parameters = min(trials, key=lambda trial: trial[0])
    return np.exp(lightgbm.train(parameters, data(), trees).predict(wanted))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("formula")
    parser.add_argument("--runs", type=int, default=178, help="how many of the first training runs to learn from")
    options = parser.parse_args()
    past, tests = read_runs(options.file)
    past, actual = past[: options.runs], np.array([each.elapsed_s for each in tests])

    def report(label, likely, remark=""):
        print(f"{label}: mean relative error {np.abs(likely / actual - 1).mean():.1%}{remark}")

    names = tuple(hint_values(past[0].size_hints))
    plain, normalised = (RunTable(past[::-1], TIME, names, each) for each in ((), parse_complexity(options.formula)))
    for model, _ in (plain.by_grid(), normalised.by_grid(), normalised.by_formula()):
        report(model.basis.method, np.exp([model.expected(each.request).likely for each in tests]))
    report("LightGBM", by_lightgbm(past, tests))
    for formula in (None, options.formula):
        answers = predictions(past, tests, formula)
        likely, safe = np.array([(each["likely_time_s"], each["safe_time_s"]) for each in answers]).T
        methods = ", ".join(sorted({each["time_method"] for each in answers}))
        remark = f"; {np.mean(actual <= safe):.1%} within the safe time, median {np.median(safe / likely):.2f} x likely"
        report(f"predict with formula {formula} ({methods})", likely, remark)


if __name__ == "__main__":
    main()
