"""The pickles in commit_1190337, and the code that wrote them at that commit.

To add a fixture, add a case and run `python -m tests.results.release_1190337` with the package of
commit 1190337 first on the path. Existing files are never overwritten.

Pickles refer to `OcclusionExplainer` and `predict_with_range_index` by this module's path, so
those names must not change. The tests call `make_dataset` again, so its data must not change.
"""

import gzip
import pickle
import subprocess
from dataclasses import fields
from functools import cache
from importlib import import_module
from operator import methodcaller
from pathlib import Path
from typing import Any, NamedTuple

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import shap
import xgboost
from catboost import CatBoostClassifier, CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy import sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    BaggingRegressor,
    HistGradientBoostingRegressor,
    IsolationForest,
    RandomForestClassifier,
    VotingClassifier,
)
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVR, LinearSVC
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import sklearn_uxai
from sklearn_uxai import (
    Attributions,
    Counterfactuals,
    ExplanationUncertainty,
    Importance,
    Interactions,
    Quality,
    Ranking,
    StableRanker,
    StableSelector,
    UncertainEnsembleClassifier,
    UncertainEnsembleRegressor,
    VarianceCurve,
    explainers,
    make_explanation_scorer,
    metrics,
    most_stable,
    variance_curve,
    verify_ranking,
)
from tests.datasets import add_encoder, make_numeric_data, make_people_frame

FIXTURE_DIRECTORY = Path(__file__).parent / "commit_1190337"
FREQUENCY_WEIGHTS = 2 + np.arange(77) % 5  # for the training rows of "aggregated_regression"
HELD_OUT_ROW_COUNT = 4
QUERY_ROW_COUNT = 6


def make_estimator_cases():
    """Return each estimator with its training data."""
    X, y = make_numeric_data("regression", 80, 4)
    frame, labels = make_people_frame(80)
    texts = ["good cheap film", "bad long film", "good plot", "bad cheap plot"] * 10
    params = {"background": 8, "random_state": 0}
    deployed_model = FrozenEstimator(Ridge().fit(X, y))
    age_only_model = make_pipeline(
        make_column_transformer(("passthrough", ["age"])), LogisticRegression()
    )
    text_model = make_pipeline(TfidfVectorizer(), LogisticRegression())
    booster = LGBMRegressor(n_estimators=3, verbose=-1).fit(X, y).booster_
    return {
        "deployed": (ExplanationUncertainty(deployed_model, n_retrains=4, **params), X, y),
        "reasons": (
            StableRanker(deployed_model, n_retrains=4, direction="positive", **params),
            X,
            y,
        ),
        "ignored_columns": (ExplanationUncertainty(age_only_model, **params), frame, labels),
        "text": (ExplanationUncertainty([text_model], random_state=0), texts, [1, 0] * 20),
        "booster": (ExplanationUncertainty(booster, **params), X, y),
        "selector": (StableSelector(Ridge(), n_estimators=4, random_state=0), X, y),
    }


class OcclusionExplainer:
    """A user-defined explainer that stores its `MemberView` objects, so that they are pickled."""

    def __init__(self):
        self.member_views = []

    def bind(self, member):
        self.member_views.append(member)
        background_mean = np.asarray(member.background).mean(axis=0)

        def compute_attributions(X, target):
            masks = np.eye(X.shape[1], dtype=bool)
            outputs = [member.predict(X * ~mask + background_mean * mask, target) for mask in masks]
            return (member.predict(X, target) - outputs).T

        return compute_attributions


def predict_with_range_index(X):
    """Add two columns by index alignment, which requires that `X` has a default `RangeIndex`."""
    return (X["a"] + pd.Series(X["b"].to_numpy() ** 2)).to_numpy()


class Dataset(NamedTuple):
    """Training data, and query rows of which the first two are training rows."""

    X: Any
    y: Any
    query_rows: Any
    query_targets: Any


