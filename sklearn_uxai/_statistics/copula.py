"""Fits a Gaussian copula to weighted rows of numbers, category codes and missing values.

A column is split into *levels* and a *remainder*. The levels are values that many rows share:
categories, a missing value, or the zero of a zero-inflated amount. Each has an indicator dimension.
The remainder holds all other values. It has one dimension, the *score*: a value's rank, mapped to a
standard normal distribution. The copula is the mean and the covariance of all those dimensions.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri

from sklearn_uxai._typing import Floats, Indices

# A numeric column with no more distinct values than this is treated as categorical, since scores
# assume that ties are rare. benchmarks/conditional.py measures the error on such a column.
_MAX_DISCRETE_VALUES = 10
# In other numeric columns, a value this common is a level. Its tie would dominate the scores.
_MIN_NUMERIC_LEVEL_FRACTION = 0.25
# The association of a rarer category with other columns would be mostly noise.
_MIN_LEVEL_COUNT = 5
# Bounds the dimensions of one column. Less frequent categories share the remainder.
_MAX_LEVELS = 30
# The indicators of a column sum to 1, so their covariance is singular without this relative ridge.
_COVARIANCE_RIDGE = 1e-6
# Keeps normal quantiles finite.
_MIN_PROBABILITY = 1e-12
# Keeps differences of values finite when a column holds an infinity.
_MAX_MAGNITUDE = 1e300
# Scores are mapped back to values through a grid up to this magnitude, whose tail holds 3 in 10**6.
_MAX_GRID_SCORE = 4.5
# The grid then rounds a score by at most 0.002, and takes 8 kB for each column.
_GRID_SIZE = 2048


def add_ridge(covariance: Floats) -> Floats:
    """Return a positive definite version of a covariance matrix."""
    variances = covariance.diagonal()
    return covariance + np.diag(_COVARIANCE_RIDGE * np.where(variances > 0, variances, 1))


def _compute_normal_quantiles(probabilities: Floats) -> Floats:
    return ndtri(probabilities.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY))


@dataclass(frozen=True, eq=False)
class ColumnSupport:
    """The values of one column, split into levels and a remainder. It holds no weights.

    Attributes
    ----------
    levels, remainder : ndarray
        Distinct codes in ascending order. NaN is always a level, and the last.
    first_rows : ndarray of shape (n_levels + n_remainder,)
        The index of a row that holds each level, and then each value of the remainder.
    value_indices : ndarray of shape (n_rows,)
        Each row's index into the levels, followed by the remainder.
    is_ordered : bool
        Whether the codes are quantities. Otherwise all scores are zero.
    """

    levels: Floats
    remainder: Floats
    first_rows: Indices
    value_indices: Indices
    is_ordered: bool

    @classmethod
    def from_codes(cls, codes: Floats, counts: Floats, is_ordered: bool) -> Self:
        """Split a column, given the number of observations that each of its rows stands for."""
        values, first_rows, inverse = np.unique(codes, return_index=True, return_inverse=True)
        value_counts = np.bincount(inverse, counts)
        is_level = value_counts >= _MIN_LEVEL_COUNT
        if is_ordered and np.count_nonzero(~np.isnan(values)) > _MAX_DISCRETE_VALUES:
            is_level &= value_counts >= _MIN_NUMERIC_LEVEL_FRACTION * counts.sum()
        is_level[np.argsort(-value_counts, kind="stable")[_MAX_LEVELS:]] = False
        is_level |= np.isnan(values)
        order = np.argsort(~is_level, kind="stable")
        value_indices = np.argsort(order)[inverse]
        return cls(
            values[is_level], values[~is_level], first_rows[order], value_indices, is_ordered
        )

    @property
    def n_indicators(self) -> int:
        """One for each level and one for the remainder, unless there is only a remainder."""
        return len(self.levels) and len(self.levels) + bool(len(self.remainder))

    @property
    def n_dimensions(self) -> int:
        return self.n_indicators + bool(len(self.remainder))

    @property
    def n_parameters(self) -> int:
        """The number of dimensions that the others of this column do not determine."""
        return max(self.n_indicators - 1, 0) + (self.is_ordered and len(self.remainder) > 1)


class Marginal:
    """The distribution of one column, under given weights of its rows."""

    def __init__(self, support: ColumnSupport, weights: Floats) -> None:
        self.support = support
        n_levels = len(support.levels)
        masses = np.bincount(support.value_indices, weights)
        self.remainder_fraction = float(masses[n_levels:].sum())
        frequencies = np.append(masses[:n_levels], self.remainder_fraction)
        self._frequencies = frequencies[: support.n_indicators]
        fractions = masses[n_levels:] / self.remainder_fraction
        self._cumulative_fractions = np.append(0, np.cumsum(fractions))
        bounds = _compute_normal_quantiles(self._cumulative_fractions)
        # A score is the mean of the normal distribution over its value's range of quantiles.
        densities = np.exp(-(bounds**2) / 2) / np.sqrt(2 * np.pi)
        scores = np.clip(-np.diff(densities) / fractions, bounds[:-1], bounds[1:])
        self._scores = scores * support.is_ordered

    def embed_codes(self, codes: Floats) -> Floats:
        """Return (row, dimension) points. A value unlike any fitted one gets the mean point."""
        support = self.support
        points = np.zeros((len(codes), support.n_dimensions))
        is_missing = np.isnan(codes)
        matches = (codes[:, None] == support.levels) | (
            is_missing[:, None] & np.isnan(support.levels)
        )
        is_level = matches.any(axis=1)
        is_remainder = ~is_level & ~is_missing & bool(len(support.remainder))
        if support.n_indicators:
            indicators = np.column_stack([matches, is_remainder])[:, : support.n_indicators]
            is_known = (is_level | is_remainder)[:, None]
            points[:, : support.n_indicators] = np.where(is_known, indicators, self._frequencies)
        if len(support.remainder):
            points[is_remainder, -1] = np.interp(
                codes[is_remainder].clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE),
                support.remainder.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE),
                self._scores,
            )
        return points

    def draw_scores(self, row_indices: Indices, uniforms: Floats) -> Floats:
        """Return a normal draw for each row, within its value's quantiles if it is no level."""
        indices = self.support.value_indices[row_indices] - len(self.support.levels)
        is_level = indices < 0
        lower = np.where(is_level, 0, self._cumulative_fractions[indices.clip(min=0)])
        upper = np.where(is_level, 1, self._cumulative_fractions[(indices + 1).clip(min=0)])
        return _compute_normal_quantiles(lower + uniforms * (upper - lower))

    def find_quantile_rows(self, probabilities: Floats) -> Indices:
        """Return rows that hold the remainder's quantiles, or any row if it is empty."""
        indices = np.searchsorted(self._cumulative_fractions[1:-1], probabilities)
        return self.support.first_rows.take(len(self.support.levels) + indices, mode="clip")


