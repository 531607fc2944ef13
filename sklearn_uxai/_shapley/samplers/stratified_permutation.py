"""Samples permutations together with the background rows from which they start."""

import numpy as np

from sklearn_uxai._background.stratification import SystematicSampler
from sklearn_uxai._game.batch import Batch
from sklearn_uxai._shapley.backends.base import Backend
from sklearn_uxai._shapley.kernels.permutations import PermutationBatch
from sklearn_uxai._shapley.samplers.permutation import (
    AntitheticPermutationSampler,
    draw_permutation_batch,
)


class StratifiedPermutationSampler(AntitheticPermutationSampler):
    """Draws a new background row for each permutation, so that the variance includes that draw.

    Each round divides the background into one stratum for every two draws. With
    `has_separate_draws`, each backend gets independent permutations and background rows. Samplers
    with another `stream` have independent draws.
    """

    def __init__(
        self,
        batch: Batch,
        backends: list[Backend],
        background_sampler: SystematicSampler,
        n_initial_draws: int,
        has_separate_draws: bool,
        stream: int,
    ) -> None:
        super().__init__(batch, backends, stream)
        self._background_sampler = background_sampler
        self.n_initial_draws = n_initial_draws
        self._has_separate_draws = has_separate_draws

    def count_next_draws(self, n_draws: int) -> int:
        """Double the sample in two rounds, because part of the last round is wasted."""
        n_doublings = max((n_draws // self.n_initial_draws).bit_length() - 2, 0)
        return self.n_initial_draws * 2**n_doublings

    def generate_draws(self, rng: np.random.Generator, draw_range: range) -> list[PermutationBatch]:
        round_size = self.count_next_draws(draw_range.start)
        n_strata = round_size // self.draws_per_stratum
        stratum_indices = np.array(draw_range) % round_size // self.draws_per_stratum

        def draw_permutations() -> PermutationBatch:
            quantiles = (stratum_indices + rng.random(len(draw_range))) / n_strata
            background_indices, weights = self._background_sampler.draw_rows(quantiles)
            return draw_permutation_batch(rng, self.game.n_features, background_indices, weights)

        if self._has_separate_draws:
            return [draw_permutations() for _ in self.backends]
        return [draw_permutations()] * len(self.backends)