@cache
def make_dataset(name):
    """Return the `Dataset` called `name`. In most, the last query row is out of range."""
    row_count = {"large": 300, "oversized": 5000}.get(name.partition("_")[0], 84)
    task = name.rpartition("_")[2]
    if task not in ("binary", "multiclass"):
        task = "regression"
    X, y = make_numeric_data(task, row_count, 12 if name.startswith("wide") else 4)
    X[-1, 0] = 4.5
    match name:
        case "multi_output":
            y = np.column_stack([y, X[:, 2] - y])
        case "images_binary":
            X = X.reshape(-1, 1, 2, 2).astype(np.float32)
        case "sparse_binary":
            X = sparse.csr_matrix(np.where(np.abs(X) > 0.5, X, 0))
        case "oversized_regression":  # more rows than a sampled background holds
            X = X.round(1)
        case "aggregated_regression":  # discrete rows, whose integer weights count as frequencies
            cells = np.array(list(np.ndindex(3, 3, 3, 3)), float)
            X = cells[:, :3]
            y = cells.sum(axis=1)
        case "range_index":
            X = pd.DataFrame(X, columns=list("abcd"))
        case "indexed":
            X = pd.DataFrame(X, np.arange(row_count) % 7, list("abcd"))
        case "grouped":
            index = pd.Index(np.arange(row_count) // 4, name="patient")
            X = pd.DataFrame(X, index, list("abcd"))
        case "pandas" | "large_pandas":
            X, y = make_people_frame(row_count)
        case "polars":
            X, y = make_people_frame(row_count)
            X = pl.from_pandas(X.fillna({"job": "none"}))
        case "categorical":
            X, y = make_people_frame(row_count)
            X = X.fillna({"job": "none"}).astype({"job": "category", "town": "category"})
        case "texts":
            terms = ["good", "bad", "cheap", "long", "film", "plot"]
            X = [" ".join(row) for row in np.random.default_rng(0).choice(terms, (row_count, 3))]
            y = np.array(["good" in text for text in X], int)
    training_slice = slice(-HELD_OUT_ROW_COUNT)
    query_slice = slice(-QUERY_ROW_COUNT, None)
    query_rows = X[query_slice].reset_index(drop=True) if name == "range_index" else X[query_slice]
    return Dataset(X[training_slice], y[training_slice], query_rows, y[query_slice])


class Case(NamedTuple):
    """An unfitted estimator, the name of its `Dataset`, and its arguments to `fit`."""

    estimator: Any
    dataset_name: str
    fit_params: dict[str, Any] | None = None


def make_classifier(model=None, **params):
    return UncertainEnsembleClassifier(model, **{"n_estimators": 4, "random_state": 0} | params)


def make_regressor(model=None, **params):
    return UncertainEnsembleRegressor(model, **{"n_estimators": 4, "random_state": 0} | params)


def make_explainer(model, **params):
    return ExplanationUncertainty(model, **{"background": 8, "random_state": 0} | params)


def make_ranker(model, **params):
    defaults = {"k": 2, "background": 8, "max_evaluations": 20_000, "random_state": 0}
    return StableRanker(model, **defaults | params)


def fit_frozen(model, dataset_name):
    dataset = make_dataset(dataset_name)
    return FrozenEstimator(model.fit(dataset.X, dataset.y))


def make_ensemble_cases():
    row_indices = np.arange(80)
    return {
        "default_classifier": Case(make_classifier(n_estimators=2), "pandas"),
        "default_regressor": Case(make_regressor(n_estimators=2), "regression"),
        "groups": Case(make_regressor(Ridge()), "regression", {"groups": row_indices // 4}),
        "group_by": Case(make_regressor(Ridge(), group_by="patient"), "grouped"),
        "block_size": Case(make_classifier(LogisticRegression(), block_size=5), "binary"),
        "bootstrap": Case(make_regressor(Ridge(), bootstrap=True, max_samples=1.0), "regression"),
        "oob_classifier": Case(make_classifier(GaussianNB(), weighting="oob"), "multiclass"),
        "oob_regressor": Case(make_regressor(Ridge(), weighting="oob"), "regression"),
        "frequency_weights": Case(
            make_regressor(Ridge()), "aggregated_regression", {"sample_weight": FREQUENCY_WEIGHTS}
        ),
        "votes": Case(make_classifier(LinearSVC()), "multiclass"),
        "threshold": Case(
            make_classifier(FixedThresholdClassifier(LogisticRegression(), threshold=0.05)),
            "binary",
        ),
        "multi_output": Case(make_regressor(Ridge()), "multi_output"),
    }


def make_model_cases():
    X, y, _, _ = make_dataset("regression")
    linear = make_classifier(LogisticRegression())
    tree = DecisionTreeClassifier(max_depth=2)
    forest = RandomForestClassifier(3, max_depth=3)
    boosting = HistGradientBoostingRegressor(max_iter=3, min_samples_leaf=5)
    voters = [("linear", LogisticRegression()), ("tree", tree)]
    lightgbm_params = {"min_child_samples": 5, "verbose": -1, "n_jobs": 1}
    catboost_params = {"iterations": 3, "depth": 2, "verbose": 0, "allow_writing_files": False}
    xgboost_params = {"max_depth": 2, "n_jobs": 1}
    text_model = make_pipeline(TfidfVectorizer(), LogisticRegression())
    flatten = FunctionTransformer(methodcaller("reshape", -1, 4))
    index_to_column = FunctionTransformer(pd.DataFrame.reset_index)
    models = {
        "linear": (make_regressor(Ridge()), "regression"),
        "logistic": (linear, "binary"),
        "multiclass": (linear, "multiclass"),
        "default": (make_classifier(n_estimators=2), "pandas"),
        "forest": (make_classifier(forest), "multiclass"),
        "histogram_boosting": (make_regressor(boosting), "regression"),
        "svm": (make_regressor(SVR()), "regression"),
        "mlp": (make_classifier(MLPClassifier((4,), max_iter=20)), "binary"),
        "black_box": (make_classifier(GaussianNB()), "wide_binary"),
        "outlier_detector": (make_regressor(IsolationForest(n_estimators=2)), "regression"),
        "pipeline": (
            make_classifier(add_encoder(LogisticRegression(solver="newton-cholesky"))),
            "pandas",
        ),
        "ensemble_in_pipeline": (add_encoder(linear), "pandas"),
        "calibrated": (make_classifier(CalibratedClassifierCV(LinearSVC(), cv=2)), "binary"),
        "voting": (make_classifier(VotingClassifier(voters, voting="soft")), "binary"),
        "bagging": (make_regressor(BaggingRegressor(Ridge(), 2, max_features=3)), "regression"),
        "xgboost": (
            make_classifier(add_encoder(xgboost.XGBClassifier(n_estimators=3, **xgboost_params))),
            "pandas",
        ),
        "lightgbm": (
            make_classifier(LGBMClassifier(n_estimators=3, **lightgbm_params)),
            "categorical",
        ),
        "catboost": (make_classifier(CatBoostClassifier(**catboost_params)), "binary"),
        "xgboost_booster": (xgboost.train(xgboost_params, xgboost.DMatrix(X, y), 3), "regression"),
        "lightgbm_booster": (
            lightgbm.train(lightgbm_params, lightgbm.Dataset(X, y), 3),
            "regression",
        ),
        "function": (methodcaller("max", axis=1), "regression"),
        "bound_method": (Ridge().fit(X, y).predict, "regression"),
        "frozen": (fit_frozen(LogisticRegression(), "binary"), "binary"),
        "frozen_ensemble": (fit_frozen(make_regressor(Ridge()), "regression"), "regression"),
        "list": ([LogisticRegression(), tree, GaussianNB()], "binary"),
        "images": (make_classifier(make_pipeline(flatten, LogisticRegression())), "images_binary"),
        "sparse": (linear, "sparse_binary"),
        "polars": (
            make_classifier(add_encoder(LogisticRegression(solver="newton-cholesky"))),
            "polars",
        ),
        "index_positions": (predict_with_range_index, "range_index"),
        "index_labels": (make_regressor(make_pipeline(index_to_column, Ridge())), "indexed"),
    }
    cases = {
        name: Case(make_explainer(model), dataset_name)
        for name, (model, dataset_name) in models.items()
    }
    cases["multi_output"] = Case(make_explainer(make_regressor(Ridge()), target=1), "multi_output")
    cases["texts"] = Case(make_explainer(make_classifier(text_model), background="auto"), "texts")
    # The `MemberView` of each library refers to a different adapter class.
    member_view_models = {
        "scikit_learn": Ridge(),
        "xgboost": xgboost.XGBRegressor(n_estimators=3, **xgboost_params),
        "lightgbm": LGBMRegressor(n_estimators=3, **lightgbm_params),
        "catboost": CatBoostRegressor(**catboost_params),
        "function": methodcaller("max", axis=1),
    }
    for name, model in member_view_models.items():
        explainer = make_explainer([model], explainer=OcclusionExplainer())
        cases[f"member_view_{name}"] = Case(explainer, "regression")
    explainer = make_explainer(
        [make_pipeline(index_to_column, Ridge())], explainer=OcclusionExplainer()
    )
    cases["member_view_index_labels"] = Case(explainer, "indexed")
    return cases


def make_network_cases():
    import torch  # noqa: PLC0415
    from captum.attr import InputXGradient  # noqa: PLC0415

    from tests import networks  # noqa: PLC0415

    torch.manual_seed(0)
    module = networks.make_sequential(widths=(4, 5, 1))
    network = networks.make_classifier(networks.make_sequential(widths=(4, 5, 2)))
    ensemble = make_classifier(network, n_estimators=2)
    convolution = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 2), torch.nn.Flatten())
    image_ensemble = make_classifier(networks.make_classifier(convolution), n_estimators=2)
    captum_explainer = explainers.FromCaptum(InputXGradient)
    return {
        "module": Case(make_explainer(module), "regression"),
        "ensemble": Case(ensemble, "binary"),
        "members": Case(make_explainer(ensemble), "binary"),
        "images": Case(make_explainer(image_ensemble), "images_binary"),
        "gradients": Case(make_explainer(ensemble, explainer="integrated_gradients"), "binary"),
        "captum": Case(make_explainer(ensemble, explainer=captum_explainer), "binary"),
        "member_view_module": Case(
            make_explainer(module, explainer=OcclusionExplainer()), "regression"
        ),
        "member_view_skorch": Case(
            make_explainer(ensemble, explainer=OcclusionExplainer()), "binary"
        ),
    }


def make_option_cases():
    ridge = make_regressor(Ridge())
    logistic = make_classifier(LogisticRegression())
    tree = make_regressor(DecisionTreeRegressor(max_depth=3))
    pipeline = make_classifier(add_encoder(LogisticRegression(solver="newton-cholesky")))
    deployed_model = fit_frozen(LogisticRegression(), "large_binary")
    sample_weights = {"sample_weight": np.linspace(0.5, 2, 80)}
    frequency_weights = {"sample_weight": FREQUENCY_WEIGHTS}
    skewed_weights = {"sample_weight": 0.6 ** np.arange(80)}  # about 4 effective rows
    offsets = {"base_margin": np.linspace(0, 1, 80)}
    booster = xgboost.XGBRegressor(n_estimators=3, max_depth=2, n_jobs=1)
    feature_groups = {"work": ["job", "hours"]}
    background_rows = make_dataset("pandas").X[:5]
    return {
        "raw_output": Case(make_explainer(logistic, output="raw"), "binary"),
        "target": Case(make_explainer(logistic, target=0), "multiclass"),
        "feature_groups": Case(make_explainer(pipeline, feature_groups=feature_groups), "pandas"),
        "feature_names": Case(make_explainer(ridge, feature_names=list("wxyz")), "regression"),
        "group_by": Case(make_explainer(ridge, group_by="patient"), "grouped"),
        "block_size": Case(make_explainer(ridge, block_size=4), "regression"),
        "offsets": Case(make_explainer([booster]), "regression", offsets),
        "offsets_ensemble": Case(make_explainer(make_regressor(booster)), "regression", offsets),
        "skewed_weights": Case(make_explainer(ridge), "regression", skewed_weights),
        "n_retrains": Case(
            make_explainer(deployed_model, n_retrains=4, background="auto"), "large_binary"
        ),
        "sample_weight": Case(
            make_explainer(ridge, background="all"), "regression", sample_weights
        ),
        "frequency_weights": Case(
            make_explainer(tree, background="auto"), "aggregated_regression", frequency_weights
        ),
        "background_auto_small": Case(make_explainer(tree, background="auto"), "regression"),
        "background_auto_linear": Case(
            make_explainer(ridge, background="auto"), "large_regression"
        ),
        "background_auto_tree": Case(make_explainer(tree, background="auto"), "large_regression"),
        "background_subset_linear": Case(
            make_explainer(ridge, background="auto"), "oversized_regression"
        ),
        "background_subset_tree": Case(
            make_explainer(tree, background="auto"), "oversized_regression"
        ),
        "background_auto_pipeline": Case(
            make_explainer(pipeline, background="auto"), "large_pandas"
        ),
        "background_mean": Case(make_explainer(pipeline, background="mean"), "pandas"),
        "background_all": Case(make_explainer(logistic, background="all"), "binary"),
        "background_rows": Case(make_explainer(pipeline, background=background_rows), "pandas"),
    }


def make_explainer_cases():
    logistic = make_classifier(LogisticRegression())
    tree = make_classifier(DecisionTreeClassifier(max_depth=3))
    lime = explainers.Lime(n_samples=200)
    estimators = {
        "shapley": make_explainer(logistic, explainer=explainers.Shapley(tolerance=0.1)),
        "exact": make_explainer(logistic, explainer=explainers.ExactShapley()),
        "tree": make_explainer(tree, explainer=explainers.TreeShap()),
        "sampling": make_explainer(logistic, explainer=explainers.SamplingShapley(tolerance=0.1)),
        "conditional": make_explainer(
            logistic, explainer=explainers.SamplingShapley(tolerance=0.1, conditional="gaussian")
        ),
        "kernel": make_explainer(logistic, explainer=explainers.KernelShap(control_variate=True)),
        "lime": make_explainer(logistic, explainer=lime, background=20),
        # LIME rejects a one-row background.
        "lime_two_rows": make_explainer(logistic, explainer=lime, background=2),
        "smoothgrad_one_row": make_explainer(logistic, explainer="smoothgrad", background="mean"),
        "integrated_gradients": make_explainer(
            logistic, explainer=explainers.IntegratedGradients(n_steps=8)
        ),
        "smoothgrad": make_explainer(logistic, explainer=explainers.SmoothGrad(n_samples=4)),
        "shap": make_explainer(
            logistic, explainer=explainers.FromShap(shap.LinearExplainer), output="raw"
        ),
    }
    return {name: Case(estimator, "binary") for name, estimator in estimators.items()}


def make_ranker_cases():
    ridge = make_regressor(Ridge())
    logistic = make_classifier(LogisticRegression())
    pipeline = make_classifier(add_encoder(LogisticRegression(solver="newton-cholesky")))
    deployed_model = fit_frozen(Ridge(), "regression")
    return {
        "sequential": Case(make_ranker(pipeline, over="sampling"), "pandas"),
        "sequential_sampled": Case(make_ranker([GaussianNB()]), "wide_binary"),
        "rankshap": Case(make_ranker(logistic, method="rankshap"), "binary"),
        "slime": Case(make_ranker(logistic, method="slime", background=20), "binary"),
        "set": Case(make_ranker(ridge, guarantee="set", absolute=False, alpha=0.2), "regression"),
        "direction": Case(
            make_ranker(deployed_model, n_retrains=4, direction="negative"), "regression"
        ),
        "background_auto": Case(make_ranker(ridge, background="auto"), "large_regression"),
    }


def make_selection_cases():
    params = {"n_estimators": 4, "random_state": 0}
    grouped_selector = StableSelector(
        add_encoder(LogisticRegression(solver="newton-cholesky")),
        fdr=0.3,
        feature_groups={"work": ["job", "hours"]},
        **params,
    )
    search = GridSearchCV(
        make_regressor(Ridge()),
        {"estimator__alpha": [0.1, 100]},
        scoring=make_explanation_scorer(["r2", "stability"], background=8),
        refit=most_stable("r2"),
        cv=2,
    )
    return {
        "regressor": Case(StableSelector(Ridge(), **params), "regression"),
        "feature_groups": Case(grouped_selector, "pandas"),
        "grid_search": Case(search, "regression"),
    }


def make_fitted_cases():
    """Return the cases that are pickled after `fit`. Names with "network" need torch."""
    cases_by_prefix = {
        "ensemble": make_ensemble_cases(),
        "model": make_model_cases(),
        "network": make_network_cases(),
        "option": make_option_cases(),
        "explainer": make_explainer_cases(),
        "ranker": make_ranker_cases(),
        "selection": make_selection_cases(),
    }
    return {
        f"{prefix}_{name}": case
        for prefix, cases in cases_by_prefix.items()
        for name, case in cases.items()
    }


# The cases that are also pickled before `fit`.
UNFITTED_CASE_NAMES = (
    "ensemble_oob_classifier",
    "ensemble_groups",
    "explainer_lime",
    "model_function",
    "option_background_rows",
    "ranker_direction",
    "selection_regressor",
    "selection_grid_search",
)


def make_results():
    """Return results of every class, by name."""
    X, y, _, _ = make_dataset("pandas")
    pipeline = make_classifier(
        add_encoder(LogisticRegression(solver="newton-cholesky")), n_estimators=8
    )
    explainer = make_explainer(pipeline).fit(X, y)
    ranker = make_ranker(pipeline, alpha=0.3).fit(X, y)
    attributions = explainer.explain(X[:40])
    rows, targets, _, _ = make_dataset("large_regression")
    deployed_model = fit_frozen(Ridge(), "large_regression")
    deployed_explainer = make_explainer(deployed_model, n_retrains=4, background="auto")
    deployed_explainer.fit(rows, targets)
    results = {
        "attributions": attributions,
        "attributions_deployed": deployed_explainer.explain(rows[:6]),
        "importance": attributions.importance(),
        "importance_subgroups": attributions.importance(by="town"),
        "interactions": explainer.explain_interactions(X[:6]),
        "counterfactuals_pandas": explainer.counterfactuals(X[:4], goal="rich", data=X),
        "quality": explainer.evaluate(X[:12]),
        "ranking": ranker.explain(X[:4]),
        "ranking_global": ranker.explain_global(X),
        "ranking_external": verify_ranking([0.2, -0.9, 0.5, 0.21], [0.001] * 4),
        "variance_curve": variance_curve(
            Ridge(), rows, targets, n_estimators=[2, 4], max_samples=[0.3, 0.5], random_state=0
        ),
        "variance_split": explainer.split_variance(X[:3]),
    }
    for dataset_name, model, goal in [
        ("polars", pipeline, "rich"),
        ("sparse_binary", make_classifier(LogisticRegression()), 1),
        ("multiclass", make_classifier(LogisticRegression()), "certain"),
    ]:
        X, y, query_rows, _ = make_dataset(dataset_name)
        explainer = make_explainer(model).fit(X, y)
        results[f"attributions_{dataset_name}"] = explainer.explain(query_rows)
        results[f"counterfactuals_{dataset_name}"] = explainer.counterfactuals(
            query_rows, goal=goal, data=X
        )
    results["description"] = make_explainer([GaussianNB()]).fit(X, y).describe()
    return results


def to_plain_value(value):
    """Convert `value` to arrays and built-in types, whose pickles name no other library."""
    if isinstance(value, dict):
        return {key: to_plain_value(item) for key, item in value.items()}
    if sparse.issparse(value):
        return value.toarray()
    if isinstance(value, pd.DataFrame | pl.DataFrame):
        return {str(name): np.array(value[name].to_numpy()) for name in value.columns}
    return np.array(value)


def collect_result_outputs(result):
    """Return the public fields of `result`, and the values that its methods compute from them."""
    names = [field.name for field in fields(result) if field.name not in ("retraining", "errors")]
    outputs = {name: getattr(result, name) for name in names}
    match result:
        case Attributions():
            outputs["stability"] = result.stability
            outputs["confidence_interval"] = result.confidence_interval()
        case Importance():
            outputs["confidence_interval"] = result.confidence_interval()
            outputs["rank_interval"] = result.rank_interval
        case Interactions():
            outputs["confidence_interval"] = result.confidence_interval()
            outputs["importance"] = result.importance().values
        case Counterfactuals():
            outputs["changed"] = result.changed
        case Quality():
            outputs["mean_faithfulness"] = result.mean("faithfulness")
        case Ranking():
            outputs["ranks"] = result.ranks
            outputs["verified"] = result.verified
        case VarianceCurve():
            outputs["variance"] = result.variance
    return to_plain_value(outputs)


def collect_estimator_outputs(estimator, dataset_name):
    """Return the public fitted attributes of `estimator`, and its outputs for the query rows."""
    _, _, rows, targets = make_dataset(dataset_name)
    if isinstance(estimator, GridSearchCV):
        return to_plain_value(
            {
                "best_estimator_": collect_estimator_outputs(
                    estimator.best_estimator_, dataset_name
                ),
                "scores": estimator.scoring(estimator.best_estimator_, rows, targets),
                "best_index": estimator.refit(estimator.cv_results_),
            }
        )
    attribute_names = (
        *("classes_", "n_features_in_", "feature_names_in_", "feature_groups_", "block_size_"),
        *("seed_", "background_", "weights_", "uncertainty_fence_", "pvalues_"),
        "feature_importances_",
    )
    row_method_names = (
        *("predict", "predict_proba", "predict_members", "predict_uncertainty"),
        *("predict_confidence", "transform"),
    )
    outputs = {
        name: getattr(estimator, name) for name in attribute_names if hasattr(estimator, name)
    }
    for name in row_method_names:
        if hasattr(estimator, name):
            outputs[name] = getattr(estimator, name)(rows)
    for name in ("get_support", "get_feature_names_out"):
        if hasattr(estimator, name):
            outputs[name] = getattr(estimator, name)()
    if hasattr(estimator, "estimators_samples_"):
        outputs["estimators_samples_"] = dict(enumerate(estimator.estimators_samples_))
    if hasattr(estimator, "explain"):
        outputs["explain"] = collect_result_outputs(estimator.explain(rows))
    return to_plain_value(outputs)


def collect_frozen_ensemble_outputs(ensemble, dataset_name):
    """Explain a fitted `ensemble`, which uses its stored sampling units and offset flag."""
    X, y, query_rows, _ = make_dataset(dataset_name)
    explainer = make_explainer(FrozenEstimator(ensemble), background="auto").fit(X, y)
    # Since 1190337, a new fit computes `uncertain` of training rows from out-of-bag members.
    return collect_result_outputs(explainer.explain(query_rows[-HELD_OUT_ROW_COUNT:]))


def collect_target_outputs(explainer):
    results = explainer.explain_targets(make_dataset("multi_output").query_rows)
    return {target: collect_result_outputs(result) for target, result in results.items()}


def collect_member_view_outputs(member_view):
    """Return the public attributes of a `MemberView`, and its predictions for its background."""
    return to_plain_value(
        {
            "background": member_view.background,
            "raw": member_view.raw,
            "n_outputs": member_view.n_outputs,
            "predict": member_view.predict(member_view.background, 0),
        }
    )


def collect_shap_outputs(explanation):
    names = ("values", "base_values", "data", "lower_bounds", "feature_names", "output_names")
    return to_plain_value({name: getattr(explanation, name) for name in names})


def get_fixture_path(name):
    return FIXTURE_DIRECTORY / f"{name}.pickle.gz"


def list_fixtures(subdirectory):
    paths = sorted((FIXTURE_DIRECTORY / subdirectory).glob("*.pickle.gz"))
    return [path.name.partition(".")[0] for path in paths]


def write_fixture(name, value):
    """Pickle `value`, unless the fixture `name` exists."""
    path = get_fixture_path(name)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(pickle.dumps(value), mtime=0))