class CopulaArrays(NamedTuple):
    """A copula as the input of a kernel. A column's indicators precede its score."""

    mean: Floats  # (dimension,)
    covariance: Floats  # (dimension, dimension)
    dimension_starts: Indices  # (column + 1,)
    level_counts: Indices  # (column,)
    indicator_counts: Indices  # (column,)
    remainder_fractions: Floats  # (column,)
    level_rows: Indices  # (dimension,): for a level's indicator, a row that holds the level
    quantile_rows: NDArray[np.int32]  # (column, cell): a row whose score is in the grid's cell
    max_grid_score: float


class CopulaDraws(NamedTuple):
    """Fitted rows, with the random numbers with which they are conditioned."""

    row_indices: Indices  # (draw,)
    points: Floats  # (draw, dimension)
    level_indices: Indices  # (draw, column): the number of levels, for a value of the remainder
    scores: Floats  # (draw, column): from `Marginal.draw_scores`
    uniforms: Floats  # (draw, column): decide whether a level changes, and to which


class Copula:
    """The marginals of (row, column) `codes` and their dependence, under `weights` of sum 1."""

    def __init__(self, codes: Floats, supports: list[ColumnSupport], weights: Floats) -> None:
        self._codes = codes
        self._supports = supports
        self._marginals = [Marginal(support, weights) for support in supports]
        points = self.embed_codes(codes)
        mean = weights @ points
        scaled_deviations = (points - mean) * np.sqrt(weights)[:, None]
        cell_centers = _MAX_GRID_SCORE * ((2 * np.arange(_GRID_SIZE) + 1) / _GRID_SIZE - 1)
        probabilities = ndtr(cell_centers)
        self.arrays = CopulaArrays(
            mean=mean,
            covariance=add_ridge(scaled_deviations.T @ scaled_deviations),
            dimension_starts=np.cumsum([0, *(x.n_dimensions for x in supports)]),
            level_counts=np.array([len(x.levels) for x in supports]),
            indicator_counts=np.array([x.n_indicators for x in supports]),
            remainder_fractions=np.array([x.remainder_fraction for x in self._marginals]),
            level_rows=np.concatenate([np.resize(x.first_rows, x.n_dimensions) for x in supports]),
            quantile_rows=np.array(
                [x.find_quantile_rows(probabilities) for x in self._marginals], np.int32
            ),
            max_grid_score=_MAX_GRID_SCORE,
        )

    def with_weights(self, weights: Floats) -> "Copula":
        """Return the copula of the same rows and levels, under other weights."""
        return Copula(self._codes, self._supports, weights)

    def embed_codes(self, codes: Floats) -> Floats:
        """Return the (row, dimension) points of (row, column) codes."""
        pairs = zip(self._marginals, codes.T, strict=True)
        return np.hstack([marginal.embed_codes(column) for marginal, column in pairs])

    def prepare_draws(self, row_indices: Indices, uniforms: Floats) -> CopulaDraws:
        """Return fitted rows as draws, given (draw, 2 * column) uniform random numbers."""
        score_uniforms, level_uniforms = np.hsplit(uniforms, 2)
        value_indices = np.column_stack([x.value_indices[row_indices] for x in self._supports])
        pairs = zip(self._marginals, score_uniforms.T, strict=True)
        return CopulaDraws(
            row_indices=np.ascontiguousarray(row_indices),
            points=self.embed_codes(self._codes[row_indices]),
            level_indices=np.minimum(value_indices, self.arrays.level_counts),
            scores=np.column_stack([x.draw_scores(row_indices, column) for x, column in pairs]),
            uniforms=np.ascontiguousarray(level_uniforms),
        )
