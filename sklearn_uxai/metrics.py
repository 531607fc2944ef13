"""The five metrics of explanation quality, for attributions from any source.

Each returns one value per row, and NaN where it is undefined.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sklearn_uxai._game.occlusion import create_value_function
from sklearn_uxai._statistics import quality
from sklearn_uxai._statistics.members import compute_member_variance
from sklearn_uxai._typing import Floats

__all__ = ["complexity", "efficiency", "faithfulness", "monotonicity", "variance"]

# An output change of at most this magnitude is a rounding error, and contradicts no attribution.
# tests/results/test_quality.py checks that the metric agrees with `evaluate`.
_MONOTONICITY_TOLERANCE = 1e-9


def variance(member_values: ArrayLike, weights: ArrayLike | None = None) -> Floats:
    """Return the variance across members, averaged over features. Lower is better.

    Parameters
    ----------
    member_values : array-like of shape (n_members, n_samples, n_features)
        Each member's attributions.
    weights : array-like of shape (n_members,), default=None
        The members' weights. By default equal.

    Returns
    -------
    ndarray of shape (n_samples,)
        The unbiased variance. NaN for a single member.

    Examples
    --------
    >>> from sklearn_uxai import metrics
    >>> metrics.variance([[[1, 0]], [[3, 0]]])
    array([1.])
    """
    values = _check_float_array(member_values, "member_values", ndim=3)
    if weights is None:
        member_weights = np.ones(len(values))
    else:
        member_weights = _check_float_array(weights, "weights", ndim=1)
    if len(member_weights) != len(values) or member_weights.min() < 0 or not member_weights.any():
        raise ValueError(
            f"weights must be {len(values)} non-negative numbers, not all zero, got "
            f"weights={member_weights}."
        )
    return compute_member_variance(values, member_weights / member_weights.sum()).mean(axis=1)


def complexity(values: ArrayLike) -> Floats:
    """Return the entropy of the normalized absolute attributions. Lower is simpler.

    Parameters
    ----------
    values : array-like of shape (n_samples, n_features)
        The attributions.

    Returns
    -------
    ndarray of shape (n_samples,)
        From 0 to ``log(n_features)``. NaN where all attributions are zero.

    Examples
    --------
    >>> from sklearn_uxai import metrics
    >>> metrics.complexity([[1, 0], [1, -1]]).round(3)
    array([0.   , 0.693])
    """
    return quality.compute_complexity(_check_float_array(values, "values", ndim=2))


def efficiency(
    values: ArrayLike, predictions: ArrayLike, base_values: ArrayLike, *, tolerance: float = 1e-3
) -> Floats:
    """Return whether the attributions sum to the prediction minus the base value.

    Parameters
    ----------
    values : array-like of shape (n_samples, n_features)
        The attributions.
    predictions : array-like of shape (n_samples,)
        The explained output.
    base_values : float or array-like of shape (n_samples,)
        The baseline output, to which the attributions are added.
    tolerance : float, default=1e-3
        The maximum absolute error. A thousandth of the output's range is usual.

    Returns
    -------
    ndarray of shape (n_samples,)
        1 or 0.

    Examples
    --------
    >>> from sklearn_uxai import metrics
    >>> metrics.efficiency([[0.2, 0.1], [0.2, 0.1]], [0.8, 0.9], 0.5)
    array([1., 0.])
    """
    totals = _check_float_array(values, "values", ndim=2).sum(axis=1)
    outputs = _check_float_array(predictions, "predictions", ndim=1)
    if len(outputs) != len(totals) or np.shape(base_values) not in ((), outputs.shape):
        raise ValueError(
            f"predictions and base_values must have one entry for each of {len(totals)} rows, "
            f"got shapes {outputs.shape} and {np.shape(base_values)}."
        )
    absolute_errors = np.abs(totals + np.asarray(base_values) - outputs)
    return (absolute_errors <= tolerance).astype(np.float64)


def monotonicity(
    values: ArrayLike, predict: Callable[[Any], ArrayLike], X: Any, background: Any
) -> Floats:
    """Return the fraction of features that move the output in the direction of their attribution.

    Features are added to the background one at a time, from the least important.

    Parameters
    ----------
    values : array-like of shape (n_samples, n_features)
        The attributions.
    predict : callable
        Returns the explained output: one number per row, for the same class
        and on the same scale.
    X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
        The explained rows.
    background : array-like, sparse matrix or data frame of shape (n_background, n_features)
        The background that the explainer used.

    Returns
    -------
    ndarray of shape (n_samples,)
        From 0 to 1.

    Examples
    --------
    >>> from sklearn_uxai import metrics
    >>> metrics.monotonicity([[1, -2]], lambda X: X.sum(axis=1), [[1, 2]], [[0, 0]])
    array([0.5])
    """
    attributions = _check_float_array(values, "values", ndim=2)
    return quality.compute_monotonicity(
        attributions,
        create_value_function(predict, X, background, attributions.shape),
        _MONOTONICITY_TOLERANCE,
    )


def faithfulness(
    values: ArrayLike, predict: Callable[[Any], ArrayLike], X: Any, background: Any
) -> Floats:
    """Return the correlation of the attributions with the effects of masking each feature.

    Parameters
    ----------
    values : array-like of shape (n_samples, n_features)
        The attributions.
    predict : callable
        Returns the explained output: one number per row, for the same class
        and on the same scale.
    X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
        The explained rows.
    background : array-like, sparse matrix or data frame of shape (n_background, n_features)
        The background that the explainer used. Any other makes the result meaningless.

    Returns
    -------
    ndarray of shape (n_samples,)
        From -1 to 1. NaN where the attributions, or the effects, are all equal.

    Examples
    --------
    >>> from sklearn_uxai import metrics
    >>> metrics.faithfulness([[1, 2, 3]], lambda X: X.sum(axis=1), [[2, 4, 6]], [[0, 0, 0]])
    array([1.])
    """
    attributions = _check_float_array(values, "values", ndim=2)
    return quality.compute_faithfulness(
        attributions, create_value_function(predict, X, background, attributions.shape), 0.0
    )


def _check_float_array(values: ArrayLike, name: str, ndim: int) -> Floats:
    array = np.asarray(values, np.float64)
    if array.ndim != ndim or not array.size:
        raise ValueError(
            f"{name} must have {ndim} non-empty dimension(s), got shape {array.shape}."
        )
    if not np.isfinite(array).all():
        raise ValueError(
            f"{name} must not contain NaN or infinity, got {array[~np.isfinite(array)][0]}."
        )
    return array
