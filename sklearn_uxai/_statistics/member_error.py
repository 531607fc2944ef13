"""The errors of the members' mean that the variance across members does not show.

Members are fitted on subsamples, so their mean can be biased for a fit on all rows. The reference
model, which is one such fit, measures that bias. Members also share one training set, so they agree
on whatever it lacks, such as a positive outcome among the rows with a rare value. Their variance
then needs a floor.

benchmarks/members.py and benchmarks/few_events.py check the constants here by the coverage and the
width of intervals.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from sklearn_uxai._statistics.resampling import ResamplingDesign
from sklearn_uxai._typing import Floats, Mask

# The reference model differs from the members' mean by chance too. A squared difference counts as
# bias to the extent that it exceeds this multiple of the variance of that chance.
_CHANCE_VARIANCE_MULTIPLE = 2.0
# The weight of a rare value's expected variance against its measured one, in degrees of freedom.
_PRIOR_DEGREES_OF_FREEDOM = 4.0
# The variance of a feature that no member uses, relative to the mean over the row's features.
_UNUSED_VARIANCE_FRACTION = 0.05
# A smaller fraction of that mean is the square of a rounding error.
_UNUSED_TOLERANCE = 1e-20
# The weight of that mean in a smaller variance, for a model whose fits share no variance.
_POOLING_EXPONENT = 0.9
# The numbers of rows, from either end of a column, within which a value counts as rare.
_TAIL_COUNTS = (1, 2, 4, 8)
# Residuals with a lower kurtosis give a reliable variance even from a few rows. A normal's is 3.
_MIN_HEAVY_TAIL_KURTOSIS = 6.0
# A model whose fits have less specific variance is nearly linear in its targets, and so fits a
# column's tails from all rows.
_MIN_LOCAL_VARIANCE_FRACTION = 0.15


def select_tail_fractions(design: ResamplingDesign) -> Floats:
    """Return the fractions of rows at a column's ends that are rare values for a regressor.

    Trees fit such a value from the few rows near it, which usually lack the largest residuals.
    """
    has_heavy_tails = design.residual_kurtosis >= _MIN_HEAVY_TAIL_KURTOSIS
    is_local = design.specific_variance_fraction >= _MIN_LOCAL_VARIANCE_FRACTION
    fractions = np.array(_TAIL_COUNTS if has_heavy_tails and is_local else []) / design.n_units
    return fractions[fractions < 0.5]


def compute_residual_moments(
    outputs: Floats, targets: Floats | Mask, is_out_of_bag: Mask
) -> tuple[float, float]:
    """Return the variance and the kurtosis of the out-of-bag residuals, pooled over outputs.

    `outputs` are (member, row, output), `targets` (row, output) and `is_out_of_bag` (member, row).
    """
    row_weights = is_out_of_bag | ~is_out_of_bag.any(axis=0)
    predictions = np.einsum("mi,mio->io", row_weights / row_weights.sum(axis=0), outputs)
    residuals = targets[:, : outputs.shape[2]] - predictions
    squares = np.square(residuals - residuals.mean(axis=0))
    variance = float(squares.mean())
    if not 0 < variance < np.inf:
        return 0.0, 1.0
    return variance, float(np.square(squares / variance).mean())


class MemberError(NamedTuple):
    """The errors of (row, feature) attributions, apart from the variance across members.

    Attributes
    ----------
    difference : ndarray
        The reference model's values, minus the members' mean.
    chance_variance : ndarray
        The variance of that difference if the members have no bias. It is the part of a fit's
        variance that is specific to it, which is zero for a linear model.
    rare_value_variance : ndarray
        The variance that the members miss because few training rows share the feature's value.
    omission_variance : ndarray
        The variance that they miss by agreeing to omit a feature that another training set favors.
    """

    difference: Floats
    chance_variance: Floats
    rare_value_variance: Floats
    omission_variance: Floats

    @classmethod
    def from_moments(
        cls,
        member_mean: Floats,
        member_variance: Floats,
        reference_values: Floats,
        value_frequencies: Floats,
        design: ResamplingDesign,
    ) -> Self:
        """Estimate the errors of claims about new data."""
        variance = design.compute_variance_factor("data") * member_variance
        chance_variance = design.specific_variance_fraction * member_variance
        omission_variance = _compute_omission_variance(variance, chance_variance, design)
        rare_value_variance = _compute_rare_value_variance(
            member_mean, variance, value_frequencies, design
        )
        can_be_nonzero = ~np.isnan(value_frequencies)
        return cls(
            reference_values - member_mean,
            chance_variance,
            np.where(can_be_nonzero, rare_value_variance, 0),
            np.where(can_be_nonzero, omission_variance, 0),
        )

    @classmethod
    def create_zero(cls, shape: tuple[int, ...]) -> Self:
        """Return the error of values that are not compared with a fit on all rows."""
        return cls(*[np.broadcast_to(0.0, shape)] * len(cls._fields))

    @property
    def missing_variance(self) -> Floats:
        """What the members' mean varies by over training sets, beyond what the members show."""
        return np.maximum(self.rare_value_variance, self.omission_variance)

    @property
    def bias(self) -> Floats:
        """The part of each `difference` that chance does not explain."""
        chance_square = _CHANCE_VARIANCE_MULTIPLE * self.chance_variance
        excess_square = (np.square(self.difference) - chance_square).clip(min=0)
        return np.sign(self.difference) * np.sqrt(excess_square)

    def estimate_pooled_bias(self, row_weights: Floats) -> Floats:
        """Return `bias` with one shrinkage factor for each feature, for a mean over rows."""
        mean_squares = row_weights @ np.square(self.difference)
        chance_squares = _CHANCE_VARIANCE_MULTIPLE * row_weights @ self.chance_variance
        chance_fractions = chance_squares / np.where(mean_squares > 0, mean_squares, np.inf)
        return self.difference * np.sqrt((1 - chance_fractions).clip(min=0))

    def select_entries(self, key: Any) -> "MemberError":
        """Return the errors at a NumPy index into (row, feature)."""
        return MemberError(*(array[key] for array in self))

    @property
    def mean_square(self) -> Floats:
        """What the bias and the missing variance add to the squared error of the members' mean."""
        return np.square(self.bias) + self.missing_variance


