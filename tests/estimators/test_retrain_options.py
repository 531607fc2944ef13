"""`retrain=`, a user's training function, and `retrained=`, another estimator's models."""

import pickle

import lightgbm
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline

from sklearn_uxai import ExplanationUncertainty, StableRanker, UncertainEnsembleRegressor
from tests.retrain_functions import RETRAIN_CASES, draw_rows, train_booster

X, y = draw_rows(np.random.default_rng(0), 300)


def train_ridge(X, y, sample_weight, seed):
    return Ridge(alpha=200).fit(X, y, sample_weight=sample_weight)


@pytest.mark.parametrize("sample_weight", [None, np.tile([0.5, 1.5], 150)])
def test_retrain_gets_weights_that_sum_to_those_of_all_rows(sample_weight):
    model = train_ridge(X, y, sample_weight, 0)
    explainer = ExplanationUncertainty(FrozenEstimator(model), n_retrains=4, retrain=train_ridge)
    ensemble = explainer.fit(X, y, sample_weight=sample_weight).retrained_
    rows = ensemble.estimators_samples_[0]
    weights = np.ones(150) if sample_weight is None else sample_weight[rows]
    expected = Ridge(alpha=200).fit(X[rows], y[rows], weights * 300 / weights.sum())
    assert_allclose(ensemble.estimators_[0].coef_, expected.coef_)


def test_retrain_gets_a_reproducible_seed_for_each_model():
    def list_seeds():
        seeds = []

        def record_seed(X, y, sample_weight, seed):
            seeds.append(seed)
            return train_ridge(X, y, sample_weight, seed)

        model = FrozenEstimator(train_ridge(X, y, None, 0))
        ExplanationUncertainty(model, n_retrains=4, retrain=record_seed, random_state=0).fit(X, y)
        return seeds

    assert len(set(list_seeds())) == 4
    assert list_seeds() == list_seeds()


@pytest.mark.parametrize("case_name", RETRAIN_CASES)
def test_retrained_function_models_survive_pickling(case_name):
    retrain = RETRAIN_CASES[case_name]
    model = FrozenEstimator(retrain(X, y, np.ones(300), 0))
    ranker = StableRanker(model, n_retrains=4, retrain=retrain, background=10).fit(X, y)
    ranking = pickle.loads(pickle.dumps(ranker)).explain(X[:3])
    assert ranking.over == "data"
    assert (ranking.member_std[:, 0] > 0).all()
    assert_array_equal(ranking.values, ranker.explain(X[:3]).values)


def test_retrained_native_boosters_are_extracted():
    labels = y + (X[:, 1] > 1)

    def train_multiclass_booster(X, y, sample_weight, seed):
        params = {"objective": "multiclass", "num_class": 3, "verbose": -1, "num_threads": 1}
        return lightgbm.train(params, lightgbm.Dataset(X, y, weight=sample_weight), 5)

    model = train_multiclass_booster(X, labels, None, 0)
    explainer = ExplanationUncertainty(
        model, target=2, n_retrains=4, retrain=train_multiclass_booster
    )
    result = explainer.fit(X, labels).explain(X[:3])
    assert result.method == "tree_exact"
    assert result.retraining.noise_variance < 0.25  # of class indicators, and not of their codes


@pytest.mark.slow
@pytest.mark.parametrize("case_name", RETRAIN_CASES)
def test_refit_intervals_from_retrain_cover_another_fit(case_name):
    retrain = RETRAIN_CASES[case_name]
    results = []
    for seed in range(12):
        rows, labels = draw_rows(np.random.default_rng(seed), 300)
        model = FrozenEstimator(retrain(rows, labels, np.ones(300), seed))
        explainer = ExplanationUncertainty(
            model, n_retrains=12, retrain=retrain, background=X[:10], random_state=seed
        )
        results.append(explainer.fit(rows, labels).explain(X[10:30]))
    other_values = np.roll([result.values for result in results], 1, axis=0)

    def measure_coverage(over):
        low, high = np.swapaxes([x.confidence_interval(over=over) for x in results], 0, 1)
        return np.mean((low <= other_values) & (other_values <= high))

    assert measure_coverage("refit") >= 0.92
    assert measure_coverage("members") < 0.8


