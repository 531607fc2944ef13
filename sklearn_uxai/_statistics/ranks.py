"""Compares the top features with all others, and counts the verified ranks.

No correction for the number of features or ranks is needed. The events "the first
error is this feature at this rank" are disjoint, and within each the probability that all
of its tests pass is at most that of one two-sided test.
"""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple, Self, TypedDict, TypeVar

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._statistics.members import (
    compute_member_covariance,
    compute_member_mean,
    compute_member_variance,
)
from sklearn_uxai._statistics.resampling import ResamplingDesign
from sklearn_uxai._typing import Floats, Indices, Mask

_ScalarT = TypeVar("_ScalarT", bound=np.generic)

# The documented meaning of k=None, if there are that many features.
_DEFAULT_K = 3
# Exceeds any margin. It is finite, so that multiplying it by zero does not give NaN.
_ALWAYS_SIGNIFICANT = np.finfo(np.float32).max


@dataclass(frozen=True)
class RankingCriterion:
    """What a ranking must verify: the order, or the set, of the top k features."""

    k: int
    alpha: float
    guarantee: str
    absolute: bool
    direction: str | None = None

    @classmethod
    def from_params(
        cls,
        k: object,
        alpha: object,
        guarantee: str,
        absolute: bool,
        n_features: int,
        direction: str | None = None,
    ) -> Self:
        """Validate a user's parameters, and build the criterion."""
        if k is not None and (not isinstance(k, Integral) or not 1 <= int(k) <= n_features):
            raise ValueError(
                f"k must be an integer from 1 to the {n_features} features, got k={k!r}."
            )
        if not isinstance(alpha, Real) or not 0 < float(alpha) < 1:
            raise ValueError(f"alpha must be strictly between 0 and 1, got alpha={alpha!r}.")
        if guarantee not in ("order", "set"):
            raise ValueError(f"guarantee must be 'order' or 'set', got guarantee={guarantee!r}.")
        if absolute not in (True, False):
            raise ValueError(f"absolute must be True or False, got absolute={absolute!r}.")
        if direction not in (None, "positive", "negative"):
            raise ValueError(
                f"direction must be None, 'positive' or 'negative', got direction={direction!r}."
            )
        return cls(
            k=min(_DEFAULT_K, n_features) if k is None else int(k),
            alpha=float(alpha),
            guarantee=guarantee,
            absolute=bool(absolute) and not direction,
            direction=direction,
        )

    def compute_importance(self, values: Floats) -> Floats:
        """Return the scores by which features are ranked."""
        if self.absolute:
            return np.abs(values)
        return -values if self.direction == "negative" else values

    def exclude_opposed(self, top_features: Indices, values: Floats) -> Indices:
        """Replace by -1 each of `top_features` whose value lacks the sign of `direction`."""
        has_requested_sign = (
            self.compute_importance(np.take_along_axis(values, top_features, axis=1)) > 0
        )
        return np.where(has_requested_sign | (self.direction is None), top_features, -1)

    def sort_features(self, values: Floats, tiers: Indices | None = None) -> Indices:
        """Order features by tier, and within a tier by decreasing importance."""
        keys = -self.compute_importance(values)
        return keys.argsort(kind="stable") if tiers is None else np.lexsort((keys, tiers))


class RankTestResult(NamedTuple):
    """The number of verified ranks, and the pair of features that blocks the next, or (-1, -1)."""

    n_verified: Indices
    blocking: Indices


