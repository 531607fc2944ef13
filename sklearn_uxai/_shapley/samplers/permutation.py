"""The default sampler: antithetic permutations, stratified by background row."""

import numpy as np

from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.solver import compute_student_factor
from sklearn_uxai._shapley.backends.base import Backend, Replicates, count_first_round_rows
from sklearn_uxai._shapley.kernels.permutations import PermutationBatch
from sklearn_uxai._shapley.samplers.base import Sampler
from sklearn_uxai._typing import Floats, Indices

# Student's factor is nearly linear in the reciprocal of the degrees of freedom, which count as at
# least 3. tests/explainers/test_sampling.py checks the coverage that results.
_INVERSE_DEGREES_OF_FREEDOM = np.linspace(1e-9, 1 / 3, 32)
# A table, because a quantile for every entry would be slow.
_STUDENT_FACTORS = compute_student_factor(1 / _INVERSE_DEGREES_OF_FREEDOM)
# Bounds the memory of a chunk's permutations, which have an entry for each feature.
_STRATUM_ENTRIES_PER_CHUNK = 2**16
# With few features, this leaves memory for the replicates of many rows in a chunk.
_MAX_STRATA_PER_CHUNK = 128


def create_permutation_batch(
    forward_orders: Indices, background_indices: Indices, weights: Floats
) -> PermutationBatch:
    """Return the (permutation, step) orders of the features, each followed by its reverse."""
    reverse_orders = forward_orders[:, ::-1]
    order = np.stack([forward_orders, reverse_orders], axis=1, dtype=np.int32, casting="unsafe")
    order = order.reshape(-1, forward_orders.shape[1])
    rank = np.empty_like(order)
    np.put_along_axis(rank, order, np.arange(order.shape[1], dtype=np.int32), axis=1)
    return PermutationBatch(background_indices, weights, order, rank)


def draw_permutation_batch(
    rng: np.random.Generator, n_features: int, background_indices: Indices, weights: Floats
) -> PermutationBatch:
    """Return a random permutation, and its reverse, for each of `background_indices`."""
    forward_orders = rng.permuted(np.tile(np.arange(n_features), (len(weights), 1)), axis=1)
    return create_permutation_batch(forward_orders, background_indices, weights)


class AntitheticPermutationSampler(Sampler[list[PermutationBatch]]):
    """A draw is a permutation and its reverse. A chunk has a `PermutationBatch` for each backend.

    A stratum is two draws with the same background row. Every round uses all background rows
    equally often, so the estimates sum to the prediction minus the base value.
    """

    draws_per_stratum = 2

    def __init__(self, batch: Batch, backends: list[Backend], stream: int = 0) -> None:
        super().__init__(batch, batch.targets.shape[1], stream)
        self.backends = backends
        self.n_initial_draws = self.draws_per_stratum * count_first_round_rows(self.game)
        strata_per_chunk = np.clip(
            _STRATUM_ENTRIES_PER_CHUNK // self.game.n_features, 1, _MAX_STRATA_PER_CHUNK
        )
        self.draws_per_chunk = self.draws_per_stratum * int(strata_per_chunk)
        self.methods = {
            name for backend in backends for name in backend.get_method_names("sampling")
        }

    def generate_draws(self, rng: np.random.Generator, draw_range: range) -> list[PermutationBatch]:
        game = self.game
        background_indices = np.array(draw_range) // self.draws_per_stratum % game.n_background
        weights = game.n_background * game.background.weights[background_indices]
        permutations = draw_permutation_batch(rng, game.n_features, background_indices, weights)
        return [permutations] * len(self.backends)

    def compute_replicates(self, row_indices: Indices, draws: list[PermutationBatch]) -> Replicates:
        for backend, permutations in zip(self.backends, draws, strict=True):
            yield from backend.sample_contributions(self.batch, row_indices, permutations)

    def compute_estimates(self, row_indices: Indices) -> tuple[Floats, Floats]:
        """Inflate the variances by Student's factor, because a few strata often dominate them.

        Satterthwaite's degrees of freedom come from the residuals' fourth powers.
        """
        values, variances = super().compute_estimates(row_indices)
        square_sums = self.moments.square_sums[row_indices]
        fourth_power_sums = self.moments.fourth_power_sums[row_indices]
        moment_ratios = np.divide(
            square_sums**2,
            fourth_power_sums,
            out=np.ones_like(square_sums),
            where=fourth_power_sums > 0,
        )
        degrees_of_freedom = 3 * moment_ratios - 2
        factors = np.interp(1 / degrees_of_freedom, _INVERSE_DEGREES_OF_FREEDOM, _STUDENT_FACTORS)
        return values, variances * factors.reshape(variances.shape) ** 2
