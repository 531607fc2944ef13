"""The perturbed rows that LIME and S-LIME fit their linear models to."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._compiled.kernel import as_contiguous, blas_kernel, kernel, subroutine
from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.categorical_columns import find_categorical_columns
from sklearn_uxai._game.game import Game
from sklearn_uxai._runtime.parallel import raise_if_interrupted
from sklearn_uxai._tables.base import compute_keys
from sklearn_uxai._tables.profile import ColumnProfile
from sklearn_uxai._typing import Floats, Indices, Mask

# Each row's fit inverts a matrix of this size.
_MAX_FEATURES = 2000
# A column with no more distinct values than there are quartiles gets a bin for each value.
# tests/explainers/test_lime.py checks both kinds of column against the lime package.
_MAX_DISCRETE_VALUES = 4
# The bin of a missing value, which must differ from every category code and quartile.
_MISSING_BIN = -2.0
# The bin of a row's feature that no background row matches, and therefore no sample.
_UNMATCHED_BIN = -1
# Such a feature is copied from the row into about 1% of the samples or more, to estimate its value.
# tests/explainers/test_lime.py checks that value and its standard error.
_MAX_UNMATCHED_ODDS = 100
# The default kernel width over sqrt(n_features), as in the lime package, which the tests compare.
_KERNEL_WIDTH_FACTOR = 0.75
# A constant feature would make an unpenalized fit singular.
_MIN_RIDGE_PENALTY = 1e-9


class RowSamples(NamedTuple):
    """The samples for one row. Sample 0 is the row itself."""

    is_match: Mask  # (feature, sample): whether the sample is in the row's bin
    outputs: Floats  # (member, sample)
    kernel_weights: Floats  # by the number of features on which a sample matches the row


class PerturbationSampler:
    """Samples whose features are drawn independently from the background.

    A sample matches a row on a feature if it has the same category, or is in the same quartile.
    The samples do not depend on the row, so the members predict them only once.
    """

    def __init__(
        self, game: Game, n_samples: int, kernel_width: float | None, stream: int = 0
    ) -> None:
        if game.n_background < 2:
            raise ValueError(
                "LIME draws its samples from the background, so background must have more than "
                f"one row, got {game.n_background}."
            )
        if game.n_features > _MAX_FEATURES:
            raise ValueError(
                f"LIME supports at most {_MAX_FEATURES} features, got {game.n_features}. "
                "Use feature_groups."
            )
        rows = game.background.rows
        self._profile = ColumnProfile.from_table(rows, find_categorical_columns(game.members, rows))
        codes = self._profile.encode_table(rows)
        unweighted_codes = codes[game.background.take_unweighted_indices()]
        self._bin_edges = [
            None if j in self._profile.levels else _compute_bin_edges(column)
            for j, column in enumerate(unweighted_codes.T)
        ]
        self._background_column_bins = self._assign_bins(codes)
        # A feature may have several columns, so its bins are the combinations of theirs.
        feature_bins = []
        for feature_index in range(game.n_features):
            column_bins = self._background_column_bins[:, game.column_to_feature == feature_index]
            feature_bins.append(np.unique(column_bins, axis=0, return_inverse=True)[1])
        self._background_feature_bins = np.array(feature_bins, np.int32)

        rng = np.random.default_rng([game.seed, stream])
        source_indices = game.background.draw_indices(rng.random((game.n_features, n_samples)))
        sample_rows = rows.compose_rows(source_indices[game.column_to_feature].T, {})
        self._sample_game = game.with_background(sample_rows)
        self._sample_feature_bins = np.take_along_axis(
            self._background_feature_bins, source_indices, axis=1
        )
        # Where the background lacks a row's bin, the row is drawn like one more background row.
        n_candidates = min(game.n_background, _MAX_UNMATCHED_ODDS) + 1
        self._is_replaceable = rng.random(source_indices.shape, np.float32) * n_candidates < 1
        if kernel_width is None:
            kernel_width = _KERNEL_WIDTH_FACTOR * np.sqrt(game.n_features)
        mismatch_counts = np.arange(game.n_features, -1, -1)
        self._kernel_weights = np.exp(-mismatch_counts / (2 * kernel_width**2))

    def _assign_bins(self, codes: Floats) -> Floats:
        """Return the bin of each (row, column) code."""
        bins = [
            column if edges is None else np.searchsorted(edges, column)
            for column, edges in zip(codes.T, self._bin_edges, strict=True)
        ]
        return as_contiguous(np.where(np.isnan(codes), _MISSING_BIN, np.column_stack(bins)))

    def generate_samples(self, batch: Batch, row_indices: Indices) -> Iterator[RowSamples]:
        """Yield each row's samples."""
        game = batch.game
        column_bins = self._assign_bins(self._profile.encode_table(batch.rows))
        for row_index in row_indices:
            raise_if_interrupted()
            is_background_match = ~game.find_differences(
                compute_keys(column_bins[row_index]), compute_keys(self._background_column_bins)
            )
            is_unmatched = ~is_background_match.any(axis=0)
            matching_rows = is_background_match.argmax(axis=0)
            feature_bins = self._background_feature_bins[np.arange(game.n_features), matching_rows]
            feature_bins[is_unmatched] = _UNMATCHED_BIN
            is_match = self._sample_feature_bins == feature_bins[:, None]
            target_index = batch.targets[row_index, 0]
            outputs = self._sample_game.background_outputs[:, :, target_index].copy()
            if is_unmatched.any():
                sample_indices = np.flatnonzero(self._is_replaceable[is_unmatched].any(axis=0))
                coalitions = as_contiguous(self._is_replaceable[:, sample_indices].T & is_unmatched)
                is_match[:, sample_indices] |= coalitions.T
                masked_outputs = batch.with_game(self._sample_game).evaluate_masked_rows(
                    range(game.n_members),
                    np.full(len(sample_indices), row_index),
                    sample_indices,
                    coalitions.__getitem__,
                )
                outputs[:, sample_indices] = masked_outputs[..., 0]
            is_match[:, 0] = True
            outputs[:, 0] = batch.outputs[:, row_index, 0]
            yield RowSamples(is_match, outputs, self._kernel_weights)


