"""`explain_out_of_bag`: its values, the leak that it removes, and the rows that it refuses."""

from functools import cache

import numpy as np
import pytest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

from sklearn_uxai import ExplanationUncertainty, UncertainEnsembleRegressor
from tests.datasets import add_encoder, make_numeric_data, make_people_frame
from tests.reference import assert_efficient, enumerate_shapley_values


@cache
def fit_memorizing_model(n_retrains):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 5))
    y = X[:, 0] + rng.normal(size=400) > 0
    explainer = ExplanationUncertainty(
        DecisionTreeClassifier(), n_retrains=n_retrains, random_state=0
    )
    return explainer.fit(X, y), X, y


@pytest.mark.parametrize("n_retrains", [0, 30])
def test_noise_features_reveal_the_label_in_bag_but_not_out_of_bag(n_retrains):
    explainer, X, y = fit_memorizing_model(n_retrains)
    result = explainer.explain_out_of_bag(X)
    assert roc_auc_score(y, explainer.transform(X)[:, 1:].sum(axis=1)) > 0.8
    assert roc_auc_score(y, result.values[:, 1:].sum(axis=1)) < 0.58
    assert roc_auc_score(y, result.values[:, 0]) > 0.7
    assert_efficient(result, result.predictions)
    np.testing.assert_allclose(result.member_values.mean(axis=0), result.values, atol=1e-12)
    assert set(result.to_frame().over) == {"data"}


def test_loss_of_the_training_set_is_out_of_bag_by_default():
    explainer, X, y = fit_memorizing_model(0)
    in_bag, out_of_bag = (explainer.explain_loss(X, y, out_of_bag=x) for x in (False, "auto"))
    assert (in_bag.values[:, 1:].mean(axis=0) < -0.3).all()  # the noise features seem to help
    assert (np.abs(out_of_bag.values[:, 1:].mean(axis=0)) < 0.15).all()
    assert out_of_bag.compare_means().confidence_interval()[1][0] < 0
    subset = explainer.explain_loss(X[5:9], y[5:9], out_of_bag=True)
    np.testing.assert_allclose(subset.values, out_of_bag.values[5:9])


def test_loss_is_out_of_bag_for_mostly_training_rows_in_any_order():
    explainer, X, y = fit_memorizing_model(0)
    expected = explainer.explain_loss(X, y).values[:-41:-1]
    rows = np.vstack([X[:-41:-1], X[:5] + 1])
    result = explainer.explain_loss(rows, np.r_[y[:-41:-1], y[:5]])
    np.testing.assert_allclose(result.values[:40], expected)
    assert "out_of_bag" not in explainer.explain_loss(X[:40] + 1, y[:40]).method


def test_out_of_bag_and_ordinary_results_are_not_mixed():
    explainer, X, _ = fit_memorizing_model(30)
    out_of_bag, ordinary = explainer.explain_out_of_bag(X), explainer.explain(X[:50] + 0.1)
    with pytest.raises(ValueError, match="only one of them is out of bag"):
        ordinary.detect_drift(out_of_bag)
    with pytest.raises(ValueError, match="only one of them is out of bag"):
        type(ordinary).concatenate([ordinary, out_of_bag])


def test_duplicate_is_in_bag_in_a_frozen_pipeline_if_any_copy_is():
    X, y = make_numeric_data()[:2]
    X[1] = X[0]
    ensemble = UncertainEnsembleRegressor(LinearRegression(), random_state=0)
    model = make_pipeline(StandardScaler(), ensemble).fit(X, y)
    explainer = ExplanationUncertainty(FrozenEstimator(model)).fit(X[::-1], y[::-1])
    predictions = [
        member.predict(model[0].transform(X[:1]))
        for member, rows in zip(ensemble.estimators_, ensemble.estimators_samples_, strict=True)
        if not {0, 1} & set(rows)
    ]
    result = explainer.explain_out_of_bag(X[:1])
    np.testing.assert_allclose(result.predictions, np.mean(predictions))


def test_values_are_the_mean_of_the_members_trained_without_the_group():
    X, y = make_people_frame()
    groups = np.arange(len(X)) % 50
    explainer = ExplanationUncertainty(
        add_encoder(LogisticRegression(max_iter=500)), background=X[:4], random_state=0
    ).fit(X, y, groups=groups)
    ensemble = explainer.estimator_
    members = [
        member
        for member, rows in zip(ensemble.estimators_, ensemble.estimators_samples_, strict=True)
        if groups[7] not in groups[rows]
    ]
    expected = [
        enumerate_shapley_values(lambda rows, x=x: x.predict_proba(rows)[:, 1], X[7:8], X[:4])
        for x in members
    ]
    for result in (explainer.explain_out_of_bag(X)[7], explainer.explain_out_of_bag(X[7:8])):
        np.testing.assert_allclose(result.values, np.mean(expected, axis=0), atol=1e-9)
        np.testing.assert_allclose(result.member_std, np.std(expected, axis=0, ddof=1), atol=1e-9)
        assert list(result.index) == [X.index[7]]


def test_predicted_class_does_not_reveal_the_label():
    X = make_numeric_data()[0]
    y = np.random.default_rng(0).integers(3, size=len(X))
    explainer = ExplanationUncertainty(DecisionTreeClassifier(), background=X[:3], random_state=0)
    assert np.mean(explainer.fit(X, y).explain(X).target == y) > 0.9
    assert np.mean(explainer.explain_out_of_bag(X).target == y) < 0.42


def test_intervals_cover_the_true_attributions():
    coverages = []
    for seed in range(15):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(100, 4))
        coefficients = np.array([1, 0.5, 0, 0])
        explainer = ExplanationUncertainty(LinearRegression(), random_state=seed)
        explainer.fit(X, X @ coefficients + rng.normal(size=100))
        low, high = explainer.explain_out_of_bag(X).confidence_interval()
        coverages.append((low <= X * coefficients) & (X * coefficients <= high))
    assert 0.92 <= np.mean(coverages) <= 0.995


def test_rows_that_repeat_by_chance_need_the_whole_training_set():
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(200, 2))
    explainer = ExplanationUncertainty(LinearRegression(), random_state=0)
    explainer.fit(X, X[:, 0] + rng.normal(size=200))
    assert np.isfinite(explainer.explain_out_of_bag(X).values).all()
    with pytest.raises(ValueError, match="Pass all training rows in their order"):
        explainer.explain_out_of_bag(X[:5])


def test_other_rows_and_models_without_subsamples_raise():
    explainer, X, y = fit_memorizing_model(0)
    with pytest.raises(ValueError, match="1 of the 3 rows of X were not in fit, such as row 2"):
        explainer.explain_out_of_bag(np.vstack([X[:2], X[2] + 1]))
    frozen_model = FrozenEstimator(LinearRegression().fit(X, y))
    with pytest.raises(ValueError, match="Set n_retrains"):
        ExplanationUncertainty(frozen_model).fit(X).explain_out_of_bag(X)
    pair = UncertainEnsembleRegressor(LinearRegression(), n_estimators=2)
    with pytest.raises(ValueError, match="use more members"):
        ExplanationUncertainty(pair).fit(X, y).explain_out_of_bag(X)
