"""Inference on computed attributions: intervals, signs, ranks and replication probabilities."""

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Self, TypedDict

import numpy as np
from scipy.special import ndtri, stdtrit

from sklearn_uxai._statistics.member_error import MemberError
from sklearn_uxai._statistics.members import compute_member_mean, compute_member_variance
from sklearn_uxai._statistics.ranks import (
    RankComparison,
    RankingCriterion,
    compute_implied_intervals,
)
from sklearn_uxai._statistics.resampling import ResamplingDesign
from sklearn_uxai._typing import Floats, Indices, Mask

# Simulated refits for a replication probability. Independent ones would give it a standard error
# of at most 0.025. benchmarks/deployed.py checks its calibration.
_N_REFITS = 400
# Bounds the cost of that simulation on wide data, where few features can overtake the top k.
_MAX_COMPETITORS = 48
# Keeps the (feature, row, refit) simulated values in the CPU cache.
_ENTRIES_PER_CHUNK = 2**17
# The weight of a feature's typical variance in each row's variance.
# benchmarks/coverage.py checks the coverage that results.
_VARIANCE_SHRINKAGE = 0.1
# Corrects a selection bias: the top features were chosen for differences that chance enlarged.
# Set by simulation. benchmarks/deployed.py checks the replication probabilities that result.
_REFIT_VARIANCE_INFLATION = 1.35


class WeakerClaims(TypedDict):
    """The fields of a ranking that can be informative where its ranks are not verified."""

    sign_verified: Mask
    rank_interval: Indices


