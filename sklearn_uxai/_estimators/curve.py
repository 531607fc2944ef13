"""How the variance of attributions depends on the ensemble size and the subsample size."""

from collections.abc import Callable, Sequence
from copy import copy
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import check_scoring, f1_score, make_scorer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing

from sklearn_uxai._ensemble.base import BaseUncertainEnsemble
from sklearn_uxai._estimators.explanation import ExplanationUncertainty
from sklearn_uxai._fitting.model_resolution import is_frozen, resolve_models
from sklearn_uxai._fitting.texts import split_text_models
from sklearn_uxai._models.adapter import apply_steps
from sklearn_uxai._models.outputs import check_predicts_mean
from sklearn_uxai._models.pipelines import split_pipeline
from sklearn_uxai._models.survival import find_survival_scale
from sklearn_uxai._results.variance import VarianceCurve
from sklearn_uxai._runtime.randomness import draw_seed
from sklearn_uxai._statistics.members import compute_member_variance
from sklearn_uxai._tables import copy_if_mutable


def variance_curve(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    n_estimators: Sequence[int] = (10, 20, 40, 60),
    max_samples: Sequence[float] = (0.2, 0.5, 0.8),
    test_size: float = 0.2,
    max_rows: int = 1000,
    scoring: Any = None,
    n_jobs: int | None = None,
    random_state: Any = None,
    **explainer_options: Any,
) -> VarianceCurve:
    """Measure the variance across members on a grid of ensemble and subsample sizes.

    Each member is fitted and explained once, and reused in every smaller ensemble. All share
    one background. The variance is uncorrected: larger subsamples overlap more, which lowers it.

    Parameters
    ----------
    estimator : estimator
        The model to retrain, or one of this package's ensembles, alone or as the last step of
        a Pipeline.
    X : array-like, sparse matrix or data frame of shape (n_samples, n_columns)
        The rows.
    y : array-like of shape (n_samples,)
        The targets.
    n_estimators : sequence of int, default=(10, 20, 40, 60)
        The ensemble sizes, each at least 2.
    max_samples : sequence of float, default=(0.2, 0.5, 0.8)
        The subsample sizes.
    test_size : float, default=0.2
        The fraction of rows that is held out at random, to be scored and explained.
    max_rows : int, default=1000
        The maximum number of held-out rows to explain.
    scoring : str or callable, default=None
        By default F1, macro-averaged for more than two classes, or R² for a regressor.
    n_jobs : int, default=None
        The number of members to fit, or batches to explain, in parallel.
    random_state : int, RandomState or Generator, default=None
        Fixes the split, the members and the explainer.
    **explainer_options : dict
        Options of :class:`ExplanationUncertainty`.

    Returns
    -------
    VarianceCurve
        The variances and scores.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from sklearn_uxai import variance_curve
    >>> X, y = load_diabetes(return_X_y=True)
    >>> variance_curve(Ridge(), X, y, n_estimators=[5, 10], max_samples=[0.5]).variance.shape
    (1, 2)
    """
    has_valid_counts = len(n_estimators) > 0 and all(
        isinstance(count, Integral) and count >= 2 for count in n_estimators
    )
    if not has_valid_counts or not len(max_samples):
        raise ValueError(
            "n_estimators must list integers of at least 2, and max_samples at least one size, got "
            f"n_estimators={n_estimators!r} and max_samples={max_samples!r}."
        )
    template = resolve_models(estimator, n_jobs)[0]
    if not isinstance(split_pipeline(template)[1], BaseUncertainEnsemble) or is_frozen(template):
        raise TypeError(
            f"estimator must be one model or ensemble that can be retrained, got {estimator!r}."
        )
    seed = draw_seed(random_state)
    X_train, X_test, y_train, y_test = train_test_split(
        X, y, test_size=test_size, random_state=seed
    )
    rows = _safe_indexing(X_test, np.arange(min(max_rows, len(y_test))))
    vectorizer, (term_model,) = split_text_models([template], X_train, y_train, {})
    if vectorizer is not None:  # all members share one vocabulary
        template = Pipeline([("vectorizer", FrozenEstimator(vectorizer)), ("model", term_model)])

    variances = []
    scores = []
    for subsample_size in max_samples:
        model = clone(template)
        split_pipeline(model)[1].set_params(
            n_estimators=max(n_estimators),
            max_samples=subsample_size,
            n_jobs=n_jobs,
            random_state=seed,
        )
        steps, ensemble = split_pipeline(model.fit(copy_if_mutable(X_train), y_train))
        if scoring is None and not (is_classifier(ensemble) or find_survival_scale(ensemble)):
            check_predicts_mean(ensemble, "The default scoring", "Pass a scoring that suits it.")
        encoded_test_rows = apply_steps(steps, X_test)
        explainer = ExplanationUncertainty(
            FrozenEstimator(model), **explainer_options, n_jobs=n_jobs, random_state=seed
        )
        attributions = explainer.fit(X_train).explain(rows)
        # The selected rows depend on the model, so later ensembles reuse those of the first.
        if isinstance(explainer_options.get("background"), Integral) and vectorizer is None:
            background = explainer.background_
            input_shape = getattr(X, "shape", ())
            if len(input_shape) > 2:
                background = background.reshape(-1, *input_shape[1:])
            explainer_options = explainer_options | {"background": background}
        scorer = check_scoring(ensemble, scoring or _make_default_scorer(ensemble))
        for member_count in n_estimators:
            subensemble = copy(ensemble)
            subensemble.estimators_ = ensemble.estimators_[:member_count]
            weights = ensemble.weights_[:member_count]
            subensemble.weights_ = weights / weights.sum()
            member_values = attributions.member_values[:member_count]
            member_variance = compute_member_variance(member_values, subensemble.weights_)
            variances.append(member_variance.mean(axis=0))
            scores.append(scorer(subensemble, encoded_test_rows, y_test))
    grid_shape = len(max_samples), len(n_estimators)
    return VarianceCurve(
        max_samples=np.array(max_samples),
        n_estimators=np.array(n_estimators),
        feature_variance=np.reshape(variances, (*grid_shape, -1)),
        scores=np.reshape(scores, grid_shape),
        scoring=_get_score_name(scoring, template),
        feature_names=attributions.feature_names,
    )


def _get_score_name(scoring: Any, model: Any) -> str:
    if scoring:
        return scoring if isinstance(scoring, str) else "score"
    if find_survival_scale(model):
        return "concordance"
    return "f1" if is_classifier(model) else "r2"


def _make_default_scorer(ensemble: BaseUncertainEnsemble) -> str | Callable[..., float] | None:
    if not is_classifier(ensemble):
        return None  # its own score is R², or the concordance
    if not hasattr(ensemble, "classes_") or len(ensemble.classes_) > 2:
        return "f1_macro"
    return make_scorer(f1_score, pos_label=ensemble.classes_[1])
