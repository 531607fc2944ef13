"""A sparse row is explained in a game of the features that it or the background stores."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import MultinomialNB

from sklearn_uxai import ExplanationUncertainty
from sklearn_uxai._shapley.samplers import permutation
from tests.reference import enumerate_shapley_values

N_COLUMNS = 400
STORED_COLUMNS = np.arange(3, N_COLUMNS, 40)


def make_counts():
    rng = np.random.default_rng(0)
    X = rng.poisson(0.3, (300, N_COLUMNS)).astype(float)
    return X, X[:, STORED_COLUMNS] @ rng.normal(size=len(STORED_COLUMNS)) > 0


@pytest.mark.parametrize("explainer_name", ["shapley", "sampling"])
@pytest.mark.parametrize(
    "model",
    [
        LogisticRegression(),
        MultinomialNB(),
        GradientBoostingClassifier(n_estimators=30, max_features=30, random_state=0),
        CalibratedClassifierCV(LogisticRegression(), cv=2),
    ],
    ids=lambda model: type(model).__name__,
)
def test_sparse_rows_agree_with_enumeration_and_are_independent(model, explainer_name):
    X, y = make_counts()
    model.fit(sparse.csr_matrix(X), y)

    def expand_rows(stored_entries):
        rows = np.zeros((len(stored_entries), N_COLUMNS))
        rows[:, STORED_COLUMNS] = stored_entries
        return sparse.csr_matrix(rows)

    entries = np.array([np.arange(10) % 3, np.ones(10), np.zeros(10)])
    background_entries = np.eye(10)[:1]
    expected = enumerate_shapley_values(
        lambda rows: model.predict_proba(expand_rows(rows))[:, 1], entries, background_entries
    )
    explainer = ExplanationUncertainty(
        FrozenEstimator(model),
        explainer=explainer_name,
        background=expand_rows(background_entries),
        random_state=0,
    ).fit(sparse.csr_matrix(X))
    result = explainer.explain(expand_rows(entries))
    errors = np.abs(result.values[:, STORED_COLUMNS] - expected)
    assert (errors <= 4 * result.standard_error[:, STORED_COLUMNS] + 1e-7).all()
    assert not np.delete(result.values, STORED_COLUMNS, axis=1).any()
    assert_allclose(result.values.sum(axis=1), result.predictions - result.base_values, atol=1e-7)
    assert_array_equal(explainer.transform(expand_rows(entries[1:2]))[0], result.values[1])


def test_permutations_have_one_step_for_each_stored_feature(monkeypatch):
    X, y = make_counts()
    X = sparse.csr_matrix(X)
    model = FrozenEstimator(LogisticRegression().fit(X, y))
    explainer = ExplanationUncertainty(model, background=sparse.csr_matrix((1, N_COLUMNS))).fit(X)
    step_counts = set()
    create_batch = permutation.create_permutation_batch

    def record_steps(orders, *args):
        step_counts.add(orders.shape[1])
        return create_batch(orders, *args)

    monkeypatch.setattr(permutation, "create_permutation_batch", record_steps)
    explainer.explain(X[:1])
    assert step_counts == {X[0].nnz + 1}
