"""Splits Shapley values into main effects and the interactions of pairs."""

from dataclasses import dataclass
from functools import partial
from operator import or_

import numpy as np

from sklearn_uxai._engine.batch_arrays import accumulated, format_methods
from sklearn_uxai._engine.engine import Engine
from sklearn_uxai._engine.executor import BatchExecutor
from sklearn_uxai._engine.output_scale import select_output_scale
from sklearn_uxai._engine.task import BaseTask
from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._game.solver import Solver
from sklearn_uxai._results.base import per_row
from sklearn_uxai._results.interactions import Interactions
from sklearn_uxai._runtime.memory import check_memory
from sklearn_uxai._runtime.parallel import limit_blas_threads
from sklearn_uxai._statistics.members import compute_member_mean
from sklearn_uxai._statistics.retraining_error import DeviationSums, RetrainingDeviations
from sklearn_uxai._tables import Table
from sklearn_uxai._tasks.interactions.solver import PairSolver
from sklearn_uxai._typing import Floats, Indices
from sklearn_uxai.explainers._base import Explainer
from sklearn_uxai.explainers._shapley import select_shapley_explainer

# Bounds the memory of a batch, at about 64 MiB.
_ENTRIES_PER_BATCH = 2**23
# An allowance for a batch's (row, pair) arrays other than the members'. A matrix counts as two.
_EXTRA_PAIR_ARRAY_COUNT = 10
# The (row, feature, feature) arrays in a result: four, and `pair_sizes`, which is as large.
_RESULT_MATRIX_COUNT = 5


class InteractionSolver:
    """Solves both the pairs and the Shapley values, whose difference is the main effects."""

    def __init__(self, game: Game, explainer: Explainer, n_draws: int) -> None:
        self.pair_solver = PairSolver(game, n_draws)
        self.shapley_solver = explainer.prepare(game)
        entries_per_row = (game.n_members + _EXTRA_PAIR_ARRAY_COUNT) * game.n_features**2 // 2
        max_rows = _ENTRIES_PER_BATCH // entries_per_row + 1
        self.batch_size = min(self.pair_solver.batch_size, max_rows)


@dataclass(frozen=True, kw_only=True)
class InteractionArrays:
    """The fields of `Interactions` that batches compute, and their sums over rows."""

    values: Floats = per_row()
    member_std: Floats = per_row()
    standard_error: Floats = per_row()
    reference_difference: Floats = per_row()
    pair_sizes: Floats = per_row()
    base_values: Floats = per_row()
    predictions: Floats = per_row()
    target_indices: Indices = per_row()
    deviation_sums: DeviationSums = accumulated(DeviationSums.add_sums)
    methods: set[str] = accumulated(or_)


