"""The steps of docs/architecture.md for a new model library, on a mock library."""

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin

from sklearn_uxai import ExplanationUncertainty
from sklearn_uxai._compiled.links import IDENTITY
from sklearn_uxai._models import introspection, registry
from sklearn_uxai._models.adapter import Adapter
from sklearn_uxai._models.representations.tree_assembly import Tree, assemble_trees
from sklearn_uxai._tables.profile import get_numeric_columns


class StumpRegressor(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        is_left = X[:, 0] <= 0
        self.leaf_values_ = (y[is_left].mean(), y[~is_left].mean())
        return self

    def predict(self, X):
        return np.where(X[:, 0] <= 0, *self.leaf_values_)


class StumpAdapter(Adapter):
    def extract_representation(self, model, validation_rows, raw):
        tree = Tree(
            left=[1, -1, -1],
            right=[2, -1, -1],
            column=[0, 0, 0],
            threshold=[0.0, 0.0, 0.0],
            is_missing_left=[False, False, False],
            value=[0.0, *model.leaf_values_],
            categories={},
        )
        return assemble_trees([tree], get_numeric_columns, IDENTITY)


def test_registered_library_is_explained_from_its_trees(monkeypatch):
    library = introspection.get_library_name(StumpRegressor)
    monkeypatch.setattr(registry, "_ADAPTERS", {library: StumpAdapter(), **registry._ADAPTERS})
    known_libraries = {library, *introspection._KNOWN_LIBRARIES}
    monkeypatch.setattr(introspection, "_KNOWN_LIBRARIES", known_libraries)
    X = np.random.default_rng(0).normal(size=(50, 3))
    explainer = ExplanationUncertainty([StumpRegressor()], background="all").fit(X, X[:, 0])

    result = explainer.explain(X)
    predictions = explainer.predict(X)
    expected = np.zeros_like(X)
    expected[:, 0] = predictions - predictions.mean()
    np.testing.assert_allclose(result.values, expected, atol=1e-12)
    assert "tree" in result.method


def test_every_adapter_that_extracts_models_has_a_known_library():
    """Otherwise its models count as custom code, and nothing is extracted from them."""
    libraries = {
        name
        for name, adapter in registry._ADAPTERS.items()
        if type(adapter).extract_representation is not Adapter.extract_representation
        and type(adapter).uses_library_predict is Adapter.uses_library_predict
    }
    assert introspection.TREE_LIBRARIES <= libraries <= introspection._KNOWN_LIBRARIES
