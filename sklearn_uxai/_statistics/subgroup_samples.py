"""Subgroups of rows that share sampling units, and the error that sampling causes in their means.

benchmarks/drift.py checks the coverage and the false alarms that result.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sklearn_uxai._statistics.importance import MIN_UNITS, RowSample
from sklearn_uxai._statistics.resampling import compute_effective_count
from sklearn_uxai._statistics.row_dependence import MIN_BLOCKS
from sklearn_uxai._typing import Floats, Indices

# More sampling units are merged into this many, which bounds time and memory. The merged units
# are independent too, and estimate a standard error to about 1%.
MAX_UNITS = 4096
# Keeps a block boundary from moving by a row because of rounding error in a cumulative sum.
_BOUNDARY_TOLERANCE = 1e-6


def divide_or_zero(numerators: Floats, denominators: Floats) -> Floats:
    """Return the quotients, with zero wherever the denominator is not positive."""
    return numerators / np.where(denominators > 0, denominators, np.inf)


def assign_blocks(subgroups: Indices, max_block_size: float) -> Indices:
    """Return each row's block. Blocks shorten so that every subgroup spans `MIN_BLOCKS` of them."""
    n_rows = len(subgroups)
    blocks_per_row = np.full(n_rows, 1 / max(max_block_size, n_rows / MAX_UNITS))
    for rows in list_subgroup_rows(subgroups):
        if len(rows) >= MIN_UNITS:  # a smaller subgroup gets no interval anyway
            span = blocks_per_row[rows[0] : rows[-1] + 1]
            np.maximum(span, min(MIN_BLOCKS / len(span), 1), out=span)
    return (np.cumsum(blocks_per_row) - blocks_per_row + _BOUNDARY_TOLERANCE).astype(np.intp)


def list_subgroup_rows(subgroups: Indices) -> list[Indices]:
    """Return the row indices of each subgroup, in ascending order."""
    return np.split(np.argsort(subgroups, kind="stable"), np.cumsum(np.bincount(subgroups))[:-1])


def merge_units(units: Indices, is_serial: bool) -> Indices:
    """Merge `units` into at most `MAX_UNITS`: adjacent ones if `is_serial`, or else random ones."""
    unit_count = units.max() + 1
    if unit_count <= MAX_UNITS:
        return units
    if is_serial:
        return units // -(-unit_count // MAX_UNITS)
    # A regular pattern would balance the merged units of a sorted table, and hide their variance.
    return (np.random.default_rng(0).permutation(unit_count) % MAX_UNITS)[units]


@dataclass(frozen=True, eq=False)
class SubgroupSample:
    """The rows of one subgroup that have a positive weight.

    Attributes
    ----------
    rows : ndarray of shape (n_rows,)
        Their indices in the result that holds them.
    weights : ndarray of shape (n_rows,)
        Their weights, which sum to 1.
    units : ndarray of shape (n_rows,)
        Their sampling units after `merge_units`, numbered across all subgroups.
    total_unit_count : int
        The number of those units in all subgroups.
    n_units : float
        This subgroup's effective number of units, before merging.
    is_serial : bool
        Whether the units are consecutive blocks, of which neighbors may be correlated.
    """

    rows: Indices
    weights: Floats
    units: Indices
    total_unit_count: int
    n_units: float
    is_serial: bool

    @cached_property
    def n_rows(self) -> float:
        """The effective number of rows."""
        return float(1 / (self.weights @ self.weights))

    @cached_property
    def unit_weights(self) -> Floats:
        """The total weight of each unit, which is zero outside this subgroup."""
        return np.bincount(self.units, self.weights, self.total_unit_count).astype(np.float64)

    def create_weight_matrix(self, total_row_count: int) -> sparse.csr_array:
        """Return the matrix that turns (row, column) values into the units' weighted sums."""
        shape = (self.total_unit_count, total_row_count)
        return sparse.csr_array((self.weights, (self.units, self.rows)), shape=shape)

    def estimate_mean(self, unit_sums: Floats) -> "SampleMean":
        """Return the mean of each column, given the (unit, column) weighted sums."""
        units = np.flatnonzero(self.unit_weights)
        weights = self.unit_weights[units]
        unit_indices = np.arange(len(units))
        influence = RowSample(weights, unit_indices).compute_influence(
            unit_sums[units] / weights[:, None]
        )
        factors = np.ones(influence.shape[1])
        if self.is_serial:
            factors = _estimate_serial_factors(influence)
        terms = np.zeros_like(unit_sums)
        terms[units] = influence * np.sqrt(factors)
        # An estimated factor makes the variance less reliable. This exponent was set by simulation.
        degrees_of_freedom = (compute_effective_count(unit_indices, weights) - 1) / np.sqrt(factors)
        return SampleMean(self, unit_sums.sum(axis=0), terms, degrees_of_freedom.clip(min=1))


