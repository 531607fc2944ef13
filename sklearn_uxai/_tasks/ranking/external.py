"""Verifies the ranking of importances that were computed elsewhere."""

import reprlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit

from sklearn_uxai._results.ranking import Ranking
from sklearn_uxai._statistics.intervals import AttributionInference
from sklearn_uxai._statistics.ranks import (
    RankComparison,
    RankingCriterion,
    create_unknown_predictions,
)
from sklearn_uxai._statistics.resampling import ResamplingDesign
from sklearn_uxai._typing import Floats

# Estimates that differ by less than this fraction of the largest are tied, up to rounding.
_RELATIVE_TIE_TOLERANCE = 1e-12
# The asymmetry that rounding can leave in a covariance matrix, relative to its largest entry.
_SYMMETRY_TOLERANCE = 1e-8
# Rounding can make a singular matrix's eigenvalue negative, by this fraction of its largest entry.
_EIGENVALUE_TOLERANCE = 1e-6


def verify_ranking(
    estimates: ArrayLike,
    covariance: ArrayLike,
    *,
    alpha: float = 0.05,
    k: int | None = None,
    guarantee: str = "order",
    absolute: bool = True,
    degrees_of_freedom: float | None = None,
    feature_names: Any = None,
) -> Ranking:
    """Verify the top ranks of importances, given their covariance.

    If the estimates are normal around their targets, with this covariance, then with
    probability at least ``1 - alpha`` every verified rank is correct. That holds for a single
    analysis: drawing more samples until a ranking passes invalidates it.

    Parameters
    ----------
    estimates : array-like of shape (n_features,)
        The importances. A pandas Series supplies ``feature_names``.
    covariance : array-like of shape (n_features, n_features) or (n_features,)
        Their covariance, or their variances if they are independent. For a mean of
        n repeats, that is the repeats' covariance divided by n.
    alpha : float, default=0.05
        The maximum probability that any verified rank is wrong.
    k : int, default=None
        How many ranks to verify. By default 3, or every feature if there are fewer.
    guarantee : {"order", "set"}, default="order"
        Whether the top k must be in order, or just be the top k.
    absolute : bool, default=True
        Whether to rank by absolute value.
    degrees_of_freedom : float, default=None
        The degrees of freedom of an estimated covariance, such as n - 1. By default the
        covariance is treated as known.
    feature_names : array-like of shape (n_features,), default=None
        Names for the result.

    Returns
    -------
    Ranking
        A ranking of one row.

    Examples
    --------
    >>> from sklearn_uxai import verify_ranking
    >>> ranking = verify_ranking([0.2, -0.9, 0.5, 0.21], [0.001] * 4)
    >>> ranking.order, ranking.n_verified
    (array([[1, 2, 3]]), array([2]))
    """
    values = np.array(estimates, np.float64)
    matrix = np.asarray(covariance, np.float64)
    n_features = values.size
    valid_shapes = ((n_features,), (n_features, n_features))
    if values.ndim != 1 or not n_features or matrix.shape not in valid_shapes:
        raise ValueError(
            "estimates must be a vector, and covariance a matching matrix or vector, but their "
            f"shapes are {values.shape} and {matrix.shape}."
        )
    _check_finite(values, "estimates")
    _check_finite(matrix, "covariance")
    labels = getattr(estimates, "axes", [None])[0]
    if labels is not None:
        _check_covariance_labels(covariance, list(labels))
    _check_covariance(matrix)
    if degrees_of_freedom is not None and not degrees_of_freedom > 0:
        raise ValueError(f"degrees_of_freedom must be positive, but is {degrees_of_freedom!r}.")
    if feature_names is None:
        feature_names = [f"x{j}" for j in range(n_features)] if labels is None else labels
    if len(feature_names) != n_features:
        raise ValueError(
            f"feature_names has {len(feature_names)} names for {n_features} estimates."
        )

    criterion = RankingCriterion.from_params(k, alpha, guarantee, absolute, n_features)
    values = values[None]
    variances = (matrix if matrix.ndim == 1 else matrix.diagonal())[None]
    tie_tolerance = _RELATIVE_TIE_TOLERANCE * np.abs(values).max()
    comparison = RankComparison(criterion, values, criterion.sort_features(values), tie_tolerance)
    top_covariances = 0.0 if matrix.ndim == 1 else matrix[comparison.top_features]
    quantile = (
        ndtri(alpha / 2) if degrees_of_freedom is None else stdtrit(degrees_of_freedom, alpha / 2)
    )
    squared_margins = quantile**2 * comparison.compute_variances(variances, top_covariances)
    n_verified, blocking = comparison.count_verified_ranks(
        comparison.find_significant(squared_margins)
    )
    # The weaker claims use normal quantiles, so the standard errors are scaled to Student's
    # quantile at the smallest tail probability among those tests.
    min_tail_probability = alpha / (2 * n_features)
    student_quantile = stdtrit(degrees_of_freedom or np.inf, min_tail_probability)
    student_factor = student_quantile / ndtri(min_tail_probability)
    standard_error = np.sqrt(variances)
    design = ResamplingDesign(np.ones(1))
    inference = AttributionInference(
        values, values[None], student_factor * standard_error, design, "sampling"
    )
    return Ranking(
        **inference.compute_weaker_claims(
            criterion, comparison.top_features, n_verified, tie_tolerance
        ),
        **create_unknown_predictions(1),
        replication=np.full((1, criterion.k), np.nan),
        low=values + quantile * standard_error,
        high=values - quantile * standard_error,
        feature_values=np.full_like(values, np.nan),
        direction=None,
        index=np.arange(1),
        order=comparison.top_features,
        n_verified=n_verified,
        blocking=blocking,
        out_of_budget=np.zeros(1, bool),
        n_evaluations=np.zeros(1, np.intp),
        values=values,
        standard_error=standard_error,
        member_std=np.full_like(values, np.nan),
        agreement=np.full(1, np.nan),
        target=np.array([None]),
        feature_names=np.array([str(name) for name in feature_names], object),
        alpha=criterion.alpha,
        over="sampling",
        guarantee=guarantee,
        absolute=criterion.absolute,
        output="importance",
        method="given",
        n_members=1,
        n_background=0,
        population="unknown",
    )


