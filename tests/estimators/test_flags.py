"""`uncertain` and `novel` flag few in-distribution rows, and still flag outliers."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sklearn_uxai import ExplanationUncertainty, UncertainEnsembleClassifier
from sklearn_uxai._engine.membership import TrainingMembership

FOREST = ExtraTreesClassifier(10, random_state=0)


def make_noisy_frame():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(400, 4)), columns=list("abcd"))
    y = (X.a + rng.logistic(size=400) > 0).to_numpy(int)
    return X.assign(name=[f"name{i}" for i in range(400)]), y


@pytest.mark.parametrize("setup", ["unfitted", "deployed", "frozen ensemble", "ignored column"])
def test_uncertain_rate_is_low_for_training_and_held_out_rows(setup, monkeypatch):
    X, y = make_noisy_frame()
    X = X if setup == "ignored column" else X.drop(columns="name")
    training_rows = X[:200]
    labels = y[:200]
    ensemble = UncertainEnsembleClassifier(FOREST, n_estimators=16, random_state=0)
    options = {"background": 2, "random_state": 0}
    if setup == "deployed":
        explainer = ExplanationUncertainty(FOREST, n_retrains=16, **options)
    elif setup == "frozen ensemble":
        model = make_pipeline(StandardScaler(), ensemble).fit(training_rows, labels)
        explainer = ExplanationUncertainty(FrozenEstimator(model), **options)
        training_rows = training_rows[::-1]
        labels = labels[::-1]
    else:
        selector = make_column_transformer(("passthrough", list("abcd")))
        explainer = ExplanationUncertainty(make_pipeline(selector, ensemble), **options)
    explainer.fit(training_rows, labels)
    rows = X.assign(name="other") if setup == "ignored column" else X.astype(np.float32)
    is_uncertain = explainer.explain(rows).uncertain
    assert is_uncertain[:200].mean() < 0.06
    assert is_uncertain[200:].mean() < 0.06
    np.testing.assert_array_equal(explainer.evaluate(rows[:50]).uncertain, is_uncertain[:50])
    counterfactuals = explainer.counterfactuals(rows[:50], data=training_rows)
    np.testing.assert_array_equal(
        counterfactuals.found & (counterfactuals.n_changed == 0), ~is_uncertain[:50]
    )
    # Without the out-of-bag correction, many training rows are flagged.
    monkeypatch.setattr(
        TrainingMembership,
        "find_out_of_bag",
        lambda _, rows, member_count: np.ones((member_count, len(rows)), bool),
    )
    assert explainer.explain(rows).uncertain[:200].mean() > 0.3


def test_uncertain_rate_of_new_rows_is_low_for_list_of_overfitted_models():
    X, y = make_noisy_frame()
    X = X.drop(columns="name")
    models = [ExtraTreesClassifier(10, random_state=seed) for seed in range(4)]
    explainer = ExplanationUncertainty(models, background=2, random_state=0).fit(X[:200], y[:200])
    assert explainer.explain(X[200:]).uncertain.mean() < 0.1


@pytest.mark.parametrize("vectorizer", [TfidfVectorizer(), CountVectorizer()])
def test_novel_flags_outlier_text_and_few_in_distribution_texts(vectorizer):
    rng = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, 1001)
    term_ids_per_text = [
        rng.choice(1000, rng.integers(40, 200), p=frequencies / frequencies.sum())
        for _ in range(500)
    ]
    texts = [" ".join(f"w{term_id}" for term_id in term_ids) for term_ids in term_ids_per_text]
    model = make_pipeline(vectorizer, LogisticRegression(max_iter=5))
    explainer = ExplanationUncertainty([model], output="raw").fit(texts[:300], np.arange(300) % 2)
    assert explainer.explain(texts[300:]).novel.mean() < 0.08
    assert explainer.explain(["w900 " * 50]).novel.all()


@pytest.mark.parametrize("shape", [(150, 500), (40, 5), (2000, 5)])
def test_novel_flags_outliers_and_few_in_distribution_rows_at_any_shape(shape):
    novel_rates = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=shape)
        explainer = ExplanationUncertainty([Ridge()], background=2).fit(X, X[:, 0])
        rows = rng.normal(size=(200, shape[1]))
        novel_rates.append(explainer.explain(rows).novel.mean())
        rows[:, 1] = 12
        assert explainer.explain(rows).novel.all()
    assert np.mean(novel_rates) < 0.06


def test_novel_value_is_detected_despite_outliers_in_other_columns():
    X = np.random.default_rng(0).uniform(18, 80, size=(300, 12))
    X[np.arange(11), 1 + np.arange(11)] = 99_999
    rows = np.full((3, 12), 40.0)
    rows[:, 0] = [-500, 40, 200]
    result = ExplanationUncertainty([Ridge()], background=2).fit(X, X[:, 0]).explain(rows)
    assert result.novel.tolist() == [True, False, True]
