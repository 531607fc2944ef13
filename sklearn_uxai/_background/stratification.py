"""Systematic samples of weighted rows, and the sampled background of a training set.

Rows with similar model outputs are made adjacent. Evenly spaced points on their cumulative
selection probabilities then give a sample that is stratified by that order.

benchmarks/background.py checks the error and the coverage that result from the constants here.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from sklearn_uxai._background.balancing import select_correlated_columns
from sklearn_uxai._background.base import Background, WeightedIndices
from sklearn_uxai._background.rare_strata import label_rare_strata
from sklearn_uxai._tables import Table
from sklearn_uxai._tables.duplicates import compute_row_hashes, label_duplicate_sets
from sklearn_uxai._tables.profile import ColumnProfile
from sklearn_uxai._typing import Floats, Indices

# Up to this many rows are cheap enough to be used without subsampling.
MAX_FIXED_BACKGROUND_ROWS = 200
# Outputs are rare if their squared mean absolute deviation is below this fraction of their
# variance. A binary output has this ratio if 3% of its rows are positive.
_RARE_OUTPUT_RATIO = 0.12
# The variance that the rare strata together are assumed to add, relative to the other rows'.
# tests/estimators/test_few_events.py checks the values that result.
_RARE_STRATA_VARIANCE = 0.5
# Each candidate row costs a prediction, so a larger training set is first subsampled at random.
# The benchmark's training sets are smaller than this.
_MAX_CANDIDATES = 200_000
# Bounds the time to fit the surrogate tree that orders the rows.
_MAX_TREE_ENTRIES = 2**18
# On a wide table, this leaves most of those entries for rows.
_MAX_COLUMNS = 24
# Bounds the cost of the tree's splits for many classes.
_MAX_OUTPUTS = 10
# A tree sorts a column with few distinct values quickly.
_N_BINS = 64
# Avoids a division by zero where rounding error exhausts the remaining probability.
_MIN_PROBABILITY = 1e-300


class SystematicSampler:
    """Systematic sampling, with probabilities that increase with weight and output deviation.

    Rows with an extreme output, such as a rare outcome, vary most in their attributions. They
    are drawn more often, and get proportionally smaller weights. So are rows with a rare value.
    """

    def __init__(
        self, weights: Floats, outputs: Floats, rare_strata: Indices | None = None
    ) -> None:
        """Take `weights` that sum to 1, `outputs` as (row, class), and sorted `rare_strata`."""
        squared_deviations = np.square(outputs - weights @ outputs).sum(axis=1)
        expected_variances = 1 + squared_deviations / (weights @ squared_deviations or 1)
        if rare_strata is not None:
            stratum_weights = np.bincount(rare_strata, weights)
            stratum_count = int(np.count_nonzero(stratum_weights[1:]))
            rare_variance = _RARE_STRATA_VARIANCE / max(stratum_count, 1)
            expected_variances += (rare_strata > 0) * rare_variance / stratum_weights[rare_strata]
        probabilities = weights * np.sqrt(expected_variances)
        self._rare_strata = rare_strata
        self.weights = weights
        self.selection_probabilities = probabilities / probabilities.sum()
        mean_deviation = weights @ np.sqrt(squared_deviations)
        self.has_rare_outputs = bool(
            mean_deviation**2 < _RARE_OUTPUT_RATIO * weights @ squared_deviations
        )
        self._cumulative_probabilities = np.cumsum(self.selection_probabilities)[:-1]

    def draw_rows(self, quantiles: Floats) -> WeightedIndices:
        """Return the rows at `quantiles` in [0, 1], with importance weights whose mean is 1."""
        rows = np.searchsorted(self._cumulative_probabilities, quantiles, side="right")
        return WeightedIndices(rows, self.weights[rows] / self.selection_probabilities[rows])

    def compute_inclusion_probabilities(self, sample_size: int) -> Floats:
        """Return each row's probability of being in a sample, which is capped at 1."""
        probabilities = self.selection_probabilities
        largest = np.sort(probabilities)[::-1][:sample_size]
        # Entry i scales the other rows' probabilities, if the i largest are certain to be included.
        remaining_probabilities = (1 - np.cumsum(largest) + largest).clip(min=_MIN_PROBABILITY)
        scales = (sample_size - np.arange(len(largest))) / remaining_probabilities
        is_feasible = scales * largest < 1
        if sample_size >= len(probabilities) or not is_feasible.any():
            return np.ones(len(probabilities))
        return np.minimum(probabilities * scales[is_feasible.argmax()], 1)

    def draw_sample(self, sample_size: int, offset: float) -> WeightedIndices:
        """Return a systematic sample, given an `offset` that is uniform on [0, 1)."""
        inclusion_probabilities = self.compute_inclusion_probabilities(sample_size)
        point_counts = np.diff(np.floor(np.cumsum(inclusion_probabilities) + offset), prepend=0)
        rows = np.flatnonzero((point_counts > 0) | (inclusion_probabilities == 1))
        weights = self.weights[rows] / inclusion_probabilities[rows]
        if self._rare_strata is not None:
            # A stratum that every offset reaches gets its exact weight.
            strata = self._rare_strata[rows]
            is_certain = np.bincount(self._rare_strata, inclusion_probabilities)[strata] >= 1
            stratum_weights = np.bincount(self._rare_strata, self.weights)[strata]
            weights *= np.where(
                is_certain, stratum_weights / np.bincount(strata, weights)[strata], 1
            )
        return WeightedIndices(rows, weights / weights.sum())


