"""Means and variances across members, which are the first axis of every array."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._typing import Floats

# Below this size, a loop over members costs more than the arithmetic.
_MAX_VECTORIZED_ENTRIES = 2**13
# Probabilities that sum to 1 within this tolerance differ from it by float32 rounding only.
_PROBABILITY_SUM_TOLERANCE = 1e-5

ScalarT = TypeVar("ScalarT", bound=np.generic)


def compute_member_mean(values: Floats, weights: Floats) -> Floats:
    """Return the weighted mean, which for identical members is exactly their value."""
    if len(values) == 1:
        return values[0] + 0.0
    return _sum_over_members(
        lambda weight, x: weight * (x - values[0]), weights, [values], values[0]
    )


def _sum_over_members(
    compute_terms: Callable[..., Floats],
    weights: Floats,
    arrays: list[Floats],
    start: Floats | float = 0.0,
) -> Floats:
    """Return `start` plus each member's `compute_terms(weight, *arrays)`, added in their order.

    Small arrays take one pass, and large ones a pass for each member, which needs less memory.
    The order of the additions is the same, so that a row's sum does not depend on its batch.
    """
    if max(array.size for array in arrays) <= _MAX_VECTORIZED_ENTRIES:
        new_axes = (None,) * (arrays[0].ndim - weights.ndim)
        terms = compute_terms(weights[:, *new_axes], *arrays)
        terms[0] += start
        return np.add.accumulate(terms)[-1]
    member_terms = map(compute_terms, weights, *arrays)
    total = next(member_terms) + start
    for terms in member_terms:
        total += terms
    return total


def compute_mean_prediction(outputs: Iterable[NDArray[np.generic]], weights: Floats) -> Floats:
    """Return the weighted mean of a stream of (row, class) `outputs`. `weights` may differ by row.

    All code that picks the most probable class uses this function, because a different rounding
    error would break tied votes differently.
    """
    weighted_outputs = (
        output.astype(np.float64) * weight
        for output, weight in zip(outputs, weights[..., None], strict=True)
    )
    return np.asarray(sum(weighted_outputs))


def compute_member_covariance(left_values: Floats, right_values: Floats, weights: Floats) -> Floats:
    """Return the unbiased weighted covariance; NaN if only one member has weight."""
    if len(weights) == 1:
        return np.full(np.broadcast(left_values, right_values).shape[1:], np.nan)
    left_mean = compute_member_mean(left_values, weights)
    right_mean = left_mean
    if right_values is not left_values:
        right_mean = compute_member_mean(right_values, weights)
    total = _sum_over_members(
        lambda weight, left, right: weight * (left - left_mean) * (right - right_mean),
        weights,
        [left_values, right_values],
    )
    divisor = 1 - np.square(weights).sum(axis=0)
    return total / np.where(divisor > 0, divisor, np.nan)


def compute_member_variance(values: Floats, weights: Floats) -> Floats:
    """Return the unbiased weighted variance; NaN if only one member has weight."""
    return compute_member_covariance(values, values, weights)


def compute_disagreement(outputs: Floats, weights: Floats) -> Floats:
    """Return the variance of each row's prediction, or of its top class's probability."""
    top_classes = compute_mean_prediction(outputs, weights).argmax(axis=1)
    return compute_member_variance(outputs[:, np.arange(len(top_classes)), top_classes], weights)


def compute_confidence(mean_outputs: Floats) -> Floats:
    """Return each row's highest probability minus `1 / n_classes`; NaN for a regressor."""
    n_rows, n_classes = mean_outputs.shape
    if n_classes == 1:
        return np.full(n_rows, np.nan)
    return np.abs(mean_outputs.max(axis=1) - 1 / n_classes)


def renormalize_probabilities(probabilities: Floats) -> Floats:
    """Remove the float32 rounding error in averaged probabilities, about which metrics warn."""
    totals = probabilities.sum(axis=1, keepdims=True)
    return probabilities / np.where(np.abs(totals - 1) < _PROBABILITY_SUM_TOLERANCE, totals, 1)


@dataclass(frozen=True, eq=False)
class MemberWeights:
    """The members' weights in the mean and in the variance.

    Attributes
    ----------
    retrained : ndarray
        The weight of each member, apart from a deployed model.
    is_deployed : bool
        Whether a deployed model precedes those members. It then has all of the weight in the mean,
        and none in the variance.
    has_trailing_reference : bool
        Whether a model that was fitted on all rows follows those members. It has no weight.
    """

    retrained: Floats
    is_deployed: bool = False
    has_trailing_reference: bool = False

    @cached_property
    def for_mean(self) -> Floats:
        """Each member's weight in the mean."""
        return np.eye(len(self.retrained) + 1)[0] if self.is_deployed else self.for_variance

    @cached_property
    def for_variance(self) -> Floats:
        """Each member's weight in the variance."""
        return np.pad(self.retrained, (int(self.is_deployed), int(self.has_trailing_reference)))

    def compute_mean(self, member_values: Floats) -> Floats:
        """Return the weighted mean over the first axis, or the deployed model's values."""
        if self.is_deployed:
            return member_values[0] + 0.0
        return compute_member_mean(member_values, self.for_mean)

    def compute_variance(self, member_values: Floats) -> Floats:
        """Return the unbiased variance across the retrained members."""
        return compute_member_variance(member_values, self.for_variance)

    def compute_std(self, member_values: Floats) -> Floats:
        """Return the standard deviation across the retrained members."""
        return np.sqrt(self.compute_variance(member_values))

    def compute_covariance(self, left_values: Floats, right_values: Floats) -> Floats:
        """Return the unbiased covariance across the retrained members."""
        return compute_member_covariance(left_values, right_values, self.for_variance)

    def select_retrained(self, member_values: NDArray[ScalarT]) -> NDArray[ScalarT]:
        """Return `member_values` without the deployed or reference model's."""
        return member_values[int(self.is_deployed) :][: len(self.retrained)]

    def select_reference(self, member_values: Floats) -> Floats:
        """Return the values of the model that was fitted on all rows, or else the mean."""
        if self.has_trailing_reference:
            return member_values[-1]
        return self.compute_mean(member_values)

    def compute_reference_difference(self, member_values: Floats) -> Floats:
        """Return the values of `select_reference`, minus the mean of the retrained members."""
        retrained_mean = compute_member_mean(self.select_retrained(member_values), self.retrained)
        return self.select_reference(member_values) - retrained_mean
