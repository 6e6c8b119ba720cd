"""Rival predictors for `slurmfit compare`: scikit-learn's usual ones, and those that a site adds."""

from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from feature_store.errors import SlurmfitError

ENTRY_POINT_GROUP = "slurmfit.predictors"
# Support vector machines take quadratic time, so they learn from the latest rows only.
KERNEL_ROWS = 4000
MEMORY_BINS = 12
Array = NDArray[np.float64]


class Predictor(Protocol):
    def fit(self, features: Array, targets: Array, /) -> object: ...

    def predict(self, features: Array, /) -> Array: ...


Factories = dict[str, Callable[[], Predictor]]


class _Latest:
    def __init__(self, estimator: Any) -> None:
        self._estimator = estimator

    def fit(self, features: Array, targets: Array) -> object:
        return self._estimator.fit(features[-KERNEL_ROWS:], targets[-KERNEL_ROWS:])

    def predict(self, features: Array) -> Any:
        return self._estimator.predict(features)


class _Scores:
    """A classifier whose prediction is a score for the positive class."""

    def __init__(self, classifier: Any) -> None:
        self._classifier = classifier

    def fit(self, features: Array, targets: Array) -> object:
        return self._classifier.fit(features, targets)

    def predict(self, features: Array) -> Any:
        if hasattr(self._classifier, "decision_function"):
            return self._classifier.decision_function(features)
        return self._classifier.predict_proba(features)[:, -1]


class BinVote:
    """Classifiers vote on a bin of use, each weighted by its accuracy on the latest fifth of the training rows."""

    def __init__(self, classifiers: list[Any]) -> None:
        self._classifiers = classifiers

    def fit(self, features: Array, targets: Array) -> Self:
        edges = np.unique(np.quantile(targets, np.linspace(0, 1, MEMORY_BINS + 1)[1:-1]))
        _, bins = np.unique(np.searchsorted(edges, targets), return_inverse=True)
        self._sizes = np.array([np.median(targets[bins == each]) for each in range(bins.max() + 1)])
        split = len(bins) * 4 // 5
        self._weights = [
            each.fit(features[:split], bins[:split]).score(features[split:], bins[split:]) for each in self._classifiers
        ]
        for classifier in self._classifiers:
            classifier.fit(features, bins)
        return self

    def predict(self, features: Array) -> Any:
        votes = np.zeros((len(features), len(self._sizes)))
        for classifier, weight in zip(self._classifiers, self._weights, strict=True):
            votes[np.arange(len(features)), classifier.predict(features)] += weight
        return self._sizes[votes.argmax(1)]


def built_in() -> tuple[Factories, Factories, Factories]:
    """Regressors, predictors for memory alone, and failure classifiers."""
    try:
        from sklearn import decomposition, ensemble, linear_model, naive_bayes, neighbors, neural_network, svm, tree
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import PolynomialFeatures
    except ImportError:
        raise SlurmfitError('compare needs scikit-learn. Install it with: pip install ".[compare]"') from None

    forest = {"n_estimators": 60, "min_samples_leaf": 5, "max_features": 0.3, "random_state": 0}
    regressors: Factories = {
        "linear": linear_model.LinearRegression,
        "ridge": lambda: linear_model.Ridge(alpha=10),
        "lasso": lambda: linear_model.Lasso(alpha=0.01),
        "polynomial": lambda: make_pipeline(
            decomposition.PCA(12, random_state=0), PolynomialFeatures(2), linear_model.Ridge(10)
        ),
        "k_nearest": lambda: neighbors.KNeighborsRegressor(7),
        "support_vector": lambda: _Latest(svm.SVR()),
        "tree": lambda: tree.DecisionTreeRegressor(min_samples_leaf=10, random_state=0),
        "random_forest": lambda: ensemble.RandomForestRegressor(**forest),
        "perceptron": lambda: neural_network.MLPRegressor(
            hidden_layer_sizes=(64,), early_stopping=True, random_state=0
        ),
    }
    voters = (
        lambda: tree.DecisionTreeClassifier(min_samples_leaf=10, random_state=0),
        lambda: ensemble.RandomForestClassifier(**forest),
        lambda: neighbors.KNeighborsClassifier(7),
        naive_bayes.GaussianNB,
    )
    classifiers: Factories = {
        "naive_bayes": lambda: _Scores(naive_bayes.GaussianNB()),
        "support_vector": lambda: _Scores(svm.LinearSVC(C=0.1, random_state=0)),
        "tree": lambda: _Scores(tree.DecisionTreeClassifier(min_samples_leaf=30, random_state=0)),
    }
    return regressors, {"bin_vote": lambda: BinVote([make() for make in voters])}, classifiers


def from_entry_points() -> Factories:
    found = {}
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            found[entry.name] = entry.load()
        except Exception as error:
            raise SlurmfitError(f"the predictor {entry.name} does not load: {error!r}. Mend or uninstall it.") from None
    return found
