"""The boosting libraries' fit arguments reach each member, and weights define the background."""

import catboost
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.utils.class_weight import compute_sample_weight

from sklearn_uxai import (
    ExplanationUncertainty,
    StableRanker,
    UncertainEnsembleClassifier,
    UncertainEnsembleRegressor,
)
from tests.datasets import make_numeric_data
from tests.reference import enumerate_shapley_values, make_output_function

CATBOOST_OPTIONS = {"iterations": 5, "verbose": 0, "thread_count": 1, "allow_writing_files": False}


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_catboost_pool_with_string_labels_is_accepted_as_eval_set(n_jobs):
    X, codes = make_numeric_data()
    y = np.array(["no", "yes"])[codes]
    model = catboost.CatBoostClassifier(**CATBOOST_OPTIONS)
    actual, expected = (
        UncertainEnsembleClassifier(model, n_estimators=2, n_jobs=n_jobs, random_state=0)
        .fit(X, y, eval_set=eval_set)
        .predict_members(X)
        for eval_set in (catboost.Pool(X, y), (X, y))
    )
    np.testing.assert_allclose(actual, expected)


def test_validation_weights_are_not_subsampled():
    X, y = make_numeric_data()
    weights = y + 1.0
    ensemble = UncertainEnsembleClassifier(xgboost.XGBClassifier(n_estimators=2), n_estimators=1)
    ensemble.fit(X, y, eval_set=[(X, y)], sample_weight_eval_set=[weights], verbose=0)
    (member,) = ensemble.estimators_
    losses = -np.log(member.predict_proba(X)[np.arange(len(y)), y])
    actual = member.evals_result_["validation_0"]["logloss"][-1]
    assert actual == pytest.approx(np.average(losses, weights=weights), rel=1e-5)


def test_catboost_text_feature_values_equal_enumeration():
    X, y = make_numeric_data()
    frame = pd.DataFrame({"a": X[:, 1], "text": np.array(["good cheap item", "bad dear item"])[y]})
    model = catboost.CatBoostClassifier(**CATBOOST_OPTIONS).fit(frame, y, text_features=["text"])
    explainer = ExplanationUncertainty(FrozenEstimator(model), n_retrains=4, background=frame[:9])
    expected = enumerate_shapley_values(make_output_function(model), frame[9:12], frame[:9])
    np.testing.assert_allclose(explainer.fit(frame, y).transform(frame[9:12]), expected, atol=1e-9)


def test_xgboost_ranker_query_weights_are_subsampled_with_their_queries():
    X, y = make_numeric_data(n_rows=200)
    queries = np.arange(200) // 10
    weights = np.linspace(0.1, 5, 20)
    model = xgboost.XGBRanker(n_estimators=3)
    ensemble = UncertainEnsembleRegressor(model, n_estimators=1, random_state=0)
    ensemble.fit(X, y, qid=queries, sample_weight=weights)
    (rows,) = ensemble.estimators_samples_
    expected = xgboost.XGBRanker(**ensemble.estimators_[0].get_params())
    expected.fit(X[rows], y[rows], qid=queries[rows], sample_weight=weights[queries[rows][::10]])
    np.testing.assert_allclose(ensemble.predict(X), expected.predict(X))


def test_catboost_ranker_pairs_are_reindexed_to_subsample():
    X, _ = make_numeric_data(n_rows=200)
    queries = np.arange(200) // 10
    query_start_indices = np.arange(0, 200, 10)
    pairs = np.column_stack([query_start_indices, query_start_indices + 1])
    weights = np.linspace(1, 3, 20)
    model = catboost.CatBoostRanker(loss_function="PairLogit", **CATBOOST_OPTIONS)
    ensemble = UncertainEnsembleRegressor(model, n_estimators=1, random_state=0)
    ensemble.fit(X, X[:, 0], group_id=queries, pairs=pairs.tolist(), pairs_weight=weights)
    (rows,) = ensemble.estimators_samples_
    expected = catboost.CatBoostRanker(**ensemble.estimators_[0].get_params()).fit(
        X[rows],
        X[rows, 0],
        group_id=queries[rows],
        pairs=pairs[:10],
        pairs_weight=weights[queries[rows][::10]],
    )
    np.testing.assert_allclose(ensemble.predict(X), expected.predict(X))


