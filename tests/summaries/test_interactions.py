import tracemalloc

import numpy as np
import pytest
import shap
from lightgbm import LGBMRegressor
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier, VotingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBClassifier

from sklearn_uxai import ExplanationUncertainty, UncertainEnsembleRegressor
from tests.datasets import add_encoder, make_numeric_data, make_people_frame
from tests.reference import (
    compute_interaction_values,
    enumerate_shapley_values,
    make_output_function,
)

BOOSTER = XGBClassifier(n_estimators=10, max_depth=4)
TREE = DecisionTreeRegressor(max_depth=6, random_state=0)


def fit_explainer(model, background, **options):
    explainer = ExplanationUncertainty(model, background=background, random_state=0, **options)
    return explainer.fit(background)


@pytest.mark.parametrize(
    ("model", "task", "method"),
    [
        (TREE, "regression", "tree_exact"),
        (Ridge(), "regression", "linear_exact"),
        (VotingRegressor([("a", TREE), ("b", Ridge())]), "regression", "linear_exact+tree_exact"),
        (SVR(), "regression", "svm_exact"),
        (RandomForestClassifier(5, random_state=0), "multiclass", "tree_exact"),
        (BOOSTER, "binary", "tree_exact"),
        (BOOSTER, "multiclass", "tree_exact"),
        (LogisticRegression(), "binary", "linear_exact"),
        (CalibratedClassifierCV(BOOSTER, cv=2), "multiclass", "tree_exact"),
        (GaussianNB(), "binary", "exact"),
    ],
)
def test_interaction_values_equal_enumeration(model, task, method):
    X, y = make_numeric_data(task)
    model = clone(model).fit(X, y)
    target = None if task == "regression" else y.max()
    explainer = fit_explainer(FrozenEstimator(model), X[:7], target=target)
    result = explainer.explain_interactions(X[5:9], output="auto")
    expected = enumerate_shapley_values(
        make_output_function(model), X[5:9], X[:7], reduce=compute_interaction_values
    )
    np.testing.assert_allclose(result.values, expected, atol=1e-6)
    assert result.method == method
    assert not result.standard_error.any()


def test_interactions_default_to_margin_output_on_original_features():
    X, y = make_people_frame()
    model = add_encoder(clone(BOOSTER)).fit(X, y == "rich")
    explainer = fit_explainer(
        FrozenEstimator(model), X[:9], feature_groups={"both": ["age", "town"]}
    )
    result = explainer.explain_interactions(X[20:24])
    expected = enumerate_shapley_values(
        lambda rows: model.predict(rows, output_margin=True),
        X[20:24],
        X[:9],
        [0, 1, 2, 0],
        compute_interaction_values,
    )
    np.testing.assert_allclose(result.values, expected, atol=1e-5)
    assert (result.output, list(result.to_frame().index.unique())) == ("raw", list(X.index[20:24]))


def test_interactions_match_shap_on_full_factorial_grid():
    """With independent columns in every node, shap's path-dependent game is interventional."""
    X = np.indices((3, 3, 2, 2), float).reshape(4, -1).T
    model = clone(TREE).fit(X, X[:, 0] * X[:, 1] + X[:, 2] * X[:, 0] * X[:, 3])
    np.testing.assert_allclose(
        fit_explainer(FrozenEstimator(model), X).explain_interactions(X).values,
        shap.TreeExplainer(model).shap_interaction_values(X),
        atol=1e-9,
    )


def test_sampled_interaction_intervals_cover_exact_values():
    """The model uses only 5 of the 24 features, so the exact values can be enumerated."""
    X = make_numeric_data(n_features=24)[0]

    def predict(rows):
        return np.tanh(rows[:, 0] * rows[:, 1] + rows[:, 2:5].sum(axis=1))

    exact_values = enumerate_shapley_values(
        predict, X[50:54, :5], X[:20, :5], reduce=compute_interaction_values
    )
    results = [
        fit_explainer(predict, X[:20])
        .set_params(random_state=i)
        .fit(X)
        .explain_interactions(X[50:54])
        for i in range(10)
    ]
    low, high = np.swapaxes([x.confidence_interval() for x in results], 0, 1)[..., :5, :5]
    assert results[0].method == "sampling"
    assert 0.92 < ((low <= exact_values) & (exact_values <= high)).mean() < 1
    assert np.linalg.norm(results[0].values[:, :5, :5] - exact_values) < 0.3 * np.linalg.norm(
        exact_values
    )


def test_interaction_intervals_cover_sampled_background_error():
    X, y = make_numeric_data("regression", n_rows=3000)
    model = FrozenEstimator(GradientBoostingRegressor(n_estimators=20, random_state=0).fit(X, y))
    exact_values = fit_explainer(model, X).explain_interactions(X[:10]).values
    explainers = (ExplanationUncertainty(model, random_state=i).fit(X) for i in range(8))
    intervals = [x.explain_interactions(X[:10]).confidence_interval() for x in explainers]
    low, high = np.swapaxes(intervals, 0, 1)
    assert ((low - 1e-9 <= exact_values) & (exact_values <= high + 1e-9)).mean() > 0.92
    assert np.linalg.norm(high[0] - low[0]) < 0.4 * np.linalg.norm(exact_values)


@pytest.mark.slow
@pytest.mark.parametrize("strength", [0, 0.7])
def test_true_interaction_ranks_first_and_absent_interactions_are_rarely_significant(strength):
    significance_masks = []
    model = LGBMRegressor(n_estimators=30, num_leaves=8, verbose=-1)
    for seed in range(4):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(900, 5))
        y = X @ [1, 0.7, 0.5, 0, 0] + strength * X[:, 0] * X[:, 1] + rng.normal(size=900)
        explainer = ExplanationUncertainty(model, output="raw", random_state=seed)
        result = explainer.fit(X[:750], y[:750]).explain_interactions(X[750:])
        significance_masks.append(result.importance().confidence_interval()[0] > 0)
        if strength:
            assert result.importance().to_frame().index[0] == "x0 × x1"
    np.testing.assert_allclose(result.values.sum(axis=2), explainer.transform(X[750:]), atol=1e-9)
    assert np.sum(significance_masks, axis=0)[0] == (4 if strength else 0)
    assert np.sum(significance_masks, axis=0)[1:].sum() <= 3


@pytest.mark.slow
def test_interaction_memory_does_not_grow_with_member_count():
    X, y = make_numeric_data("regression", n_rows=1500, n_features=40)
    ensemble = UncertainEnsembleRegressor(TREE, n_estimators=60).fit(X[:100], y[:100])
    explainer = fit_explainer(FrozenEstimator(ensemble), X[:5])
    explainer.explain_interactions(X[:2])
    tracemalloc.start()
    result = explainer.explain_interactions(X)
    result.importance()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 30 * result.values.nbytes


def test_oversized_or_single_feature_interaction_request_raises():
    X, y = make_numeric_data("regression", n_rows=20, n_features=2000)
    with pytest.raises((MemoryError, ValueError), match="Pass a sample of the rows"):
        fit_explainer(FrozenEstimator(Ridge().fit(X, y)), X).explain_interactions(
            X.repeat(200, axis=0)
        )
    with pytest.raises(ValueError, match="lower n_draws"):
        fit_explainer(lambda rows: rows.max(axis=1), X[:, :300]).explain_interactions(
            X[:, :300], n_draws=10_000
        )
    with pytest.raises(ValueError, match="at least two features"):
        fit_explainer(lambda rows: rows[:, 0], X[:, :1]).explain_interactions(X[:, :1])
