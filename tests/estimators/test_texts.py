"""A text Pipeline works inside a wrapper, and in the selector."""

import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import VotingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, GroupKFold
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline

from sklearn_uxai import ExplanationUncertainty, StableSelector
from tests.reference import assert_efficient, enumerate_shapley_values

RNG = np.random.default_rng(0)
TERMS = np.array(["bad", "film", "good", "long", "plot"])
IS_PRESENT = RNG.random((160, 5)) < 0.5
TEXTS = [" ".join(TERMS[row]) for row in IS_PRESENT]
LABELS = (IS_PRESENT @ [-3, 0, 3, 0, 0] + RNG.logistic(size=160) > 0).astype(int)
PIPELINE = make_pipeline(TfidfVectorizer(), LogisticRegression())
WRAPPERS = {
    "search": GridSearchCV(PIPELINE, {"logisticregression__C": [1, 2]}, cv=2),
    "vectorizer search": GridSearchCV(PIPELINE, {"tfidfvectorizer__max_features": [1, 5]}, cv=2),
    "calibrator": CalibratedClassifierCV(PIPELINE, cv=2),
    "single calibrator": CalibratedClassifierCV(PIPELINE, cv=2, ensemble=False),
    "threshold": FixedThresholdClassifier(PIPELINE),
    "one versus rest": OneVsRestClassifier(PIPELINE),
}


@pytest.mark.parametrize("wrapper_name", WRAPPERS)
def test_unfitted_wrapper_is_fitted_with_shared_vocabulary(wrapper_name):
    explainer = ExplanationUncertainty([WRAPPERS[wrapper_name]]).fit(TEXTS, LABELS)
    result = explainer.explain(TEXTS[:4])
    assert list(result.feature_names) == list(TERMS)
    rows = explainer.vectorizer_.transform(TEXTS[:4]).toarray()
    (model,) = explainer.estimator_
    expected = enumerate_shapley_values(
        lambda X: model.predict_proba(X)[:, 1], rows, np.zeros((1, 5))
    )
    np.testing.assert_allclose(result.values, expected, atol=1e-9)


@pytest.mark.parametrize("wrapper_name", WRAPPERS)
def test_frozen_wrapper_is_explained_and_retrained(wrapper_name):
    model = clone(WRAPPERS[wrapper_name]).fit(TEXTS, LABELS)
    explainer = ExplanationUncertainty(FrozenEstimator(model), n_retrains=4, random_state=0)
    result = pickle.loads(pickle.dumps(explainer.fit(TEXTS, LABELS))).explain(TEXTS[:4])
    assert_efficient(result, model.predict_proba(TEXTS[:4])[:, 1])
    np.testing.assert_allclose(result.base_values, model.predict_proba([""])[0, 1])
    assert result.member_std.any()


def test_folds_with_different_vocabularies_are_explained_by_deleting_terms():
    texts = [f"{TEXTS[0]} rare", *TEXTS[1:]]
    model = clone(WRAPPERS["calibrator"]).fit(texts, LABELS)
    result = ExplanationUncertainty(FrozenEstimator(model)).fit(texts).explain(texts[:3])

    def predict_counts(counts):
        masked_texts = [" ".join(result.feature_names[row > 0]) for row in counts]
        return model.predict_proba(masked_texts)[:, 1]

    expected = enumerate_shapley_values(predict_counts, result.feature_values, np.zeros((1, 6)))
    np.testing.assert_allclose(result.values, expected, atol=1e-9)


def test_selector_selects_informative_terms():
    selector = StableSelector(PIPELINE, random_state=0).fit(TEXTS, LABELS)
    assert list(selector.get_feature_names_out()) == ["bad", "good"]
    np.testing.assert_array_equal(selector.transform(TEXTS).toarray() > 0, IS_PRESENT[:, [0, 2]])


def test_multiple_vectorizers_raise():
    model = VotingClassifier([("a", PIPELINE), ("b", PIPELINE)], voting="soft")
    with pytest.raises(ValueError, match="each model in VotingClassifier has its own"):
        ExplanationUncertainty(model).fit(TEXTS, LABELS)


def test_frozen_vectorizers_with_different_tokenization_raise():
    model = clone(WRAPPERS["calibrator"]).fit(TEXTS, LABELS)
    bigram_model = clone(PIPELINE).set_params(tfidfvectorizer__ngram_range=(1, 2))
    model.calibrated_classifiers_[1].estimator = bigram_model.fit(TEXTS, LABELS)
    with pytest.raises(ValueError, match="differ in ngram_range"):
        ExplanationUncertainty(FrozenEstimator(model)).fit(TEXTS)


def test_vectorizer_search_receives_groups_and_frozen_vectorizer_is_not_refitted():
    search = clone(WRAPPERS["vectorizer search"]).set_params(cv=GroupKFold(2))
    explainer = ExplanationUncertainty([search]).fit(TEXTS, LABELS, groups=np.arange(160) % 8)
    assert explainer.vectorizer_.max_features == 5
    model = make_pipeline(FrozenEstimator(TfidfVectorizer().fit(["good bad"])), PIPELINE[-1])
    explainer = ExplanationUncertainty([model]).fit(TEXTS, LABELS)
    assert list(explainer.get_feature_names_out()) == ["bad", "good"]
