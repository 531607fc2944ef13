"""Compiles the kernels ahead of the first call."""

import warnings

import numpy as np
from scipy import sparse
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from sklearn_uxai._estimators.explanation import ExplanationUncertainty
from sklearn_uxai._estimators.ranker import StableRanker
from sklearn_uxai._shapley.backends.tree import MIN_BLOCK_ROWS

# Enough rows for a sampled background.
_ROW_COUNT = 250
# Few enough features to enumerate, and more than are enumerated where a sample is requested.
_FEATURE_COUNT = 9
# Enough binary features for a path that splits on more than 15.
_BINARY_FEATURE_COUNT = 60


def precompile() -> None:
    """Compile the kernels for Shapley values and rankings, and write them to the disk cache.

    Call it while building a container image, so that the first request does not wait for numba. It
    explains small tree models, a linear model, a kernel machine and a network. The cache is valid
    for one processor model: see :doc:`/serving`.

    Examples
    --------
    >>> from sklearn_uxai import precompile
    >>> precompile()
    """
    rng = np.random.default_rng(0)
    X = rng.normal(size=(_ROW_COUNT, _FEATURE_COUNT))
    y = X.sum(axis=1) > 0
    X_binary = (rng.random((_ROW_COUNT, _BINARY_FEATURE_COUNT)) < 0.02).astype(float)
    trees = GradientBoostingClassifier(n_estimators=10)
    jobs = [
        (trees, X, "auto"),
        (trees, X, "raw"),
        # Sparse binary features make a tree too deep to cache.
        (DecisionTreeClassifier(), X_binary, "auto"),
        (LogisticRegression(), X, "auto"),
        (LogisticRegression(), sparse.csr_array(X), "auto"),
        (LogisticRegression(), X, "raw"),
        (SVC(), X, "raw"),
        (MLPClassifier(2, max_iter=2), X, "auto"),
    ]
    with warnings.catch_warnings(action="ignore"):  # these fits need not converge
        for model, rows, output in jobs:
            for estimator in (
                ExplanationUncertainty(),
                ExplanationUncertainty(explainer="sampling"),
                StableRanker(),
            ):
                estimator.set_params(estimator=[model], output=output, random_state=0)
                estimator.fit(rows, y)
                estimator.explain(rows[:1])
                estimator.explain(rows[:MIN_BLOCK_ROWS])