def order_by_similarity(rows: Table, outputs: Floats, n_strata: int) -> Indices:
    """Order `rows` by the leaves of a surrogate tree for their (row, class) `outputs`."""
    outputs = outputs[:, -1:] if outputs.shape[1] == 2 else outputs[:, :_MAX_OUTPUTS]
    outputs = (outputs - outputs.mean(axis=0)) / (outputs.std() or 1)
    profile = ColumnProfile.from_table(rows)
    columns = select_correlated_columns(rows, profile, outputs, _MAX_COLUMNS).tolist()
    max_rows = _MAX_TREE_ENTRIES // len(columns)
    sample_indices = np.random.default_rng(0).permutation(len(rows))[:max_rows]
    bins = np.array(
        [_bin_values(profile.encode_column(rows, j), sample_indices) for j in columns], np.float32
    ).T
    tree = DecisionTreeRegressor(
        min_samples_leaf=max(len(sample_indices) // n_strata, 2), random_state=0
    )
    leaves = tree.fit(bins[sample_indices], outputs[sample_indices]).apply(bins)
    return np.lexsort((outputs[:, -1], leaves))


def _bin_values(values: Floats, sample_indices: Indices) -> Indices:
    """Return each value's bin, with edges at quantiles of the sample's distinct values."""
    levels = np.unique(values[sample_indices])
    return np.searchsorted(levels[:: len(levels) // _N_BINS + 1], values)


class StratifiedSample(NamedTuple):
    """A sample of the training set, with the statistics that determine its sampling variance.

    Attributes
    ----------
    selection : WeightedIndices
        The selected rows.
    inclusion_probabilities : ndarray
        Each selected row's probability of being selected from the candidates.
    candidate_variance_fraction : float
        The variance of the candidates' mean, relative to that of one row.
    rare_strata : ndarray or None
        Each selected row's stratum from `label_rare_strata`, in ascending order.
    """

    selection: WeightedIndices
    inclusion_probabilities: Floats
    candidate_variance_fraction: float
    rare_strata: Indices | None = None


def sample_training_rows(
    training: Background,
    max_rows: int,
    rng: np.random.Generator,
    predict: Callable[[Table], Floats],
    profile: ColumnProfile,
    is_uniform: bool,
) -> StratifiedSample:
    """Merge duplicate rows, and sample at most `max_rows` of them.

    If `is_uniform`, rows with extreme outputs or rare values are not oversampled.
    """
    set_indices, rows = label_duplicate_sets(compute_row_hashes(training.rows)[0])
    weights = np.bincount(set_indices, training.weights).astype(np.float64)
    if len(rows) <= min(max_rows, MAX_FIXED_BACKGROUND_ROWS):
        return StratifiedSample(WeightedIndices(rows, weights), np.ones(len(rows)), 0.0)

    candidate_variance_fraction = 0.0
    if len(rows) > _MAX_CANDIDATES:
        order = rng.permutation(len(rows))
        sampler = SystematicSampler(weights[order], np.zeros((len(rows), 1)))
        selected_indices, weights = sampler.draw_sample(_MAX_CANDIDATES, rng.random())
        probabilities = sampler.compute_inclusion_probabilities(_MAX_CANDIDATES)[selected_indices]
        candidate_variance_fraction = float(weights**2 @ (1 - probabilities))
        rows = rows[order[selected_indices]]

    candidates = training.rows.take(rows)
    outputs = predict(candidates)
    order = order_by_similarity(candidates, outputs, max_rows)
    rare_strata = None if is_uniform else label_rare_strata(candidates, weights, outputs, profile)
    if rare_strata is not None:
        order = order[np.argsort(rare_strata[order], kind="stable")]
        rare_strata = rare_strata[order]
    sampler = SystematicSampler(
        weights[order], np.zeros_like(outputs) if is_uniform else outputs[order], rare_strata
    )
    selected_indices, weights = sampler.draw_sample(max_rows, rng.random())
    return StratifiedSample(
        WeightedIndices(rows[order[selected_indices]], weights),
        sampler.compute_inclusion_probabilities(max_rows)[selected_indices],
        candidate_variance_fraction,
        None if rare_strata is None else rare_strata[selected_indices],
    )
