"""Tests whether each feature improves the members' out-of-bag predictions."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import add
from typing import Any, NamedTuple, cast

import numpy as np
from scipy.special import expit, softmax

from sklearn_uxai._engine.batch_arrays import accumulated
from sklearn_uxai._engine.engine import Engine
from sklearn_uxai._engine.executor import BatchExecutor, BatchOptions
from sklearn_uxai._engine.output_scale import select_output_scale
from sklearn_uxai._engine.task import Task
from sklearn_uxai._ensemble.member_set import MemberSet
from sklearn_uxai._ensemble.summary import EnsembleInfo
from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._results.base import per_row
from sklearn_uxai._runtime.memory import check_memory
from sklearn_uxai._runtime.parallel import limit_blas_threads
from sklearn_uxai._shapley.low_budget import LowBudgetSolver
from sklearn_uxai._statistics.importance import ImportanceEstimate, RowSample
from sklearn_uxai._statistics.intervals import AttributionInference
from sklearn_uxai._statistics.resampling import MIN_RESAMPLED_UNITS, ResamplingDesign
from sklearn_uxai._statistics.retraining_error import RetrainingDeviations
from sklearn_uxai._statistics.selection import compute_relevance_pvalues, create_additive_terms
from sklearn_uxai._statistics.survival import CoxLikelihood, SurvivalOutcomes
from sklearn_uxai._tables import Table
from sklearn_uxai._tables.profile import ColumnProfile
from sklearn_uxai._tasks.attribution import MIN_BATCH_SIZE
from sklearn_uxai._typing import Floats, Indices
from sklearn_uxai.explainers._base import Requirements

# The tests are asymptotic in the number of rows. tests/summaries/test_selector.py checks that fewer
# select nothing; no benchmark measures the error rate near this limit.
_MIN_ROWS = 20
# Bounds the rows for which every member's values are kept, to estimate importances and retraining
# variances. benchmarks/feature_selection.py checks the false discovery rate.
_MAX_IMPORTANCE_ROWS = 500
# For the memory check, an allowance for the tests' peak use, in (row, output, feature) arrays.
_PEAK_ARRAY_COUNT = 12
# Keeps the weights' sum above zero if every sampled row has zero weight.
_MIN_WEIGHT = 1e-300


class SelectionMethod:
    """The method of `StableSelector`: Shapley values from a few permutations."""

    requirements = Requirements()

    def prepare_solver(self, game: Game, design: ResamplingDesign) -> LowBudgetSolver:
        return LowBudgetSolver(game)


@dataclass(frozen=True, kw_only=True)
class SelectionArrays:
    """The out-of-bag values and outputs of all rows, and every member's values for a sample."""

    values: Floats = per_row()
    outputs: Floats = per_row()
    reference_products: Floats = accumulated(add)  # of the reference's and the members' values
    sampled_indices: list[Indices] = accumulated(add)
    sampled_member_values: list[Floats] = accumulated(add)


class FeatureTests(NamedTuple):
    """Each feature's one-sided p-value, and its importance."""

    pvalues: Floats
    importances: Floats