@dataclass(frozen=True, eq=False)
class AttributionInference:
    """Attributions of shape (n_rows, n_features), with their error model.

    Attributes
    ----------
    member_values : ndarray of shape (n_members, n_rows, n_features)
        The retrained models' values.
    tail_allowance : float or ndarray of shape (n_rows, n_features)
        For sampled values, half of the bound on one replicate, divided by the number of draws.
    n_analyses : int
        The number of interim analyses of sampled values before sampling stopped.
    reference_values, value_frequencies : ndarray of shape (n_rows, n_features)
        As in `Attributions`. They are read only if `design.has_reference`.
    """

    values: Floats
    member_values: Floats
    standard_error: Floats
    design: ResamplingDesign
    over: str
    tail_allowance: Floats | float = 0.0
    n_analyses: int = 1
    reference_values: Floats = field(default_factory=lambda: np.empty(0))
    value_frequencies: Floats = field(default_factory=lambda: np.empty(0))

    @cached_property
    def center(self) -> Floats:
        """The point estimate for `over`: `values`, or the mean of a deployed model's retrains."""
        if self.design.is_deployed and self.over != "sampling":
            return compute_member_mean(self.member_values, self.design.weights)
        return self.values

    @property
    def full_fit_values(self) -> Floats:
        """The values that no claim may contradict: a deployed or reference model's, or `values`."""
        return self.reference_values if self.design.allows_for_bias(self.over) else self.values

    @cached_property
    def member_variance(self) -> Floats:
        """The variance across the retrained members."""
        return compute_member_variance(self.member_values, self.design.weights)

    @cached_property
    def member_error(self) -> MemberError:
        """The errors of `center` that the variance across members does not show."""
        if not self.design.allows_for_bias(self.over):
            return MemberError.create_zero(self.values.shape)
        return MemberError.from_moments(
            self.center,
            self.member_variance,
            self.reference_values,
            self.value_frequencies,
            self.design,
        )

    @cached_property
    def retraining_variance(self) -> Floats:
        """The variance of `center` from retraining, or for "refit" that of one model around it.

        For a rare feature, a row's variance across members is often too small by chance. It is
        therefore shrunk toward the feature's typical variance.
        """
        values, weights, factor = self.design.compute_replicates(self.member_values, self.over)
        if self.over == "members":
            return factor * compute_member_variance(values, weights)
        variance = self.member_variance
        typical_variance = self.design.typical_variance
        if typical_variance is None:
            return factor * variance
        return factor * (variance + _VARIANCE_SHRINKAGE * (typical_variance - variance))

    def create_refit_inference(self) -> Self:
        """Return the inference about one refit, if this one has `over="data"`."""
        inference = replace(self, over="refit")
        shared_names = "center", "member_variance", "member_error"
        vars(inference).update({name: getattr(self, name) for name in shared_names})
        return inference

    def _compute_t_quantile(self, tail_probability: float) -> float:
        return float(stdtrit(self.design.compute_degrees_of_freedom(self.over), tail_probability))

    def _compute_squared_half_width(self, tail_probability: float) -> Floats | float:
        """Return the square of an interval's half-width, without the sampling error."""
        if self.over == "sampling":
            return 0.0
        unit_quantile = stdtrit(max(self.design.n_units - 1, 1), tail_probability)
        background_term = unit_quantile**2 * self.design.get_background_variance(self.over)
        variance = self.retraining_variance + self._extra_variance
        return self._compute_t_quantile(tail_probability) ** 2 * variance + background_term

    @cached_property
    def _extra_variance(self) -> Floats:
        """The mean square of the errors that `retraining_variance` omits."""
        error = self.member_error
        if self.over != "refit":
            return error.mean_square
        # A deployed model's interval is around its own value, however far that is from `center`.
        distance = self.values - self.center if self.design.is_deployed else error.bias
        return np.square(distance) + 2 * error.missing_variance  # both fits have that variance

    def compute_interval(self, tail_probability: float) -> tuple[Floats, Floats]:
        """Return the bounds of each value's pointwise interval."""
        center = self.values if self.over == "refit" else self.center
        sampling_margin = ndtri(tail_probability) * self.standard_error
        half_width = np.sqrt(
            self._compute_squared_half_width(tail_probability) + sampling_margin**2
        )
        return center - half_width, center + half_width

    def _compute_sampling_margin(self, tail_probability: float) -> Floats:
        """Return the margin for sampling error, corrected for the interim analyses."""
        z = -ndtri(tail_probability / self.n_analyses)
        return z * self.standard_error + z**2 * self.tail_allowance

    def _compute_interval_union(self, tail_probability: float) -> tuple[Floats, Floats]:
        """Return bounds that cover both the estimand of `over` and `full_fit_values`."""
        sampling_margin = self._compute_sampling_margin(tail_probability)
        half_width = np.sqrt(
            self._compute_squared_half_width(tail_probability) + sampling_margin**2
        )
        return (
            np.minimum(self.center - half_width, self.full_fit_values - sampling_margin),
            np.maximum(self.center + half_width, self.full_fit_values + sampling_margin),
        )

    def verify_signs(self, alpha: float, tie_tolerance: float) -> Mask:
        """Mark the significant signs, with a family-wise error rate of `alpha` in each row."""
        low, high = self._compute_interval_union(alpha / (2 * self.values.shape[1]))
        return (low > tie_tolerance) | (high < -tie_tolerance)

    def compare_features(
        self, criterion: RankingCriterion, order: Indices, tie_tolerance: Floats | float
    ) -> RankComparison:
        """Return the differences that must be significant in `center`, and in a full fit."""
        full_fit_values = self.full_fit_values
        is_full_fit_tested = (
            self.design.allows_for_bias(self.over) or self.center is not self.values
        )
        retrained_mean = self.center if is_full_fit_tested else None
        return RankComparison(criterion, full_fit_values, order, tie_tolerance, retrained_mean)

    def compute_difference_variances(self, comparison: RankComparison) -> Floats:
        """Return the mean squared error that retraining causes in each of the differences."""
        return comparison.compute_retraining_variances(
            self.member_values, self.design, self.over, self.member_error.mean_square
        )

    def find_significant(
        self,
        criterion: RankingCriterion,
        order: Indices,
        tail_probability: float,
        tie_tolerance: Floats | float,
    ) -> tuple[RankComparison, Mask]:
        """Compare the top features with all features, assuming worst-case sampling correlation."""
        comparison = self.compare_features(criterion, order, tie_tolerance)
        sampling_margins = self._compute_sampling_margin(tail_probability)
        top_margins = comparison.select_top_features(sampling_margins)
        squared_margins = np.square(top_margins[:, :, None] + sampling_margins[:, None])
        if self.over != "sampling":
            variances = self.compute_difference_variances(comparison)
            quantile = self._compute_t_quantile(tail_probability)
            squared_margins = squared_margins + quantile**2 * variances
        return comparison, comparison.find_significant(squared_margins)

    def compute_rank_intervals(
        self, criterion: RankingCriterion, top_features: Indices, tie_tolerance: float
    ) -> Indices:
        """Return each feature's best and worst rank, which cover with probability 1 - alpha.

        A feature ranks below the significantly larger ones and above the significantly smaller
        ones, with Bonferroni's correction. `top_features` are compared pairwise, and the rest by
        whether their intervals overlap.
        """
        n_features = self.values.shape[1]
        tail_probability = criterion.alpha / (2 * max(n_features - 1, 1))
        bounds = self._compute_interval_union(tail_probability)
        low, high = np.sort([criterion.compute_importance(bound) for bound in bounds], axis=0)
        if criterion.absolute:
            low[(bounds[0] < 0) & (bounds[1] > 0)] = 0
        best_ranks = 1 + _count_greater_values(low, high + tie_tolerance)
        worst_ranks = n_features - _count_greater_values(-high - tie_tolerance, -low)

        _, is_significant = self.find_significant(
            criterion, top_features, tail_probability, tie_tolerance
        )
        rows = np.arange(len(low))[:, None]
        is_significant[rows, np.arange(criterion.k), top_features] = False
        best_ranks = np.maximum(best_ranks, 1 + is_significant.sum(axis=1))
        worst_ranks[rows, top_features] = np.minimum(
            worst_ranks[rows, top_features], n_features - is_significant.sum(axis=2)
        )
        return np.stack([best_ranks, worst_ranks], axis=2)

    def compute_weaker_claims(
        self,
        criterion: RankingCriterion,
        top_features: Indices,
        n_verified: Indices,
        tie_tolerance: float,
    ) -> WeakerClaims:
        """Return the verified signs and the rank intervals, including what verified ranks imply."""
        n_features = self.values.shape[1]
        implied_intervals = compute_implied_intervals(
            top_features, n_verified, criterion.guarantee, n_features
        )
        intervals = self.compute_rank_intervals(criterion, top_features, tie_tolerance)
        is_sign_verified = self.verify_signs(criterion.alpha, tie_tolerance)
        if criterion.absolute or criterion.direction:
            # Under these criteria, a feature that exceeds a competitor also exceeds zero.
            is_sign_verified |= implied_intervals[:, :, 1] < n_features
        return WeakerClaims(
            sign_verified=is_sign_verified,
            rank_interval=intervals.clip(implied_intervals[:, :, :1], implied_intervals[:, :, 1:]),
        )

    def compute_replication(self, criterion: RankingCriterion, top_features: Indices) -> Floats:
        """Return, for each r, the probability that a refit on new data has the same first r ranks.

        Refits are drawn from a normal distribution with the members' covariance. It is centered
        midway between the members and a fit on all rows, and also varies along their difference.
        """
        if self.design.max_inference_scope != "data":
            return np.full(top_features.shape, np.nan)
        k = criterion.k
        n_rows, n_features = self.values.shape
        weights = self.design.weights
        member_mean = compute_member_mean(self.member_values, weights)
        bias = self.values - member_mean if self.design.is_deployed else self.member_error.bias
        mean = member_mean + bias / 2
        deviations = np.concatenate([self.member_values - member_mean, [bias / 2]])
        refit_factor = _REFIT_VARIANCE_INFLATION * self.design.compute_variance_factor("refit")
        scales = np.sqrt(np.append(refit_factor / (1 - weights @ weights) * weights, 1))
        coefficients = _draw_refit_normals(len(scales)) * scales[:, None]
        coefficients = np.hstack([coefficients, -coefficients]).astype(np.float32)  # antithetic

        # Simulate the top features, followed by the competitors most likely to overtake them.
        upper_bounds = criterion.compute_importance(mean) + 2 * np.ptp(deviations, axis=0)
        np.put_along_axis(upper_bounds, top_features, -np.inf, axis=1)
        n_competitors = min(_MAX_COMPETITORS, n_features - k)
        competitor_features = np.argsort(-upper_bounds, axis=1)[:, :n_competitors]
        features = np.hstack([top_features, competitor_features])

        min_importance = 0 if criterion.direction else -np.inf
        probabilities = np.empty(top_features.shape)
        chunk_size = _ENTRIES_PER_CHUNK // (_N_REFITS * features.shape[1]) + 1
        for start in range(0, n_rows, chunk_size):
            row_slice = slice(start, start + chunk_size)
            # These two index arrays broadcast to (feature, row).
            rows = np.arange(n_rows)[row_slice]
            columns = features[row_slice].T
            chunk_deviations = np.moveaxis(deviations[:, rows, columns], 0, 2).astype(np.float32)
            chunk_mean = mean[rows, columns][:, :, None].astype(np.float32)
            importances = criterion.compute_importance(chunk_deviations @ coefficients + chunk_mean)
            competitor_max = importances[k:].max(axis=0, initial=min_importance)
            # For each rank, the maximum over the lower ranks and the competitors.
            suffix_max = np.maximum.accumulate([competitor_max, *importances[k - 1 : 0 : -1]])[::-1]
            is_replicated = np.logical_and.accumulate(importances[:k] > suffix_max)
            probabilities[row_slice] = is_replicated.mean(axis=2).T
        return probabilities


@lru_cache(maxsize=1)
def _draw_refit_normals(term_count: int) -> Floats:
    """Return the (term, refit) standard normal draws that every row shares."""
    return np.random.default_rng(0).standard_normal((term_count, _N_REFITS // 2))


def _count_greater_values(values: Floats, thresholds: Floats) -> Indices:
    """Count, for each of `thresholds`, the `values` in its row that exceed it."""
    n_values = values.shape[1]
    order = np.argsort(np.hstack([values, thresholds]), axis=1, kind="stable")
    counts = np.empty_like(order)
    np.put_along_axis(counts, order, np.cumsum(order < n_values, axis=1), axis=1)
    return n_values - counts[:, n_values:]


def compute_upper_quantile(level: float) -> float:
    """Validate a confidence `level`, and return the probability below the interval's upper end."""
    if not 0 < level < 1:
        raise ValueError(f"level must be strictly between 0 and 1, got level={level!r}.")
    return (1 + level) / 2