def make_imbalanced_data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 3))
    return X, (X @ [1.2, 1.0, 0.6] - 3 + rng.logistic(size=len(X)) > 0).astype(int)


@pytest.mark.parametrize("class_weight", [{0: 1, 1: 12}, "balanced"])
def test_class_balancing_sample_weight_gives_same_ranking_as_class_weight(class_weight):
    X, y = make_imbalanced_data()
    weights = compute_sample_weight(class_weight, y)
    class_weighted_model = LogisticRegression(
        class_weight={0: weights[y == 0][0], 1: weights[y == 1][0]}
    )
    sample_weighted_model = LogisticRegression().fit(X, y, sample_weight=weights)
    options = {"n_retrains": 6, "direction": "positive", "output": "raw", "random_state": 0}
    expected = (
        StableRanker(FrozenEstimator(class_weighted_model.fit(X, y)), **options)
        .fit(X, y)
        .explain(X)
    )
    ranker = StableRanker(FrozenEstimator(sample_weighted_model), **options).fit(
        X, y, sample_weight=weights
    )
    actual = ranker.explain(X)
    assert actual.population == "training"
    np.testing.assert_allclose([actual.values, actual.low], [expected.values, expected.low])
    np.testing.assert_array_equal(actual.sign_verified, expected.sign_verified)


def test_non_balancing_sample_weight_and_background_weight_define_population():
    X, y = make_imbalanced_data()
    model = LogisticRegression().fit(X, y)
    minority_upweights = np.where(y, 12.0, 1.0)
    minority_downweights = 1 / minority_upweights
    survey_weights = minority_upweights * np.linspace(1, 2, len(y))
    uniform_weights = np.ones(len(y))
    for fit_params, expected_weights in [
        ({"sample_weight": minority_downweights}, minority_downweights),
        ({"sample_weight": survey_weights}, survey_weights),
        (
            {"sample_weight": minority_upweights, "background_weight": minority_upweights},
            minority_upweights,
        ),
        ({"sample_weight": survey_weights, "background_weight": uniform_weights}, uniform_weights),
    ]:
        explainer = ExplanationUncertainty(FrozenEstimator(model), output="raw")
        result = explainer.fit(X, y, **fit_params).explain(X[:3])
        mean_row = np.average(X, axis=0, weights=expected_weights)
        np.testing.assert_allclose(result.values, model.coef_ * (X[:3] - mean_row))
        population = "training" if expected_weights is uniform_weights else "weighted training"
        assert f"population={population!r}" in repr(result)


def test_invalid_background_weight_raises():
    X, y = make_imbalanced_data()
    with pytest.raises(ValueError, match="background_weight has 2 entries"):
        ExplanationUncertainty([LogisticRegression()]).fit(X, y, background_weight=[1, 2])
    with pytest.raises(ValueError, match="the background is given rows"):
        ExplanationUncertainty([LogisticRegression()], background=X).fit(X, y, background_weight=y)


def test_weights_that_depend_on_continuous_target_are_not_class_weights():
    X, signal = make_numeric_data("regression")
    y = np.maximum(signal - 1, 0)
    explainer = ExplanationUncertainty(lambda rows: rows[:, 0]).fit(X, y, sample_weight=1 + y)
    assert explainer.explain(X[:1]).population == "weighted training"
    explainer.fit(X, y > 0.5, sample_weight=1 + (y > 0.5))
    assert explainer.explain(X[:1]).population == "training"


@pytest.mark.parametrize("n_retrains", [0, 4])
def test_frozen_catboost_with_baseline_is_not_refitted(n_retrains):
    X, y = make_numeric_data("regression")
    baseline = np.linspace(-1, 1, len(y))
    model = catboost.CatBoostRegressor(**CATBOOST_OPTIONS).fit(X, y, baseline=baseline)
    explainer = ExplanationUncertainty(FrozenEstimator(model), n_retrains=n_retrains, background=3)
    result = explainer.fit(X, y, baseline=baseline).explain(X[:3])
    np.testing.assert_allclose(result.predictions, model.predict(X[:3]))