class RankComparison:
    """The differences between each row's top k features and every feature.

    `differences` has the axes (test, row, top feature, feature), and a comparison is significant
    if all of its tests are. In absolute value, a top feature must exceed both its competitor and
    the competitor's negation, which keeps the test valid where a value is near zero. With a
    direction, it must exceed its competitor and zero. If `values` are those of one fit on all
    rows, the same tests apply to `retrained_mean` too.
    """

    def __init__(
        self,
        criterion: RankingCriterion,
        values: Floats,
        order: Indices,
        tie_tolerance: Floats | float,
        retrained_mean: Floats | None = None,
    ) -> None:
        self.criterion = criterion
        self.order = order
        self.top_features = order[:, : criterion.k]
        self._rows = np.arange(len(values))[:, None]

        top_values = self.select_top_features(values)[:, :, None]
        if criterion.absolute:
            top_signs = np.where(top_values < 0, -1.0, 1.0)
            signs = [-1.0, 1.0]
        else:
            top_signs = criterion.compute_importance(np.ones_like(top_values))
            signs = [-top_signs.flat[0]]
            if criterion.direction:
                signs.append(0.0)
        estimates = [values] if retrained_mean is None else [values, retrained_mean]
        self._competitor_signs = np.reshape(signs * len(estimates), (-1, 1, 1, 1))
        self._sign_products = top_signs * self._competitor_signs

        test_values = np.repeat(estimates, len(signs), axis=0)
        self.differences = (
            top_signs * test_values[:, self._rows, self.top_features, None]
            + self._competitor_signs * test_values[:, :, None]
            - tie_tolerance
        )
        # Retraining does not change that fit's differences, whose tests come first.
        test_indices = np.arange(len(test_values)).reshape(-1, 1, 1, 1)
        self._is_retrained = test_indices >= len(test_values) - len(signs)
        if criterion.direction:
            # A top feature's comparison with itself then tests only whether it exceeds zero.
            ranks = np.arange(criterion.k)
            self.differences[::2, self._rows, ranks, self.top_features] = _ALWAYS_SIGNIFICANT

    def select_top_features(self, array: NDArray[_ScalarT]) -> NDArray[_ScalarT]:
        """Select the top features from an `array` whose first axes are (row, feature)."""
        return array[self._rows, self.top_features]

    def compute_variances(
        self,
        feature_variances: Floats,
        top_covariances: Floats | float = 0.0,
        variances_as_top: Floats | None = None,
    ) -> Floats:
        """Return the differences' variances, given each feature's covariances with the top k.

        Where errors are skewed, `variances_as_top` replaces `feature_variances` for the top
        feature of each difference.
        """
        if variances_as_top is None:
            variances_as_top = feature_variances
        top_variances = self.select_top_features(variances_as_top)[:, :, None]
        competitor_variances = self._competitor_signs**2 * feature_variances[:, None]
        cross_terms = 2 * self._sign_products * top_covariances
        return np.maximum(top_variances + competitor_variances + cross_terms, 0)

    def _compute_replicate_variances(self, replicates: Floats, weights: Floats) -> Floats:
        """Return the differences' variances across (replicate, row, feature) `replicates`."""
        top_replicates = replicates[:, self._rows, self.top_features, None]
        covariances = compute_member_covariance(top_replicates, replicates[:, :, None], weights)
        return self.compute_variances(compute_member_variance(replicates, weights), covariances)

    def compute_retraining_variances(
        self, member_values: Floats, design: ResamplingDesign, over: str, extra_variances: Floats
    ) -> Floats:
        """Return the differences' variances over retraining, or over new training sets.

        The (row, feature) `extra_variances` are independent between features.
        """
        values, weights, factor = design.compute_replicates(member_values, over)
        independent_variances = self.compute_variances(
            design.get_background_variance(over) + extra_variances
        )
        member_variances = factor * self._compute_replicate_variances(values, weights)
        return (member_variances + independent_variances) * self._is_retrained

    def compute_tail_variance(
        self, replicate_bound: Floats | float, n_draws: Floats | Indices | float
    ) -> Floats:
        """Return the variance that unobserved replicates would add by canceling each difference."""
        tail_allowance = np.reshape(replicate_bound / (2 * n_draws), (-1, 1, 1))
        return tail_allowance * np.maximum(self.differences, 0)

    def find_significant(
        self, squared_margins: Floats | float, allowance: Floats | float = 0.0
    ) -> Mask:
        """Mark where a top feature leads by more than the margin. A tie or a NaN never does."""
        return (self.differences + allowance > np.sqrt(squared_margins)).all(axis=0)

    def count_verified_ranks(self, is_significant: Mask) -> RankTestResult:
        """Count the top features that exceed all lower-ranked features, or all outside the set."""
        k = self.criterion.k
        n_features = is_significant.shape[2]
        is_set = self.criterion.guarantee == "set"
        # Each top feature is compared with the features that rank below its entry here.
        last_exempt_ranks = np.full(k, k - 1) if is_set else np.arange(k)
        is_significant = np.take_along_axis(is_significant, self.order[:, None], axis=2)
        is_failure = ~is_significant & (np.arange(n_features) > last_exempt_ranks[:, None])
        if self.criterion.direction and k == n_features:
            # These ranks have no competitor whose comparison would verify their sign.
            ranks = np.flatnonzero(last_exempt_ranks == k - 1)
            is_failure[:, ranks, ranks] = ~is_significant[:, ranks, ranks]

        is_rank_blocked = np.asarray(is_failure.any(axis=2))
        is_row_blocked = np.asarray(is_rank_blocked.any(axis=1))
        if is_set:
            blocked_ranks = k - 1 - is_rank_blocked[:, ::-1].argmax(axis=1)
        else:
            blocked_ranks = is_rank_blocked.argmax(axis=1)
        competitor_ranks = is_failure[self._rows[:, 0], blocked_ranks].argmax(axis=1)
        blocking_pairs = self.order[self._rows, np.column_stack([blocked_ranks, competitor_ranks])]
        return RankTestResult(
            n_verified=np.where(is_row_blocked, 0 if is_set else blocked_ranks, k),
            blocking=np.where(is_row_blocked[:, None], blocking_pairs, -1),
        )


