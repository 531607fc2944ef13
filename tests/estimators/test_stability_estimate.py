"""The scores' estimate of stability, from groups of members, against that of `explain`."""

import numpy as np
import pytest
from lightgbm import LGBMClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier

from sklearn_uxai import ExplanationUncertainty, make_explanation_scorer
from sklearn_uxai._tasks.stability import can_estimate_stability


@pytest.mark.parametrize(
    "model",
    [
        LogisticRegression(),
        GaussianNB(),
        DecisionTreeClassifier(min_samples_leaf=10),
        LGBMClassifier(n_estimators=10, num_leaves=6, verbose=-1, n_jobs=1),
    ],
    ids=lambda model: type(model).__name__,
)
@pytest.mark.parametrize("background", ["auto", 100])
def test_estimated_stability_is_near_that_of_all_members(model, background):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 4))
    y = X[:, 0] + X[:, 1] * X[:, 2] + rng.logistic(size=len(X)) > 0
    explainer = ExplanationUncertainty(model, background=background, random_state=0).fit(
        X[:400], y[:400]
    )
    assert can_estimate_stability(explainer.__uxai_engine__())
    expected = explainer.explain(X[400:]).stability
    assert make_explanation_scorer()(explainer, X[400:]) == pytest.approx(expected, abs=0.01)
