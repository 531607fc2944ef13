"""The published samplers whose draws each have a random background row: permutations, KernelSHAP.

With ControlSHAP, the same draws are applied to a surrogate whose Shapley values are known. Its
error, times a fitted slope, is then subtracted from every member's values. The slope needs a
covariance, so the sample has three outputs: the model, the surrogate, and their difference.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.solver import Estimate, SingleOutputSolver
from sklearn_uxai._shapley.backends.base import Replicates
from sklearn_uxai._shapley.samplers.base import Precision, Sampler
from sklearn_uxai._shapley.samplers.imputation import CoalitionDraws, MarginalImputer
from sklearn_uxai._statistics.quality import ValueFunction
from sklearn_uxai._typing import Floats, Indices, Mask

# Bounds the memory of the coalitions in a chunk of draws.
_COALITION_ENTRIES_PER_CHUNK = 2**20
# Bounds the memory of the outputs for a chunk of rows, at 16 MB of floats.
_OUTPUTS_PER_CHUNK = 2**21
# A masked row counts as at least this many outputs, because its indices take memory too.
_MIN_OUTPUTS_PER_MASKED_ROW = 8
# A surrogate with a smaller relative variance is estimated exactly, up to rounding error.
# tests/explainers/test_control.py checks that controlled estimates remain unbiased.
_MIN_RELATIVE_SURROGATE_VARIANCE = 1e-14
# The first round of permutations, as for the default sampler. The same tests check the coverage.
_INITIAL_PERMUTATIONS = 200
# The first round of KernelSHAP, in pairs of coalitions. The same tests check the coverage.
_MIN_INITIAL_COALITION_PAIRS = 1024
# With many features that round grows, so that the regression remains well determined.
_INITIAL_COALITION_PAIRS_PER_FEATURE = 8


def draw_permutation_coalitions(
    rng: np.random.Generator, n_draws: int, n_features: int, n_directions: int
) -> Mask:
    """Return the growing coalitions of each permutation, and in two directions its reverse's."""
    forward_ranks = rng.permuted(np.tile(np.arange(n_features), (n_draws, 1)), axis=1)
    ranks = np.stack([forward_ranks, n_features - 1 - forward_ranks][:n_directions], axis=1)
    coalitions = ranks[:, :, None] < np.arange(n_features + 1)[:, None]
    return coalitions.reshape(n_draws, -1, n_features)