class InteractionTask(BaseTask[Solver, InteractionSolver, InteractionArrays, Interactions]):
    """Computes the interaction matrix of each of `row_count` rows."""

    def __init__(
        self,
        engine: Engine[Solver],
        explainer: Explainer,
        output: str | None,
        n_draws: int,
        row_count: int,
    ) -> None:
        n_features = engine.state.schema.n_features
        if n_features < 2:
            raise ValueError(f"Interactions need at least two features, but X has {n_features}.")
        check_memory(
            (_RESULT_MATRIX_COUNT * row_count + engine.game.n_members**2 // 2) * n_features**2,
            f"The interactions of {row_count:,} rows and {n_features:,} features",
            "Pass a sample of the rows, or join columns with feature_groups.",
        )
        self._explainer = select_shapley_explainer(explainer)
        self._output = output
        self._n_draws = n_draws
        self._row_count = row_count
        self._design = engine.design

    def create_executor(self, engine: Engine[Solver]) -> BatchExecutor[InteractionSolver]:
        game = select_output_scale(engine, self._output)
        prepare_solver = partial(
            InteractionSolver, explainer=self._explainer, n_draws=self._n_draws
        )
        with limit_blas_threads(is_single_threaded=True):
            executor = engine.get_executor().with_solver(prepare_solver, game)
        executor.solver.pair_solver.check_cost(self._row_count)
        return executor

    def solve_batch(self, solver: InteractionSolver, batch: Batch) -> InteractionArrays:
        weights = batch.game.member_weights
        pairs = solver.pair_solver.solve_pairs(batch)
        shapley = solver.shapley_solver.explain_batch(batch)
        to_matrices = partial(_to_symmetric_matrices, n_features=batch.game.n_features)

        # Each of a pair's two features gets half of its effect, and so a quarter of its variance.
        interaction_sums = [to_matrices(x / 2).sum(axis=2) for x in pairs.member_values]
        main_effects = shapley.member_values[:, :, 0] - interaction_sums
        main_variances = shapley.standard_error[:, 0] ** 2
        main_variances += to_matrices(pairs.variances / 4).sum(axis=2)

        retrained_pairs = weights.select_retrained(pairs.member_values)
        retrained_mean = compute_member_mean(retrained_pairs, weights.retrained)
        deviations = RetrainingDeviations.from_members(
            retrained_pairs, self._design, self._design.max_inference_scope
        )
        return InteractionArrays(
            values=to_matrices(
                weights.compute_mean(pairs.member_values) / 2, weights.compute_mean(main_effects)
            ),
            member_std=to_matrices(
                weights.compute_std(pairs.member_values) / 2, weights.compute_std(main_effects)
            ),
            standard_error=np.sqrt(to_matrices(pairs.variances / 4, main_variances)),
            reference_difference=to_matrices(
                weights.compute_reference_difference(pairs.member_values) / 2,
                weights.compute_reference_difference(main_effects),
            ),
            pair_sizes=np.stack([retrained_mean, deviations.inflation], axis=1),
            base_values=weights.compute_mean(shapley.base_values[..., 0]),
            predictions=weights.compute_mean(batch.outputs[..., 0]),
            target_indices=batch.targets[:, 0],
            deviation_sums=DeviationSums.from_deviations(
                deviations, np.sign(retrained_mean), np.ones(len(batch))
            ),
            methods=pairs.methods,
        )

    def build_result(
        self, arrays: InteractionArrays, engine: Engine[Solver], game: Game, rows: Table
    ) -> Interactions:
        return Interactions(
            index=rows.index,
            values=arrays.values,
            member_std=arrays.member_std,
            standard_error=arrays.standard_error,
            reference_difference=arrays.reference_difference,
            pair_sizes=arrays.pair_sizes,
            base_values=arrays.base_values,
            predictions=arrays.predictions,
            target=engine.member_set.labels[arrays.target_indices],
            pair_errors=_compute_relative_errors(arrays.deviation_sums, arrays.member_std),
            n_explained=len(rows),
            feature_names=engine.state.schema.feature_names.copy(),
            output=engine.get_output_name(game),
            method=format_methods(arrays.methods),
            population=engine.state.population,
            retraining=engine.design,
        )


def _to_symmetric_matrices(
    pair_values: Floats, diagonal: Floats | float = 0.0, *, n_features: int
) -> Floats:
    """Return (row, feature, feature) matrices, given (row, pair) values above the diagonal."""
    row_features, column_features = np.triu_indices(n_features, 1)
    matrices = np.zeros((len(pair_values), n_features, n_features))
    matrices[:, row_features, column_features] = pair_values
    matrices[:, column_features, row_features] = pair_values
    np.einsum("ijj->ij", matrices)[:] = diagonal
    return matrices


def _compute_relative_errors(sums: DeviationSums, member_std: Floats) -> Floats:
    """Return the retraining errors of sums over rows, relative to the variance in single rows."""
    upper_triangle = np.triu_indices(member_std.shape[1], 1)
    variances = np.einsum("ijk,ijk->jk", member_std, member_std)[upper_triangle]
    scales = np.array([len(member_std) * variances, variances**2])
    errors = np.array([np.square(sums.projections).sum(axis=0), sums.compute_squared_covariance()])
    return np.divide(errors, scales, out=np.zeros_like(scales), where=scales > 0)
