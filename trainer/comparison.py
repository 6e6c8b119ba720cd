"""Scores slurmfit's models and their rivals on one history, split by time."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from feature_store.errors import SlurmfitError
from feature_store.features import MEMORY, TIME
from feature_store.records import Run
from trainer import rivals
from trainer.adviser import fit_adviser
from trainer.dataset import Dataset
from trainer.habits import HABIT_NAMES, USER_HABITS, cpu_share, with_habits
from trainer.inputs import DESCRIPTION
from trainer.outlook import Outlook, quantile
from trainer.rivals import Array, Factories
from trainer.timeline import MAX_EXAMPLES, examples_of
from trainer.training import fit_model

TRAINING_SHARE = 0.7
MIN_RUNS = 200
OURS, WITHOUT_HABITS = "slurmfit", " without user habits"
_HABITS = len(USER_HABITS)


class Result(Struct, frozen=True):
    target: str
    predictor: str
    metric: str
    score: float
    jobs: int


class _Split:
    """Models learn from runs that had ended by the split, and are scored on jobs submitted after it."""

    def __init__(self, runs: Sequence[Run]) -> None:
        examples = examples_of(runs)
        self.runs, self.data = [example.run for example in examples], Dataset(examples)
        from_time = examples[0].known_at if len(examples) == MAX_EXAMPLES else 0
        by_run = dict(with_habits(runs, from_time))
        self.habits = np.array([by_run[run] for run in self.runs], np.float32)
        submitted = np.array([run.submit_time for run in self.runs])
        split_time = np.quantile(submitted, TRAINING_SHARE)
        self.train, self.test = self.data.outcomes["known_at"] < split_time, submitted >= split_time
        if min(self.train.sum(), self.test.sum()) < MIN_RUNS // 5:
            raise SlurmfitError(f"compare needs about {MIN_RUNS} runs, spread over time. Give it a longer history.")

    def features(self, resource: int | None) -> Array:
        """The habits first, then a resource's features: filled in and scaled by the training rows alone."""
        columns = np.arcsinh(self.habits)
        if resource is not None:
            columns = np.concatenate([columns, np.arcsinh(self.data.inputs[:, resource, DESCRIPTION])], axis=1)
        centred = columns.astype(float) - np.nan_to_num(np.nanmean(columns[self.train], axis=0))
        filled = np.nan_to_num(centred)
        scaled: Array = np.clip(filled / (filled[self.train].std(axis=0) + 1e-3), -6, 6)
        return scaled

    def rival_predictions(self, factories: Factories, features: Array, targets: Array) -> Iterator[tuple[str, Array]]:
        train = self.train & ~np.isnan(targets)
        for name, factory in factories.items():
            try:
                predictor = factory()
                without = features[:, _HABITS:] if name.endswith(WITHOUT_HABITS) else features
                predictor.fit(without[train], targets[train])
                yield name, np.asarray(predictor.predict(without), float).reshape(len(targets))
            except Exception as error:
                raise SlurmfitError(f"the predictor {name} failed: {error!r}. Mend or uninstall it.") from None


def compare(runs: Sequence[Run], progress: Callable[[int], object] = int) -> list[Result]:
    regressors, for_memory, classifiers = rivals.built_in()
    regressors |= {"random_forest" + WITHOUT_HABITS: regressors["random_forest"]} | rivals.from_entry_points()
    results = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        split = _Split(runs)
        for part in (_sizes(split, regressors, for_memory), _advice(split, classifiers)):
            for result in part:
                results.append(result)
                progress(1)
    return results


def _sizes(split: _Split, regressors: Factories, for_memory: Factories) -> Iterator[Result]:
    data, model = split.data, fit_model(split.data, int(split.train.sum()), 0, 0)
    for resource, target, factories in ((MEMORY, "memory", regressors | for_memory), (TIME, "time", regressors)):
        shares = np.log(data.outcomes["need"][:, resource]).astype(float)
        scored = split.test & ~np.isnan(shares) & ~data.outcomes["is_bound"][:, resource]
        if not scored.any() or (split.train & ~np.isnan(shares)).sum() < MIN_RUNS // 5:
            continue
        inputs = data.inputs[:, resource]
        outlooks = (Outlook.of(*each) for each in model.outlooks(inputs, resource))
        predictions = {
            OURS: np.log([quantile(outlook, row, 0.5) for outlook, row in zip(outlooks, inputs, strict=True)]),
            "as_requested": np.zeros(len(shares)),
        }
        for source in (predictions.items(), split.rival_predictions(factories, split.features(resource), shares)):
            for name, predicted in source:
                accuracy = float(np.exp(-np.abs(predicted - shares))[scored].mean())
                yield Result(target, name, "accuracy", accuracy, int(scored.sum()))


def _advice(split: _Split, classifiers: Factories) -> Iterator[Result]:
    from sklearn.metrics import roc_auc_score

    blind = split.habits.copy()
    blind[:, :_HABITS] = np.nan
    trained_on = [run for run, used in zip(split.runs, split.train, strict=True) if used]
    advisers = {
        name: (fit_adviser(trained_on, rows[split.train]), rows)
        for name, rows in ((OURS, split.habits), (OURS + WITHOUT_HABITS, blind))
    }

    cpus = np.array([run.cpus for run in split.runs])
    shares = np.array([cpu_share(run) for run in split.runs], float)
    last_share = np.nan_to_num(split.habits[:, HABIT_NAMES.index("last CPU share (user)")], nan=1)
    last_cpus, failure_rate = _user_baselines(split.runs)
    predicted: dict[str, Any] = {name: adviser.cpu_shares(rows) for name, (adviser, rows) in advisers.items()}
    predicted |= {
        "last_job": np.where(np.isnan(last_cpus), 1, last_cpus / cpus),
        "last_job_share": last_share,
        "as_requested": 1,
    }
    scored = split.test & ~np.isnan(shares)
    for name, share in predicted.items():
        if share is not None and scored.any():
            yield Result(
                "cpus",
                name,
                "mean absolute error",
                float((np.abs(share - shares) * cpus)[scored].mean()),
                int(scored.sum()),
            )

    failed = np.array([run.failed for run in split.runs], float)
    if len(set(failed[split.test])) > 1 and len(set(failed[split.train])) > 1:
        chances = {name: adviser.failure_chances(rows) for name, (adviser, rows) in advisers.items()}
        chances |= {
            "user_failure_rate": failure_rate,
            **dict(split.rival_predictions(classifiers, split.features(None), failed)),
        }
        for name, chance in chances.items():
            yield Result(
                "failure",
                name,
                "AUC",
                float(roc_auc_score(failed[split.test], chance[split.test])),
                int(split.test.sum()),
            )


def _user_baselines(runs: Sequence[Run]) -> tuple[Array, Array]:
    """At each submission, the CPUs that the user's last job kept busy, and the user's failure rate so far."""
    last_cpus, failure_rate = np.full(len(runs), np.nan), np.zeros(len(runs))
    busy: dict[str, float] = {}
    ended: Counter[str] = Counter()
    failures: Counter[str] = Counter()
    position = 0
    for index in sorted(range(len(runs)), key=lambda index: runs[index].submit_time):
        user = runs[index].user
        while position < len(runs) and (run := runs[position]).end_time < runs[index].submit_time:
            position += 1
            ended[run.user] += 1
            failures[run.user] += run.failed
            if share := cpu_share(run):
                busy[run.user] = share * run.cpus
        last_cpus[index], failure_rate[index] = busy.get(user, np.nan), failures[user] / max(1, ended[user])
    return last_cpus, failure_rate
