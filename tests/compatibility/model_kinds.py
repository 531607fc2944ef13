"""Every supported kind of model, with its data and a reference function for its output.

To extend the compatibility matrix to another kind of model, add an entry to `MODEL_KINDS`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import skrub
import torch
import xgboost
from category_encoders import TargetEncoder
from scipy.special import expit
from sklearn import ensemble, linear_model, svm
from sklearn.base import BaseEstimator, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier
from sksurv.ensemble import RandomSurvivalForest
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.util import Surv
from torch import nn

from tests.marks import slow_param
from tests.networks import make_classifier

ROW_COUNT = 120
QUERY_IDS = np.arange(ROW_COUNT) // 4
SURVIVAL_TIME = 1.0
CATBOOST_OPTIONS = {
    "iterations": 8,
    "depth": 2,
    "learning_rate": 0.5,
    "verbose": 0,
    "thread_count": 1,
    "allow_writing_files": False,
}
LIGHTGBM_OPTIONS = {"n_estimators": 8, "min_child_samples": 5, "verbose": -1, "n_jobs": 1}
XGBOOST_OPTIONS = {"n_estimators": 8, "max_depth": 2, "n_jobs": 1}


@cache
def make_dataset(container, task):
    """Return three features, of which the first is the most important, and a target."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROW_COUNT, 3)).astype(np.float32).astype(np.float64)
    if container in ("frame", "text"):
        X[:, 2] = X[:, 2] > 0
    if container == "text":
        X = (X > 0).astype(float)
    signal = 3 * X[:, 0] + X[:, 1] * X[:, 2] + rng.normal(size=ROW_COUNT) / 2
    is_positive = signal > np.median(signal)
    targets = {
        "binary": is_positive.astype(int),
        "strings": np.where(is_positive, "yes", "no"),
        "multiclass": np.searchsorted(np.quantile(signal, [1 / 3, 2 / 3]), signal),
        "regression": signal,
        "relevance": is_positive.astype(int),
        "positive": np.exp(signal / 4),
        "two outputs": np.column_stack([X[:, 1], signal]),
        "signed times": np.exp(-signal / 3) * np.where(rng.random(ROW_COUNT) < 0.7, 1, -1),
        "two labels": np.column_stack([X[:, 1] > 0, is_positive]).astype(int),
    }
    signed_times = targets["signed times"]
    targets["survival"] = Surv.from_arrays(signed_times > 0, np.abs(signed_times))
    if container == "frame":
        X = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "c": np.where(X[:, 2], "p", "q")})
    elif container == "text":
        X = [" ".join(["zz", *np.array(["aa", "bb", "cc"])[row > 0]]) for row in X]
    elif container == "image":
        X = X.reshape(-1, 1, 3).astype(np.float32)
    elif container == "float32":
        X = X.astype(np.float32)
    return X, targets[task]


def get_class_index(model, label):
    """Return the index of `label`. XGBoost and CatBoost members encode strings as integers."""
    classes = np.asarray(model.classes_).tolist()
    return classes.index(label if label in classes else ["no", "yes"].index(label))


def predict_output(model, X, target):
    if is_classifier(model):
        return model.predict_proba(X)[:, get_class_index(model, target)]
    return np.reshape(model.predict(X), (X.shape[0], -1))[:, target or 0]


def predict_survival(model, X, target):
    curves = model.predict_survival_function(X, return_array=True)
    return curves[:, np.count_nonzero(model.unique_times_ <= SURVIVAL_TIME) - 1]


def predict_vote(model, X, target):
    return model.predict(X) == target


def get_class_margin(margins, target):
    return margins if target else -margins


def predict_from_terms(model, X, target):
    """Predict from a term matrix, skipping the vectorizer. Retrained models have none."""
    model = getattr(model, "best_estimator_", model)
    has_vectorizer = isinstance(model, Pipeline) and isinstance(model[0], TfidfVectorizer)
    return predict_output(model[1:] if has_vectorizer else model, X, target)


def predict_network(model, X, target, shape=(3,)):
    return model.predict_proba(X.reshape(-1, *shape).astype(np.float32))[:, target]