class SelectionTask(Task[LowBudgetSolver, SelectionArrays, FeatureTests]):
    """Tests the features on the rows, targets and weights with which an ensemble was fitted."""

    def __init__(self, engine: Engine[LowBudgetSolver], y: Any, weights: Floats | None) -> None:
        ensemble = cast(EnsembleInfo, engine.member_set.ensemble)
        self._y = np.asarray(y).reshape(-1, 1)
        row_count = len(self._y)
        self._weights = np.ones(row_count) if weights is None else weights
        self._unit_indices = ensemble.summary.unit_indices
        self._is_out_of_bag = np.ones((len(ensemble.sample_indices), row_count), bool)
        for member_index, sample_indices in enumerate(ensemble.sample_indices):
            self._is_out_of_bag[member_index, sample_indices] = False
        label_count = len(engine.member_set.labels)
        self._targets = np.arange(label_count) if label_count > 2 else np.array([label_count - 1])
        check_memory(
            _PEAK_ARRAY_COUNT * row_count * len(self._targets) * engine.state.schema.n_features,
            f"Testing the {row_count:,} rows of X",
            "Pass a sample of X and y.",
        )

    def create_executor(self, engine: Engine[LowBudgetSolver]) -> BatchExecutor[LowBudgetSolver]:
        game = select_output_scale(engine, None)
        with limit_blas_threads(is_single_threaded=True):
            return engine.get_executor().with_game(game)

    def get_batch_options(self, executor: BatchExecutor[LowBudgetSolver]) -> BatchOptions:
        max_size = max(MIN_BATCH_SIZE, executor.solver.batch_size // len(self._targets))
        row_count = len(self._y)
        is_sampled = np.arange(row_count) % math.ceil(row_count / _MAX_IMPORTANCE_ROWS) == 0
        row_inputs = (self._is_out_of_bag.T, is_sampled)
        return BatchOptions(max_size, targets=self._targets, row_inputs=row_inputs)

    @staticmethod  # so that workers do not receive the targets and masks of all rows
    def solve_batch(solver: LowBudgetSolver, batch: Batch) -> SelectionArrays:
        select_retrained = batch.game.member_weights.select_retrained
        all_values = solver.solve_values(batch)
        member_values = select_retrained(all_values)
        reference_values = batch.game.member_weights.select_reference(all_values)
        is_out_of_bag_by_row, is_sampled = batch.row_inputs
        is_out_of_bag = is_out_of_bag_by_row.T
        member_weights = is_out_of_bag / is_out_of_bag.sum(axis=0).clip(min=1)
        return SelectionArrays(
            values=np.einsum("mi,mioj->ioj", member_weights, member_values),
            outputs=np.einsum("mi,mio->io", member_weights, select_retrained(batch.outputs)),
            reference_products=np.einsum(
                "ioj,ioj->j", reference_values, member_values.mean(axis=0)
            ),
            sampled_indices=[batch.row_indices[is_sampled]],
            sampled_member_values=[member_values[:, is_sampled]],
        )

    def build_result(
        self, arrays: SelectionArrays, engine: Engine[LowBudgetSolver], game: Game, rows: Table
    ) -> FeatureTests:
        importances, retraining_variances = self._estimate_importances(arrays, engine.design)
        tested_indices = np.flatnonzero(self._is_out_of_bag.any(axis=0) & (self._weights > 0))
        unit_indices = (
            tested_indices if self._unit_indices is None else self._unit_indices[tested_indices]
        )
        sample = RowSample(
            self._weights[tested_indices] / self._weights[tested_indices].sum(), unit_indices
        )
        unit_count = sample.n_units if len(tested_indices) else 0.0
        if len(tested_indices) < _MIN_ROWS or round(unit_count) < MIN_RESAMPLED_UNITS:
            warnings.warn(
                f"X has too few rows: a test needs {_MIN_ROWS} that are out of bag, in at least "
                f"{MIN_RESAMPLED_UNITS} independent groups, got {len(tested_indices)} in "
                f"{unit_count:.3g}. No feature is selected. Pass block_size=1 if the rows are "
                "independent.",
                stacklevel=4,
            )
            return FeatureTests(np.ones(game.n_features), importances)

        profile = ColumnProfile.from_table(rows)
        tested_rows = rows.take(tested_indices)
        column_terms = [
            create_additive_terms(
                profile.encode_column(tested_rows, j), j in profile.levels, sample.weights
            )
            for j in range(rows.shape[1])
        ]
        term_to_feature = np.repeat(game.column_to_feature, [x.shape[1] for x in column_terms])
        residuals = self._iter_residuals(
            arrays, tested_indices, sample.weights, game, engine.member_set
        )
        pvalues = compute_relevance_pvalues(
            np.hstack(column_terms), term_to_feature, residuals, retraining_variances, sample
        )
        # A fit on all rows must use the feature too, and in the same direction.
        return FeatureTests(np.where(arrays.reference_products > 0, pvalues, 1), importances)

    def _estimate_importances(
        self, arrays: SelectionArrays, design: ResamplingDesign
    ) -> tuple[Floats, Floats]:
        """Return each feature's importance, and the variance that retraining adds to its values."""
        indices = np.concatenate(arrays.sampled_indices)
        member_values = np.concatenate(arrays.sampled_member_values, axis=1)
        shape = member_values.shape[2:]
        member_values = member_values.reshape(len(member_values), len(indices), -1)
        weights = self._weights[indices] + _MIN_WEIGHT
        sample = RowSample(weights / weights.sum(), np.arange(len(indices)))
        values = member_values.mean(axis=0)
        design = replace(design, background_variance=0.0, has_reference=False)
        scope = design.max_inference_scope
        inference = AttributionInference(
            values, member_values, np.zeros_like(values), design, scope
        )
        means = ImportanceEstimate.from_inference(inference, sample)
        variances = (
            sample.weights
            @ RetrainingDeviations.from_members(member_values, design, scope).inflation
        )
        return means.values.reshape(shape).mean(axis=0), variances.reshape(shape).sum(axis=0)

    def _iter_residuals(
        self,
        arrays: SelectionArrays,
        indices: Indices,
        weights: Floats,
        game: Game,
        member_set: MemberSet,
    ) -> Iterator[tuple[Floats, Floats]]:
        """Yield each feature's centered attributions, and the output's residuals without them."""
        outputs = arrays.outputs[indices]
        compute_residuals = self._create_residual_function(
            outputs, indices, weights, game, member_set
        )
        for j in range(game.n_features):
            values = arrays.values[indices, :, j]
            centered = values - weights @ values
            yield centered, compute_residuals(outputs - centered)

    def _create_residual_function(
        self, outputs: Floats, indices: Indices, weights: Floats, game: Game, member_set: MemberSet
    ) -> Callable[[Floats], Floats]:
        """Return the function from outputs to residuals, which are positive for a low output."""
        targets = self._y[indices]
        if scale := member_set.survival_scale:
            likelihood = CoxLikelihood(SurvivalOutcomes.from_target(targets[:, 0]), weights)
            sign = scale.risk_sign
            slope = sign * likelihood.fit_slope(sign * outputs[:, 0])
            return lambda x: sign * likelihood.compute_residuals(slope * x[:, 0])[:, None]
        link: Callable[[Floats], Floats] = np.positive
        if member_set.classes is not None:
            targets = targets == member_set.classes[self._targets]
            if game.output.is_raw:
                link = partial(softmax, axis=1) if len(self._targets) > 1 else expit
        targets = targets.astype(np.float64)
        return lambda x: targets - link(x)
