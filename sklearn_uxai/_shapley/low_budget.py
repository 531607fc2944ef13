"""Unbiased values from a few permutations for each member, for averages over many rows."""

import numpy as np

from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._runtime.randomness import RandomStream
from sklearn_uxai._shapley.planner import Purpose, plan_backends
from sklearn_uxai._shapley.samplers.permutation import draw_permutation_batch
from sklearn_uxai._typing import Floats

# A few suffice, because the callers average over many rows and members.
# benchmarks/feature_selection.py checks the features that are selected from these values.
_N_PERMUTATIONS = 4


class LowBudgetSolver:
    """Uses closed forms where they are cheap. Each other member gets independent permutations."""

    batch_size = 512

    def __init__(self, game: Game) -> None:
        self._plan = plan_backends(game, Purpose.LOW_BUDGET_VALUES)
        self._sampled_backends = [
            backend.with_background_subsample(backend.background_selection, [member_index])
            for backend in self._plan.sampled_backends
            for member_index in backend.member_indices
        ]

    def solve_values(self, batch: Batch) -> Floats:
        """Return (member, row, output, feature) values."""
        game = batch.game
        values = self._plan.solve_exactly(self._plan.exact_backends, batch).member_values
        row_indices = np.arange(len(batch))
        weights = np.ones(_N_PERMUTATIONS)
        for backend in self._sampled_backends:
            (member_index,) = backend.member_indices
            rng = RandomStream.LOW_BUDGET_PERMUTATIONS.create_generator(game.seed, member_index)
            background_indices = game.background.draw_indices(rng.random(_N_PERMUTATIONS))
            permutations = draw_permutation_batch(rng, game.n_features, background_indices, weights)
            ((_, contributions),) = backend.sample_contributions(batch, row_indices, permutations)
            values[member_index] = contributions.mean(axis=1)
        return values
