import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from xgboost import XGBClassifier

from sklearn_uxai import (
    ExplanationUncertainty,
    StableRanker,
    UncertainEnsembleClassifier,
    UncertainEnsembleRegressor,
)
from tests.datasets import add_encoder, make_numeric_data, make_people_frame
from tests.marks import slow_param
from tests.reference import assert_efficient


def test_selected_background_has_lower_error_than_a_random_sample():
    X, y = make_people_frame(3000)
    model = FrozenEstimator(add_encoder(XGBClassifier(n_estimators=20)).fit(X, y == "rich"))

    def compute_values(background, seed=0):
        explainer = ExplanationUncertainty(model, background=background, random_state=seed)
        return explainer.fit(X).transform(X[:30])

    expected = compute_values("all")
    selected_errors = [np.linalg.norm(compute_values(100, seed) - expected) for seed in range(4)]
    random_errors = [
        np.linalg.norm(compute_values(X.sample(100, random_state=seed)) - expected)
        for seed in range(4)
    ]
    assert np.mean(selected_errors) < 0.4 * np.mean(random_errors)


def test_selected_background_consists_of_distinct_training_rows(people_dataset):
    X, y = people_dataset
    background = (
        ExplanationUncertainty([add_encoder(LogisticRegression())], background=100)
        .fit(X, y)
        .background_
    )
    assert len(background) == background.index.nunique() == 100
    pd.testing.assert_frame_equal(background, X.loc[background.index])


def test_user_background_is_copied_and_not_subsampled():
    X, y = make_numeric_data("regression")
    model = LinearRegression().fit(X, y)
    background = X[:101].copy()
    background[100] = 1e4
    expected = model.predict(background).mean()
    explainer = ExplanationUncertainty(FrozenEstimator(model), background=background).fit(X)
    background[:] = 0
    assert explainer.explain(X[:1]).base_values == pytest.approx(expected)
    assert explainer.background_[100, 0] == 1e4


def test_mean_background_takes_the_mode_of_categories(people_dataset):
    X, y = people_dataset
    X = X.astype({"town": "category"})
    explainer = ExplanationUncertainty([add_encoder(LogisticRegression())], background="mean").fit(
        X, y
    )
    row = explainer.background_.iloc[0]
    assert (row.age, row.hours) == pytest.approx((X.age.mean(), X.hours.mean()))
    assert (row.job, row.town) == (X.job.mode()[0], X.town.mode()[0])
    assert explainer.background_.town.dtype == X.town.dtype
    expected = explainer.predict_proba(explainer.background_)[0, 1]
    assert explainer.explain(X[:1]).base_values == pytest.approx(expected)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix])
def test_mean_background_of_integers_is_not_rounded(container):
    X = container(np.array([[0, 1], [1, 1], [0, 0], [0, 3]]))
    explainer = ExplanationUncertainty([LinearRegression()], background="mean").fit(X, [0, 1, 2, 3])
    np.testing.assert_allclose(sparse.csr_matrix(explainer.background_).toarray(), [[0.25, 1.25]])


def test_background_mean_error_decreases_with_background_size():
    X, y = make_numeric_data("regression", n_rows=20_000)
    model = FrozenEstimator(LinearRegression().fit(X, y))

    def compute_mean_error(row_count):
        explainers = (
            ExplanationUncertainty(model, background=row_count, random_state=seed)
            for seed in range(4)
        )
        return np.mean(
            [
                np.abs(explainer.fit(X).background_.mean(axis=0) - X.mean(axis=0))
                for explainer in explainers
            ]
        )

    assert compute_mean_error(100) > compute_mean_error(1001) > compute_mean_error(4000)
    assert compute_mean_error(1001) < 1.5 * compute_mean_error(1000)


