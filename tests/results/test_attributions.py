import sys
from dataclasses import FrozenInstanceError

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import LinearRegression, LogisticRegression

from sklearn_uxai import Attributions, ExplanationUncertainty, UncertainEnsembleRegressor
from tests.datasets import add_encoder, make_numeric_data, make_people_frame
from tests.marks import slow_param
from tests.reference import compute_shapley_values, list_coalitions, make_masked_rows


@pytest.fixture(scope="module")
def result():
    X, y = make_people_frame()
    return (
        ExplanationUncertainty(add_encoder(LogisticRegression()), background=100, random_state=0)
        .fit(X, y)
        .explain(X[:6])
    )


def test_interval_over_members_equals_t_interval_of_pair_means(result):
    pair_means = (result.member_values[::2] + result.member_values[1::2]) / 2
    expected = stats.ttest_1samp(pair_means, 0).confidence_interval(0.9)
    np.testing.assert_allclose(result.confidence_interval(0.9, over="members"), expected)


def test_interval_widens_with_inference_scope_and_rejects_invalid_arguments(result):
    widths = [
        np.diff(result.confidence_interval(over=scope), axis=0)
        for scope in ("sampling", "members", "auto", "refit")
    ]
    assert not widths[0].any()
    assert (np.diff(widths, axis=0) > 0).all()
    with pytest.raises(ValueError, match="over must be"):
        result.confidence_interval(over="time")
    with pytest.raises(ValueError, match="level must be"):
        result.confidence_interval(95)


@pytest.mark.parametrize(
    ("max_samples", "bootstrap"), [(0.5, False), slow_param(0.8, False), slow_param(1.0, True)]
)
def test_interval_over_data_has_nominal_coverage(max_samples, bootstrap):
    """Least squares is unbiased, so the estimand is known in closed form."""
    rng = np.random.default_rng(0)
    coefficients = np.array([2.0, -1, 0.5, 0, 0, 1])
    rows = np.ones((1, 6))
    ensemble = UncertainEnsembleRegressor(
        LinearRegression(), n_estimators=10, max_samples=max_samples, bootstrap=bootstrap
    )
    intervals = []
    for seed in range(100):
        X = rng.normal(size=(300, 6))
        explainer = ExplanationUncertainty(
            ensemble, background=np.zeros_like(rows), random_state=seed
        )
        explainer.fit(X, X @ coefficients + rng.normal(size=300))
        intervals.append(explainer.explain(rows).confidence_interval(over="data"))
    low, high = np.moveaxis(intervals, 1, 0)
    assert stats.binom.ppf(0.001, 600, 0.95) <= ((low < coefficients) & (coefficients < high)).sum()
    assert (high - low).mean() < 1.3 * 2 * 1.96 / np.sqrt(300)


def test_stability_uses_variance_over_new_training_sets(result):
    reducible_variance_ratio = (1 - 1 / 15) * result.retraining.pair_ratio
    variance_factor = (1 - 1 / 30) * (1 - reducible_variance_ratio) / (1 + reducible_variance_ratio)
    signal = (result.values**2).sum()
    variance = variance_factor * (result.member_std**2).sum()
    assert result.stability == pytest.approx(signal / (signal + variance))


def test_stability_increases_little_with_max_samples():
    X, y = make_numeric_data("regression", n_rows=100)

    def compute_instability(max_samples):
        ensemble = UncertainEnsembleRegressor(
            LinearRegression(), n_estimators=100, max_samples=max_samples
        )
        return 1 - ExplanationUncertainty(ensemble, random_state=0).fit(X, y).explain(X).stability

    assert compute_instability(0.95) > 0.7 * compute_instability(0.5)


def test_uncertainty_attributions_are_shapley_values_of_negative_variance():
    X, y = make_numeric_data("regression")
    explainer = ExplanationUncertainty(LinearRegression(), random_state=0).fit(X, y)
    outputs = explainer.estimator_.predict_members(
        make_masked_rows(X[:1], explainer.background_, list_coalitions(5))
    )
    expected = compute_shapley_values(-outputs.reshape(30, 32, -1).mean(axis=2).var(axis=0, ddof=1))
    np.testing.assert_allclose(explainer.explain(X[:1]).uncertainty_attributions[0], expected)


@pytest.mark.parametrize(
    ("key", "row_indices"),
    [(2, [2]), (-1, [5]), (slice(1, 3), [1, 2]), (np.arange(6) > 3, [4, 5]), ([], [])],
)
def test_indexing_selects_rows(result, key, row_indices):
    subset = result[key]
    np.testing.assert_array_equal(subset.member_values, result.member_values[:, row_indices])
    np.testing.assert_array_equal(subset.base_values, result.base_values[row_indices])
    assert list(subset.index) == list(result.index[row_indices])


def test_to_frame_returns_long_format_with_original_index(result):
    X = make_people_frame()[0][:6]
    table = result.to_frame()
    wide_table = table.pivot(columns="feature", values="value").loc[X.index, X.columns]
    np.testing.assert_array_equal(wide_table, result.values)
    pd.testing.assert_index_equal(table.index, X.index.repeat(4))
    assert list(table.feature_value[1::4].fillna("")) == list(X.job.fillna(""))
    assert set(table.target) == {"rich"}


def test_result_is_immutable_and_repr_summarizes_shape(result):
    with pytest.raises(FrozenInstanceError):
        result.values = None
    assert "6 rows x 4 features, 30 members" in repr(result)
    assert "background of 100 rows" in repr(result)


def test_plot_without_matplotlib_raises_import_error_naming_extra(result, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="'plot' extra"):
        result.plot()


@pytest.mark.parametrize("is_frame", [False, True])
def test_concatenated_batches_equal_one_call(is_frame):
    X, y = make_numeric_data("multiclass")
    X = pd.DataFrame(X, index=np.arange(len(X))[::-1]) if is_frame else X
    explainer = ExplanationUncertainty(LogisticRegression(), background=5, random_state=0).fit(X, y)
    batches = [explainer.explain(rows) for rows in (X[:7], X[:0], X[7:8], X[8:20])]
    actual = Attributions.concatenate(iter(batches))
    pd.testing.assert_frame_equal(actual.to_frame(), explainer.explain(X[:20]).to_frame())

    other = explainer.set_params(random_state=1).fit(X, y).explain(X[:3])
    with pytest.raises(ValueError, match=r"one fitted explainer, but between results\[1\]"):
        Attributions.concatenate([actual, other])
    for results in ([], [actual, actual.values]):
        with pytest.raises(TypeError, match="one or more Attributions"):
            Attributions.concatenate(results)
