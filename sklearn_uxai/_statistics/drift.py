"""The distance between two distributions of attributions, and a test that they are equal.

The Wasserstein distance is the area between two distribution functions. The test cuts the range of
values into segments at quantiles. The signed area within a segment is a difference of two means,
of the values clipped to that segment. So each segment takes a t-test, whose variance can count
weights, groups and blocks, and nothing is resampled. The difference between adjacent segments is
the mass around their common end. It is tested too, because a new category adds a point mass.

benchmarks/drift.py checks the false alarms and the detections.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy.special import stdtr

from sklearn_uxai._statistics.cohorts import adjust_pvalues_holm
from sklearn_uxai._statistics.subgroup_samples import (
    SampleMean,
    SubgroupSample,
    compute_difference_degrees_of_freedom,
    compute_pooled_variances,
    divide_or_zero,
)
from sklearn_uxai._typing import Floats

# The inner ends of the segments. They are denser in the tails, where a new category appears, and
# few, because each segment adds a test.
_QUANTILE_LEVELS = (0.01, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 0.99)
# The rows of each side from which those quantiles are taken. Any quantiles give a valid test.
_MAX_QUANTILE_ROWS = 10_000
# A category's attribution is often one repeated value between two quantiles. This many such values
# also end a segment, which raises the number of tests by at most a half.
_MAX_REPEATED_VALUES = 5
# A value that is repeated less often cannot be significant.
_MIN_REPEAT_COUNT = 10
# A smaller difference, as a fraction of a segment's length, is rounding error.
_MIN_STANDARD_ERROR = 1e-12


class _Distribution(NamedTuple):
    """A weighted empirical distribution."""

    sorted_values: Floats
    cumulative_weights: Floats  # starts with 0

    @classmethod
    def from_values(cls, values: Floats, weights: Floats) -> Self:
        if (weights == weights[0]).all():  # several times as fast as `argsort`
            return cls(np.sort(values), np.linspace(0, 1, len(values) + 1))
        order = np.argsort(values)
        return cls(values[order], np.append(0, np.cumsum(weights[order])))


def compute_wasserstein_distances(
    values: Floats,
    samples: Sequence[SubgroupSample],
    reference_values: Floats,
    reference_sample: SubgroupSample,
) -> Floats:
    """Return the exact distance of each of `samples` from the reference, which is sorted once.

    Each value is matched with an interval of the reference's quantile function. That function is
    below the value up to some point and above it afterward, so its integral gives the distance.
    """
    center = reference_values[reference_sample.rows[0]]  # makes a constant column's distance 0
    reference = _Distribution.from_values(
        reference_values[reference_sample.rows] - center, reference_sample.weights
    )
    levels = reference.cumulative_weights
    integrals = np.append(0, np.cumsum(np.diff(levels) * reference.sorted_values))
    distances = []
    for sample in samples:
        sorted_values, ends = _Distribution.from_values(
            values[sample.rows] - center, sample.weights
        )
        crossings = levels[np.searchsorted(reference.sorted_values, sorted_values)]
        crossings = crossings.clip(ends[:-1], ends[1:])
        end_integrals = np.interp(ends, levels, integrals)
        areas = sorted_values * (2 * crossings - ends[:-1] - ends[1:])
        areas += (
            end_integrals[:-1] + end_integrals[1:] - 2 * np.interp(crossings, levels, integrals)
        )
        distances.append(max(areas.sum(), 0))
    return np.array(distances, np.float64)


def compute_drift_pvalues(
    values: Floats,
    samples: Sequence[SubgroupSample],
    reference_values: Floats,
    reference_sample: SubgroupSample,
    design_effects: Floats,
    tie_tolerance: float,
) -> Floats:
    """Return a p-value for each of `samples`, or NaN if all values are within `tie_tolerance`.

    `design_effects` are those of the reference's mean, and then of each sample's.
    """
    knots = _select_knots([values, reference_values], tie_tolerance)
    if len(knots) < 2:
        return np.full(len(samples), np.nan)
    reference = _estimate_segments(reference_values, reference_sample, knots, design_effects[0])
    return np.array(
        [
            _test_segments(_estimate_segments(values, sample, knots, design_effect), reference)
            for sample, design_effect in zip(samples, design_effects[1:], strict=True)
        ]
    )


def _select_knots(sides: list[Floats], tie_tolerance: float) -> Floats:
    """Return the ends of the segments: the extremes, quantiles and modes of both `sides`."""
    pooled = np.concatenate([x[:: len(x) // _MAX_QUANTILE_ROWS + 1] for x in sides])
    quantiles = np.quantile(pooled, _QUANTILE_LEVELS, method="nearest")
    levels, counts = np.unique(pooled[~np.isin(pooled, quantiles)], return_counts=True)
    most_frequent = np.argsort(-counts, kind="stable")[:_MAX_REPEATED_VALUES]
    repeated_values = levels[most_frequent[counts[most_frequent] >= _MIN_REPEAT_COUNT]]
    knots = np.sort(
        [min(map(np.min, sides)), *quantiles, *repeated_values, max(map(np.max, sides))]
    )
    return knots[np.diff(knots, prepend=-np.inf) > tie_tolerance]


class _SegmentMoments(NamedTuple):
    """The moments of the tested functions of a value.

    They are the fraction of each segment that is below the value, the differences between adjacent
    segments' fractions, and last the fraction of the whole range.
    """

    mean: SampleMean
    mean_squares: Floats


def _estimate_segments(
    values: Floats, sample: SubgroupSample, knots: Floats, design_effect: float
) -> _SegmentMoments:
    values = values[sample.rows]
    lengths = np.diff(knots)
    n_segments = len(lengths)
    segments = np.zeros(len(values), np.int8)
    for knot in knots[1:-1]:  # faster than a binary search among so few
        segments += values >= knot
    fractions = (values - knots[segments]) / lengths[segments]
    weighted_fractions = sample.weights * fractions
    cells = sample.units * n_segments + segments
    cell_count = sample.total_unit_count * n_segments
    cell_weights, partial_sums = (
        np.bincount(cells, weights, cell_count).reshape(-1, n_segments)
        for weights in (sample.weights, weighted_fractions)
    )
    full_sums = cell_weights @ np.tri(n_segments, k=-1)  # a value is above all earlier segments
    segment_sums = partial_sums + full_sums
    unit_sums = np.column_stack(
        [segment_sums, -np.diff(segment_sums), segment_sums @ lengths / lengths.sum()]
    )
    # A difference rises from 0 to 1 within one segment, and falls back to 0 within the next.
    rising_squares = np.bincount(segments, weighted_fractions * fractions, n_segments)
    falling_squares = (cell_weights - 2 * partial_sums).sum(axis=0) + rising_squares
    mean_squares = np.hstack(
        [
            rising_squares + full_sums.sum(axis=0),
            rising_squares[:-1] + falling_squares[1:],
            sample.weights @ np.square((values - knots[0]) / lengths.sum()),
        ]
    )
    mean = sample.estimate_mean(unit_sums)._replace(design_effect=design_effect)
    return _SegmentMoments(mean, mean_squares)


def _test_segments(current: _SegmentMoments, reference: _SegmentMoments) -> float:
    """Return the p-value that every segment has equal means on both sides.

    For skewed values, Welch's variance is too low if the smaller side lacks the rare ones, and the
    pooled variance if it has too many. The larger of the two is safe in both cases.
    """
    sides = (current.mean, reference.mean)
    pooled_mean, pooled_square = np.average(
        [(x.mean.means, x.mean_squares) for x in (current, reference)],
        axis=0,
        weights=[side.sample.n_rows for side in sides],
    )
    pooled_variance = compute_pooled_variances(sides, pooled_square - pooled_mean**2).sum(axis=0)
    welch_variance = sides[0].variance + sides[1].variance
    # Units that are on both sides make the two means covary.
    covariance = np.einsum("ij,ij->j", sides[0].terms, sides[1].terms)
    is_varying = welch_variance > _MIN_STANDARD_ERROR**2
    overlap_factors = 1 - 2 * divide_or_zero(covariance, welch_variance * is_varying)
    variance = overlap_factors * np.maximum(welch_variance, pooled_variance)
    standard_errors = np.sqrt(variance.clip(min=_MIN_STANDARD_ERROR**2))
    statistics = np.abs(sides[0].means - sides[1].means) / standard_errors
    *segment_pvalues, mean_pvalue = 2 * stdtr(
        compute_difference_degrees_of_freedom(*sides), -statistics
    )
    if len(segment_pvalues) == 1:
        return float(mean_pvalue)
    # Bonferroni's correction gives half of the error rate to the mean, whose test is the most
    # powerful against a shift.
    return float(min(2 * mean_pvalue, 2 * len(segment_pvalues) * min(segment_pvalues), 1))


def adjust_pvalues(pvalues: Floats) -> Floats:
    """Return Holm's adjusted p-values. NaN marks a hypothesis that is not tested, which gets 1."""
    return np.nan_to_num(adjust_pvalues_holm(pvalues.ravel()), nan=1).reshape(pvalues.shape)