def _estimate_serial_factors(influence: Floats) -> Floats:
    """Return the factor by which correlation between blocks raises the variance of each mean.

    It is that of an AR(1) process. Each column has its own, because one may be far more persistent
    than the others, and longer than a block.
    """
    n_blocks = len(influence)
    lagged_products = (influence[1:] * influence[:-1]).sum(axis=0)
    correlations = divide_or_zero(lagged_products, np.square(influence).sum(axis=0))
    correlations += (1 + 3 * correlations) / n_blocks  # the first-order bias of that estimate
    # At this bound, all blocks together count as a single one.
    correlations = correlations.clip(0, (n_blocks - 1) / (n_blocks + 1))
    return (1 + correlations) / (1 - correlations)


class SampleMean(NamedTuple):
    """A subgroup's mean of each column, with the error from sampling its rows."""

    sample: SubgroupSample
    means: Floats
    terms: Floats  # (unit, column), whose squares sum to the variance
    degrees_of_freedom: Floats
    design_effect: Floats | float = 1.0  # the factor by which dependent rows raise the variance

    @property
    def variance(self) -> Floats:
        """The variance of the mean."""
        return np.einsum("ij,ij->j", self.terms, self.terms)


def compute_pooled_variances(estimates: Sequence[SampleMean], row_variance: Floats) -> Floats:
    """Return the (subgroup, column) variances of the means, if all rows had one distribution.

    A small subgroup often lacks a rare value, and then understates its own variance. One prediction
    scales the pooled `row_variance` by the subgroup's design effect. Another scales the variances
    of all subgroups' means, which also pools their dependence. The larger is returned.
    """
    variances = np.array([estimate.variance for estimate in estimates])
    row_counts = np.array([estimate.sample.n_rows for estimate in estimates])
    unit_counts = np.array([estimate.sample.n_units for estimate in estimates])
    fractions = row_counts / row_counts.sum()
    by_rows, by_units = (
        (fractions * counts) @ variances / counts[:, None] for counts in (row_counts, unit_counts)
    )
    # With groups, the true scaling is between these two, depending on how alike a group's rows are.
    scaled_variances = by_rows if estimates[0].sample.is_serial else np.minimum(by_rows, by_units)
    design_variances = [x.design_effect * row_variance / x.sample.n_rows for x in estimates]
    return np.maximum(scaled_variances, design_variances)


def compute_difference_degrees_of_freedom(left: SampleMean, right: SampleMean) -> Floats:
    """Return Welch and Satterthwaite's degrees of freedom, with shared units counted once."""
    variances = np.array([left.variance, right.variance])
    fractions = divide_or_zero(variances, variances.sum(axis=0))
    inverse = (np.square(fractions) / [left.degrees_of_freedom, right.degrees_of_freedom]).sum(0)
    has_unit = np.array([left.sample.unit_weights, right.sample.unit_weights]) > 0
    distinct_fraction = has_unit.any(axis=0).sum() / has_unit.sum()
    # Where both variances are zero, the smaller subgroup decides.
    min_degrees = np.minimum(left.degrees_of_freedom, right.degrees_of_freedom)
    return np.maximum(divide_or_zero(distinct_fraction, inverse), min_degrees)