def read_fixture(name):
    return pickle.loads(gzip.decompress(get_fixture_path(name).read_bytes()))


def write_transform_fixtures():
    cases = make_estimator_cases()
    for name, (estimator, X, y) in cases.items():
        write_fixture(name, (estimator.fit(X, y), np.asarray(estimator.transform(X[:4]))))
    explainer, X, _ = cases["deployed"]
    results = [
        explainer.explain(X[:12]),
        explainer.explain(X[:12]).importance(),
        explainer.explain_interactions(X[:2]),
        explainer.counterfactuals(X[:4], goal=(1.2, None), data=X),
        explainer.evaluate(X[:2]),
        explainer.split_variance(X[:2]),
        cases["reasons"][0].explain(X[:2]),
    ]
    write_fixture("results", [(result, result.to_frame().to_dict("list")) for result in results])


def write_estimator_fixtures():
    for name, case in make_fitted_cases().items():
        estimator, dataset_name, _ = case
        X, y, _, _ = make_dataset(dataset_name)
        fit_params = case.fit_params or {}
        unfitted_estimator = pickle.loads(pickle.dumps(estimator))
        estimator.fit(X, y, **fit_params)
        outputs = collect_estimator_outputs(estimator, dataset_name)
        write_fixture(f"fitted/{name}", (estimator, dataset_name, outputs))
        if name in UNFITTED_CASE_NAMES:
            fixture = (unfitted_estimator, dataset_name, fit_params, outputs)
            write_fixture(f"unfitted/{name}", fixture)
        if "member_view" in name:
            member_view = estimator.explainer_.member_views[0]
            fixture = (member_view, collect_member_view_outputs(member_view))
            write_fixture(f"member_views/{name}", fixture)


