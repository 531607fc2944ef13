"""Rows that depend on others without being identical: SMOTE's, copies with ids, and clusters."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from imblearn.over_sampling import SMOTE
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_breast_cancer, load_digits, load_iris
from sklearn.dummy import DummyClassifier
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from sklearn_uxai import (
    ExplanationUncertainty,
    UncertainEnsembleClassifier,
    UncertainEnsembleRegressor,
)
from sklearn_uxai._ensemble.sampling_units import find_real_rows, find_sampling_units
from sklearn_uxai._estimators.selector import StableSelector
from sklearn_uxai._tables import as_table
from tests import low_evidence_populations as low_evidence

DROP_ID = make_column_transformer(("passthrough", slice(0, 6)))


def count_units(X, y, model=None):
    ensemble = UncertainEnsembleClassifier(model or DummyClassifier(), n_estimators=2)
    return ensemble.fit(X, y)._summary.n_units


@pytest.mark.parametrize("options", [{}, {"is_shuffled": True}, {"is_integer": True}], ids=str)
@pytest.mark.parametrize("container", [np.array, pd.DataFrame, partial(np.array, dtype="f4")])
def test_smote_rows_join_the_units_of_their_originals(options, container):
    X, y, _ = low_evidence.draw_smote_rows(np.random.default_rng(0), **options)
    assert count_units(container(X), y) < 300  # of about 1,900 rows


def test_smote_is_detected_in_sparse_rows_and_for_several_classes():
    rng = np.random.default_rng(0)
    X, y = SMOTE(random_state=0).fit_resample(
        sparse.csr_array(rng.normal(size=(600, 5))), rng.choice(3, 600, p=[0.8, 0.1, 0.1])
    )
    assert count_units(X, y) < 400


@pytest.mark.parametrize("load_data", [load_breast_cancer, load_digits, load_iris])
def test_real_tables_have_no_synthetic_rows(load_data):
    X, y = load_data(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    assert count_units(X[order], y[order]) > 0.98 * len(y)


def test_related_columns_and_appended_real_rows_are_not_synthetic():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1000)
    y = np.append(rng.integers(2, size=700), np.ones(300, int))
    ensemble = UncertainEnsembleClassifier(DummyClassifier(), n_estimators=2, block_size=2)
    for X in (np.c_[x, 2 * x, 3 * x], rng.normal(size=(1000, 3))):
        assert ensemble.fit(X, y)._summary.n_units == 500


@pytest.mark.parametrize("steps", [[], [SelectKBest(k=5)]])
@pytest.mark.parametrize("n_retrains", [0, 4])
def test_duplicates_that_differ_in_a_dropped_id_stay_together(steps, n_retrains):
    X, y, _ = low_evidence.draw_duplicates_with_ids(np.random.default_rng(0))
    model = make_pipeline(DROP_ID, *steps, LogisticRegression())
    explainer = ExplanationUncertainty(model, n_retrains=n_retrains, background=5).fit(X, y)
    ensemble = explainer.retrained_ if n_retrains else explainer.estimator_
    left_rows, right_rows = ensemble.estimators_samples_[:2]
    assert not set(X[left_rows, 0]) & set(X[right_rows, 0])


@pytest.mark.parametrize("n_clusters", [8, 19])
def test_subsamples_contain_whole_clusters(n_clusters):
    X, y, _ = low_evidence.draw_adjacent_clusters(np.random.default_rng(0), n_clusters)
    ensemble = UncertainEnsembleRegressor(Ridge(), n_estimators=2).fit(X, y)
    left_rows, right_rows = ensemble.estimators_samples_
    assert not set(X[left_rows, -1]) & set(X[right_rows, -1])


def test_few_unmarked_clusters_are_detected():
    draw_rows = partial(low_evidence.draw_adjacent_clusters, n_clusters=8, has_cluster_column=False)
    block_sizes = [
        UncertainEnsembleRegressor(Ridge(), n_estimators=1).fit(X, y).block_size_
        for X, y, _ in map(draw_rows, map(np.random.default_rng, range(30)))
    ]
    assert np.mean(np.array(block_sizes) >= 100) >= 0.95


@pytest.mark.parametrize("amount_count", [2, 3, 8])
def test_mostly_zero_column_marks_no_clusters(amount_count):
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=500), rng.random(500) * (rng.permutation(500) < amount_count)]
    ensemble = UncertainEnsembleRegressor(Ridge(), n_estimators=1)
    assert ensemble.fit(X, rng.normal(size=500)).block_size_ == 1


@pytest.mark.parametrize("seed", range(3))
def test_rows_sorted_by_a_column_and_the_label_are_neither_clusters_nor_synthetic(seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"site": rng.choice(list("abcd"), 1200)})
    X[["u", "v", "w"]] = rng.poisson(np.where(X.site == "d", 1, 9)[:, None], (1200, 3))
    y = X.u + rng.logistic(size=1200) > np.where(X.site == "d", 1, 11)
    order = np.lexsort([y, X.site])
    units = find_sampling_units(X.iloc[order], y.to_numpy(int)[order], None, "auto")
    assert units.unit_type == "rows"
    assert len(find_real_rows(as_table(X.iloc[order]), y.to_numpy()[order])) == 1200


def test_nearly_sorted_rows_are_not_taken_for_a_few_clusters():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 4))
    X = X[np.argsort(X[:, 0] + 0.05 * rng.normal(size=3000))]
    ensemble = UncertainEnsembleRegressor(Ridge(), n_estimators=1)
    assert ensemble.fit(X, X.sum(axis=1) + rng.normal(size=3000)).block_size_ <= 3000 / 20


def test_selector_finds_features_that_vary_within_a_few_clusters():
    supports = []
    for seed in range(10):
        X, y, is_relevant = low_evidence.draw_adjacent_clusters(
            np.random.default_rng(seed), n_clusters=8
        )
        supports.append(StableSelector(Ridge(), random_state=seed).fit(X, y).get_support())
    assert np.mean(supports, axis=0)[is_relevant].min() >= 0.9
    assert np.mean(supports, axis=0)[~is_relevant].max() <= 0.2


def test_three_clusters_raise_for_claims_about_new_data():
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=300), np.repeat([0.3, 1.7, -0.4], 100)]
    result = ExplanationUncertainty(Ridge()).fit(X, rng.normal(size=300)).explain(X[:2])
    with pytest.raises(ValueError, match=r"at least 4 independent blocks.*block_size=1"):
        result.confidence_interval()


def test_rows_sorted_by_a_category_with_a_numeric_attribute_are_independent():
    rng = np.random.default_rng(0)
    codes = np.arange(10).repeat(60)
    X = pd.DataFrame({"level": codes.astype(str), "years": rng.normal(size=10)[codes]})
    X["x"] = rng.normal(size=600)
    encoder = make_column_transformer((OneHotEncoder(), ["level"]), remainder="passthrough")
    ensemble = UncertainEnsembleRegressor(make_pipeline(encoder, Ridge()), n_estimators=2)
    assert ensemble.fit(X, X.x + X.years + rng.normal(size=600)).block_size_ == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("draw_rows", "model"),
    [
        (partial(low_evidence.draw_adjacent_clusters, n_clusters=8), Ridge()),
        (
            partial(low_evidence.draw_adjacent_clusters, n_clusters=12, has_cluster_column=False),
            Ridge(),
        ),
        (low_evidence.draw_duplicates_with_ids, make_pipeline(DROP_ID, LogisticRegression())),
        (low_evidence.draw_smote_rows, LogisticRegression()),
    ],
)
def test_useless_features_are_covered_only_if_dependence_is_detected(draw_rows, model):
    def measure_coverage(block_size, n_trials):
        is_covered = []
        for seed in range(n_trials):
            X, y, is_relevant = draw_rows(np.random.default_rng(seed))
            explainer = ExplanationUncertainty(model, block_size=block_size, random_state=seed)
            low, high = explainer.fit(X, y).explain(X[:1] + 2).confidence_interval()
            is_covered.append(((low <= 0) & (high >= 0))[:, ~is_relevant])
        return np.mean(is_covered)

    assert measure_coverage("auto", n_trials=25) >= 0.88
    assert measure_coverage(1, n_trials=10) < 0.8
