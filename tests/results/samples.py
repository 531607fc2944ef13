"""One result of each type, with special characters in names and values."""

from functools import cache

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from sklearn_uxai import (
    ExplanationUncertainty,
    StableRanker,
    UncertainEnsembleClassifier,
    variance_curve,
)
from sklearn_uxai._models.column_encoder import ColumnEncoder
from tests.datasets import make_numeric_data
from tests.ranking.scenarios import explain_without_budget_warning

# These need escaping in HTML and in Matplotlib, which also hides legend labels that start with "_".
SPECIAL_NAMES = ["<script>alert(1)</script>", "$x$ and $\\frac{", '_"quoted" & <b>']
RESULT_NAMES = [
    "attributions",
    "quality",
    "split",
    "ranking",
    "curve",
    "importance",
    "interactions",
    "counterfactuals",
]


@cache
def make_results(n_features=12, names=tuple(SPECIAL_NAMES)):
    X, y = make_numeric_data(n_rows=500, n_features=n_features)
    X = pd.DataFrame(X, columns=[*names, *map("feature {}".format, range(len(names), n_features))])
    X[names[1]] = np.array(SPECIAL_NAMES)[np.sign(X[names[1]]).astype(int) + 1]
    X.index = [f"</script><img src=//example.invalid/{i}>" for i in X.index]
    y = np.array(["$a$", "<i>$b$"])[y]
    model = make_pipeline(ColumnEncoder(), LogisticRegression())
    ensemble = FrozenEstimator(
        UncertainEnsembleClassifier(
            model, n_estimators=30 if n_features < 99 else 4, random_state=0
        ).fit(X[:350], y[:350])
    )
    params = {"background": 10, "random_state": 0}
    explainer = ExplanationUncertainty(ensemble, **params).fit(X[:350])
    attributions = explainer.explain(X[350:])
    return {
        "attributions": attributions,
        "importance": attributions.importance(y[350:]),
        "interactions": explainer.explain_interactions(X[350:362]) if n_features < 9 else None,
        "counterfactuals": explainer.counterfactuals(X[350 : None if n_features < 99 else 355]),
        "quality": explainer.evaluate(X[350:]),
        "split": explainer.split_variance(X[350:355]),
        "ranking": explain_without_budget_warning(
            StableRanker(ensemble, **params, max_evaluations=10**4).fit(X[:350]).explain, X[350:]
        ),
        "curve": variance_curve(model, X, y, n_estimators=[3, 6, 12], max_rows=20, **params),
    }


class LeastSquares(RegressorMixin, BaseEstimator):
    """A regressor whose pickle is independent of library versions. Fixtures refer to its name."""

    def fit(self, X, y):
        self.slopes_ = np.linalg.lstsq(self._build_design_matrix(X), y)[0]
        return self

    def predict(self, X):
        return self._build_design_matrix(X) @ self.slopes_

    def _build_design_matrix(self, X):
        return np.column_stack([X.age, X.age * (X.town == "east")]).astype(float)
