"""Multi-label classifiers and clusterers, against enumeration."""

import pickle

import numpy as np
import pytest
from lightgbm import LGBMClassifier
from scipy import sparse
from sklearn.base import clone
from sklearn.cluster import Birch, KMeans
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import r2_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import ClassifierChain, MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xgboost import XGBClassifier

from sklearn_uxai import ExplanationUncertainty, StableRanker, UncertainEnsembleClassifier
from tests.reference import enumerate_shapley_values, explain_model

RNG = np.random.default_rng(0)
X = RNG.normal(size=(150, 4))
Y = (X[:, :3] + X[:, 1:] * X[:, :1] + RNG.normal(size=(150, 3)) > 0.3).astype(int)
FOREST = RandomForestClassifier(4, max_depth=3, random_state=0)
MODELS = {
    "forest": (FOREST, "tree_exact"),
    "pipeline": (make_pipeline(StandardScaler(), FOREST), "tree_exact"),
    "xgboost": (XGBClassifier(n_estimators=5, max_depth=2, n_jobs=1), "tree_exact"),
    "one versus rest": (OneVsRestClassifier(LogisticRegression()), "linear_exact"),
    "one forest each": (OneVsRestClassifier(FOREST), "tree_exact"),
    "one booster each": (
        MultiOutputClassifier(LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1)),
        "tree_exact",
    ),
    "chain": (ClassifierChain(LogisticRegression()), "exact"),
}


def predict_label(model, rows, label):
    probabilities = model.predict_proba(rows)
    if isinstance(probabilities, list):
        return probabilities[label][:, 1]
    return probabilities[:, label]


def enumerate_label(model, label):
    return enumerate_shapley_values(lambda rows: predict_label(model, rows, label), X[:6], X[6:9])


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("label_count", [2, 3])
@pytest.mark.parametrize("name", MODELS)
def test_each_label_of_a_frozen_model_equals_enumeration(name, label_count):
    model = clone(MODELS[name][0]).fit(X, Y[:, :label_count])
    explainer = ExplanationUncertainty(FrozenEstimator(model), background=X[6:9]).fit(X)
    results = explainer.explain_targets(X[:6])
    assert list(results) == list(range(label_count))
    for label, result in results.items():
        assert (result.method, result.output) == (MODELS[name][1], "probability")
        np.testing.assert_allclose(result.values, enumerate_label(model, label), atol=1e-6)
    np.testing.assert_array_equal(explainer.predict(X), model.predict(X))
    with pytest.raises(ValueError, match="Set target"):
        explainer.explain(X[:6])


@pytest.mark.parametrize("name", ["xgboost", "one versus rest"])
def test_raw_output_of_a_label_is_its_log_odds(name):
    model = clone(MODELS[name][0]).fit(X, Y)
    result = explain_model(model, X[:6], X[6:9], target=1, output="raw")
    probabilities = predict_label(model, X[:6], 1)
    assert result.method == MODELS[name][1]
    np.testing.assert_allclose(
        result.predictions, np.log(probabilities / (1 - probabilities)), atol=1e-5
    )


@pytest.mark.parametrize("n_retrains", [0, 4])
@pytest.mark.parametrize("name", ["pipeline", "xgboost", "one versus rest"])
def test_retrained_members_equal_enumeration(name, n_retrains):
    model = MODELS[name][0]
    model = model if n_retrains else UncertainEnsembleClassifier(model, n_estimators=4)
    options = {"target": 2, "background": X[6:9], "n_retrains": n_retrains, "random_state": 0}
    explainer = pickle.loads(pickle.dumps(ExplanationUncertainty(model, **options).fit(X, Y)))
    result = explainer.explain(X[:6])
    members = (explainer.retrained_ or explainer.estimator_).estimators_
    np.testing.assert_allclose(result.member_values[3], enumerate_label(members[3], 2), atol=1e-6)
    probabilities = explainer.predict_proba(X)
    np.testing.assert_allclose(probabilities[:6, 2], result.predictions, atol=1e-6)
    np.testing.assert_array_equal(explainer.predict(X), probabilities > 0.5)
    expected_score = r2_score(Y, probabilities) * explainer.explain(X).stability
    assert explainer.score(X, Y) == pytest.approx(expected_score, abs=0.01)
    ranking = StableRanker(model, k=1, **options).fit(X, Y).explain(X[:6])
    np.testing.assert_allclose(ranking.values, result.values, atol=1e-6)