class IndependentSampler(Sampler[CoalitionDraws]):
    """Draws coalitions whose absent features are imputed, with or without a control variate."""

    method_name: str

    def __init__(self, batch: Batch, imputer: MarginalImputer, coalitions_per_draw: int) -> None:
        self.imputer = imputer
        self.surrogates = imputer.create_surrogates(batch)
        super().__init__(batch, n_outputs=3 if self.surrogates else 1)
        self._coalitions_per_draw = coalitions_per_draw
        entries_per_draw = coalitions_per_draw * self.game.n_features
        self.draws_per_chunk = max(1, _COALITION_ENTRIES_PER_CHUNK // entries_per_draw)

    def count_rows_per_chunk(self, n_draws: int) -> int:
        n_outputs = max(self.game.n_members * self.n_outputs, _MIN_OUTPUTS_PER_MASKED_ROW)
        outputs_per_row = n_draws * self._coalitions_per_draw * n_outputs
        return max(1, _OUTPUTS_PER_CHUNK // outputs_per_row)

    def _draw_background_rows(self, rng: np.random.Generator, coalitions: Mask) -> CoalitionDraws:
        indices = self.imputer.game.background.draw_indices(rng.random(len(coalitions)))
        uniforms = rng.random((len(coalitions), self.imputer.n_uniforms))
        return CoalitionDraws(indices, coalitions, uniforms)

    def _stack_outputs(self, member_outputs: Floats, surrogate_outputs: Floats) -> Floats:
        """Return the sample's outputs along a new last axis."""
        if not self.surrogates:
            return member_outputs[..., None]
        differences = member_outputs - surrogate_outputs
        outputs = np.broadcast_arrays(member_outputs, surrogate_outputs, differences)
        return np.stack(outputs, axis=-1)

    def _evaluate_draws(self, row_indices: Indices, draws: CoalitionDraws) -> Floats:
        """Return the coalitions' outputs, as (member, row, draw, coalition, output)."""
        n_draws, n_coalitions, _ = draws.coalitions.shape
        member_outputs, surrogate_outputs = self.imputer.evaluate_coalitions(
            self.batch, row_indices, draws, self.surrogates
        )
        outputs = self._stack_outputs(member_outputs, surrogate_outputs)
        return outputs.reshape(-1, len(row_indices), n_draws, n_coalitions, self.n_outputs)

    def compute_uncontrolled_estimates(self, row_indices: Indices) -> tuple[Floats, Floats]:
        """Return the values and the variances of all outputs, without the control variate."""
        return super().compute_estimates(row_indices)

    def compute_estimates(self, row_indices: Indices) -> tuple[Floats, Floats]:
        values, variances = self.compute_uncontrolled_estimates(row_indices)
        if not self.surrogates:
            return values, variances
        known_values = np.array([self.surrogates[i].shapley_values for i in row_indices])
        known_variance = np.array([self.surrogates[i].shapley_variances for i in row_indices])
        model_variance, surrogate_variance, difference_variance = variances.swapaxes(0, 1)
        covariance = (model_variance + surrogate_variance - difference_variance) / 2
        scale = np.square(known_values).sum(axis=1, keepdims=True) + model_variance
        slope = np.divide(
            covariance,
            surrogate_variance + known_variance,
            out=np.zeros_like(surrogate_variance),
            where=surrogate_variance > _MIN_RELATIVE_SURROGATE_VARIANCE * scale,
        )
        controlled_values = values[:, :, 0] - slope * (values[:, :, 1] - known_values)
        controlled_variance = model_variance - slope * covariance
        return controlled_values[:, :, None], controlled_variance[:, None]


class PermutationSampler(IndependentSampler):
    """Averages marginal contributions over permutations, and their reverses if `is_antithetic`."""

    method_name = "sampling"
    n_initial_draws = _INITIAL_PERMUTATIONS

    def __init__(self, batch: Batch, imputer: MarginalImputer, is_antithetic: bool) -> None:
        self._n_directions = 2 if is_antithetic else 1
        super().__init__(batch, imputer, self._n_directions * (batch.game.n_features + 1))

    def generate_draws(self, rng: np.random.Generator, draw_range: range) -> CoalitionDraws:
        coalitions = draw_permutation_coalitions(
            rng, len(draw_range), self.game.n_features, self._n_directions
        )
        return self._draw_background_rows(rng, coalitions)

    def compute_replicates(self, row_indices: Indices, draws: CoalitionDraws) -> Replicates:
        outputs = self._evaluate_draws(row_indices, draws)
        # The axes become (member, row, draw, direction, step, output).
        outputs = outputs.reshape(*outputs.shape[:3], self._n_directions, -1, self.n_outputs)
        # A feature is absent from one more coalition than its rank.
        is_absent = ~draws.coalitions.reshape(*outputs.shape[2:5], -1)
        ranks = is_absent.sum(axis=2)[None, None, ..., None] - 1
        contributions = np.take_along_axis(np.diff(outputs, axis=4), ranks, axis=4).mean(axis=3)
        return enumerate(np.ascontiguousarray(contributions.swapaxes(3, 4)))


class RegressionSampler(IndependentSampler):
    """KernelSHAP: least squares on coalitions and their complements, constrained by efficiency.

    The influence of a draw on the fit depends on all other draws, so the draws are stored, and the
    running moments are not used.
    """

    method_name = "kernel"

    def __init__(self, batch: Batch, imputer: MarginalImputer) -> None:
        super().__init__(batch, imputer, coalitions_per_draw=2)
        n_features = self.game.n_features
        self.n_initial_draws = max(
            _MIN_INITIAL_COALITION_PAIRS, _INITIAL_COALITION_PAIRS_PER_FEATURE * n_features
        )
        # The design matrix has 1 for a present feature and -1 for an absent one.
        self._sign_chunks: list[NDArray[np.int8]] = []
        self._contrast_chunks: list[list[Floats]] = [[] for _ in range(len(batch))]
        self._gram = np.zeros((n_features, n_features))
        self._cross_products = np.zeros(
            (self.game.n_members, len(batch), self.n_outputs, n_features)
        )
        member_sums = batch.outputs[:, :, 0] - imputer.game.base_values[:, batch.targets[:, 0]]
        surrogate_sums = np.array([surrogate.shapley_sum for surrogate in self.surrogates])
        self._expected_sums = self._stack_outputs(member_sums, surrogate_sums)

    def generate_draws(self, rng: np.random.Generator, draw_range: range) -> CoalitionDraws:
        n_features = self.game.n_features
        # The Shapley kernel, summed over the coalitions of each size. A single feature gets size 1.
        coalition_sizes = np.arange(1, max(n_features, 2))
        size_weights = 1 / (coalition_sizes * coalition_sizes[::-1])
        probabilities = size_weights / size_weights.sum()
        drawn_sizes = rng.choice(coalition_sizes, (len(draw_range), 1), p=probabilities)
        coalitions = rng.permuted(np.arange(n_features) < drawn_sizes, axis=1)
        self._latest_signs = np.where(coalitions, 1.0, -1.0)
        self._sign_chunks.append(self._latest_signs.astype(np.int8))
        self._gram += self._latest_signs.T @ self._latest_signs
        return self._draw_background_rows(rng, np.stack([coalitions, ~coalitions], axis=1))

    def accumulate_draws(
        self, row_indices: Indices, draw_range: range, draws: CoalitionDraws
    ) -> None:
        # With the sum of the values fixed, only the difference from the complement matters.
        outputs = self._evaluate_draws(row_indices, draws)
        contrasts = outputs[:, :, :, 0] - outputs[:, :, :, 1]
        # An output includes its background row's deviation from the base value, roughly in
        # proportion to the absent features. That term is known and has mean zero, so remove it.
        deviations = self.imputer.compute_background_deviations(
            self.batch, row_indices, draws.background_indices, self.surrogates
        )
        mean_signs = self._latest_signs.mean(axis=1, keepdims=True)
        contrasts += self._stack_outputs(*deviations) * mean_signs
        self._cross_products[:, row_indices] += np.tensordot(contrasts, self._latest_signs, (2, 0))
        mean_contrasts = np.tensordot(self.game.weights, contrasts, 1)
        for row_index, row_contrasts in zip(row_indices, mean_contrasts, strict=True):
            self._contrast_chunks[row_index].append(row_contrasts.T)

    def compute_uncontrolled_estimates(self, row_indices: Indices) -> tuple[Floats, Floats]:
        # Adding a constant to the Gram matrix changes nothing under the constraint.
        inverse = np.linalg.inv(self._gram + self._gram[0, 0])
        sum_fractions = inverse.sum(axis=1) / inverse.sum()
        projection = inverse - np.outer(inverse.sum(axis=1), sum_fractions)
        values = (
            self._cross_products[:, row_indices] @ projection
            + self._expected_sums[:, row_indices, :, None] * sum_fractions
        )
        mean_values = np.tensordot(self.game.weights, values, 1)
        variances = np.zeros_like(mean_values)
        for chunk_index, sign_chunk in enumerate(self._sign_chunks):
            signs = sign_chunk.astype(np.float64)
            contrasts = np.array([self._contrast_chunks[i][chunk_index] for i in row_indices])
            residuals = contrasts - np.tensordot(mean_values, signs, (2, 1))
            variances += np.tensordot(residuals**2, np.square(signs @ projection), 1)
        return values, variances


@dataclass(frozen=True)
class IndependentSolver(SingleOutputSolver):
    """Estimates the values of each batch with an `IndependentSampler`."""

    imputer: MarginalImputer
    sampler_factory: Callable[[Batch, MarginalImputer], IndependentSampler]
    precision: Precision
    batch_size = 32

    def create_value_function(self, batch: Batch, member_index: int) -> ValueFunction:
        return self.imputer.create_value_function(batch, member_index)

    def solve_output(self, batch: Batch) -> Estimate:
        sampler = self.sampler_factory(batch, self.imputer)
        values = np.zeros((*batch.outputs.shape, batch.game.n_features))
        standard_error = np.zeros(values.shape[1:])
        sampler.sample_to_precision(self.precision, np.arange(len(batch)), values, standard_error)
        method_name = sampler.method_name
        if sampler.surrogates:
            method_name += "_controlled"
        base_values = self.imputer.game.base_values[:, batch.targets]
        return Estimate(values, standard_error, {method_name}, base_values)
