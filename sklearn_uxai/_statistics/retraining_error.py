"""The error that retraining causes in a mean of attributions over rows."""

from typing import NamedTuple, Self

import numpy as np

from sklearn_uxai._statistics.member_error import MemberError
from sklearn_uxai._statistics.members import compute_member_mean
from sklearn_uxai._statistics.resampling import ResamplingDesign
from sklearn_uxai._typing import Floats

# The fraction of a row's omission variance that remains in a mean over rows. It is partly the
# chance in that row's own variance. benchmarks/few_events.py checks the coverage.
_SHARED_OMISSION_FRACTION = 0.25


class RetrainingDeviations(NamedTuple):
    """The deviations that retraining causes in the mean of (member, row, feature) values."""

    deviations: Floats  # (replicate, row, feature), whose squares sum to a variance
    inflation: Floats  # (row, feature): what that error adds to the square of the mean
    pair_products: Floats  # (pair, row, feature), each unbiased for that square; or no pairs

    @classmethod
    def from_members(cls, member_values: Floats, design: ResamplingDesign, over: str) -> Self:
        """Compute the deviations. Half of a pair's difference errs as a fit on all rows does."""
        if over == "sampling":
            shape = member_values.shape[1:]
            return cls(np.zeros((0, *shape)), np.zeros(shape), np.zeros((0, *shape)))
        mean = compute_member_mean(member_values, design.weights)
        if over == "data" and design.n_pairs > 1:
            left_values = member_values[:-1:2]
            right_values = member_values[1::2]
            half_differences = (left_values - right_values) / 2
            pair_deviations = (left_values + right_values) / 2 - mean
            within_pair_variance = np.square(half_differences).mean(axis=0)
            inflation = within_pair_variance - np.square(pair_deviations).mean(axis=0)
            scale = np.sqrt(design.pair_factor / len(half_differences))
            return cls(half_differences * scale, inflation, left_values * right_values)
        values, weights, factor = design.compute_replicates(member_values, over)
        scales = np.sqrt(factor * weights / (1 - weights @ weights))
        deviations = (values - mean) * scales[:, None, None]
        return cls(deviations, np.square(deviations).sum(axis=0), deviations[:0])


class DeviationSums(NamedTuple):
    """Weighted sums of a `RetrainingDeviations` over rows, which are additive across batches."""

    projections: Floats  # (replicate, feature): the deviations, projected on the values' signs
    products: Floats  # (feature, replicate, replicate)
    inflation: Floats  # (feature,)
    pair_products: Floats  # (pair, feature)

    @classmethod
    def from_deviations(
        cls, row_deviations: RetrainingDeviations, signs: Floats, row_weights: Floats
    ) -> Self:
        """Sum `row_deviations` over rows, given the (row, feature) `signs` of the values."""
        deviations = np.ascontiguousarray(row_deviations.deviations.transpose(2, 0, 1))
        projections = np.einsum("jki,ij->kj", deviations, signs * row_weights[:, None])
        products = (deviations * row_weights) @ deviations.transpose(0, 2, 1)
        return cls(
            projections,
            products,
            row_weights @ row_deviations.inflation,
            row_weights @ row_deviations.pair_products,
        )

    def add_sums(self, other: "DeviationSums") -> "DeviationSums":
        """Add the sums of other rows."""
        return DeviationSums(*map(np.add, self, other))

    def compute_squared_covariance(self) -> Floats:
        """Return the sum, over all pairs of rows, of their errors' squared covariance.

        Twice that sum is the variance of a useless feature's mean square. If only a few members use
        the feature, the pairs' estimates of that square show a larger one.
        """
        n_replicates = self.products.shape[1]
        squares = np.square(self.products)
        off_diagonal_sums = squares.sum(axis=(1, 2)) - squares.trace(axis1=1, axis2=2)
        squared_covariance = off_diagonal_sums * n_replicates / max(n_replicates - 1, 1)
        if not (n_pairs := len(self.pair_products)):
            return squared_covariance
        return np.maximum(squared_covariance, self.pair_products.var(axis=0, ddof=1) / n_pairs / 2)


class RetrainingError(NamedTuple):
    """The error that retraining causes in a mean over rows.

    See `DeviationSums` for `squared_covariance` and `inflation`, and `ImportanceEstimate` for
    `terms`.
    """

    variance: Floats
    squared_covariance: Floats
    inflation: Floats
    terms: Floats

    def add_missing_variance(self, member_error: MemberError, row_weights: Floats) -> Self:
        """Add the variance that the members miss, as far as it does not cancel between rows."""
        omission_variance = _SHARED_OMISSION_FRACTION * member_error.omission_variance
        missing_variance = np.maximum(member_error.rare_value_variance, omission_variance)
        missing_std = row_weights @ np.sqrt(missing_variance)
        # Only a rare value's missing variance can make a useless feature look important.
        null_std = np.sqrt(self.squared_covariance.clip(min=0))
        null_std += row_weights @ member_error.rare_value_variance
        return self._replace(
            variance=self.variance + missing_std**2, squared_covariance=null_std**2
        )