def predict_module(module, X, target):
    with torch.no_grad():
        return module(torch.tensor(X, dtype=torch.float32))[:, 0].numpy()


def compute_logistic_gradients(y, margins):
    return expit(margins) - y, expit(margins) * expit(-margins)


def multiply_columns(X):
    return 3 * X[:, 0] + X[:, 1] * X[:, 2]


class UntaggedClassifier(BaseEstimator):
    """Has the methods of a classifier, but neither its tag nor `classes_`."""

    def fit(self, X, y):
        self.estimator_ = linear_model.LogisticRegression().fit(X, y)
        return self

    def predict(self, X):
        return self.estimator_.predict(X)

    def predict_proba(self, X):
        return self.estimator_.predict_proba(X)

    def decision_function(self, X):
        return self.estimator_.decision_function(X)


def make_seeded_module(*layers):
    torch.manual_seed(0)
    module = nn.Sequential(*layers)
    for layer in module:
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()
    return module


def make_tree(seed=0):
    return DecisionTreeClassifier(max_depth=3, max_features=2, random_state=seed)


@dataclass(frozen=True)
class ModelKind:
    """How to build a model, and which calls must raise for it."""

    # Returns an unfitted model. If not `is_retrainable`, takes X and y and returns a fitted one.
    make_model: Callable
    task: str
    container: str = "array"
    predict: Callable = predict_output
    fit_params: dict = field(default_factory=dict)
    time: float | None = None
    output: str = "auto"
    is_retrainable: bool = True
    has_trees: bool = False  # whether explainer="tree" supports the model
    has_gradients: bool = False
    score_error: str | None = None
    selector_error: str | None = None

    @property
    def data(self):
        return make_dataset(self.container, self.task)

    @property
    def labels(self):
        """The keys of `explain_targets`."""
        if self.task in ("two outputs", "two labels"):
            return [0, 1]
        is_classification = self.task in ("binary", "strings", "multiclass")
        return np.unique(self.data[1]).tolist() if is_classification else [None]

    @property
    def is_survival(self):
        return self.task in ("survival", "signed times")

    @property
    def target(self):
        return self.labels[-1]

    def fit_model(self):
        if not self.is_retrainable:
            return self.make_model(*self.data)
        return self.make_model().fit(*self.data, **self.fit_params)


def make_score_kind(make_model, task, output_type, **options):
    return ModelKind(
        make_model, task, score_error=output_type, selector_error=output_type, **options
    )


def make_fixed_kind(make_model, **options):
    return ModelKind(make_model, "regression", is_retrainable=False, **options)


