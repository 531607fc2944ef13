"""Intervals for the ranks of importances, from Simes' test of each feature's comparisons.

A feature's worst rank is 1 plus the number of competitors that are at least as important. That
count is bounded without naming them: if it were r, then by Simes' inequality it is improbable that
a fraction f of those r comparisons is significant at the level `f * alpha`. So the level needs no
division by the number of features, and no far tail of a distribution decides a rank. This is
Hommel's bound on the number of true null hypotheses. The best rank is bounded in the same way.

The inequality holds for positively dependent tests, and a feature's comparisons share its own
error. benchmarks/wide.py and benchmarks/importance.py check the coverage.
"""

import numpy as np

from sklearn_uxai._statistics.importance import ImportanceEstimate, compute_difference_margin
from sklearn_uxai._typing import Floats, Indices, Mask

# Bounds the cost of pairwise comparisons. Other features get wider, but valid, rank intervals.
_MAX_TOP_FEATURES = 100
# Importances that differ by less than this fraction of the largest are tied.
_RELATIVE_TIE_TOLERANCE = 1e-9
# The fractions of alpha at which comparisons are tested. Any set is valid, and each costs a pass.
# Smaller ones, such as Bonferroni's, gain little over these.
_LEVEL_FRACTIONS = (1, 3 / 4, 1 / 2, 1 / 4, 1 / 8, 1 / 32, 1 / 256)


def compute_rank_intervals(estimate: ImportanceEstimate, alpha: float) -> Indices:
    """Return each feature's best and worst rank, which cover with probability `1 - alpha`."""
    n_competitors = len(estimate.values) - 1
    top_features = np.argsort(-estimate.values, kind="stable")[:_MAX_TOP_FEATURES]
    candidates = estimate.candidates or (estimate,)
    correlations = [candidate.compute_correlations(top_features) for candidate in candidates]
    # Bonferroni's fraction is included, so that no interval is wider than by his correction.
    min_fraction = 1 / max(n_competitors, 1)
    fractions = np.unique(np.clip([*_LEVEL_FRACTIONS, 0], min_fraction, 1))
    tie_tolerance = _RELATIVE_TIE_TOLERANCE * np.abs(estimate.values).max()
    unresolved_counts = []
    for fraction in fractions:
        probability = 1 - fraction * alpha / 2
        is_significant = np.logical_and.reduce(
            [
                _compare_pairs(candidate, top_features, correlation, probability, tie_tolerance)
                for candidate, correlation in zip(candidates, correlations, strict=True)
            ]
        )
        n_above, n_below = _count_disjoint_intervals(estimate, probability, tie_tolerance)
        n_above = np.maximum(n_above, is_significant.sum(axis=0))
        n_below[top_features] = np.maximum(n_below[top_features], is_significant.sum(axis=1))
        unresolved_counts.append(n_competitors - np.array([n_above, n_below]))
    max_below, max_above = bound_null_count(np.array(unresolved_counts), fractions, n_competitors)
    return np.column_stack([1 + n_competitors - max_below, 1 + max_above])


def bound_null_count(unresolved_counts: Indices, fractions: Floats, n_tests: int) -> Indices:
    """Return an upper confidence bound on the number of true null hypotheses among `n_tests`.

    `unresolved_counts[i]` tests are not significant at `fractions[i]` times the error rate. Of r
    true hypotheses, at least `r - count` are then significant, which rejects r if that is
    `fraction * r` or more.
    """
    complements = 1 - fractions.reshape(-1, *[1] * (unresolved_counts.ndim - 1))
    with np.errstate(divide="ignore", invalid="ignore"):
        bounds = np.ceil(unresolved_counts / complements) - 1
    bounds[unresolved_counts == 0] = 0
    return bounds.min(axis=0).clip(max=n_tests).astype(np.intp)


def _compare_pairs(
    estimate: ImportanceEstimate,
    top_features: Indices,
    correlations: Floats,
    probability: float,
    tie_tolerance: float,
) -> Mask:
    """Mark where each of `top_features` is significantly more important than each feature."""
    values = estimate.values
    lower_margins, upper_margins = estimate.errors.compute_margins(values, probability)
    margins = compute_difference_margin(
        lower_margins[top_features, None] + tie_tolerance, upper_margins, correlations
    )
    return values[top_features, None] - values > np.maximum(margins, tie_tolerance)


def _count_disjoint_intervals(
    estimate: ImportanceEstimate, probability: float, tie_tolerance: float
) -> tuple[Indices, Indices]:
    """Count the intervals that lie wholly above each feature's, and those wholly below it."""
    lower_margins, upper_margins = estimate.errors.compute_margins(estimate.values, probability)
    low = estimate.values - lower_margins - tie_tolerance
    high = estimate.values + upper_margins
    n_above = len(low) - np.searchsorted(np.sort(low), high, side="right")
    return n_above, np.searchsorted(np.sort(high), low)
