"""Tests whether a training procedure gives a feature no systematic effect.

Under the null hypothesis, the feature's attribution in every row has mean zero over new training
sets. The mean square of the members' mean is then all error, and is compared with that error's
variance. If all rows err together, as for a linear model, the ratio is the square of Student's t.
Errors that differ between rows average out, which only shortens the ratio's tail.

An importance's interval is not inverted, since its normal approximation to a square fails in the
far tail that thousands of tests reach. benchmarks/wide.py checks the false discovery rate.
"""

from dataclasses import replace

import numpy as np
from scipy.special import stdtr
from scipy.stats import false_discovery_control

from sklearn_uxai._statistics.resampling import ResamplingDesign
from sklearn_uxai._typing import Floats

# A root mean square below this fraction of the largest may be rounding error, on which all members
# can agree.
_RELATIVE_ROUNDING_ERROR = 1e-9
# The degrees of freedom are a smooth function of the pair ratio, which few points interpolate.
_PAIR_RATIO_GRID_SIZE = 9


def compute_no_effect_pvalues(
    mean_squares: Floats,
    member_variance: Floats,
    inflation: Floats,
    extra_variance: Floats,
    design: ResamplingDesign,
) -> Floats:
    """Return a p-value for each feature. Every array is a mean over rows.

    `inflation` is as in `RetrainingDeviations`, and `extra_variance` is what the members omit.
    """
    # The design's factor is precise, but is shared by all features. It is too small for one that
    # the model fits more linearly than the rest, whose own pairs then show a larger variance.
    retraining_variance = np.maximum(
        design.compute_variance_factor("data") * member_variance, inflation
    )
    rounding_variance = _RELATIVE_ROUNDING_ERROR**2 * mean_squares.max(initial=0)
    variance = retraining_variance + extra_variance + rounding_variance
    ratios = np.divide(mean_squares, variance, out=np.zeros_like(variance), where=variance > 0)
    degrees_of_freedom = _compute_degrees_of_freedom(member_variance, inflation, design)
    pvalues = 2 * stdtr(degrees_of_freedom, -np.sqrt(ratios))
    # Where errors average out, the ratio is near 1, and its distribution there is not Student's.
    return np.where(ratios > 1, pvalues, 1.0)


def _compute_degrees_of_freedom(
    member_variance: Floats, inflation: Floats, design: ResamplingDesign
) -> Floats | float:
    """Return the design's degrees of freedom, or fewer for a feature with a lower pair ratio."""
    if design.n_pairs < 2:
        return design.compute_degrees_of_freedom("data")
    # These are the sum and the difference of the variances within and between pairs.
    sums = member_variance * (1 - design.weights @ design.weights)
    pair_ratios = np.divide(
        sums - inflation, sums + inflation, out=np.ones_like(sums), where=sums + inflation > 0
    )
    grid = np.linspace(0, design.pair_ratio, _PAIR_RATIO_GRID_SIZE)
    grid_degrees = [replace(design, pair_ratio=x).compute_degrees_of_freedom("data") for x in grid]
    return np.interp(pair_ratios, grid, grid_degrees)


def combine_pvalues(pvalues: Floats) -> Floats:
    """Return Simes' p-value for the hypothesis that all of those along the first axis are true."""
    return compute_qvalues(pvalues.T).min(axis=1)


def compute_qvalues(pvalues: Floats) -> Floats:
    """Return Benjamini and Hochberg's adjusted p-values along the last axis, or NaN for NaN."""
    if np.isnan(pvalues).any():
        return np.full_like(pvalues, np.nan)
    return false_discovery_control(pvalues, axis=-1).reshape(pvalues.shape)
