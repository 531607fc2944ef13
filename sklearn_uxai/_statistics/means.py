"""Signed mean attributions of subgroups, and their differences, with three sources of error.

Retraining and the sampling of rows are measured as terms, whose differences give the error of a
difference. The rest, such as the explainer's error, is known only by its size in each row.

benchmarks/drift.py checks the constants here by the coverage of intervals.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.special import stdtrit
from sklearn.utils import gen_batches

from sklearn_uxai._statistics.importance import compute_squared_margin, compute_tail_margin
from sklearn_uxai._statistics.intervals import AttributionInference
from sklearn_uxai._statistics.members import compute_member_mean
from sklearn_uxai._statistics.retraining_error import RetrainingDeviations, RetrainingError
from sklearn_uxai._statistics.subgroup_samples import (
    SampleMean,
    SubgroupSample,
    compute_difference_degrees_of_freedom,
    compute_pooled_variances,
    divide_or_zero,
)
from sklearn_uxai._typing import Floats

# Bounds the memory of the (row, feature) residuals.
_ENTRIES_PER_CHUNK = 2**16
# A subgroup that expects this many rows with a rare value relies equally on its own variance and on
# the pooled one. With a lower count, intervals miss too often when none of three such rows appears.
_PRIOR_RARE_COUNT = 6.0
# A smaller standard deviation, relative to the mean, is the rounding error of a constant.
_RELATIVE_TIE_TOLERANCE = 1e-9


class MeanErrors(NamedTuple):
    """The statistics that give an interval at any level. Every array's last axis is the feature.

    Attributes
    ----------
    variances : ndarray of shape (3, ...)
        The variances from retraining, from the rows, and from errors that the rows share.
    degrees_of_freedom : ndarray of shape (2, ...)
        The degrees of freedom of the first two variances.
    tail_margins : ndarray of shape (2, ...)
        `ImportanceErrors.tail_margin`, for the lower and the upper end.
    """

    variances: Floats
    degrees_of_freedom: Floats
    tail_margins: Floats

    @classmethod
    def from_list(cls, errors: Sequence["MeanErrors"]) -> Self:
        """Stack `errors` along a new second axis."""
        return cls(*(np.stack(arrays, axis=1) for arrays in zip(*errors, strict=True)))

    def compute_interval(self, values: Floats, probability: float) -> tuple[Floats, Floats]:
        """Return the bounds around `values` of the interval that ends at quantile `probability`."""
        squared_quantiles = np.square(stdtrit(self.degrees_of_freedom, probability))
        margin = np.sqrt(compute_squared_margin(self.variances, squared_quantiles, probability))
        # The expansion behind a tail margin holds only while it is the smaller part.
        margins = margin + np.minimum(squared_quantiles[1] * self.tail_margins, margin)
        lower_margin, upper_margin = margins.reshape(2, *values.shape)
        return values - lower_margin, values + upper_margin


@dataclass(frozen=True, eq=False)
class MeanEstimate:
    """One subgroup's signed mean attributions.

    Attributes
    ----------
    row_mean : SampleMean
        The means, with the error from sampling rows.
    moments : ndarray of shape (2, n_features)
        The rows' second and fourth central moments.
    retraining_terms : ndarray of shape (n_terms, n_features)
        Independent components of the error from retraining.
    retraining_degrees_of_freedom : float
        The degrees of freedom of their sum of squares.
    shared_std : ndarray of shape (n_features,)
        The size of the errors that do not average out over rows, and have no terms.
    unobserved_variance : ndarray of shape (n_features,)
        What the variance from the rows may lack, because a rare value is missing among them.
    """

    row_mean: SampleMean
    moments: Floats
    retraining_terms: Floats
    retraining_degrees_of_freedom: float
    shared_std: Floats
    unobserved_variance: Floats | float = 0.0

    @classmethod
    def from_inference(cls, inference: AttributionInference, sample: SubgroupSample) -> Self:
        """Average the `values` of `inference`, which sum to the predictions less the base value."""
        values = inference.values
        row_mean = sample.estimate_mean(sample.create_weight_matrix(len(values)) @ values)
        moments = np.zeros((2, values.shape[1]))
        mean_standard_error = np.zeros(values.shape[1])
        for chunk in gen_batches(len(sample.rows), _ENTRIES_PER_CHUNK // values.shape[1] + 1):
            rows = sample.rows[chunk]
            squares = np.square(values[rows] - row_mean.means)
            moments += sample.weights[chunk] @ np.array([squares, np.square(squares)])
            mean_standard_error += sample.weights[chunk] @ inference.standard_error[rows]
        terms, unmeasured_variance = _estimate_retraining_error(inference, sample, row_mean.means)
        return cls(
            row_mean._replace(design_effect=_estimate_design_effects(row_mean, moments)),
            moments,
            terms,
            inference.design.compute_deviation_degrees_of_freedom(inference.over),
            np.sqrt(np.square(mean_standard_error) + unmeasured_variance),
        )

    @property
    def values(self) -> Floats:
        """The mean attributions."""
        return self.row_mean.means

    def compute_errors(self) -> MeanErrors:
        """Return the errors of the means."""
        return self._combine_errors(
            self.retraining_terms,
            self.row_mean.terms,
            self.unobserved_variance,
            self.row_mean.degrees_of_freedom,
            np.square(self.shared_std),
        )

    def compute_difference_errors(self, other: "MeanEstimate") -> MeanErrors:
        """Return the errors of these means minus those of `other`."""
        correlations = self._estimate_shared_correlations(other)
        shared_variance = np.square(self.shared_std - other.shared_std)
        shared_variance += 2 * (1 - correlations) * self.shared_std * other.shared_std
        return self._combine_errors(
            self.retraining_terms - other.retraining_terms,
            self.row_mean.terms - other.row_mean.terms,
            self.unobserved_variance + other.unobserved_variance,
            compute_difference_degrees_of_freedom(self.row_mean, other.row_mean),
            shared_variance,
        )

    def _estimate_shared_correlations(self, other: "MeanEstimate") -> Floats:
        """Return the correlation of the two subgroups' shared errors.

        Such an error is a function of the row, as an attribution is. It cancels between subgroups
        of one population, and is taken to differ as much as their standardized attributions do: in
        this feature or, because features interact, in the average one.
        """
        squared_differences = np.square(self.values - other.values)
        total_variances = (self.moments[0] + other.moments[0]) / 2 + squared_differences / 4
        squared_distances = divide_or_zero(squared_differences, total_variances)
        mean_squared_distance = divide_or_zero(squared_differences.sum(), total_variances.sum())
        return (1 - np.maximum(squared_distances, mean_squared_distance) / 2).clip(min=0)

    def _combine_errors(
        self,
        retraining_terms: Floats,
        row_terms: Floats,
        unobserved_variance: Floats | float,
        row_degrees_of_freedom: Floats,
        shared_variance: Floats,
    ) -> MeanErrors:
        variances = [
            np.square(retraining_terms).sum(axis=0),
            np.square(row_terms).sum(axis=0) + unobserved_variance,
            shared_variance,
        ]
        degrees = np.broadcast_arrays(self.retraining_degrees_of_freedom, row_degrees_of_freedom)
        tail_margins = [compute_tail_margin(-row_terms), compute_tail_margin(row_terms)]
        return MeanErrors(np.array(variances), np.array(degrees), np.array(tail_margins))


def _estimate_retraining_error(
    inference: AttributionInference, sample: SubgroupSample, means: Floats
) -> tuple[Floats, Floats]:
    """Return the terms of the error that retraining causes in `means`, and the other variance."""
    design = inference.design
    over = inference.over
    zeros = np.zeros_like(means)
    if over == "sampling":
        return zeros[None], zeros
    row_weights = np.bincount(sample.rows, sample.weights, len(inference.values))
    member_means = row_weights @ inference.member_values
    deviations = RetrainingDeviations.from_members(member_means[:, None], design, over).deviations
    bias = zeros
    error = RetrainingError(zeros + design.get_background_variance(over), zeros, zeros, zeros)
    if design.allows_for_bias(over):
        member_error = inference.member_error.select_entries(sample.rows)
        error = error.add_missing_variance(member_error, sample.weights)
        bias = sample.weights @ member_error.estimate_pooled_bias(sample.weights)
    if design.is_deployed:
        # The interval is around the deployed model's mean, however far that is from the members'.
        bias = means - compute_member_mean(member_means, design.weights)
    return np.vstack([deviations[:, 0], bias]), error.variance


def add_unobserved_variances(estimates: Sequence[MeanEstimate]) -> list[MeanEstimate]:
    """Raise each subgroup's variance toward the pooled one, as far as its own is unreliable."""
    row_counts = [estimate.row_mean.sample.n_rows for estimate in estimates]
    moments = np.average([x.moments for x in estimates], axis=0, weights=row_counts)
    pooled_variances = compute_pooled_variances([x.row_mean for x in estimates], moments[0])
    adjusted_estimates = []
    for estimate, pooled_variance in zip(estimates, pooled_variances, strict=True):
        reliability = _compute_reliability(estimate.row_mean.sample.n_units, moments)
        shortfall = (pooled_variance - estimate.row_mean.variance).clip(min=0)
        unobserved_variance = (1 - reliability) * shortfall
        adjusted_estimates.append(replace(estimate, unobserved_variance=unobserved_variance))
    return adjusted_estimates


