"""Means over many rows, with their errors from the rows, from retraining and from sampling.

Estimation error inflates absolute values, but it adds only its variance to their mean *square*,
and the members measure that variance. So importance is the mean absolute value, times the square
root of the fraction of the mean square that is signal. Its interval is computed on the scale of
squares too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.special import ndtri, stdtrit
from sklearn.utils import gen_batches

from sklearn_uxai._statistics.intervals import AttributionInference
from sklearn_uxai._statistics.member_error import MemberError
from sklearn_uxai._statistics.no_effect import compute_no_effect_pvalues
from sklearn_uxai._statistics.resampling import ResamplingDesign, compute_effective_count
from sklearn_uxai._statistics.retraining_error import (
    DeviationSums,
    RetrainingDeviations,
    RetrainingError,
)
from sklearn_uxai._typing import Floats, Indices

# A subgroup with fewer sampling units gives an unreliable variance between them.
MIN_UNITS = 10
# Bounds the memory of the (replicate, row, feature) deviations.
_ENTRIES_PER_CHUNK = 2**21
# A sampling unit above this weight is the whole sample, up to rounding error.
_MAX_UNIT_WEIGHT = 1 - 1e-9
# An importance's interval already extends over the bias, so only this fraction of its square is
# added to the variance. benchmarks/few_events.py checks the coverage.
_EXTENDED_BIAS_FRACTION = 0.25
# The coefficient of the skewness in the Cornish-Fisher expansion of a 95% Student quantile.
_SKEWNESS_COEFFICIENT = 0.4
# A sample understates a heavy tail's skewness, so the square of that skewness is added with this
# coefficient. benchmarks/few_events.py checks the coverage.
_SQUARED_SKEWNESS_COEFFICIENT = 2.0
# Keeps correlations finite where a variance is zero. Its square does not underflow.
_MIN_STD = 1e-150


class RowSample(NamedTuple):
    """Row weights that sum to 1, and the independent sampling unit of each row."""

    weights: Floats
    units: Indices

    @property
    def n_units(self) -> float:
        """The effective number of sampling units."""
        return compute_effective_count(self.units, self.weights)

    def compute_between_unit_fractions(self, basis: Floats) -> Floats:
        """Return the fraction of each column's square that lies in the units' means.

        The columns of `basis` have unit length, and its rows are scaled by `sqrt(weights)`.
        """
        unit_weights = np.bincount(self.units, self.weights)
        coefficients = np.sqrt(self.weights / unit_weights[self.units])
        projection = sparse.csr_array((coefficients, (self.units, np.arange(len(self.units)))))
        return np.square(projection @ basis).sum(axis=0)

    def compute_influence(self, values: Floats) -> Floats:
        """Return (unit, feature) terms whose squares sum to the variance of the weighted mean."""
        weight_matrix = sparse.csr_array((self.weights, (self.units, np.arange(len(self.units)))))
        unit_weights = np.bincount(self.units, self.weights)[:, None]
        # A leverage correction: a unit with a large weight shrinks its own residual.
        corrections = np.divide(
            1,
            1 - unit_weights,
            out=np.zeros_like(unit_weights),
            where=unit_weights < _MAX_UNIT_WEIGHT,
        )
        return weight_matrix @ (values - self.weights @ values) * np.sqrt(corrections)


@dataclass(frozen=True, eq=False)
class ImportanceErrors:
    """The statistics that give an interval at any level. Every array's last axis is the feature.

    Attributes
    ----------
    variances : ndarray of shape (3, ...)
        The variances of the mean: from retraining, from the rows, and from sampling.
    degrees_of_freedom : ndarray of shape (2, ...)
        The degrees of freedom of the first two variances.
    squares : ndarray of shape (2, ...)
        The lowest and highest estimate of the squared importance, which may be negative. They
        differ where only a bound on the retraining error is known, or the members differ from a
        fit on all rows. NaN for a signed mean.
    floor : ndarray
        The variance of that estimate, if the importance were zero.
    tail_margin : ndarray
        What the upper margin gains for each unit of a squared quantile, because a sample of
        right-skewed values usually lacks the largest.
    """

    variances: Floats
    degrees_of_freedom: Floats
    squares: Floats
    floor: Floats
    tail_margin: Floats

    def compute_margins(self, values: Floats, probability: float) -> tuple[Floats, Floats]:
        """Return the lower and upper margins of the interval that ends at quantile `probability`.

        An estimate Q of a square q has the variance `4 * q * variance + floor`. The interval
        contains each q that is not rejected under its own variance, as Wilson's does for a
        proportion.
        """
        # All features have the same degrees of freedom, and a quantile is slow to compute.
        squared_quantiles = np.square(stdtrit(self.degrees_of_freedom[..., :1], probability))
        squared_margin = compute_squared_margin(self.variances, squared_quantiles, probability)
        if np.isnan(self.squares).all():
            return np.sqrt(squared_margin), np.sqrt(squared_margin)
        squares = self.squares.clip(min=0)
        centers = squares + 2 * squared_margin
        half_widths = np.sqrt(
            4 * squared_margin * (squared_margin + squares) + squared_quantiles[0] * self.floor
        )
        low = np.sqrt((centers[0] - half_widths[0]).clip(min=0))
        high = np.sqrt(centers[1] + half_widths[1]) + squared_quantiles[1] * self.tail_margin
        return (values - low).clip(min=0), (high - values).clip(min=0)


def compute_squared_margin(
    variances: Floats, squared_quantiles: Floats, probability: float
) -> Floats:
    """Combine three `variances`: two with Student's `squared_quantiles`, and a known one."""
    return (squared_quantiles * variances[:2]).sum(axis=0) + ndtri(probability) ** 2 * variances[2]