def write_frozen_ensemble_fixtures():
    cases = make_fitted_cases()
    ensembles = {
        "groups": cases["ensemble_groups"],
        "frequency_weights": cases["ensemble_frequency_weights"],
        "offsets": cases["option_offsets_ensemble"]._replace(
            estimator=cases["option_offsets_ensemble"].estimator.estimator
        ),
    }
    for name, (ensemble, dataset_name, fit_params) in ensembles.items():
        X, y, _, _ = make_dataset(dataset_name)
        outputs = collect_frozen_ensemble_outputs(ensemble.fit(X, y, **fit_params), dataset_name)
        write_fixture(f"frozen_ensembles/{name}", (ensemble, dataset_name, outputs))


def write_all_targets_fixture():
    X, y, _, _ = make_dataset("multi_output")
    explainer = make_explainer(make_regressor(Ridge())).fit(X, y)
    write_fixture("all_targets", (explainer, collect_target_outputs(explainer)))


def write_result_fixtures():
    results = make_results()
    for name, result in results.items():
        write_fixture(f"results/{name}", (result, collect_result_outputs(result)))
    explanation = results["attributions_multiclass"].to_shap()
    write_fixture("shap_explanation", (explanation, collect_shap_outputs(explanation)))


def write_public_name_fixture():
    """Pickle every public class and function by reference, as an object that holds one does."""
    references = {
        (module.__name__, name): getattr(module, name)
        for module in (sklearn_uxai, explainers, metrics)
        for name in module.__all__
        if callable(getattr(module, name))
    }
    write_fixture("public_names", references)


def write_missing_fixtures():
    package_directory = Path(sklearn_uxai.__file__).parent
    command = ["git", "rev-parse", "HEAD"]
    commit = subprocess.check_output(command, cwd=package_directory, text=True).strip()
    if not commit.startswith("1190337"):
        raise RuntimeError(
            f"sklearn_uxai must be at commit 1190337, but {package_directory} is at {commit}."
        )
    write_transform_fixtures()
    write_estimator_fixtures()
    write_frozen_ensemble_fixtures()
    write_all_targets_fixture()
    write_result_fixtures()
    write_public_name_fixture()


if __name__ == "__main__":
    # Import by name, so that the pickles do not refer to `__main__.OcclusionExplainer`.
    import_module("tests.results.release_1190337").write_missing_fixtures()