def compute_agreement(
    criterion: RankingCriterion, member_values: Floats, weights: Floats
) -> Floats:
    """Return the fraction of members whose top k equals that of the other members' mean."""
    if len(weights) == 1:
        return np.full(member_values.shape[1], np.nan)

    def find_top_features(values: Floats) -> Indices:
        values = values.reshape(-1, member_values.shape[2])
        top_features = criterion.exclude_opposed(
            criterion.sort_features(values)[:, : criterion.k], values
        )
        return np.sort(top_features, axis=1) if criterion.guarantee == "set" else top_features

    mean = compute_member_mean(member_values, weights)
    weights = weights[:, None, None]
    leave_one_out_means = mean + (mean - member_values) * weights / (1 - weights)
    is_equal = find_top_features(member_values) == find_top_features(leave_one_out_means)
    return is_equal.all(axis=1).reshape(member_values.shape[:2]).mean(axis=0)


def compute_verified_ranks(
    order: Indices, n_verified: Indices, guarantee: str, n_features: int
) -> Indices:
    """Return each feature's verified rank, or 0. The features of a verified set all get k."""
    top_ranks = np.arange(1, order.shape[1] + 1)
    ranks = np.zeros((len(order), n_features), np.intp)
    rows, columns = np.nonzero(top_ranks <= n_verified[:, None])
    ranks[rows, order[rows, columns]] = top_ranks[-1] if guarantee == "set" else top_ranks[columns]
    return ranks


def compute_implied_intervals(
    order: Indices, n_verified: Indices, guarantee: str, n_features: int
) -> Indices:
    """Return each feature's best and worst rank, as implied by the verified ranks alone."""
    ranks = compute_verified_ranks(order, n_verified, guarantee, n_features)
    is_verified = ranks > 0
    best_ranks = np.where(is_verified, 1 if guarantee == "set" else ranks, n_verified[:, None] + 1)
    worst_ranks = np.where(is_verified, ranks, n_features)
    return np.stack([best_ranks, worst_ranks], axis=2)


class UnclaimedFields(TypedDict):
    """The fields of a ranking that have default values if only its verified ranks are known."""

    low: Floats
    high: Floats
    feature_values: Floats
    rank_interval: Indices
    sign_verified: Mask
    replication: Floats


class PredictionFields(TypedDict):
    """The fields of a ranking that describe the model's output for each row."""

    predictions: Floats
    base_values: Floats
    novel: Mask


def create_unknown_predictions(row_count: int) -> PredictionFields:
    """Return those fields for a ranking that is not of rows, or that did not store them."""
    return PredictionFields(
        predictions=np.full(row_count, np.nan),
        base_values=np.full(row_count, np.nan),
        novel=np.zeros(row_count, bool),
    )


def create_unclaimed_fields(
    order: Indices, n_verified: Indices, guarantee: str, n_features: int
) -> UnclaimedFields:
    """Return the fields of a ranking that makes no claim beyond its verified ranks."""
    shape = (len(order), n_features)
    return UnclaimedFields(
        low=np.full(shape, np.nan),
        high=np.full(shape, np.nan),
        feature_values=np.full(shape, np.nan),
        rank_interval=compute_implied_intervals(order, n_verified, guarantee, n_features),
        sign_verified=np.zeros(shape, bool),
        replication=np.full(order.shape, np.nan),
    )
