"""The default procedure: test at interim analyses, and keep sampling only unresolved pairs."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from sklearn_uxai._game.batch import Batch
from sklearn_uxai._statistics.intervals import AttributionInference
from sklearn_uxai._statistics.members import compute_member_variance
from sklearn_uxai._statistics.ranks import RankComparison, RankingCriterion
from sklearn_uxai._statistics.resampling import ResamplingDesign
from sklearn_uxai._tasks.ranking.procedure import RankingOutcome
from sklearn_uxai._tasks.ranking.sampling import (
    MIN_DRAW_COST,
    AnalysisSchedule,
    SharedCoalitionSampler,
)
from sklearn_uxai._typing import Floats, Indices, Mask

# A pair is resolved, and never tested again, once it exceeds its threshold by this many standard
# errors. benchmarks/ranking_stress.py checks the error rate.
_RESOLUTION_MARGIN = 2.0
# A row stops for futility if even a difference this many standard errors larger could not be
# verified. That costs only power, which benchmarks/ranking.py checks.
_FUTILITY_MARGIN = 1.25
# Where members vary and values are sampled, the fraction of alpha that the interim analyses split.
# The members get the rest, as more draws cannot reduce their variance. benchmarks/coverage.py
# checks the error rate.
_SAMPLING_ALPHA_FRACTION = 0.25
# Sampling stops once its part of a squared margin is below this multiple of the part that more
# draws cannot reduce. benchmarks/coverage.py checks how many ranks are verified.
_MIN_SAMPLING_MARGIN_RATIO = 0.05
# To verify a top feature's sign, a row is sampled until the sampling margin is this fraction of
# the feature's value. benchmarks/coverage.py checks the signs.
_MAX_RELATIVE_SIGN_MARGIN = 0.25
# Bounds that extra sampling, which would never end for a value of zero.
_MAX_DRAWS_FOR_SIGNS = 2000
# Keeps a ratio of draw counts defined for a row that has no draws.
_DRAW_COUNT_EPSILON = 1e-9

# Bounds the memory of a batch's covariances and stratum means, at 32 MiB.
_SAMPLED_ENTRIES_PER_BATCH = 2**22
# Bounds the memory of each (row, top feature, feature) array for exact values, at 8 MiB.
_EXACT_ENTRIES_PER_BATCH = 2**20
# Bounds the time between progress updates where values are sampled.
_MAX_SAMPLED_BATCH_SIZE = 256
# The same for exact values, which take less time for each row.
_MAX_EXACT_BATCH_SIZE = 2048

# Features are sorted by tier before their estimates, since those that are no longer sampled have
# stale ones: resolved as in the top-k set, unresolved, or resolved as outside the top k.
_TIER_INSIDE = 0
_TIER_UNRESOLVED = 1
_TIER_OUTSIDE = 2


def compute_analysis_threshold(alpha: float, n_analyses: int) -> float:
    """Return the two-sided critical z, if `n_analyses` interim analyses split `alpha` equally."""
    return -ndtri(alpha / (2 * n_analyses))


class SequentialProcedure:
    """Verifies ranks at geometrically spaced interim analyses, which split alpha equally."""

    def __init__(
        self,
        schedule: AnalysisSchedule,
        criterion: RankingCriterion,
        design: ResamplingDesign,
        over: str,
    ) -> None:
        self.schedule = schedule
        self.criterion = criterion
        self.design = design
        self.over = over
        self.variance_factor = design.compute_variance_factor(over)
        n_features = schedule.game.n_features
        if schedule.is_sampled:
            max_rows = _SAMPLED_ENTRIES_PER_BATCH // (n_features * (n_features + schedule.n_strata))
            self.batch_size = int(np.clip(max_rows, 1, _MAX_SAMPLED_BATCH_SIZE))
        else:
            max_rows = _EXACT_ENTRIES_PER_BATCH // (criterion.k * n_features)
            self.batch_size = int(np.clip(max_rows, 1, _MAX_EXACT_BATCH_SIZE))

    def rank_batch(self, batch: Batch) -> RankingOutcome:
        sampler = SharedCoalitionSampler(self.schedule, batch)
        return _SequentialTest(self, sampler).run_analyses()


class _InterimTest(NamedTuple):
    """The state of each pair of features after one interim analysis."""

    comparison: RankComparison
    fixed_squared_margins: Floats
    sampling_squared_margins: Floats
    sampling_variances: Floats
    is_comparable: Mask
    is_decided: Mask

    def count_reachable_ranks(self, variance_fractions: Floats) -> Indices:
        """Return the ranks that each row could verify with a fraction of its sampling variance."""
        sampling_part = self.sampling_squared_margins * variance_fractions[:, None, None]
        is_reachable = self.is_comparable & self.comparison.find_significant(
            self.fixed_squared_margins + sampling_part,
            _FUTILITY_MARGIN * np.sqrt(self.sampling_variances),
        )
        return self.comparison.count_verified_ranks(self.is_decided | is_reachable).n_verified

    def find_noisy_rows(self) -> Mask:
        """Mark the rows with an undecided pair whose margin more draws would noticeably reduce."""
        limits = _MIN_SAMPLING_MARGIN_RATIO * self.fixed_squared_margins
        is_noisy = self.sampling_squared_margins > limits
        return np.any(is_noisy & self.is_comparable & ~self.is_decided, axis=(0, 2, 3))


class _SequentialTest:
    """The state of one batch: its resolved pairs, and the longest prefix verified so far."""

    def __init__(self, procedure: SequentialProcedure, sampler: SharedCoalitionSampler) -> None:
        self._criterion = procedure.criterion
        self._design = procedure.design
        self._over = procedure.over
        self._variance_factor = procedure.variance_factor
        self._has_member_variance = bool(procedure.variance_factor)
        self._sampler = sampler
        n_rows, n_features = sampler.is_active.shape
        self._outcome = RankingOutcome.create_unverified(sampler.game, n_rows, self._criterion.k)
        # Entry (row, i, j) is true once feature i is resolved as above feature j.
        tracked_feature_count = n_features if sampler.schedule.is_sampled else 0
        self._is_resolved = np.zeros((n_rows, tracked_feature_count, n_features), bool)
        self._tiers = np.full((n_rows, n_features), _TIER_UNRESOLVED, np.intp)
        self._z, self._t = self._compute_critical_values()

    def _compute_critical_values(self) -> tuple[float, float]:
        """Return z for the sampling variance, and t for the variance that draws cannot reduce."""
        schedule = self._sampler.schedule
        alpha = self._criterion.alpha
        sampling_fraction = 1.0
        if self._has_member_variance:
            sampling_fraction = _SAMPLING_ALPHA_FRACTION if schedule.is_sampled else 0.0
        z = compute_analysis_threshold(alpha, 1)
        t = z
        if schedule.is_sampled:
            n_analyses = len(schedule.analysis_sample_sizes)
            z = compute_analysis_threshold(alpha * sampling_fraction, n_analyses)
        if self._has_member_variance:
            tail_probability = alpha * (1 - sampling_fraction) / 2
            t = -stdtrit(self._design.compute_degrees_of_freedom(self._over), tail_probability)
        return z, t

    def run_analyses(self) -> RankingOutcome:
        """Sample and test until every row has stopped."""
        sampler = self._sampler
        outcome = self._outcome
        sample_sizes = sampler.schedule.analysis_sample_sizes
        sampler.run_interim_analyses(
            np.arange(len(sampler.batch)), sample_sizes, self._analyze_rows
        )
        outcome.member_values = sampler.member_values
        values = sampler.game.member_weights.compute_mean(sampler.member_values)
        outcome.standard_error = sampler.game.background.compute_standard_error(
            values, sampler.variances + sampler.excess_variances
        )
        if not sampler.is_exact.all():
            replicate_bounds = np.where(sampler.is_exact, 0, sampler.replicate_bound)[:, None]
            outcome.tail_allowance = replicate_bounds / (
                2 * np.maximum(sampler.entry_draw_counts, 1)
            )
        outcome.n_analyses = len(sample_sizes)
        outcome.n_evaluations = sampler.n_evaluations
        outcome.methods = sampler.methods
        return outcome

    def _analyze_rows(self, rows: Indices) -> Indices:
        """Run one interim analysis of `rows`, and return those that need more draws."""
        sampler = self._sampler
        game = sampler.game
        is_exact = sampler.is_exact[rows]
        # Exact values supersede whatever sampling had resolved.
        self._tiers[rows[is_exact]] = _TIER_UNRESOLVED
        self._is_resolved[rows[is_exact]] = False
        sampler.is_active[rows[is_exact]] = True

        member_values = sampler.member_values[:, rows]
        values = game.member_weights.compute_mean(member_values)
        retrained_values = game.member_weights.select_retrained(member_values)
        inference = AttributionInference(
            values,
            retrained_values,
            np.zeros_like(values),
            self._design,
            self._over,
            reference_values=game.member_weights.select_reference(member_values),
            value_frequencies=sampler.batch.value_frequencies[rows],
        )
        order = self._criterion.sort_features(values, self._tiers[rows])
        comparison = inference.compare_features(self._criterion, order, game.tie_tolerance)

        # More draws cannot reduce the variance from the background's selection or from retraining.
        background_variances = game.background.estimate_variance(values)
        fixed_variances = comparison.compute_variances(
            background_variances + sampler.excess_variances[rows]
        )
        if self._has_member_variance:
            fixed_variances += inference.compute_difference_variances(comparison)
        fixed_squared_margins = self._t**2 * fixed_variances
        if is_exact.all():
            self._record_ranks(rows, comparison, comparison.find_significant(fixed_squared_margins))
            return rows[:0]

        sampling_variances = self._compute_sampling_variances(rows, comparison)
        sampling_squared_margins = self._z**2 * sampling_variances
        is_active = sampler.is_active[rows]
        is_comparable = comparison.select_top_features(is_active)[:, :, None] & is_active[:, None]
        resolution_t = self._t + _RESOLUTION_MARGIN
        resolution_z = self._z + _RESOLUTION_MARGIN
        is_newly_resolved = is_comparable & comparison.find_significant(
            resolution_t**2 * fixed_variances + resolution_z**2 * sampling_variances
        )
        is_decided = self._resolve_pairs(rows, comparison, is_newly_resolved)
        is_significant = is_comparable & comparison.find_significant(
            fixed_squared_margins + sampling_squared_margins
        )
        self._record_ranks(rows, comparison, is_decided | is_significant)

        test = _InterimTest(
            comparison,
            fixed_squared_margins,
            sampling_squared_margins,
            sampling_variances,
            is_comparable,
            is_decided,
        )
        is_continued, has_draws_left = self._apply_stopping_rule(rows, test)
        if self._has_member_variance:
            is_incomplete = ~is_exact & (self._outcome.n_verified[rows] < self._criterion.k)
            has_noisy_sign = self._find_noisy_signs(rows, comparison, values, retrained_values)
            is_continued |= is_incomplete & has_draws_left & has_noisy_sign
        return rows[is_continued]

    def _apply_stopping_rule(self, rows: Indices, test: _InterimTest) -> tuple[Mask, Mask]:
        """Return whether more draws could verify more ranks of each row, and whether any are left.

        A row that could verify more, but has no draws left, is solved exactly if it can be.
        """
        n_verified = self._outcome.n_verified[rows]
        is_improvable = ~self._sampler.is_exact[rows]
        is_improvable &= test.count_reachable_ranks(np.zeros(len(rows))) > n_verified
        if test.fixed_squared_margins.any():
            is_improvable &= test.find_noisy_rows()
        is_solvable, has_draws_left, min_variance_fractions = self._assess_budget(rows)
        is_within_budget = test.count_reachable_ranks(min_variance_fractions) > n_verified
        is_continued = is_improvable & has_draws_left & is_within_budget

        is_enumerated = is_improvable & is_solvable & ~has_draws_left
        self._outcome.out_of_budget[rows] = is_improvable & ~is_continued & ~is_enumerated
        if is_enumerated.any():
            self._sampler.enumerate_rows(rows[is_enumerated])
            self._analyze_rows(rows[is_enumerated])
        return is_continued, has_draws_left

    def _compute_sampling_variances(self, rows: Indices, comparison: RankComparison) -> Floats:
        """Return the differences' sampling variances, allowing for an unobserved replicate."""
        sampler = self._sampler
        draw_counts = np.where(sampler.is_exact[rows], np.inf, sampler.n_draws[rows])
        covariances = sampler.compute_covariances(rows, comparison.top_features)
        tail_variances = comparison.compute_tail_variance(
            sampler.replicate_bound[rows], draw_counts
        )
        return comparison.compute_variances(sampler.variances[rows], covariances) + tail_variances

    def _assess_budget(self, rows: Indices) -> tuple[Mask, Mask, Floats]:
        """Return whether each row can still be solved exactly, and whether it can be sampled.

        The third array is the smallest fraction of its sampling variance that either could leave.
        """
        sampler = self._sampler
        remaining_evaluations = sampler.remaining_evaluations[rows]
        draw_counts = sampler.n_draws[rows]
        max_draws = sampler.schedule.analysis_sample_sizes[-1]
        is_solvable = sampler.exact_costs[rows] <= remaining_evaluations
        has_draws_left = ~sampler.is_out_of_budget[rows] & (draw_counts < max_draws)
        extra_draws = np.where(has_draws_left, remaining_evaluations, 0) / MIN_DRAW_COST
        variance_fractions = draw_counts / (draw_counts + _DRAW_COUNT_EPSILON + extra_draws)
        return is_solvable, has_draws_left, np.where(is_solvable, 0, variance_fractions)

    def _find_noisy_signs(
        self, rows: Indices, comparison: RankComparison, values: Floats, retrained_values: Floats
    ) -> Mask:
        """Mark the rows in which sampling error might leave a top feature's sign unverified."""
        sampler = self._sampler
        draw_counts = sampler.n_draws[rows, None]
        magnitudes = np.abs(values)
        tail_margins = self._z**2 * sampler.replicate_bound[rows, None] / (2 * draw_counts)
        sampling_margins = self._z * np.sqrt(sampler.variances[rows]) + tail_margins
        member_variances = compute_member_variance(retrained_values, self._design.weights)
        is_verifiable = magnitudes**2 > self._t**2 * self._variance_factor * member_variances
        is_noisy = sampling_margins > _MAX_RELATIVE_SIGN_MARGIN * magnitudes
        is_pending = sampler.is_active[rows] & is_verifiable & is_noisy
        is_pending &= draw_counts < _MAX_DRAWS_FOR_SIGNS
        return np.asarray(comparison.select_top_features(is_pending).any(axis=1))

    def _resolve_pairs(
        self, rows: Indices, comparison: RankComparison, is_newly_resolved: Mask
    ) -> Mask:
        """Stop sampling features with no unresolved pair, and mark the pairs that need no test."""
        k = self._criterion.k
        top_features = comparison.top_features
        self._is_resolved[rows[:, None], top_features] |= is_newly_resolved
        self._is_resolved[rows[:, None], top_features, top_features] = False
        is_resolved = self._is_resolved[rows]
        n_features = is_resolved.shape[1]

        # A candidate for the top k has fewer than k features resolved as above it.
        is_candidate = is_resolved.sum(axis=1) < k
        is_competitor = is_candidate[:, None] & ~is_resolved & ~np.eye(n_features, dtype=bool)
        is_inside = np.zeros_like(is_candidate)
        if self._criterion.guarantee == "set":
            is_inside = is_candidate & (is_competitor.sum(axis=2) < k)
        has_unresolved_pair = (is_competitor & ~is_resolved.transpose(0, 2, 1)).any(axis=2)
        self._sampler.is_active[rows] &= is_candidate & has_unresolved_pair & ~is_inside
        candidate_tiers = np.where(is_inside, _TIER_INSIDE, _TIER_UNRESOLVED)
        self._tiers[rows] = np.where(is_candidate, candidate_tiers, _TIER_OUTSIDE)

        is_below = comparison.select_top_features(is_resolved)
        if self._criterion.guarantee == "order":
            # A feature that is resolved as below a later top feature needs no direct comparison.
            is_below = np.logical_or.accumulate(is_below[:, ::-1], axis=1)[:, ::-1]
        is_top_inside = comparison.select_top_features(is_inside)
        is_decided = is_below | ~is_candidate[:, None] | is_top_inside[:, :, None]
        return is_decided & (top_features[:, :, None] != np.arange(n_features))

    def _record_ranks(
        self, rows: Indices, comparison: RankComparison, is_significant: Mask
    ) -> None:
        """Keep the order from the latest analysis among those with the longest verified prefix."""
        outcome = self._outcome
        n_verified, blocking = comparison.count_verified_ranks(is_significant)
        is_updated = (n_verified >= outcome.n_verified[rows]) | self._sampler.is_exact[rows]
        updated_rows = rows[is_updated]
        outcome.out_of_budget[rows] = False
        outcome.order[updated_rows] = comparison.top_features[is_updated]
        outcome.n_verified[updated_rows] = n_verified[is_updated]
        outcome.blocking[updated_rows] = blocking[is_updated]
