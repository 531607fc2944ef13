"""Explainable boosting machines and scorecards, against enumeration of their own predictions."""

import pickle
from copy import deepcopy
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse, stats
from sklearn.base import clone, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline

from sklearn_uxai import (
    ExplanationUncertainty,
    StableRanker,
    UncertainEnsembleClassifier,
    UncertainEnsembleRegressor,
)
from sklearn_uxai._compiled.links import IDENTITY
from sklearn_uxai._models.representations.lookup_trees import build_lookup_tree
from sklearn_uxai._models.representations.tree_assembly import assemble_trees
from sklearn_uxai._tables.profile import get_numeric_columns
from tests.datasets import make_people_frame
from tests.reference import compute_interaction_values, enumerate_shapley_values, explain_model

pytestmark = pytest.mark.filterwarnings(
    "ignore:Missing values detected",
    "ignore:For multiclass we cannot currently visualize pairs",
    "ignore:Interactions with 3 or more terms",
    "ignore:Extra columns present in X",
    "ignore::DeprecationWarning:optbinning",
    "ignore:.*max_evaluations",
)
X, CLASS_NAMES = make_people_frame()
LABELS = (CLASS_NAMES == "rich").astype(int)  # optbinning requires 0 and 1
COUNTS = np.random.default_rng(0).poisson(1 + 3 * LABELS).astype(float)
TARGETS = {
    "binary": LABELS,
    "multiclass": np.where(X.age > 55, "retired", CLASS_NAMES),
    "regression": COUNTS + X.age.to_numpy() / 70,
    "log_link": COUNTS + X.age.to_numpy() / 70,
}
BACKGROUND = X[:6]
# Missing values and unseen categories, also where training had none, and values out of range.
ROWS = X[6:12].assign(
    age=[18, 500, -3, 44, 56, 69],
    job=["cook", np.nan, "astronaut", "pilot", "müller", "clerk"],
    hours=[np.nan, 40.0, 1e9, 35.5, 20.0, 48.2],
    town=["east", "north", "east", np.nan, "west", "south"],
)
PAIRS = ((0, 2), (1, 3), (2, 3))
EBM_METHODS = {(): "additive_exact", PAIRS: "tree_exact"}


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9)


def make_ebm(task="binary", interactions=(), **params):
    glassbox = pytest.importorskip("interpret.glassbox")
    params = {
        "interactions": list(interactions),
        "max_interaction_bins": 8,
        "max_rounds": 8,
        "learning_rate": 0.3,
        "smoothing_rounds": 2,
        "interaction_smoothing_rounds": 2,
        "validation_size": 0,
        "outer_bags": 1,
        "n_jobs": 1,
    } | params
    if task in ("binary", "multiclass"):
        return glassbox.ExplainableBoostingClassifier(**params)
    objective = "poisson_deviance" if task == "log_link" else "rmse"
    return glassbox.ExplainableBoostingRegressor(objective=objective, **params)


def make_binning(names=tuple(X), **params):
    optbinning = pytest.importorskip("optbinning")
    return optbinning.BinningProcess(list(names), max_n_prebins=6, **params)


def make_scorecard(task="binary", **binning_params):
    estimators = {
        "binary": LogisticRegression(),
        "regression": LinearRegression(),
        "log_link": PoissonRegressor(alpha=0.01),
    }
    binning = make_binning(**binning_params)
    return pytest.importorskip("optbinning").Scorecard(binning, estimators[task])


@cache
def fit_ebm(task, interactions):
    return make_ebm(task, interactions).fit(X, TARGETS[task])


@cache
def fit_scorecard(task):
    return make_scorecard(task).fit(X, TARGETS[task])


@pytest.fixture(params=["main_effects", "pairs", "scorecard"])
def classifier(request):
    if request.param == "scorecard":
        return fit_scorecard("binary")
    return fit_ebm("binary", PAIRS if request.param == "pairs" else ())


def get_output_function(model, task, output="auto"):
    """Return the function for the last class's output, or for the regressor's."""
    if task in ("binary", "multiclass"):
        method = model.decision_function if output == "raw" else model.predict_proba
        return lambda rows: method(rows).reshape(rows.shape[0], -1)[:, -1]
    if (task, output) == ("log_link", "raw"):
        return lambda rows: np.log(model.predict(rows))
    return model.predict


def assert_matches_enumeration(
    model, method, task="binary", output="auto", rows=ROWS, background=BACKGROUND
):
    target = {"binary": 1, "multiclass": "rich"}.get(task)
    result = explain_model(model, rows, background, output=output, target=target)
    assert result.method == method
    predict = get_output_function(model, task, output)
    assert_close(result.values, enumerate_shapley_values(predict, rows, background))
    assert_close(result.predictions, predict(rows))