MODEL_KINDS = {
    "ridge": ModelKind(linear_model.Ridge, "regression", has_gradients=True),
    "logistic": ModelKind(linear_model.LogisticRegression, "multiclass", has_gradients=True),
    "two outputs": ModelKind(
        linear_model.Ridge, "two outputs", has_gradients=True, selector_error="one column"
    ),
    "margin only": ModelKind(
        svm.LinearSVC,
        "binary",
        predict=lambda model, X, target: get_class_margin(model.decision_function(X), target),
        output="raw",
        has_gradients=True,
        score_error="needs probabilities",
    ),
    "forest": ModelKind(
        lambda: ensemble.RandomForestClassifier(4, max_depth=3, random_state=0),
        "strings",
        has_trees=True,
    ),
    "histogram boosting": ModelKind(
        lambda: ensemble.HistGradientBoostingClassifier(max_iter=8, min_samples_leaf=5),
        "binary",
        has_trees=True,
    ),
    "quantile": make_score_kind(
        lambda: ensemble.GradientBoostingRegressor(loss="quantile", alpha=0.9, n_estimators=8),
        "regression",
        "a quantile",
        has_trees=True,
    ),
    "mlp": ModelKind(
        lambda: MLPClassifier((4,), "tanh", solver="lbfgs", alpha=1, max_iter=30, random_state=0),
        "binary",
        has_gradients=True,
    ),
    "rbf": ModelKind(svm.SVR, "regression"),
    "neighbors": ModelKind(lambda: KNeighborsRegressor(algorithm="brute"), "regression"),
    "detector": ModelKind(
        lambda: ensemble.IsolationForest(n_estimators=4, random_state=0),
        "regression",
        predict=lambda model, X, target: model.score_samples(X),
        score_error="a score",
        selector_error="classifier or regressor",
    ),
    "hard voting": ModelKind(
        lambda: ensemble.VotingClassifier([(str(i), make_tree(i)) for i in range(3)]),
        "binary",
        predict=predict_vote,
        score_error="needs probabilities",
    ),
    "soft voting": ModelKind(
        lambda: ensemble.VotingClassifier(
            [("tree", make_tree()), ("linear", linear_model.LogisticRegression())], voting="soft"
        ),
        "binary",
    ),
    "stacking": ModelKind(
        lambda: ensemble.StackingRegressor(
            [("linear", linear_model.Ridge()), ("rbf", svm.SVR())], cv=2
        ),
        "regression",
    ),
    "calibrated": ModelKind(lambda: CalibratedClassifierCV(svm.LinearSVC(), cv=2), "binary"),
    "threshold": ModelKind(
        lambda: FixedThresholdClassifier(linear_model.LogisticRegression(), threshold=0.8), "binary"
    ),
    "one versus rest": ModelKind(
        lambda: OneVsRestClassifier(linear_model.LogisticRegression()), "multiclass"
    ),
    "log target": ModelKind(
        lambda: TransformedTargetRegressor(linear_model.Ridge(), func=np.log, inverse_func=np.exp),
        "positive",
    ),
    "search": ModelKind(
        lambda: GridSearchCV(linear_model.Ridge(), {"alpha": [1, 100]}, cv=2),
        "regression",
        has_gradients=True,
    ),
    "pca": ModelKind(
        lambda: make_pipeline(PCA(2), linear_model.Ridge()), "regression", has_gradients=True
    ),
    "one-hot": ModelKind(
        lambda: make_pipeline(
            make_column_transformer((OneHotEncoder(), ["c"]), remainder="passthrough"), make_tree()
        ),
        "strings",
        "frame",
        has_trees=True,
    ),
    "skrub": ModelKind(
        lambda: make_pipeline(skrub.TableVectorizer(), make_tree()),
        "binary",
        "frame",
        has_trees=True,
    ),
    "category_encoders": ModelKind(
        lambda: make_pipeline(TargetEncoder(), make_tree()), "binary", "frame", has_trees=True
    ),
    "untagged classifier": ModelKind(
        UntaggedClassifier,
        "binary",
        predict=lambda model, X, target: model.predict_proba(X)[:, target],
    ),
    "text": ModelKind(
        lambda: make_pipeline(TfidfVectorizer(norm=None), linear_model.LogisticRegression()),
        "binary",
        "text",
        predict_from_terms,
        has_gradients=True,
    ),
    "text search": ModelKind(
        lambda: GridSearchCV(
            make_pipeline(TfidfVectorizer(norm=None), linear_model.LogisticRegression()),
            {"logisticregression__C": [1, 9]},
            cv=2,
        ),
        "binary",
        "text",
        predict_from_terms,
        has_gradients=True,
    ),
    "xgboost": ModelKind(
        lambda: xgboost.XGBClassifier(**XGBOOST_OPTIONS), "binary", has_trees=True
    ),
    "xgboost forest": ModelKind(
        lambda: xgboost.XGBRFRegressor(**XGBOOST_OPTIONS), "regression", has_trees=True
    ),
    "xgboost margins": ModelKind(
        lambda: xgboost.XGBClassifier(objective="binary:logitraw", **XGBOOST_OPTIONS),
        "binary",
        predict=lambda model, X, target: get_class_margin(
            model.predict(X, output_margin=True), target
        ),
        has_trees=True,
        score_error="needs probabilities",
    ),
    "xgboost cox": ModelKind(
        lambda: xgboost.XGBRegressor(objective="survival:cox", **XGBOOST_OPTIONS), "signed times"
    ),
    "cox": ModelKind(CoxPHSurvivalAnalysis, "survival", has_gradients=True),
    "survival probability": ModelKind(
        lambda: RandomSurvivalForest(3, max_depth=3, random_state=0),
        "survival",
        predict=predict_survival,
        time=SURVIVAL_TIME,
        has_trees=True,
    ),
    "multi-label": ModelKind(
        lambda: OneVsRestClassifier(linear_model.LogisticRegression()),
        "two labels",
        predict=lambda model, X, target: model.predict_proba(X)[:, target],
        selector_error="one column",
    ),
    "xgboost ranker": ModelKind(
        lambda: xgboost.XGBRanker(
            objective="rank:pairwise", ndcg_exp_gain=False, **XGBOOST_OPTIONS
        ),
        "relevance",
        fit_params={"qid": QUERY_IDS, "sample_weight": np.linspace(1, 2, QUERY_IDS.max() + 1)},
        has_trees=True,
        score_error="a score",
        selector_error="classifier or regressor",
    ),
    "lightgbm": ModelKind(lambda: lightgbm.LGBMClassifier(**LIGHTGBM_OPTIONS), "multiclass"),
    "lightgbm custom objective": ModelKind(
        lambda: lightgbm.LGBMClassifier(objective=compute_logistic_gradients, **LIGHTGBM_OPTIONS),
        "binary",
        predict=lambda model, X, target: get_class_margin(model.predict(X, raw_score=True), target),
        has_trees=True,
        score_error="needs probabilities",
    ),
    "catboost class order": ModelKind(
        lambda: catboost.CatBoostClassifier(class_names=["yes", "no"], **CATBOOST_OPTIONS),
        "strings",
        has_trees=True,
    ),
    "catboost categories": ModelKind(
        lambda: catboost.CatBoostRegressor(**CATBOOST_OPTIONS),
        "regression",
        "frame",
        fit_params={"cat_features": ["c"]},
        has_trees=True,
    ),
    "catboost ranker": make_score_kind(
        lambda: catboost.CatBoostRanker(**CATBOOST_OPTIONS),
        "relevance",
        "a score",
        fit_params={"group_id": QUERY_IDS},
        output="raw",
        has_trees=True,
    ),
    "skorch": ModelKind(
        lambda: make_classifier(
            make_seeded_module(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), lr=0.3
        ),
        "binary",
        "float32",
        predict_network,
        has_gradients=True,
    ),
    "skorch images": ModelKind(
        lambda: make_classifier(
            make_seeded_module(nn.Conv1d(1, 2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(4, 2)), lr=0.3
        ),
        "binary",
        "image",
        lambda model, X, target: predict_network(model, X, target, (1, 3)),
        has_gradients=True,
        selector_error="rows and columns",
    ),
    "function": make_fixed_kind(
        lambda X, y: multiply_columns, predict=lambda function, X, target: function(X)
    ),
    "xgboost booster": make_fixed_kind(
        lambda X, y: xgboost.train({"max_depth": 2}, xgboost.DMatrix(X, y), 8),
        predict=lambda booster, X, target: booster.predict(xgboost.DMatrix(X)),
        has_trees=True,
    ),
    "gblinear booster": make_fixed_kind(
        lambda X, y: xgboost.train({"booster": "gblinear"}, xgboost.DMatrix(X, y), 8),
        predict=lambda booster, X, target: booster.predict(xgboost.DMatrix(X)),
    ),
    "lightgbm booster": make_fixed_kind(
        lambda X, y: lightgbm.LGBMRegressor(**LIGHTGBM_OPTIONS).fit(X, y).booster_,
        predict=lambda booster, X, target: booster.predict(X),
        has_trees=True,
    ),
    "torch module": make_fixed_kind(
        lambda X, y: make_seeded_module(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)),
        predict=predict_module,
        has_gradients=True,
    ),
}
# `make test` runs these kinds, and `make test-slow` runs the others.
QUICK_KINDS = {
    "logistic",
    "forest",
    "calibrated",
    "one-hot",
    "text",
    "xgboost",
    "catboost class order",
    "lightgbm booster",
    "skorch",
    "function",
}


def make_kind_param(kind_name, *values):
    return (pytest.param if kind_name in QUICK_KINDS else slow_param)(kind_name, *values)