@pytest.mark.parametrize(
    ("options", "fit_params", "error_type", "message"),
    [
        ({"n_retrains": 0}, {}, ValueError, "needs n_retrains"),
        ({"retrain": "train"}, {}, ValueError, "retrain must be a function"),
        ({"retrain": lambda *_: None}, {}, TypeError, "must return a fitted model.*NoneType"),
        (
            {"retrain": lambda X, y, *_: LogisticRegression().fit(X, y)},
            {},
            TypeError,
            "same kind as estimator",
        ),
        ({"retrain": lambda X, y, *_: Ridge().fit(X, -y)}, {}, ValueError, "must repeat its train"),
        ({}, {"init_score": y}, ValueError, r"no argument of fit but sample_weight.*init_score"),
    ],
)
def test_invalid_retrain_raises(options, fit_params, error_type, message):
    options = {"n_retrains": 4, "retrain": train_booster} | options
    explainer = ExplanationUncertainty(train_booster(X, y, None, 0), **options)
    with pytest.raises(error_type, match=message):
        explainer.fit(X, y, **fit_params)


@pytest.fixture(scope="module")
def source_explainer():
    model = FrozenEstimator(Ridge().fit(X, y))
    return ExplanationUncertainty(model, n_retrains=6, random_state=0).fit(X, y)


def test_retrained_trains_nothing_and_gives_the_same_result(source_explainer, monkeypatch):
    expected = StableRanker(source_explainer.estimator, k=2, n_retrains=6, random_state=0).fit(X, y)
    monkeypatch.setattr(Ridge, "fit", lambda *_, **__: pytest.fail("A model was trained."))
    loaded_explainer = pickle.loads(pickle.dumps(source_explainer))
    ranker = StableRanker(
        loaded_explainer.estimator, k=2, retrained=loaded_explainer.retrained_, random_state=0
    )
    actual = clone(make_pipeline(ranker)).fit(X)[0]
    assert actual.retrained_ is loaded_explainer.retrained_
    assert actual.explain(X[:9]).to_frame().equals(expected.explain(X[:9]).to_frame())


@pytest.mark.parametrize(
    ("model", "rows", "options", "error_type", "message"),
    [
        (Ridge(alpha=9).fit(X, y), X, {}, ValueError, "belong to another model"),
        (LogisticRegression().fit(X, y), X, {}, ValueError, "belong to another model"),
        (Ridge().fit(X, y), X[:200], {}, ValueError, "trained on other rows"),
        (Ridge().fit(X, y), X[::-1], {}, ValueError, "trained on other rows"),
        (Ridge().fit(X, y), X, {"n_retrains": 8}, ValueError, "has 6 models, but n_retrains=8"),
        (
            Ridge().fit(X, y),
            X,
            {"retrained": UncertainEnsembleRegressor(Ridge(), n_estimators=4).fit(X, y)},
            TypeError,
            "retrained must be the retrained_ of an estimator",
        ),
    ],
)
def test_retrained_models_of_another_fit_raise(
    source_explainer, model, rows, options, error_type, message
):
    options = {"retrained": source_explainer.retrained_} | options
    with pytest.raises(error_type, match=message):
        StableRanker(FrozenEstimator(model), **options).fit(rows)


def test_retrain_that_returns_one_object_again_raises():
    shared_model = Ridge()
    explainer = ExplanationUncertainty(
        FrozenEstimator(Ridge().fit(X, y)),
        n_retrains=4,
        retrain=lambda X, y, sample_weight, seed: shared_model.fit(X, y, sample_weight),
    )
    with pytest.raises(ValueError, match="must return a new model from each call"):
        explainer.fit(X, y)


def test_retrained_must_respect_groups_and_block_size():
    model = FrozenEstimator(Ridge().fit(X, y))
    groups = np.arange(len(X)) % 30
    retrained = ExplanationUncertainty(model, n_retrains=4).fit(X, y, groups=groups).retrained_
    explainer = ExplanationUncertainty(model, retrained=retrained)
    assert explainer.fit(X, groups=groups).retrained_ is retrained
    with pytest.raises(ValueError, match="split groups"):
        explainer.fit(X, groups=np.arange(len(X)) // 10)
    with pytest.raises(ValueError, match="not trained with block_size=50"):
        explainer.set_params(block_size=50).fit(X)
