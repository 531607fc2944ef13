"""The kernels and caches for trees agree with each other."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import (
    GradientBoostingClassifier,
    RandomForestRegressor,
)
from sklearn.frozen import FrozenEstimator
from sklearn.tree import DecisionTreeRegressor

from sklearn_uxai import ExplanationUncertainty
from sklearn_uxai._models.representations import trees
from sklearn_uxai._shapley.backends import tree as tree_backend
from sklearn_uxai._shapley.kernels import single_row


@pytest.mark.parametrize("row_count", [1, 3, 70])
def test_cached_leaves_equal_the_kernel_that_caches_nothing(row_count, monkeypatch):
    rng = np.random.default_rng(0)
    X = np.where(rng.random((900, 13)) < 0.05, np.nan, rng.normal(size=(900, 13)))
    model = FrozenEstimator(DecisionTreeRegressor(random_state=0).fit(X, rng.normal(size=900)))

    def explain_rows():
        explainer = ExplanationUncertainty(model, background=X[:60]).fit(X)
        (backend,) = explainer.__uxai_engine__().get_executor().solver.backends
        return explainer.transform(X[-row_count:]), backend._leaf_classes

    actual, classes = explain_rows()
    monkeypatch.setattr(tree_backend, "_MAX_CACHE_BYTES", classes.weights.nbytes)
    expected, uncached_classes = explain_rows()
    assert classes.max_slots > 8
    assert uncached_classes is None
    assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize(("max_bytes", "is_cached"), [(2**20, True), (2**10, False)])
def test_tiles_are_cached_within_their_limit_and_change_no_value(max_bytes, is_cached, monkeypatch):
    monkeypatch.setattr(tree_backend, "_MAX_CACHE_BYTES", max_bytes)
    X = np.random.default_rng(0).normal(size=(150, 5))
    model = GradientBoostingClassifier(n_estimators=5).fit(X, X.prod(axis=1) > 0)
    explainer = ExplanationUncertainty(FrozenEstimator(model), background="all").fit(X)
    (backend,) = explainer.__uxai_engine__().get_executor().solver.backends
    expected = explainer.transform(X[:20])
    pickle_size = len(pickle.dumps(explainer))
    assert not backend._tile_cache
    assert_array_equal([explainer.transform(row[None])[0] for row in X[:20]], expected)
    assert len(backend._tile_cache) == is_cached
    assert len(pickle.dumps(explainer)) == pickle_size


@pytest.mark.parametrize("depth", [40, single_row.MAX_DEPTH, single_row.MAX_DEPTH + 1])
def test_one_row_of_a_chain_of_splits_equals_its_values_in_a_batch(depth):
    X = np.eye(depth + 1)
    # Each split isolates the largest remaining target.
    model = DecisionTreeRegressor().fit(X, 5.0 ** np.arange(depth + 1), 0.2 ** np.arange(depth + 1))
    model.tree_.value[:, 0, 0] = np.random.default_rng(0).normal(size=model.tree_.node_count)
    explainer = ExplanationUncertainty(FrozenEstimator(model), background="all").fit(X)
    assert model.get_depth() == depth
    actual = np.concatenate([explainer.transform(row[None]) for row in X[::6]])
    assert_allclose(actual, explainer.transform(X[::6]), atol=1e-12)


@pytest.mark.parametrize("max_depth", [0, 4, 14])
@pytest.mark.parametrize("seed", range(3))
def test_cached_leaves_give_a_row_bitwise_equal_values_in_any_batch(seed, max_depth, monkeypatch):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(900, 20))
    y = rng.normal(size=900) if max_depth else np.ones(900)
    model = RandomForestRegressor(4, max_depth=max_depth or 1, max_features=1, random_state=seed)
    explainer = ExplanationUncertainty(FrozenEstimator(model.fit(X, y)), background=X[:90]).fit(X)
    expected = explainer.transform(X[-21:])
    for batch_count in (21, 3):
        actual = [explainer.transform(rows) for rows in np.split(X[-21:], batch_count)]
        assert_array_equal(np.concatenate(actual), expected)
    monkeypatch.setattr(trees, "_NODE_ROWS_PER_CALL", 500)
    assert_array_equal(explainer.transform(X[-21:]), expected)