def fit_estimator(model, estimator_class=ExplanationUncertainty, y=LABELS, **options):
    options = {"background": BACKGROUND, "target": 1, "random_state": 0} | options
    return estimator_class(model, **options).fit(X, y)


@pytest.mark.parametrize("output", ["auto", "raw"])
@pytest.mark.parametrize("interactions", EBM_METHODS, ids=EBM_METHODS.values())
@pytest.mark.parametrize("task", TARGETS)
def test_ebm_matches_enumeration(task, interactions, output):
    model = fit_ebm(task, interactions)
    assert_matches_enumeration(model, EBM_METHODS[interactions], task, output)


@pytest.mark.parametrize("interactions", EBM_METHODS, ids=EBM_METHODS.values())
@pytest.mark.parametrize("container", ["categorical", "object_array", "sparse"])
def test_ebm_matches_enumeration_in_each_container(container, interactions):
    table = pd.concat([X, ROWS])
    if container == "categorical":
        table = table.astype({"job": "category", "town": "category", "age": "Int64"})
    elif container == "object_array":
        table = table.to_numpy(object)
    else:
        codes = {name: pd.Categorical(table[name]).codes for name in ("job", "town")}
        table = sparse.csr_matrix(table.assign(**codes).to_numpy(float))
    feature_types = ["continuous", "nominal"] * 2
    model = make_ebm("binary", interactions, feature_types=feature_types)
    model.fit(table[: len(X)], LABELS)
    assert_matches_enumeration(
        model, EBM_METHODS[interactions], rows=table[len(X) :], background=table[:6]
    )


@pytest.mark.parametrize("interactions", EBM_METHODS, ids=EBM_METHODS.values())
def test_ebm_explains_polars_frame_like_pandas_frame(interactions):
    model = fit_ebm("binary", interactions)
    result = explain_model(model, pl.from_pandas(ROWS), pl.from_pandas(BACKGROUND))
    assert result.method == EBM_METHODS[interactions]
    assert_close(result.values, explain_model(model, ROWS, BACKGROUND).values)


def test_ebm_matches_enumeration_on_cuts_and_edited_bins():
    model = deepcopy(fit_ebm("regression", (*PAIRS, (0, 1, 2))))
    rng = np.random.default_rng(0)
    # Training leaves zeros in the bins of unseen values.
    model.term_scores_ = [rng.normal(size=scores.shape) for scores in model.term_scores_]
    main_cuts, pair_cuts = model.bins_[2]
    rows = pd.concat([ROWS, ROWS.assign(hours=[*main_cuts[:3], *pair_cuts[:3]])])
    assert_matches_enumeration(model, "tree_exact", "regression", rows=rows)


@pytest.mark.parametrize("interactions", EBM_METHODS, ids=EBM_METHODS.values())
def test_ebm_columns_are_matched_by_name(interactions):
    table = pd.concat([BACKGROUND, ROWS]).assign(extra=np.arange(12.0))
    table = table[["extra", "town", "hours", "age", "job"]]
    model = fit_ebm("binary", interactions)
    assert_matches_enumeration(
        model, EBM_METHODS[interactions], rows=table[6:], background=table[:6]
    )


@pytest.mark.parametrize("output", ["auto", "raw"])
@pytest.mark.parametrize("task", ["binary", "regression", "log_link"])
def test_scorecard_matches_enumeration(task, output):
    assert_matches_enumeration(fit_scorecard(task), "additive_exact", task, output)


def test_scorecard_uses_fit_arguments_and_column_names():
    model = make_scorecard(names=["hours", "job", "age"], special_codes=[44, 56])
    model.fit(X, LABELS, metric_special="empirical", metric_missing=0.7)
    assert_matches_enumeration(model, "additive_exact")


@pytest.mark.parametrize("is_array", [False, True])
def test_binning_pipeline_takes_linear_path(is_array):
    table = pd.concat([X, ROWS])
    table = table[["age", "hours"]].assign(noise=np.arange(len(table)) % 7)[
        ["noise", "hours", "age"]
    ]
    binning = make_binning(table, selection_criteria={"iv": {"strategy": "highest", "top": 2}})
    table = table.to_numpy() if is_array else table
    model = make_pipeline(binning, LogisticRegression()).fit(table[: len(X)], LABELS)
    assert_matches_enumeration(model, "linear_exact", rows=table[len(X) :], background=table[:6])


@pytest.mark.parametrize("library", ["interpret", "optbinning"])
def test_unread_column_is_cleared_from_background(library):
    if library == "interpret":
        model = make_ebm(exclude=["town"])
    else:
        model = make_scorecard(names=["age", "job", "hours"])
    explainer = fit_estimator(FrozenEstimator(model.fit(X, LABELS)), background=20)
    assert not set(explainer.background_["town"]) & set(X.town)