def _compute_bin_edges(values: Floats) -> Floats:
    """Return the quartiles, or the midpoints between the values of a column that has only a few."""
    finite_values = values[np.isfinite(values)]
    distinct_values = np.unique(finite_values)
    if len(distinct_values) <= _MAX_DISCRETE_VALUES:
        return (distinct_values[1:] + distinct_values[:-1]) / 2
    return np.unique(np.quantile(finite_values, [0.25, 0.5, 0.75]))


class CenteredSamples(NamedTuple):
    """Samples minus their weighted means, times the square roots of their weights."""

    features: Floats  # (feature, sample)
    outputs: Floats  # (member, sample)
    feature_means: Floats
    output_means: Floats

    @classmethod
    def from_samples(cls, row_samples: RowSamples) -> Self:
        """Center a row's samples, and overwrite their outputs."""
        n_features, n_samples = row_samples.is_match.shape
        centered = cls(
            features=np.empty((n_features, n_samples)),
            outputs=row_samples.outputs,
            feature_means=np.empty(n_features),
            output_means=np.empty(len(row_samples.outputs)),
        )
        match_counts = np.zeros(n_samples, np.uint32)
        _center_samples(row_samples, match_counts, np.empty((2, n_samples)), centered)
        return centered

    def fit_ridge(self, member_weights: Floats, alpha: float) -> tuple[Floats, Floats]:
        """Return each member's coefficients, and the standard errors of their weighted mean."""
        coefficients = np.empty((len(member_weights), len(self.features)))
        standard_error = np.empty(len(self.features))
        alpha = max(float(alpha), _MIN_RIDGE_PENALTY)
        _fit_ridge(self.features, self.outputs, member_weights, alpha, coefficients, standard_error)
        return coefficients, standard_error


@kernel
def _center_samples(
    row_samples: RowSamples,
    match_counts: NDArray[np.uint32],
    workspace: Floats,
    out: CenteredSamples,
) -> None:
    """Weight each sample by its number of matches, and center every feature and every output."""
    weights = workspace[0]
    sqrt_weights = workspace[1]
    total_weight = 0.0
    for feature_index in range(len(row_samples.is_match)):
        is_match = row_samples.is_match[feature_index]
        for i in range(len(match_counts)):
            match_counts[i] += is_match[i]
    for i in range(len(match_counts)):
        weights[i] = row_samples.kernel_weights[match_counts[i]]
        sqrt_weights[i] = np.sqrt(weights[i])
        total_weight += weights[i]
    for feature_index in range(len(row_samples.is_match)):
        out.feature_means[feature_index] = _center_variable(
            row_samples.is_match[feature_index],
            workspace,
            total_weight,
            out.features[feature_index],
        )
    for member_index in range(len(row_samples.outputs)):
        out.output_means[member_index] = _center_variable(
            row_samples.outputs[member_index], workspace, total_weight, out.outputs[member_index]
        )


@subroutine
def _center_variable(
    values: Floats | Mask, workspace: Floats, total_weight: float, out: Floats
) -> float:
    """Write the centered and scaled `values` to `out`, and return their weighted mean.

    The sum is relative to the first value, so that a constant variable becomes exactly zero.
    """
    weights = workspace[0]
    sqrt_weights = workspace[1]
    origin = np.float64(values[0])
    deviation_sum = 0.0
    for i in range(len(out)):
        deviation_sum += weights[i] * (values[i] - origin)
    mean = origin + deviation_sum / total_weight
    for i in range(len(out)):
        out[i] = sqrt_weights[i] * (values[i] - mean)
    return mean


@blas_kernel
def _fit_ridge(
    features: Floats,
    outputs: Floats,
    member_weights: Floats,
    alpha: float,
    coefficients: Floats,
    standard_error: Floats,
) -> None:
    """Write every member's `coefficients`, and the sandwich `standard_error` of their mean."""
    gram = np.dot(features, features.T)
    for feature_index in range(len(gram)):
        gram[feature_index, feature_index] += alpha
    influence = np.dot(np.linalg.inv(gram).T, features)
    for member_index in range(len(outputs)):
        np.dot(influence, outputs[member_index], coefficients[member_index])
    observed = np.dot(member_weights, outputs)
    fitted = np.dot(np.dot(member_weights, coefficients), features)
    for feature_index in range(len(gram)):
        feature_influence = influence[feature_index]
        variance = 0.0
        for i in range(1, len(feature_influence)):  # sample 0 is the row, which is not random
            variance += (feature_influence[i] * (observed[i] - fitted[i])) ** 2
        standard_error[feature_index] = np.sqrt(variance)