def _compute_omission_variance(
    variance: Floats, chance_variance: Floats, design: ResamplingDesign
) -> Floats:
    """Return what `variance` lacks, if the members under-use a feature that looks weak by chance.

    Trees then rarely split on it, and agree. So a small variance is moved toward the mean over the
    row's features, on a log scale, and further for a model whose fits are more random.

    With more features than rows, many members also miss a feature that a full fit finds. That fit
    then resembles a single member more than it does their mean.
    """
    mean_variance = variance.mean(axis=1, keepdims=True)
    exponent = _POOLING_EXPONENT * design.specific_variance_fraction
    pooled_variance = variance ** (1 - exponent) * mean_variance**exponent
    wide_data_weight = 1 / (1 + (design.n_units / variance.shape[1]) ** 2)
    shortfall = np.maximum(pooled_variance - variance, wide_data_weight * chance_variance)
    is_unused = variance <= _UNUSED_TOLERANCE * mean_variance
    return np.where(is_unused, _UNUSED_VARIANCE_FRACTION * mean_variance, shortfall)


def _compute_rare_value_variance(
    values: Floats, variance: Floats, frequencies: Floats, design: ResamplingDesign
) -> Floats:
    """Return what `variance` lacks, given how few training rows share each feature's value.

    The mean target of m rows differs from that of all n with the variance `noise * (1/m - 1/n)`.
    The members estimate it from those m rows alone, with `2m / (kurtosis - 1)` degrees of freedom.
    """
    if np.isnan(design.noise_variance):
        return np.zeros_like(variance)
    n_units = design.n_units
    counts = np.maximum(frequencies * n_units, 1)
    expected_variance = design.noise_variance * (1 / counts - 1 / n_units)
    expected_variance *= _compute_row_scales(variance, design)
    # A value's effect also scales with the few training values like it, as at the end of a tail.
    scale_variance = design.specific_variance_fraction * np.square(values) / counts
    expected_variance = np.maximum(expected_variance, scale_variance)
    # A model may shrink a rare value's effect, and its variance with it. The bound that this gives
    # is looser where the measured variance is less reliable.
    max_variance = np.square(values) + (1 + np.sqrt(design.residual_kurtosis)) * variance
    shortfall = (np.minimum(expected_variance, max_variance) - variance).clip(min=0)
    minority_counts = np.maximum(np.minimum(counts, n_units - counts), 1)
    prior_counts = _PRIOR_DEGREES_OF_FREEDOM * max(design.residual_kurtosis - 1, 0) / 2
    return shortfall * prior_counts**2 / (prior_counts**2 + minority_counts**2)


def _compute_row_scales(variance: Floats, design: ResamplingDesign) -> Floats | float:
    """Return by what factor a row's other features vary more than they do in a typical row.

    A probability near one half, for example, responds more to every coefficient than a small one.
    """
    if design.typical_variance is None:
        return 1.0
    typical_variance = design.compute_variance_factor("data") * design.typical_variance
    typical_sums = typical_variance.sum() - typical_variance
    row_sums = variance.sum(axis=1, keepdims=True) - variance
    return np.maximum(row_sums / np.where(typical_sums > 0, typical_sums, np.inf), 1)
