"""Explains each sparse row in a game of the features that it or the background stores.

The other features never change a masked row, and have a value of zero. They become one player, so
that a permutation of a text has as many steps as the text has terms, whatever the vocabulary.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._game.solver import Estimate, Solver
from sklearn_uxai._shapley.background_sampling import subsample_background
from sklearn_uxai._shapley.plan import Plan
from sklearn_uxai._tables import Table
from sklearn_uxai._tables.arrays import SparseTable
from sklearn_uxai._typing import Indices

# With fewer features that the background does not store, a game for each row saves no time.
_MIN_ABSENT_FEATURES = 256


def create_solver(create_plan: Callable[[Game], Plan], game: Game) -> Solver:
    """Return the solver that runs the plan on as few features and background rows as it needs."""
    plan = create_plan(game)
    background = game.background
    is_fixed = not (background.is_subsampled or np.any(background.variance.total_variance))
    if plan.sampled_backends and is_fixed and isinstance(background.rows, SparseTable):
        stored_features = _find_stored_features(game, background.rows)
        absent_count = game.n_features - len(stored_features)
        if absent_count >= max(_MIN_ABSENT_FEATURES, len(stored_features)):
            return _SparseRowSolver(create_plan, stored_features, plan.batch_size)
    return subsample_background(plan, game)


def _find_stored_features(game: Game, rows: Table) -> Indices:
    return np.unique(game.column_to_feature[rows.native.indices])


@dataclass
class _SparseRowSolver(Solver):
    create_plan: Callable[[Game], Plan]
    background_features: Indices
    batch_size: int

    def estimate_conditional_attributions(self, batch: Batch) -> Estimate:
        game = batch.game
        values = np.zeros((*batch.outputs.shape, game.n_features))
        standard_error = np.zeros(values.shape[1:])
        methods: set[str] = set()
        for i in range(len(batch)):
            rows = slice(i, i + 1)
            row_features = _find_stored_features(game, batch.rows.take(rows))
            features = np.union1d(self.background_features, row_features)
            feature_to_player = np.full(game.n_features, len(features))
            feature_to_player[features] = np.arange(len(features))
            row_game = game.with_merged_features(feature_to_player)
            plan = self.create_plan(row_game)
            estimate = plan.estimate_conditional_attributions(batch.take(rows, row_game))
            values[:, i][..., features] = estimate.member_values[:, 0, :, : len(features)]
            standard_error[i][:, features] = estimate.standard_error[0, :, : len(features)]
            methods |= estimate.methods
        return Estimate(values, standard_error, methods, batch.base_values)