@pytest.mark.parametrize("library", ["interpret", "optbinning"])
def test_subclass_with_custom_predict_is_a_black_box(library):
    model = fit_ebm("regression", ()) if library == "interpret" else fit_scorecard("regression")

    class ClippedModel(type(model)):
        def predict(self, X):
            return super().predict(X).clip(max=100)

    model = deepcopy(model)
    model.__class__ = ClippedModel
    assert_matches_enumeration(model, "exact", "regression")


def test_multioutput_ebm_matches_enumeration():
    table = X[["age", "hours"]].dropna().to_numpy()
    model = MultiOutputRegressor(make_ebm("regression")).fit(table, np.sqrt(table))
    result = explain_model(model, table[6:9], table[:6], target=1)
    expected = enumerate_shapley_values(model.estimators_[1].predict, table[6:9], table[:6])
    assert_close(result.values, expected)


def test_public_calls_match_enumeration(classifier):
    explainer = fit_estimator(FrozenEstimator(classifier))
    predict = get_output_function(classifier, "binary")
    expected = enumerate_shapley_values(predict, ROWS, BACKGROUND)

    assert_close(pickle.loads(pickle.dumps(explainer)).transform(ROWS), expected)
    assert_close(
        explainer.explain_interactions(ROWS, output="auto").values,
        enumerate_shapley_values(predict, ROWS, BACKGROUND, reduce=compute_interaction_values),
    )
    quality = explainer.evaluate(ROWS)
    assert quality.efficiency.all()
    assert_close(quality.complexity, stats.entropy(np.abs(expected), axis=1))
    record = explainer.explain_record(ROWS.iloc[2].to_dict())
    assert_close(record["prediction"], predict(ROWS)[2])
    ranking = fit_estimator(FrozenEstimator(classifier), StableRanker, k=1).explain(ROWS)
    np.testing.assert_array_equal(ranking.order[:, 0], np.abs(expected).argmax(axis=1))


def test_gradient_explainer_rejects_additive_model():
    table = X[["age", "hours"]].dropna().to_numpy()
    model = make_ebm("regression").fit(table, table.sum(axis=1))
    with pytest.raises(ValueError, match="has no gradients"):
        explain_model(model, table[:2], table[:6], explainer="integrated_gradients")


def test_retrained_members_match_enumeration(classifier):
    explainer = fit_estimator(FrozenEstimator(classifier), n_retrains=4)
    result = explainer.explain(ROWS)
    assert result.method in EBM_METHODS.values()
    for values, model in zip(result.member_values, explainer.retrained_.estimators_, strict=True):
        predict = get_output_function(model, "binary")
        assert_close(values, enumerate_shapley_values(predict, ROWS, BACKGROUND))


@pytest.mark.parametrize("task", ["binary", "regression"])
@pytest.mark.parametrize("library", ["interpret", "optbinning"])
def test_ensemble_matches_enumeration(library, task):
    model = clone(fit_ebm(task, ()) if library == "interpret" else fit_scorecard(task))
    ensemble_class = UncertainEnsembleClassifier if task == "binary" else UncertainEnsembleRegressor
    ensemble = ensemble_class(model, n_estimators=2, random_state=0).fit(X, TARGETS[task])
    assert is_classifier(ensemble) == (task == "binary")
    assert_matches_enumeration(ensemble, "additive_exact", task)


def test_training_background_gives_centered_terms():
    model = fit_ebm("regression", ())
    explainer = ExplanationUncertainty(FrozenEstimator(model), random_state=0).fit(X)
    expected = model.eval_terms(ROWS) - model.eval_terms(X).mean(axis=0)
    assert_close(explainer.explain(ROWS).values, expected)


@pytest.mark.parametrize("shape", [(1,), (9,), (1, 5), (7, 6), (3, 4, 5)])
def test_lookup_tree_reproduces_table(shape):
    table = np.random.default_rng(0).integers(2, size=shape).astype(float)
    tree = build_lookup_tree(table, range(len(shape)), [2 * np.arange(n) for n in shape], 0)
    model = assemble_trees([tree], get_numeric_columns, IDENTITY)
    codes = np.argwhere(np.ones(2 * np.array(shape)))
    sums = model.compute_sums(model.encode_input(codes))
    np.testing.assert_array_equal(sums[0], table[tuple(codes.T // 2)])
    assert model.max_depth <= np.ceil(np.log2(shape)).sum()


def test_lookup_tree_merges_equal_adjacent_cells():
    table = np.array([[1.0, 1, 2], [1, 1, 2], [3, 3, 3]])
    tree = build_lookup_tree(table, [0, 1], [np.arange(3)] * 2, 0)
    assert tree.value[tree.left < 0].tolist() == [1, 2, 3]