@pytest.mark.parametrize("background", ["auto", "all", "mean", 50])
def test_frequency_weights_give_the_same_values_as_repeated_rows(background):
    rng = np.random.default_rng(0)
    rows = np.c_[rng.geometric(0.5, 5000), rng.integers(6, size=5000), rng.random(5000) < 0.1]
    unique_rows, counts = np.unique(rows, axis=0, return_counts=True)
    model = LinearRegression().fit(unique_rows, unique_rows @ [1, 0.3, 4])
    explainer = ExplanationUncertainty(
        FrozenEstimator(model), background=background, random_state=0
    )
    actual = explainer.fit(
        np.r_[unique_rows, [[99, 99, 99]]], sample_weight=[*counts, 0]
    ).transform(unique_rows)
    expected = model.coef_ * (unique_rows - rows.mean(axis=0))
    np.testing.assert_allclose(actual, expected, atol=0.1 if background == 50 else 1e-9)


def test_frequency_weights_give_the_same_intervals_as_repeated_rows():
    rng = np.random.default_rng(0)
    X = rng.integers(3, size=(4000, 3))
    rows = np.c_[X, rng.logistic(size=4000) < X @ [1, -0.6, 0.2]]
    unique_rows, counts = np.unique(rows, axis=0, return_counts=True)
    ensemble = UncertainEnsembleClassifier(LogisticRegression(), n_estimators=160)
    results = [
        ExplanationUncertainty(ensemble, random_state=0)
        .fit(data[:, :3], data[:, 3], sample_weight=weights)
        .explain(unique_rows[:, :3])
        for data, weights in ((rows, None), (unique_rows, counts))
    ]
    np.testing.assert_allclose(results[0].values, results[1].values, atol=2e-3)
    interval_widths = [np.diff(result.confidence_interval(), axis=0).mean() for result in results]
    assert interval_widths[1] == pytest.approx(interval_widths[0], rel=0.2)


def test_standard_errors_cover_the_background_error_of_rare_class_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(8000, 4))
    model = LogisticRegression().fit(X, rng.logistic(size=8000) < X @ [1.5, 1, 0.7, 0.5] - 4.5)
    frozen_model = FrozenEstimator(model)
    positive_rows = X[model.predict(X)][:20]
    expected = (
        ExplanationUncertainty(frozen_model, background="all").fit(X).transform(positive_rows)
    )
    results = [
        ExplanationUncertainty(frozen_model, random_state=seed).fit(X).explain(positive_rows)
        for seed in range(20)
    ]
    is_covered = [
        np.abs(result.values - expected) < 1.96 * result.standard_error for result in results
    ]
    assert np.mean(is_covered) > 0.9


def test_background_attribute_is_representative_and_the_pickle_has_no_index_labels():
    X, y = make_people_frame(6000)
    model = add_encoder(LogisticRegression(max_iter=999)).fit(X, (y == "rich") & (X.age > 62))
    fitted_explainer = ExplanationUncertainty(FrozenEstimator(model), random_state=0).fit(X)
    background_mean, training_mean = (
        model.predict_proba(rows)[:, 1].mean() for rows in (fitted_explainer.background_, X)
    )
    assert len(fitted_explainer.background_) == 4096
    assert background_mean == pytest.approx(training_mean, rel=0.02)
    assert not any(
        label.encode() in pickle.dumps(fitted_explainer)
        for label in X.index[X.index.str.len() > 5][:50]
    )


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix])
def test_linear_model_is_exact_for_training_sets_larger_than_the_sampled_background(container):
    X, y = make_numeric_data("regression", n_rows=9000)
    weights = np.random.default_rng(0).random(9000)
    ensemble = UncertainEnsembleRegressor(Ridge(), n_estimators=3).fit(container(X), y)
    explainer = ExplanationUncertainty(FrozenEstimator(ensemble))
    explainer = pickle.loads(pickle.dumps(explainer.fit(container(X), sample_weight=weights)))
    result = explainer.explain(container(X[:5]))
    weighted_mean = np.average(X, axis=0, weights=weights)
    expected = [member.coef_ * (X[:5] - weighted_mean) for member in ensemble.estimators_]
    np.testing.assert_allclose(result.member_values, expected)
    np.testing.assert_allclose(
        result.base_values, ensemble.predict(container(weighted_mean[None]))[0]
    )
    assert not result.standard_error.any()