def test_loss_of_a_label_is_its_log_loss():
    model = clone(MODELS["xgboost"][0]).fit(X, Y)
    explainer = ExplanationUncertainty(FrozenEstimator(model), background=X[6:9], target=1).fit(X)
    result = explainer.explain_loss(X[:6], Y[:6])
    probabilities = predict_label(model, X[:6], 1)
    expected = -np.log(np.where(Y[:6, 1], probabilities, 1 - probabilities))
    np.testing.assert_allclose(result.base_values + result.values.sum(axis=1), expected, atol=1e-5)


def test_label_without_a_positive_row_has_probability_zero():
    labels = np.column_stack([Y[:, 0], np.zeros(150, int)])
    model = UncertainEnsembleClassifier(FOREST, n_estimators=2, random_state=0)
    explainer = ExplanationUncertainty(model, target=1, background=X[6:9])
    result = explainer.fit(X, sparse.csr_array(labels)).explain(X[:6])
    assert result.method == "tree_exact"
    assert not result.member_values.any()
    assert not result.predictions.any()


def test_every_subsample_has_a_positive_row_of_a_rare_label():
    labels = np.column_stack([Y[:, 0], np.arange(150) < 2])
    model = MultiOutputClassifier(LogisticRegression())
    ensemble = UncertainEnsembleClassifier(model, n_estimators=10, random_state=0).fit(X, labels)
    assert all(labels[rows, 1].any() for rows in ensemble.estimators_samples_)


def test_unsupported_multi_output_classifiers_raise_with_the_cause():
    with pytest.raises(ValueError, match="only 0 and 1, but holds 2"):
        ExplanationUncertainty(FOREST).fit(X, 2 * Y)
    with pytest.raises(ValueError, match="only 0 and 1, but holds 2"):
        ExplanationUncertainty(FrozenEstimator(clone(FOREST).fit(X, 2 * Y))).fit(X)
    with pytest.raises(ValueError, match="RidgeClassifier has none"):
        ExplanationUncertainty(RidgeClassifier()).fit(X, Y)


@pytest.mark.parametrize(
    "model",
    [
        KMeans(2, random_state=0),
        make_pipeline(StandardScaler(), KMeans(3, random_state=0)),
        Birch(),
    ],
)
def test_clusterer_explains_membership_of_the_own_cluster_or_of_target(model):
    model = clone(model).fit(X)
    clusters = model.predict(X[:6])
    expected = np.array(
        [
            enumerate_shapley_values(lambda rows, k=k: model.predict(rows) == k, X[:6], X[6:9])
            for k in range(3)
        ]
    )
    result = explain_model(model, X[:6], X[6:9])
    assert result.output == "cluster membership"
    np.testing.assert_array_equal(result.target, clusters)
    np.testing.assert_allclose(result.values, expected[clusters, np.arange(6)], atol=1e-12)
    actual = explain_model(model, X[:6], X[6:9], target=0).values
    np.testing.assert_allclose(actual, expected[0], atol=1e-12)


def test_retraining_a_clusterer_raises_with_a_remedy():
    frozen_model = FrozenEstimator(KMeans(2).fit(X))
    for explainer in (
        ExplanationUncertainty(KMeans(2)),
        ExplanationUncertainty(frozen_model, n_retrains=4),
        ExplanationUncertainty([frozen_model] * 2),
    ):
        with pytest.raises(ValueError, match=r"numbers its clusters differently.*FrozenEstimator"):
            explainer.fit(X)
