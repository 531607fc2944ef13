"""Measures each member's explanation with the explainer's target, output scale and background."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from operator import or_

import numpy as np

from sklearn_uxai._engine.batch_arrays import accumulated, format_methods
from sklearn_uxai._engine.engine import Engine
from sklearn_uxai._engine.executor import BatchExecutor, BatchOptions
from sklearn_uxai._engine.task import Task
from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._game.solver import Estimate, Solver
from sklearn_uxai._results.attributions import Attributions
from sklearn_uxai._results.base import per_row
from sklearn_uxai._results.quality import Quality
from sklearn_uxai._statistics import quality
from sklearn_uxai._statistics.members import compute_confidence
from sklearn_uxai._tables import Table
from sklearn_uxai._tasks.attribution import MIN_BATCH_SIZE, AttributionArrays, AttributionTask
from sklearn_uxai._typing import Floats, Mask

# The metrics that cost a prediction for each row, member, feature and background row.
COSTLY_METRICS = {
    "monotonicity": quality.compute_monotonicity,
    "faithfulness": quality.compute_faithfulness,
}
# Attributions are efficient if the error of their sum is at most this fraction of the output's
# range. It is the default of `metrics.efficiency`. tests/results/test_quality.py checks it.
_EFFICIENCY_TOLERANCE = 1e-3
# Bounds the pairs of a row and a background row in a batch, so that progress is reported often.
_PAIRS_PER_BATCH = 2**13


@dataclass(frozen=True, kw_only=True)
class QualityArrays:
    """The fields of `Quality` that batches compute."""

    feature_variance: Floats = per_row()
    complexity: Floats = per_row()
    monotonicity: Floats = per_row()
    faithfulness: Floats = per_row()
    efficiency: Floats = per_row()
    efficiency_error: Floats = per_row()
    confidence: Floats = per_row()
    uncertain: Mask = per_row()
    methods: set[str] = accumulated(or_)


class QualityTask(Task[Solver, QualityArrays, Quality]):
    """Measures the quality of explanations. A costly metric that is not in `metrics` is NaN."""

    def __init__(self, engine: Engine[Solver], metrics: Collection[str] = COSTLY_METRICS) -> None:
        self._thresholds = engine.state.thresholds
        self._costly_metrics = COSTLY_METRICS.keys() & set(metrics)

    def create_executor(self, engine: Engine[Solver]) -> BatchExecutor[Solver]:
        executor = engine.get_executor()
        return executor.fixed_background_executor if self._costly_metrics else executor

    def get_batch_options(self, executor: BatchExecutor[Solver]) -> BatchOptions:
        return BatchOptions(max(MIN_BATCH_SIZE, _PAIRS_PER_BATCH // executor.game.n_background))

    def solve_batch(self, solver: Solver, batch: Batch) -> QualityArrays:
        return self.measure_estimate(solver, batch, solver.estimate_conditional_attributions(batch))

    def measure_estimate(self, solver: Solver, batch: Batch, estimate: Estimate) -> QualityArrays:
        """Return each metric's mean over the members."""
        game = batch.game
        values = estimate.member_values[:, :, 0]
        efficiency_errors = np.abs(
            (estimate.base_values - batch.outputs)[..., 0] + values.sum(axis=2)
        )
        tolerance = np.maximum(
            _EFFICIENCY_TOLERANCE * batch.compute_output_range(), game.tie_tolerance
        )
        average_members = partial(_average_defined_values, weights=game.weights)
        return QualityArrays(
            feature_variance=game.member_weights.compute_variance(values),
            complexity=average_members(np.array(list(map(quality.compute_complexity, values)))),
            monotonicity=average_members(
                self._measure_costly_metric("monotonicity", solver, batch, values)
            ),
            faithfulness=average_members(
                self._measure_costly_metric("faithfulness", solver, batch, values)
            ),
            efficiency=average_members((efficiency_errors <= tolerance).astype(np.float64)),
            efficiency_error=average_members(efficiency_errors),
            confidence=compute_confidence(game.member_weights.compute_mean(batch.response_outputs)),
            uncertain=self._thresholds.find_uncertain_rows(batch),
            methods=estimate.methods,
        )

    def _measure_costly_metric(
        self, name: str, solver: Solver, batch: Batch, member_values: Floats
    ) -> Floats:
        if name not in self._costly_metrics:
            return np.full(member_values.shape[:2], np.nan)
        metric = COSTLY_METRICS[name]
        return np.array(
            [
                metric(values, solver.create_value_function(batch, i), batch.game.tie_tolerance)
                for i, values in enumerate(member_values)
            ]
        )

    def build_result(
        self, arrays: QualityArrays, engine: Engine[Solver], game: Game, rows: Table
    ) -> Quality:
        return Quality(
            index=rows.index,
            variance=arrays.feature_variance.mean(axis=1),
            complexity=arrays.complexity,
            monotonicity=arrays.monotonicity,
            efficiency=arrays.efficiency,
            faithfulness=arrays.faithfulness,
            efficiency_gap=arrays.efficiency_error,
            feature_variance=arrays.feature_variance,
            confidence=arrays.confidence,
            uncertain=arrays.uncertain,
            unconfident=arrays.confidence < self._thresholds.confidence,
            feature_names=engine.state.schema.feature_names.copy(),
            output=engine.get_output_name(game),
            method=format_methods(arrays.methods),
        )


def _average_defined_values(values: Floats, weights: Floats) -> Floats:
    """Return the weighted mean of (member, row) `values` over the members, ignoring NaN."""
    row_weights = weights[:, None] * ~np.isnan(values)
    weight_sums = row_weights.sum(axis=0)
    weighted_sums = (row_weights * np.nan_to_num(values)).sum(axis=0)
    return weighted_sums / np.where(weight_sums > 0, weight_sums, np.nan)


@dataclass(frozen=True)
class ScoringArrays:
    """The arrays of both results that scorers read."""

    attributions: AttributionArrays
    quality: QualityArrays


class ScoringTask(Task[Solver, ScoringArrays, tuple[Attributions, Quality]]):
    """Explains rows once, for both their attributions and their quality."""

    def __init__(self, engine: Engine[Solver], metrics: Collection[str]) -> None:
        self._attribution_task = AttributionTask(engine)
        self._quality_task = QualityTask(engine, metrics)

    def create_executor(self, engine: Engine[Solver]) -> BatchExecutor[Solver]:
        return self._quality_task.create_executor(engine)

    def solve_batch(self, solver: Solver, batch: Batch) -> ScoringArrays:
        estimate = solver.explain_batch(batch)
        return ScoringArrays(
            self._attribution_task.summarize_estimate(batch, estimate),
            self._quality_task.measure_estimate(solver, batch, estimate),
        )

    def build_result(
        self, arrays: ScoringArrays, engine: Engine[Solver], game: Game, rows: Table
    ) -> tuple[Attributions, Quality]:
        return (
            self._attribution_task.build_result(arrays.attributions, engine, game, rows),
            self._quality_task.build_result(arrays.quality, engine, game, rows),
        )