def _compute_reliability(count: float, moments: Floats) -> Floats:
    """Return the weight, from 0 to 1, that a variance from `count` observations deserves.

    If a fraction p of the rows has a rare value, their kurtosis is about 1 / p. So `count`, divided
    by the kurtosis, is the number of observations on which the variance rests.
    """
    squared_rare_counts = np.square(count * divide_or_zero(np.square(moments[0]), moments[1]))
    return squared_rare_counts / (squared_rare_counts + _PRIOR_RARE_COUNT**2)


def _estimate_design_effects(row_mean: SampleMean, moments: Floats) -> Floats:
    """Return the factors by which dependent rows raise the variances of the means.

    A feature that is constant or rarely varies in these rows cannot show its own factor, so that
    is raised toward the other features' average.
    """
    sample = row_mean.sample
    is_varying = moments[0] > np.square(_RELATIVE_TIE_TOLERANCE * row_mean.means)
    if not is_varying.any():
        return np.full(len(is_varying), sample.n_rows / sample.n_units)  # as if units were copies
    effects = divide_or_zero(row_mean.variance * sample.n_rows, moments[0] * is_varying)
    reliability = _compute_reliability(sample.n_units, moments) * is_varying
    mean_effect = divide_or_zero(reliability @ effects, reliability.sum())
    return (effects + (1 - reliability) * (mean_effect - effects).clip(min=0)).clip(min=1)
