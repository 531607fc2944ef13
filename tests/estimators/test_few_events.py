"""Intervals, standard errors and selections where a sample can miss what matters."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.stats import norm
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBRegressor

from sklearn_uxai import ExplanationUncertainty, StableRanker, StableSelector
from sklearn_uxai._background import stratification
from sklearn_uxai._shapley import row_variance
from tests import low_evidence_populations as low_evidence


def test_value_frequencies_count_levels_flags_and_missing_values():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "city": ["a"] * 150 + ["b"] * 40 + [None] * 10,
            "amount": np.where(np.arange(200) % 10, 0, rng.random(200)),
            "age": rng.random(200),
            "id": np.arange(200),
        }
    )
    encoder = make_column_transformer((OneHotEncoder(), ["city"]), ("passthrough", [1, 2]))
    explainer = ExplanationUncertainty(make_pipeline(encoder, Ridge())).fit(X, rng.random(200))
    expected = [[0.75, 0.1, 1, np.nan], [0.2, 0.9, 1, np.nan], [0.05, 0.9, 1, np.nan]]
    assert_allclose(explainer.explain(X.iloc[[0, 151, 199]]).value_frequencies, expected)


@pytest.mark.parametrize("model", [Ridge(), DecisionTreeRegressor(max_depth=3)])
def test_value_frequencies_are_equal_for_sparse_rows(model):
    X, y, _ = low_evidence.draw_skewed_noise(np.random.default_rng(0))
    dense_result, sparse_result = (
        ExplanationUncertainty(model, random_state=0).fit(rows, y).explain(rows[:50])
        for rows in (X, sparse.csr_array(X))
    )
    assert_allclose(sparse_result.value_frequencies, dense_result.value_frequencies)


def test_extreme_values_are_rare_for_trees_only_under_heavy_tails():
    rng = np.random.default_rng(0)
    X = np.c_[rng.permutation(200), rng.random(200) < 0.5]
    rows = np.c_[[-5, 0, 1, 3, 100, 192, 199], np.ones(7)]
    trees = XGBRegressor(n_estimators=5, max_depth=3, subsample=0.5)

    def look_up_counts(model, noise):
        result = ExplanationUncertainty(model, random_state=0).fit(X, noise).explain(rows)
        assert (result.value_frequencies[:, 1] > 0.4).all()
        return 200 * result.value_frequencies[:, 0]

    assert_allclose(look_up_counts(trees, rng.lognormal(size=200)), [1, 1, 2, 4, 200, 8, 1])
    assert_allclose(look_up_counts(trees, rng.normal(size=200)), 200)
    assert_allclose(look_up_counts(Ridge(), rng.lognormal(size=200)), 200)


def simulate_boosted_results(draw_rows, rows, n_trials):
    """Return default results, and the mean values of single fits on other training sets."""
    model = XGBRegressor(n_estimators=10, max_depth=2, learning_rate=0.5, n_jobs=1)

    def explain_rows(estimator, seed):
        X, y, _ = draw_rows(np.random.default_rng(seed))
        explainer = ExplanationUncertainty(estimator, background=20, random_state=seed)
        return explainer.fit(X, y).explain(rows)

    single_values = [explain_rows([model], 100 + seed).values for seed in range(5 * n_trials)]
    return [explain_rows(model, seed) for seed in range(n_trials)], np.mean(single_values, axis=0)


def mark_covered_values(results, expected):
    low, high = np.swapaxes([result.confidence_interval() for result in results], 0, 1)
    return (low <= expected) & (expected <= high)


@pytest.mark.slow
def test_intervals_at_the_end_of_a_heavy_tail_cover_only_with_the_floor():
    rows = 1 + 70 * np.eye(8)[:3]
    results, expected = simulate_boosted_results(low_evidence.draw_heavy_tails, rows, n_trials=30)
    unguarded_results = [replace(x, value_frequencies=np.ones((3, 8))) for x in results]
    assert mark_covered_values(results, expected)[:, rows > 1].mean() >= 0.88
    assert mark_covered_values(unguarded_results, expected)[:, rows > 1].mean() < 0.8


@pytest.mark.slow
def test_intervals_on_wide_data_cover_only_with_the_floor():
    draw_rows = partial(low_evidence.draw_wide_rows, n_rows=100, n_columns=300)
    rows = draw_rows(np.random.default_rng(1000))[0][:30]
    results, expected = simulate_boosted_results(draw_rows, rows, n_trials=8)
    unguarded_results = [replace(x, retraining=replace(x.retraining, n_units=1e4)) for x in results]
    assert mark_covered_values(results, expected).mean(axis=(0, 1)).min() >= 0.88
    assert mark_covered_values(unguarded_results, expected).mean(axis=(0, 1)).min() < 0.88


@pytest.mark.slow
@pytest.mark.parametrize(
    ("draw_rows", "model"),
    [
        (low_evidence.draw_rare_flags, LogisticRegression()),
        (low_evidence.draw_skewed_noise, LinearRegression()),
    ],
)
def test_intervals_of_useless_rare_flags_cover_only_with_the_floor(draw_rows, model):
    results = []
    for seed in range(20):
        X, y, _ = draw_rows(np.random.default_rng(seed))
        rows = np.c_[np.ones((5, 2)), np.eye(X.shape[1] - 2)[1:6]]  # one useless flag in each
        results.append(ExplanationUncertainty(model, random_state=seed).fit(X, y).explain(rows))
    # The flags are exchangeable, so this mean of full fits is the target of each.
    expected = np.mean([np.diag(result.reference_values[:, 3:]) for result in results])

    def measure_coverage(**design_changes):
        bounds = [
            replace(x, retraining=replace(x.retraining, **design_changes)).confidence_interval()
            for x in results
        ]
        low, high = np.swapaxes(np.diagonal(np.array(bounds)[..., 3:], axis1=2, axis2=3), 0, 1)
        return np.mean((low <= expected) & (expected <= high))

    assert measure_coverage() >= 0.92
    assert measure_coverage(noise_variance=np.nan) < 0.88


@pytest.mark.slow
def test_selector_holds_its_false_discovery_rate_among_rare_flags():
    false_proportions = []
    for seed in range(8):
        X, y, is_relevant = low_evidence.draw_rare_flags(np.random.default_rng(seed), n_flags=30)
        is_selected = (
            StableSelector(LogisticRegression(), random_state=seed).fit(X, y).get_support()
        )
        assert is_selected[:2].all()
        false_proportions.append(np.mean(~is_relevant[is_selected]))
    assert np.mean(false_proportions) <= 0.1


@pytest.mark.slow
def test_importance_of_a_lognormal_column_covers_only_with_the_tail_margin():
    expected = 2 * np.exp(2) * (2 * norm.cdf(1) - 1)  # E|x - E x| for sigma = 2
    is_covered = []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        X = rng.lognormal(0, 2, (1000, 2))
        explainer = ExplanationUncertainty(LinearRegression(), random_state=seed)
        importance = explainer.fit(X, X[:, 0] + rng.normal(size=1000)).explain(X[:300]).importance()
        unguarded = replace(importance, errors=importance.errors | {"tail_margin": 0})
        bounds = [x.confidence_interval() for x in (importance, unguarded)]
        is_covered.append([low[0] <= expected <= high[0] for low, high in bounds])
    coverage, unguarded_coverage = np.mean(is_covered, axis=0)
    assert coverage >= 0.88
    assert unguarded_coverage < 0.8


@pytest.mark.slow
def test_feature_that_few_members_use_is_not_significant():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 1000))
    explainer = ExplanationUncertainty(RandomForestClassifier(10), random_state=0)
    importance = explainer.fit(X, rng.integers(2, size=150)).explain(X).importance()
    low, _ = importance.confidence_interval()
    assert np.count_nonzero(low) <= 2
    assert (low < importance.values)[importance.values > 0].all()


def predict_with_interacting_flags(X):
    return 0.3 * X[:, 0] + 0.3 * X[:, 1] + 100 * X[:, 2] * X[:, 3]


def compute_interacting_flag_errors():
    errors = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        X = np.c_[rng.normal(size=(8000, 2)), rng.random((8000, 2)) < 0.005]
        expected = 50 * (X[:, 3].mean() - (X[:, 2] * X[:, 3]).mean())
        explainer = ExplanationUncertainty(predict_with_interacting_flags, random_state=seed).fit(X)
        result = explainer.explain(np.array([[0.0, 0, 1, 0]]))
        assert result.standard_error[0, 2] > 0
        errors.append(abs(result.values[0, 2] / expected - 1))
    return errors


def test_sampled_background_keeps_the_weight_of_rare_values():
    assert max(compute_interacting_flag_errors()) < 0.02


def test_sampled_background_misses_rare_values_without_their_strata(monkeypatch):
    monkeypatch.setattr(stratification, "label_rare_strata", lambda *_: None)
    rng = np.random.default_rng(1)
    X = np.c_[rng.normal(size=(8000, 2)), rng.random((8000, 2)) < 0.005]
    explainer = ExplanationUncertainty(predict_with_interacting_flags, random_state=1).fit(X)
    actual = explainer.transform(np.array([[0.0, 0, 1, 0]]))[0, 2]
    assert actual != pytest.approx(50 * X[:, 3].mean(), rel=0.2)


@pytest.mark.slow
def test_sampling_intervals_cover_a_rare_flag_under_a_link():
    is_covered = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        X = np.c_[rng.normal(size=(10_000, 2)), rng.random(10_000) < 0.003]
        y = X @ [2, 1, 7] + rng.logistic(size=10_000) > 7
        model = FrozenEstimator(LogisticRegression(C=100).fit(X, y))
        expected = ExplanationUncertainty(model, background="all").fit(X).transform(X[:20])
        result = ExplanationUncertainty(model, random_state=seed).fit(X).explain(X[:20])
        low, high = result.confidence_interval()
        is_covered.append(((low <= expected) & (expected <= high))[:, 2])
    assert np.mean(is_covered) >= 0.9


def predict_with_interacting_tails(X):
    return X[:, 0] + X[:, 1] + 20 * (X[:, 2] > 2.33) * (X[:, 3] > 2.33)


def fit_tail_tree():
    """Return a tree that has only the interaction of `predict_with_interacting_tails`."""
    X = np.array([[0, 0, a, b] for a in (2.32, 2.34) for b in (2.32, 2.34)])
    return FrozenEstimator(DecisionTreeRegressor().fit(X, predict_with_interacting_tails(X)))


def measure_tail_coverage(estimator_type, model):
    """Return the coverage of 95% intervals, on rows that meet one of the two conditions."""
    rows = np.array([[0.0, 0, 3, 0], [0, 0, 0, 3]])
    is_covered = []
    for seed in range(20):
        X = np.random.default_rng(seed).normal(size=(10_000, 4))
        is_extreme = X[:, 2:] > 2.33
        # Each condition's value is 10 where a background row meets only the other one.
        expected = 10 * (is_extreme.mean(axis=0)[::-1] - is_extreme.all(axis=1).mean())
        result = estimator_type(model, random_state=seed).fit(X).explain(rows)
        errors = np.abs(result.values[:, 2:].diagonal() - expected)
        is_covered.append(errors <= 1.96 * result.standard_error[:, 2:].diagonal())
    return np.mean(is_covered)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator_type", "model"),
    [
        (ExplanationUncertainty, predict_with_interacting_tails),
        (ExplanationUncertainty, fit_tail_tree()),
        (partial(StableRanker, k=1), fit_tail_tree()),
    ],
    ids=["function", "tree", "ranker"],
)
def test_rare_interaction_is_covered_only_with_each_rows_variance(
    estimator_type, model, monkeypatch
):
    assert measure_tail_coverage(estimator_type, model) >= 0.88
    monkeypatch.setattr(row_variance, "_STUDENT_VARIANCE_FACTOR", 0)
    assert measure_tail_coverage(estimator_type, model) < 0.7