def _check_finite(array: Floats, name: str) -> None:
    non_finite_entries = array[~np.isfinite(array)]
    if len(non_finite_entries):
        raise ValueError(f"{name} must not contain NaN or infinity, got {non_finite_entries[0]}.")


def _check_covariance_labels(covariance: Any, expected_labels: list[Any]) -> None:
    for axis_labels in map(list, getattr(covariance, "axes", [])):
        if axis_labels != expected_labels:
            raise ValueError(
                "covariance must have the labels of estimates in the same order, "
                f"{reprlib.repr(expected_labels)}, got {reprlib.repr(axis_labels)}."
            )


def _check_covariance(matrix: Floats) -> None:
    """Raise unless `matrix` is a vector of variances or a positive semi-definite matrix."""
    error_message = "covariance must be positive semi-definite, but implies a negative variance"
    scale = np.abs(matrix).max()
    if matrix.ndim == 2:
        asymmetry = np.abs(matrix - matrix.T).max()
        if asymmetry > _SYMMETRY_TOLERANCE * scale:
            raise ValueError(
                f"covariance must be symmetric, but differs from its transpose by {asymmetry:g}."
            )
    min_variance = (matrix if matrix.ndim == 1 else matrix.diagonal()).min()
    if min_variance < 0:
        raise ValueError(f"{error_message}: {min_variance:g}.")
    if matrix.ndim == 2:
        min_eigenvalue = np.linalg.eigvalsh(matrix)[0]
        if min_eigenvalue < -_EIGENVALUE_TOLERANCE * scale:
            raise ValueError(f"{error_message}: its smallest eigenvalue is {min_eigenvalue:g}.")
