"""Scores slurmfit's models and their rivals on one history, split by time."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from feature_store.errors import SlurmfitError
from feature_store.records import Run
from feature_store.resource import MEMORY, TIME, Resource
from trainer.advice.features import OF_USER, Table, cpu_share, feature_table
from trainer.advice.models import fit_adviser
from trainer.evaluation import rivals
from trainer.evaluation.rivals import Array, Factories
from trainer.features.inputs import CURRENT
from trainer.model.curve import USUAL_USE, Curve
from trainer.training.examples import dataset_of, examples_of
from trainer.training.fitting import fit_model

TRAINING_SHARE = 0.7
RUNS_WANTED, LEAST_IN_PART = 200, 40
OURS, WITHOUT_USER_FEATURES = "slurmfit", " without user habits"
_OF_USER = [feature.__name__ for feature in OF_USER]
# The target, the predictor, the metric, the score and the number of jobs scored.
_Score = tuple[str, str, str, float, int]


class _Split:
    """Models learn from runs that had ended by the split, and are scored on jobs submitted after it."""

    def __init__(self, runs: Sequence[Run]) -> None:
        examples = examples_of(runs)
        self.runs, self.data = [example.run for example in examples], dataset_of(examples)
        self.advice = pd.DataFrame(feature_table(example.situation for example in examples))
        self.jobs = pd.DataFrame(
            [(run.user, run.submit_time, run.end_time, run.cpus, run.failed, cpu_share(run)) for run in self.runs],
            columns=["user", "submitted", "ended", "cpus", "failed", "share"],
        ).astype({"failed": float, "share": float})
        split_time = self.jobs.submitted.quantile(TRAINING_SHARE)
        self.train = self.data.outcomes["known_at"] < split_time
        self.test = self.jobs.submitted.to_numpy() >= split_time
        if min(self.train.sum(), self.test.sum()) < LEAST_IN_PART:
            raise SlurmfitError(f"compare needs about {RUNS_WANTED} runs, spread over time. Give it a longer history.")

    def features(self, resource: Resource | None) -> pd.DataFrame:
        """The advice's features, then a resource's: filled in and scaled by the training rows alone."""
        table = self.advice
        if resource is not None:
            inputs = self.data.inputs[:, resource]
            single = {name: CURRENT.value(inputs, name) for name, places in CURRENT.places.items() if len(places) == 1}
            table = table.join(pd.DataFrame(single).add_prefix(f"{resource} "))
        table = table.apply(np.arcsinh).astype(float)
        table = (table - table[self.train].mean()).fillna(0)
        return (table / (table[self.train].std(ddof=0) + 1e-3)).clip(-6, 6)

    def rival_predictions(
        self, factories: Factories, table: pd.DataFrame, targets: Array
    ) -> Iterator[tuple[str, Array]]:
        train = self.train & ~np.isnan(targets)
        for name, factory in factories.items():
            features = (table.drop(columns=_OF_USER) if name.endswith(WITHOUT_USER_FEATURES) else table).to_numpy()
            try:
                predictor = factory()
                predictor.fit(features[train], targets[train])
                yield name, np.asarray(predictor.predict(features), float).reshape(len(targets))
            except Exception as error:
                raise SlurmfitError(f"the predictor {name} failed: {error!r}. Mend or uninstall it.") from None


def compare(runs: Sequence[Run], progress: Callable[[int], object] = int) -> pd.DataFrame:
    """A row for each target and predictor, the best of each target first."""
    regressors, for_memory, classifiers = rivals.built_in()
    regressors |= {"random_forest" + WITHOUT_USER_FEATURES: regressors["random_forest"]} | rivals.from_entry_points()
    rows = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        split = _Split(runs)
        for row in chain(_sizes(split, regressors, for_memory), _advice(split, classifiers)):
            rows.append(row)
            progress(1)
    scores = pd.DataFrame(rows, columns=["target", "predictor", "metric", "score", "jobs"])
    rank = scores.score.where(scores.metric.str.contains("error"), -scores.score)
    return scores.assign(rank=rank).sort_values(["target", "rank"]).drop(columns="rank")


def _sizes(split: _Split, regressors: Factories, for_memory: Factories) -> Iterator[_Score]:
    data, model = split.data, fit_model(split.data, int(split.train.sum()), 0)
    for resource, factories in ((MEMORY, regressors | for_memory), (TIME, regressors)):
        shares = np.log(data.need(resource)).astype(float)
        scored = split.test & ~np.isnan(shares) & ~data.is_bound(resource)
        if not scored.any() or (split.train & ~np.isnan(shares)).sum() < LEAST_IN_PART:
            continue
        inputs = data.inputs[:, resource]
        curves = model.curves(inputs, resource)
        each_job = zip(curves.limits, curves.chances, CURRENT.value(inputs, USUAL_USE), strict=True)
        ours = np.log([Curve(limits, chances).quantile(0.5, usual) for limits, chances, usual in each_job])
        theirs = split.rival_predictions(factories, split.features(resource), shares)
        for name, predicted in chain([(OURS, ours), ("as_requested", np.zeros(len(shares)))], theirs):
            yield str(resource), name, "accuracy", np.exp(-np.abs(predicted - shares))[scored].mean(), scored.sum()


def _advice(split: _Split, classifiers: Factories) -> Iterator[_Score]:
    from sklearn.metrics import roc_auc_score

    tables = {OURS: split.advice, OURS + WITHOUT_USER_FEATURES: split.advice.drop(columns=_OF_USER)}
    trained_on = [run for run, used in zip(split.runs, split.train, strict=True) if used]
    advisers = {name: fit_adviser(trained_on, _arrays(table[split.train])) for name, table in tables.items()}
    jobs = _with_user_baselines(split.jobs)

    predicted: dict[str, Any] = {name: adviser.cpu_shares(_arrays(tables[name])) for name, adviser in advisers.items()}
    predicted["last_job"] = (jobs.last_busy / jobs.cpus).fillna(1)
    predicted |= {"last_job_share": split.advice["last_cpu_share.user"].fillna(1), "as_requested": 1}
    for name, share in predicted.items():
        if share is not None and len(errors := ((share - jobs.share).abs() * jobs.cpus)[split.test].dropna()):
            yield "cpus", name, "mean absolute error", errors.mean(), len(errors)

    if min(jobs.failed[part].nunique() for part in (split.train, split.test)) > 1:
        chances: dict[str, Any] = {
            name: adviser.failure_chances(_arrays(tables[name])) for name, adviser in advisers.items()
        }
        chances["user_failure_rate"] = jobs.failure_rate.fillna(0)
        chances.update(split.rival_predictions(classifiers, split.features(None), jobs.failed.to_numpy()))
        for name, chance in chances.items():
            yield "failure", name, "AUC", roc_auc_score(jobs.failed[split.test], chance[split.test]), split.test.sum()


def _arrays(table: pd.DataFrame) -> Table:
    return {name: table[name].to_numpy() for name in table.columns}


def _with_user_baselines(jobs: pd.DataFrame) -> pd.DataFrame:
    """Adds, as of each submission, the CPUs that the user's last job kept busy and the user's failure rate."""
    ended = jobs.assign(busy=jobs.share * jobs.cpus).sort_values("ended", kind="stable")
    by_user = ended.groupby("user")
    known = ended[["user"]].assign(
        at=ended.ended, last_busy=by_user.busy.ffill(), failure_rate=by_user.failed.cumsum() / (by_user.cumcount() + 1)
    )
    submitted = jobs.reset_index().sort_values("submitted")
    merged = pd.merge_asof(submitted, known, left_on="submitted", right_on="at", by="user", allow_exact_matches=False)
    return merged.set_index("index").sort_index()