class _MeanEstimate(NamedTuple):
    """A mean over rows, with the `squares` and the `floor` of `ImportanceErrors`."""

    means: Floats
    squares: Floats
    null_variance: Floats

    @classmethod
    def from_signed_values(cls, values: Floats, rows: RowSample) -> Self:
        n_features = values.shape[1]
        return cls(rows.weights @ values, np.full((2, n_features), np.nan), np.zeros(n_features))


def compute_tail_margin(influence: Floats) -> Floats:
    """Return `ImportanceErrors.tail_margin`, given the (unit, feature) terms of a mean's error."""
    std = np.sqrt(np.square(influence).sum(axis=0))
    standardized = influence / (std + _MIN_STD)
    skewness = np.einsum("ij,ij,ij->j", standardized, standardized, standardized).clip(min=0)
    return std * skewness * (_SKEWNESS_COEFFICIENT + _SQUARED_SKEWNESS_COEFFICIENT * skewness)


def _estimate_magnitude(
    values: Floats,
    standard_error: Floats,
    rows: RowSample,
    retraining_error: RetrainingError,
    is_upper_bound: bool,
) -> _MeanEstimate:
    """Return the mean absolute value, without what estimation error adds to it."""
    means = rows.weights @ np.abs(values)
    mean_square = rows.weights @ np.square(values)
    sampling_variance = rows.weights @ np.square(standard_error)
    # Converts a mean square to the square of a mean absolute value.
    scale = np.divide(means**2, mean_square, out=np.ones_like(mean_square), where=mean_square > 0)
    signal = np.minimum(mean_square - sampling_variance - retraining_error.inflation, mean_square)
    squares = scale * np.array([signal, mean_square if is_upper_bound else signal])
    null_variance = 2 * scale**2 * (retraining_error.squared_covariance + sampling_variance**2)
    return _MeanEstimate(np.sqrt(squares[0].clip(min=0)), squares, null_variance)


