"""Splits the variance of attributions into that of the models and that of the explainer."""

from dataclasses import dataclass
from operator import or_

import numpy as np

from sklearn_uxai._engine.batch_arrays import accumulated, format_methods
from sklearn_uxai._engine.engine import Engine
from sklearn_uxai._engine.executor import BatchExecutor
from sklearn_uxai._engine.task import Task
from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._game.solver import Solver
from sklearn_uxai._results.base import per_row
from sklearn_uxai._results.variance import VarianceSplit
from sklearn_uxai._runtime.randomness import SEED_LIMIT
from sklearn_uxai._statistics.members import compute_member_mean
from sklearn_uxai._tables import Table
from sklearn_uxai._typing import Floats
from sklearn_uxai.explainers._base import Explainer


@dataclass(frozen=True, kw_only=True)
class VarianceSplitArrays:
    """The fields of `VarianceSplit` that batches compute."""

    total: Floats = per_row()
    explainer: Floats = per_row()
    methods: set[str] = accumulated(or_)


@dataclass(frozen=True)
class VarianceSplitTask(Task[Solver, VarianceSplitArrays, VarianceSplit]):
    """Explains each member in a separate game, with a separate seed."""

    explainer: Explainer

    def create_executor(self, engine: Engine[Solver]) -> BatchExecutor[Solver]:
        return engine.get_executor().fixed_background_executor

    def solve_batch(self, solver: Solver, batch: Batch) -> VarianceSplitArrays:
        game = batch.game
        seeds = np.random.default_rng(game.seed).integers(SEED_LIMIT, size=game.n_members)
        member_games = (game.select_member(i, int(seed)) for i, seed in enumerate(seeds))
        # All members share the background, so its selection adds no variance between them.
        estimates = [
            self.explainer.prepare(member_game).estimate_conditional_attributions(
                batch.take(slice(None), member_game)
            )
            for member_game in member_games
        ]
        member_values = np.array([estimate.member_values[0, :, 0] for estimate in estimates])
        variances = np.square([estimate.standard_error[:, 0] for estimate in estimates])
        return VarianceSplitArrays(
            total=game.member_weights.compute_variance(member_values),
            explainer=compute_member_mean(variances, game.member_weights.for_variance),
            methods=set().union(*(estimate.methods for estimate in estimates)),
        )

    def build_result(
        self, arrays: VarianceSplitArrays, engine: Engine[Solver], game: Game, rows: Table
    ) -> VarianceSplit:
        return VarianceSplit(
            index=rows.index,
            total=arrays.total,
            explainer=arrays.explainer,
            model=(arrays.total - arrays.explainer).clip(min=0),
            feature_names=engine.state.schema.feature_names.copy(),
            method=format_methods(arrays.methods),
        )