@pytest.mark.parametrize("n_members", [1, 10])
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (XGBClassifier(n_estimators=10, max_depth=3), {}),
        (XGBClassifier(n_estimators=10, max_depth=3), {"explainer": "sampling"}),
        (DecisionTreeClassifier(max_depth=5), {}),
        (GaussianNB(), {}),
        slow_param(GaussianNB(), {"explainer": "sampling"}),
    ],
)
def test_standard_errors_cover_the_difference_from_the_full_training_background(
    model, options, n_members
):
    X, y = make_numeric_data(n_rows=5000, n_features=4)
    if n_members > 1:
        model = UncertainEnsembleClassifier(model, n_estimators=n_members, random_state=0)
    frozen_model = FrozenEstimator(model.fit(X, y))
    rows = X[:8]
    expected = ExplanationUncertainty(frozen_model, background="all").fit(X).explain(rows)
    results = [
        ExplanationUncertainty(frozen_model, random_state=seed, **options).fit(X).explain(rows)
        for seed in range(8)
    ]
    differences = np.array([result.values - expected.values for result in results])
    standard_errors = np.array([result.standard_error for result in results])
    assert (np.abs(differences) < 1.96 * standard_errors).mean() > 0.88
    assert np.linalg.norm(standard_errors) < 3 * np.linalg.norm(differences)
    max_relative_error = 0.05 if n_members == 1 else 0.03
    rms_error = np.linalg.norm(differences) / np.sqrt(8)
    assert rms_error < max_relative_error * np.linalg.norm(expected.values)
    assert_efficient(results[0], expected.predictions)
    if n_members > 1:
        member_std_ratio = np.linalg.norm(results[0].member_std) / np.linalg.norm(
            expected.member_std
        )
        assert member_std_ratio == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("explainer", ["shapley", "sampling"])
def test_identical_members_have_zero_member_std_with_different_background_subsamples(explainer):
    X, y = make_numeric_data(n_rows=1000)
    members = [FrozenEstimator(XGBClassifier(n_estimators=5).fit(X, y))] * 9
    fitted_explainer = ExplanationUncertainty(members, explainer=explainer, random_state=0).fit(X)
    result = fitted_explainer.explain(X[:20])
    assert not result.member_std.any()
    np.testing.assert_allclose(fitted_explainer.transform(X[7:8]), result.values[7:8], atol=1e-9)


def test_sampled_background_preserves_the_frequency_of_rare_outputs():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40_000, 3))
    model = DecisionTreeRegressor(max_depth=2).fit(X, 100.0 * (X[:, 0] > 3))
    result = (
        ExplanationUncertainty(FrozenEstimator(model), random_state=0).fit(X).explain([[0] * 3])
    )
    assert result.values[0, 0] == pytest.approx(-model.predict(X).mean(), rel=0.02)


@pytest.mark.slow
def test_intervals_cover_the_value_under_the_population_background():
    """With little label noise, the sampling error of the training set's means dominates."""
    is_covered = []
    interval_widths = []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(400, 3))
        ensemble = UncertainEnsembleRegressor(LinearRegression(), n_estimators=6)
        explainer = ExplanationUncertainty(ensemble, random_state=seed)
        explainer.fit(X, X.sum(axis=1) + 0.01 * rng.normal(size=400))
        lower, upper = explainer.explain(np.ones((1, 3))).confidence_interval()
        is_covered.append((lower < 1) & (upper > 1))
        interval_widths.append(upper - lower)
    assert np.sum(is_covered) >= stats.binom.ppf(0.001, 180, 0.95)
    assert np.mean(interval_widths) < 1.25 * 2 * 1.96 / np.sqrt(400)


def test_explainer_and_ranker_estimate_the_same_values():
    X, y = make_numeric_data(n_rows=6000)
    frozen_model = FrozenEstimator(XGBClassifier(n_estimators=20).fit(X, y))
    result = (
        ExplanationUncertainty(frozen_model, output="raw", random_state=0).fit(X).explain(X[:50])
    )
    ranking = StableRanker(frozen_model, output="raw", random_state=1).fit(X).explain(X[:50])
    standard_errors = np.hypot(result.standard_error, ranking.standard_error)
    assert (np.abs(result.values - ranking.values) < 4.5 * standard_errors).all()
    assert ranking.verified.mean() > 0.8