def sum_retraining_errors(
    inferences: Sequence[AttributionInference], row_weights: Floats, absolute: bool
) -> RetrainingError:
    """Return the error that retraining causes in a weighted sum over the rows of `inferences`."""
    design = inferences[0].design
    over = inferences[0].over
    chunk_size = _ENTRIES_PER_CHUNK // inferences[0].member_values[:, 0].size + 1
    signs = [np.sign(x.center) if absolute else np.ones_like(x.center) for x in inferences]
    chunk_sums = (
        DeviationSums.from_deviations(
            RetrainingDeviations.from_members(inference.member_values[:, row_slice], design, over),
            row_signs[row_slice],
            row_weights[row_slice],
        )
        for inference, row_signs in zip(inferences, signs, strict=True)
        for row_slice in gen_batches(len(row_weights), chunk_size)
    )
    sums = reduce(DeviationSums.add_sums, chunk_sums)
    # The targets' backgrounds err together, and in the worst case all toward their signs.
    mean_signs = np.sum([np.abs(row_weights @ row_signs) for row_signs in signs], axis=0)
    variance = np.square(sums.projections).sum(axis=0)
    variance += np.square(mean_signs) * design.get_background_variance(over)
    return RetrainingError(
        variance, sums.compute_squared_covariance(), sums.inflation, sums.projections
    )


