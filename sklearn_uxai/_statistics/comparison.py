"""Tests the difference between two models' attributions against the variation of retraining.

Under the null hypothesis one procedure trained both models, on independent samples. Overlapping
training sets make the models more alike than that, and the tests conservative.

benchmarks/comparison.py checks the constants here, by the false alarms and the power.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import fdtrc, stdtr
from sklearn.utils import gen_batches

from sklearn_uxai._statistics.intervals import AttributionInference
from sklearn_uxai._typing import Floats, Mask

# A weak feature's differences have heavy tails, as one fit may use what no member does. So each
# variance gains this fraction of the mean over the row's features.
_POOLED_VARIANCE_FRACTION = 0.1
# A mean over rows does not average that error away, and so gains this fraction again.
_FEATURE_POOLED_VARIANCE_FRACTION = 0.1
# The far tail of a sum of squares follows its largest dimension, so the others count only partly.
_DIMENSION_FRACTION = 0.5
# A difference below this fraction of the row's largest value may be float32 rounding error.
_RELATIVE_ROUNDING_ERROR = 1e-6
# Bounds the memory of the (feature, member, row) deviations in float64, at 32 MB.
_ENTRIES_PER_CHUNK = 2**22


class FitVariation(NamedTuple):
    """How one side's (row, feature) values would vary if it were trained on new data."""

    variance: Floats
    deviations: NDArray[np.float32]  # (member, row, feature): their mean square is a variance
    degrees_of_freedom: float

    @classmethod
    def from_inference(
        cls, inference: AttributionInference, is_single_fit: bool, has_bias: bool
    ) -> Self:
        """Return the variation of one fit, or else of the members' mean.

        `has_bias` is for a members' mean that is compared with a fit on all rows.
        """
        design = inference.design
        mean_factor = design.compute_variance_factor("data")
        factor = mean_factor + (design.specific_variance_fraction if is_single_fit else 0)
        error = inference.member_error
        variance = factor / mean_factor * inference.retraining_variance
        variance += error.mean_square if has_bias else error.missing_variance
        deviations = np.sqrt(factor) * (inference.member_values - inference.center)
        return cls(
            variance, deviations.astype(np.float32), design.compute_degrees_of_freedom("data")
        )


def combine_variations(
    variations: list[FitVariation], explainer_variance: Floats, values: Floats
) -> tuple[Floats, Floats]:
    """Return the differences' variance, and each row's degrees of freedom, by Welch's formula."""
    variance = np.sum([x.variance for x in variations], axis=0)
    row_totals = np.array([x.variance.sum(axis=1) for x in variations]) + np.finfo(np.float64).tiny
    fractions = row_totals / row_totals.sum(axis=0)
    inverse_degrees = [1 / x.degrees_of_freedom for x in variations] @ np.square(fractions)
    variance += _POOLED_VARIANCE_FRACTION * variance.mean(axis=1, keepdims=True)
    rounding_error = _RELATIVE_ROUNDING_ERROR * np.abs(values).max(axis=1, keepdims=True)
    return variance + explainer_variance + np.square(rounding_error), 1 / inverse_degrees


def _divide_or_zero(numerators: Floats, denominators: Floats) -> Floats:
    """Divide non-negative numbers, with 0 / 0 as 0."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(numerators > 0, numerators / denominators, 0.0)


def compute_entry_pvalues(differences: Floats, stds: Floats, degrees_of_freedom: Floats) -> Floats:
    """Return (row, feature) p-values, with Bonferroni's correction over each row's features."""
    pvalues = 2 * stdtr(degrees_of_freedom[:, None], -_divide_or_zero(np.abs(differences), stds))
    return np.minimum(pvalues * differences.shape[1], 1)


def mark_changed_top_features(values: Floats, other_values: Floats, k: int) -> Mask:
    """Mark the rows whose `k` largest nonzero values are not of the same features, in order."""
    orders = []
    for magnitudes in np.abs([values, other_values]):
        order = np.argsort(-magnitudes, axis=1, kind="stable")[:, :k]
        orders.append(np.where(np.take_along_axis(magnitudes, order, axis=1) > 0, order, -1))
    return np.asarray((orders[0] != orders[1]).any(axis=1))


class FeatureTest(NamedTuple):
    """Each feature's root mean square difference, what retraining gives, and their p-value."""

    distances: Floats
    expected_distances: Floats
    pvalues: Floats


def compare_feature_distances(
    differences: Floats,
    variances: Floats,
    explainer_variances: Floats,
    deviations: NDArray[np.float32],
    degrees_of_freedom: Floats,
    row_weights: Floats,
) -> FeatureTest:
    """Compare each feature's mean square difference with its expectation, by an F-test.

    The rows' differences are correlated: for a linear model they are all one coefficient's. So the
    degrees of freedom are the effective number of dimensions in which the members deviate.
    """
    mean_squares = row_weights @ np.square(differences)
    mean_variances = row_weights @ variances
    pooled_variances = mean_variances + _FEATURE_POOLED_VARIANCE_FRACTION * mean_variances.mean()
    traces, squared_norms = _measure_covariances(deviations, row_weights)
    # All rows share the explainer's draws, so its error counts as a single dimension.
    shared_variances = row_weights @ explainer_variances
    norms = np.sqrt(squared_norms) + shared_variances
    dimensions = np.square((traces + shared_variances) / np.where(norms > 0, norms, np.inf))
    dimensions = 1 + _DIMENSION_FRACTION * (dimensions.clip(1, np.count_nonzero(row_weights)) - 1)
    pvalues = fdtrc(
        dimensions,
        dimensions * (row_weights @ degrees_of_freedom),
        _divide_or_zero(mean_squares, pooled_variances),
    )
    return FeatureTest(np.sqrt(mean_squares), np.sqrt(mean_variances), pvalues)


def _measure_covariances(
    deviations: NDArray[np.float32], row_weights: Floats
) -> tuple[Floats, Floats]:
    """Return the trace and the squared norm of each feature's (row, row) covariance matrix."""
    member_count, row_count, feature_count = deviations.shape
    products = np.zeros((feature_count, member_count, member_count))
    for rows in gen_batches(row_count, _ENTRIES_PER_CHUNK // (member_count * feature_count) + 1):
        chunk = np.ascontiguousarray(deviations[:, rows].transpose(2, 0, 1), np.float64)
        products += (chunk * row_weights[rows]) @ chunk.transpose(0, 2, 1)
    # Only independent members give an unbiased square, and a pair's two are anticorrelated.
    pair_indices = np.arange(member_count) // 2
    is_independent = pair_indices[:, None] != pair_indices
    traces = products.trace(axis1=1, axis2=2) / member_count
    return traces, np.square(products[:, is_independent]).mean(axis=1)
