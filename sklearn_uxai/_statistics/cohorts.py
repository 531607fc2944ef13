"""Tests whether a metric is higher in one cohort of rows than in the other."""

from functools import lru_cache

import numpy as np
from scipy.special import ndtr

from sklearn_uxai._typing import Floats, Mask

# The cost of a permutation test grows with the number of distinct values, and the normal
# approximation improves. tests/results/test_quality.py checks the test's size.
_MAX_PERMUTATION_LEVELS = 300
# With the observed statistic, this makes the smallest p-value 1e-4.
_N_PERMUTATIONS = 9999
# Values that differ only by their order of summation agree to this many decimals, after scaling.
_TIE_DECIMALS = 12
# Avoids a division by zero if every value is zero.
_MIN_SCALE = 1e-300


def compute_rank_sum_test(values: Floats, is_in_cohort: Mask) -> tuple[float, float]:
    """Return the rank-biserial correlation, and the one-sided Mann-Whitney p-value.

    With few distinct values, as for a metric that is nearly always 1, the normal
    approximation rejects far too often. A permutation test is then used instead.
    """
    _, level_indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    n_rows = len(values)
    cohort_size = int(is_in_cohort.sum())
    pair_count = cohort_size * (n_rows - cohort_size)
    centered_ranks = np.cumsum(counts) - (counts + n_rows) / 2
    rank_sum = centered_ranks[level_indices[is_in_cohort]].sum()
    effect_size = 2 * rank_sum / pair_count
    if len(counts) <= _MAX_PERMUTATION_LEVELS:
        null_sums = _sample_null_rank_sums(tuple(counts), tuple(centered_ranks), cohort_size)
        return effect_size, (1 + np.count_nonzero(null_sums >= rank_sum)) / (1 + _N_PERMUTATIONS)
    variance = pair_count * (counts @ centered_ranks**2) / (n_rows * (n_rows - 1))
    # The 0.5 is a continuity correction.
    return effect_size, float(ndtr((0.5 - rank_sum) / np.sqrt(variance)))


@lru_cache(maxsize=8)
def _sample_null_rank_sums(
    counts: tuple[int, ...], ranks: tuple[float, ...], cohort_size: int
) -> Floats:
    """Return the rank sums of random cohorts. All features without ties reuse one cached result."""
    rng = np.random.default_rng(0)
    return rng.multivariate_hypergeometric(counts, cohort_size, _N_PERMUTATIONS) @ np.array(ranks)


def adjust_pvalues_holm(p_values: Floats) -> Floats:
    """Apply Holm's correction for multiple testing. NaN stays NaN, and does not count as a test."""
    order = np.argsort(p_values)
    factors = np.count_nonzero(~np.isnan(p_values)) - np.arange(len(order))
    return np.minimum(np.maximum.accumulate(p_values[order] * factors), 1)[np.argsort(order)]


def compare_cohort_values(values: Floats, is_uncertain: Mask, sign: float) -> dict[str, float]:
    """Summarize both cohorts, and test whether `sign * values` is higher in the uncertain one."""
    is_defined = ~np.isnan(values)
    summary: dict[str, float] = {}
    for name, is_in_cohort in (("certain", ~is_uncertain), ("uncertain", is_uncertain)):
        cohort_values = values[is_in_cohort & is_defined]
        summary[f"n_{name}"] = len(cohort_values)
        summary[f"mean_{name}"] = cohort_values.mean() if len(cohort_values) else np.nan
        summary[f"std_{name}"] = cohort_values.std(ddof=1) if len(cohort_values) > 1 else np.nan
    if not summary["n_certain"] or not summary["n_uncertain"]:
        return summary | {"effect_size": np.nan, "p_value": np.nan}
    scaled_values = values[is_defined] / max(np.abs(values[is_defined]).max(), _MIN_SCALE)
    effect_size, p_value = compute_rank_sum_test(
        sign * scaled_values.round(_TIE_DECIMALS), is_uncertain[is_defined]
    )
    return summary | {"effect_size": effect_size, "p_value": p_value}