@dataclass(frozen=True, eq=False)
class ImportanceEstimate:
    """Each feature's importance, or its signed mean.

    Attributes
    ----------
    terms : ndarray of shape (n_terms, n_features)
        Independent components of the error. The remaining variance has an unknown correlation.
    pvalues : ndarray of shape (n_features,)
        For no effect over new training sets. NaN if that is not tested.
    candidates : tuple of ImportanceEstimate
        The estimates before and after a correction for the members' bias, if there is one.
        `errors` spans both. A bias usually scales all features alike, so an order is tested in each
        candidate, and not between one feature's lower candidate and another's higher.
    independent_variance : float or ndarray of shape (n_features,)
        A part of the variance outside `terms` that is independent between features.
    """

    values: Floats
    errors: ImportanceErrors
    terms: Floats
    pvalues: Floats
    candidates: tuple["ImportanceEstimate", ...] = ()
    independent_variance: Floats | float = 0.0

    @classmethod
    def from_inference(
        cls,
        inference: AttributionInference,
        rows: RowSample,
        absolute: bool = True,
        member_error: MemberError | None = None,
    ) -> Self:
        """Average the `center` of `inference`. `member_error` replaces its own."""
        design = inference.design
        over = inference.over
        if member_error is None and design.allows_for_bias(over):
            member_error = inference.member_error
        is_tested = absolute and over == "data"
        return cls.from_summed_errors(
            inference.center,
            inference.standard_error,
            rows,
            sum_retraining_errors([inference], rows.weights, absolute),
            design,
            over,
            absolute,
            member_error,
            member_variance=inference.member_variance if is_tested else None,
        )

    @classmethod
    def from_summed_errors(
        cls,
        values: Floats,
        standard_error: Floats,
        rows: RowSample,
        retraining_error: RetrainingError,
        design: ResamplingDesign,
        over: str,
        absolute: bool = True,
        member_error: MemberError | None = None,
        member_variance: Floats | None = None,
    ) -> Self:
        """Average (row, feature) `values`, whose `retraining_error` is already summed over rows.

        The interval extends to the mean of the values that `member_error` corrects for bias. For a
        deployed model, that mean is also the estimate. The p-values need `member_variance`.
        """
        candidate_values = [values]
        null_variances = np.square(standard_error)
        if member_error is not None:
            null_variances = null_variances + member_error.rare_value_variance
            retraining_error = retraining_error.add_missing_variance(member_error, rows.weights)
            candidate_values.append(values + member_error.estimate_pooled_bias(rows.weights))
        is_upper_bound = over == "data" and design.n_pairs < 2
        candidates = [
            _estimate_magnitude(x, standard_error, rows, retraining_error, is_upper_bound)
            if absolute
            else _MeanEstimate.from_signed_values(x, rows)
            for x in candidate_values
        ]
        bias = candidates[-1].means - candidates[0].means
        bias_variance = np.square(bias) * (_EXTENDED_BIAS_FRACTION if absolute else 1)
        selected_index = -1 if design.is_deployed else 0
        row_values = candidate_values[selected_index]
        influence = rows.compute_influence(np.abs(row_values) if absolute else row_values)
        row_variance = np.square(influence).sum(axis=0)
        variances = [
            retraining_error.variance + bias_variance,
            row_variance,
            # Rows use the same random draws, so their sampling errors need not cancel.
            (rows.weights @ standard_error) ** 2,
        ]
        degrees_of_freedom = [
            design.compute_deviation_degrees_of_freedom(over),
            max(rows.n_units - 1, 1),
        ]
        squares = np.concatenate([candidate.squares for candidate in candidates])
        errors = ImportanceErrors(
            variances=np.array(variances),
            degrees_of_freedom=np.outer(degrees_of_freedom, np.ones(len(bias))),
            squares=np.array([squares.min(axis=0), squares.max(axis=0)]),
            floor=candidates[selected_index].null_variance,
            tail_margin=compute_tail_margin(influence),
        )
        terms = np.concatenate([retraining_error.terms, influence])
        pvalues = np.full(len(bias), np.nan)
        if member_variance is not None:
            pvalues = compute_no_effect_pvalues(
                np.min([rows.weights @ np.square(x) for x in candidate_values], axis=0),
                rows.weights @ member_variance,
                retraining_error.inflation,
                rows.weights @ null_variances,
                design,
            )
        estimate = cls(candidates[selected_index].means, errors, terms, pvalues)
        if member_error is None:
            return estimate
        # Only the corrected candidate has the error of the estimated bias. As in a row's ranking,
        # that error is taken to be independent between features.
        member_variances = np.array([retraining_error.variance, *variances[1:]])
        uncorrected = estimate._with_mean(candidates[0], member_variances)
        corrected = estimate._with_mean(candidates[1], errors.variances)
        corrected = replace(corrected, independent_variance=bias_variance)
        return replace(estimate, candidates=(uncorrected, corrected))

    def _with_mean(self, mean: _MeanEstimate, variances: Floats) -> Self:
        """Return a copy whose interval is around `mean` alone."""
        errors = replace(self.errors, squares=mean.squares, variances=variances)
        return replace(self, values=mean.means, errors=errors)

    def compute_correlations(self, features: Indices) -> Floats:
        """Return a lower bound on the correlations of the errors of `features` with all others."""
        total_std, residual_std = self._compute_stds()
        covariances = self.terms[:, features].T @ self.terms
        min_covariances = covariances - np.outer(residual_std[features], residual_std)
        return min_covariances / np.outer(total_std[features], total_std)

    def compute_correlation_with(self, other: "ImportanceEstimate") -> Floats:
        """Return a lower bound on the correlation of each feature's errors here and in `other`.

        `other` is an estimate from different rows of the same sampling units.
        """
        total_std, residual_std = self._compute_stds()
        other_total_std, other_residual_std = other._compute_stds()
        min_covariances = (self.terms * other.terms).sum(axis=0) - residual_std * other_residual_std
        return min_covariances / (total_std * other_total_std)

    def _compute_stds(self) -> tuple[Floats, Floats]:
        """Return the standard deviation of the error, and of its part of unknown correlation."""
        variances = self.errors.variances.sum(axis=0)
        known_variances = np.square(self.terms).sum(axis=0) + self.independent_variance
        residual_variances = (variances - known_variances).clip(min=0)
        return np.sqrt(variances) + _MIN_STD, np.sqrt(residual_variances)


def compute_difference_margin(
    left_margin: Floats, right_margin: Floats, correlation: Floats | float
) -> Floats:
    """Return a difference's margin on one side, from its operands' margins toward that side."""
    cross_term = 2 * correlation * left_margin * right_margin
    return np.sqrt(np.maximum(left_margin**2 + right_margin**2 - cross_term, 0))
