"""Attributions with their variance across members."""

import math
from dataclasses import dataclass, replace
from functools import partial
from operator import or_
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._engine.batch_arrays import accumulated, format_methods
from sklearn_uxai._engine.engine import Engine
from sklearn_uxai._engine.executor import BatchExecutor, BatchOptions
from sklearn_uxai._engine.feature_groups import select_stored_group_columns
from sklearn_uxai._engine.task import Task
from sklearn_uxai._engine.thresholds import UncertaintyThresholds
from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._game.solver import Estimate, Solver
from sklearn_uxai._results.attributions import Attributions
from sklearn_uxai._results.base import per_row
from sklearn_uxai._results.targets import TargetAttributions
from sklearn_uxai._statistics.resampling import ResamplingDesign
from sklearn_uxai._tables import Table
from sklearn_uxai._tasks.novel_values import NovelValues, find_novel_values
from sklearn_uxai._typing import Floats, Indices, Mask
from sklearn_uxai.explainers._base import Explainer, Requirements

# A batch that is reduced to bound its cost keeps enough rows to amortize the overhead of a call.
MIN_BATCH_SIZE = 16
# The (row, feature) arrays in every result, excluding the members' values.
_SUMMARY_ARRAY_COUNT = 5
# With strides of 0, the buffer of a read-only array of NaN. `np.broadcast_to` is slow for one row.
_NAN_BYTES = np.float64(np.nan).tobytes()


def count_result_arrays(game: Game) -> int:
    """Return the number of (row, feature) arrays that a result of `game` holds."""
    group_column_count = len(select_stored_group_columns(game.column_to_feature))
    optional_count = math.ceil(group_column_count / game.n_features)
    optional_count += game.value_frequencies is not None
    optional_count += (game.n_members + _count_stored_classes(game)) // game.n_features
    return game.n_members + _SUMMARY_ARRAY_COUNT + optional_count


def _count_stored_classes(game: Game) -> int:
    """Return the number of classes if each row explains its predicted one, and otherwise 0."""
    explains_predicted_class = game.output.target_index is None and game.loss is None
    return game.base_values.shape[1] if explains_predicted_class and game.output.has_classes else 0


@dataclass(frozen=True, eq=False)
class AttributionMethod:
    """The method of `ExplanationUncertainty`: an explainer."""

    explainer: Explainer

    @property
    def requirements(self) -> Requirements:
        return self.explainer.requirements

    def prepare_solver(self, game: Game, design: ResamplingDesign) -> Solver:
        return self.explainer.prepare(game)


@dataclass(frozen=True, kw_only=True)
class AttributionArrays:
    """The fields of `Attributions` that batches compute."""

    values: Floats = per_row()
    standard_error: Floats = per_row()
    member_values: Floats = per_row(axis=1)
    # Where these four would be NaN, they have no columns, which keeps a single model fast.
    member_std: Floats = per_row()
    uncertainty_attributions: Floats = per_row()
    reference_values: Floats = per_row()
    value_frequencies: Floats = per_row()
    feature_values: NDArray[Any] = per_row()
    group_column_values: NDArray[Any] = per_row()
    base_values: Floats = per_row()
    predictions: Floats = per_row()
    prediction_variance: Floats = per_row()
    member_predictions: Floats = per_row(axis=1)
    class_predictions: Floats = per_row()
    target_indices: Indices = per_row()
    uncertain: Mask = per_row()
    uncertain_prediction: Mask = per_row()
    novel: Mask = per_row()
    methods: set[str] = accumulated(or_)


class AttributionTask(Task[Solver, AttributionArrays, Attributions]):
    """Explains each row's target."""

    def __init__(
        self, engine: Engine[Solver], thresholds: UncertaintyThresholds | None = None
    ) -> None:
        schema = engine.state.schema
        self._thresholds = thresholds or engine.state.thresholds
        self._profile = engine.novelty_profile
        self._ignored_columns = schema.ignored_columns.indices
        self._group_columns = select_stored_group_columns(
            schema.column_to_feature, self._ignored_columns
        )

    def get_batch_options(self, executor: BatchExecutor[Solver]) -> BatchOptions:
        return BatchOptions(min_size=executor.solver.min_worker_rows)

    def solve_batch(self, solver: Solver, batch: Batch) -> AttributionArrays:
        return self.summarize_estimate(batch, solver.explain_batch(batch))

    def summarize_estimate(
        self, batch: Batch, estimate: Estimate, label_index: int | None = None
    ) -> AttributionArrays:
        """Summarize a batch's single output, or `label_index` if the batch explains every label."""
        output_index = label_index or 0
        weights = batch.game.member_weights
        member_values = estimate.member_values[:, :, output_index]
        outputs = batch.outputs[..., output_index]
        base_values = estimate.base_values[..., output_index]
        no_columns = np.empty((len(batch), 0))
        member_std = covariances = reference_values = value_frequencies = no_columns
        if batch.game.n_members > 1:
            member_std = weights.compute_std(member_values)
            # These covariances sum to the variance of the base value less that of the output.
            negated_sums = -(outputs + base_values)[..., None]
            covariances = weights.compute_covariance(member_values, negated_sums)
        if batch.game.value_frequencies is not None:
            reference_values = weights.select_reference(member_values)
            value_frequencies = batch.value_frequencies
        group_column_values: NDArray[Any] = no_columns
        if len(self._group_columns):
            group_column_values = batch.rows.get_display_values().take(self._group_columns, axis=1)
        class_predictions = no_columns
        if label_index is None and _count_stored_classes(batch.game):
            class_predictions = weights.compute_mean(batch.all_outputs)
        is_uncertain = self._thresholds.find_uncertain_rows(batch, label_index)
        return AttributionArrays(
            values=weights.compute_mean(member_values),
            member_std=member_std,
            standard_error=estimate.standard_error[:, output_index],
            uncertainty_attributions=covariances,
            member_values=weights.select_retrained(member_values),
            reference_values=reference_values,
            value_frequencies=value_frequencies,
            feature_values=batch.get_feature_values(self._ignored_columns),
            group_column_values=group_column_values,
            base_values=weights.compute_mean(base_values),
            predictions=weights.compute_mean(outputs),
            prediction_variance=weights.compute_variance(outputs),
            member_predictions=weights.select_retrained(outputs),
            class_predictions=class_predictions,
            target_indices=batch.targets[:, output_index],
            uncertain=is_uncertain,
            uncertain_prediction=is_uncertain,
            novel=self._profile.is_novel(batch.rows),
            methods=estimate.methods,
        )

    def build_result(
        self, arrays: AttributionArrays, engine: Engine[Solver], game: Game, rows: Table
    ) -> Attributions:
        (result,) = self.build_results([arrays], engine, game, rows)
        return result

    def build_results(
        self, label_arrays: list[AttributionArrays], engine: Engine[Solver], game: Game, rows: Table
    ) -> list[Attributions]:
        """Return a result for each label's arrays. They share the rows' novel values."""
        is_novel = label_arrays[0].novel
        novel_values = find_novel_values(engine.state.schema, self._profile, rows, is_novel)
        return [self._create_result(x, novel_values, engine, game, rows) for x in label_arrays]

    def _create_result(
        self,
        arrays: AttributionArrays,
        novel_values: NovelValues,
        engine: Engine[Solver],
        game: Game,
        rows: Table,
    ) -> Attributions:
        reference_values = arrays.reference_values
        value_frequencies = arrays.value_frequencies
        if game.value_frequencies is None:
            reference_values = arrays.values
            value_frequencies = np.ndarray(arrays.values.shape, np.float64, _NAN_BYTES, 0, (0, 0))
        member_std = arrays.member_std
        covariances = arrays.uncertainty_attributions
        if game.n_members == 1:
            member_std, covariances = np.full((2, *arrays.values.shape), np.nan, np.float64)
        labels = engine.member_set.labels
        return Attributions(
            index=rows.index,
            values=arrays.values,
            member_std=member_std,
            standard_error=arrays.standard_error,
            uncertainty_attributions=covariances,
            member_values=arrays.member_values,
            reference_values=reference_values,
            value_frequencies=value_frequencies,
            feature_values=arrays.feature_values,
            group_column_values=arrays.group_column_values,
            base_values=arrays.base_values,
            predictions=arrays.predictions,
            prediction_variance=arrays.prediction_variance,
            member_predictions=arrays.member_predictions,
            class_predictions=arrays.class_predictions,
            classes=labels[: arrays.class_predictions.shape[1]].copy(),
            target=labels[arrays.target_indices],
            uncertain=arrays.uncertain,
            uncertain_prediction=arrays.uncertain_prediction,
            novel=arrays.novel,
            novel_features=novel_values.novel_features,
            training_ranges=novel_values.training_ranges,
            feature_names=engine.state.schema.feature_names.copy(),
            is_group=game.group_mask.copy(),
            group_column_names=self._get_group_column_names(engine, rows),
            group_column_features=game.column_to_feature[self._group_columns],
            output=engine.get_output_name(game),
            method=format_methods(arrays.methods),
            n_background=game.n_background,
            population=engine.state.population,
            background_checksums=engine.state.background_checksums,
            retraining=engine.design,
        )

    def _get_group_column_names(self, engine: Engine[Solver], rows: Table) -> NDArray[np.object_]:
        if not len(self._group_columns):
            return np.empty(0, object)
        schema = engine.state.schema
        # An estimator that an earlier release fitted did not store the names.
        names = schema.column_names or rows.names or schema.get_column_names()
        return np.array([str(names[j]) for j in self._group_columns], object)


class AllTargetsTask(Task[Solver, list[AttributionArrays], TargetAttributions]):
    """Explains every class or output in one pass."""

    def __init__(self, engine: Engine[Solver]) -> None:
        self._attribution_task = AttributionTask(engine)
        self._thresholds = engine.state.thresholds
        self._label_count = len(engine.member_set.labels)

    def create_executor(self, engine: Engine[Solver]) -> BatchExecutor[Solver]:
        executor = engine.get_executor()
        if not engine.member_set.has_several_outputs:
            return executor
        variance = engine.output_variances.background
        return executor.with_game(executor.game.with_background_variance(variance))

    def get_batch_options(self, executor: BatchExecutor[Solver]) -> BatchOptions:
        max_size = max(MIN_BATCH_SIZE, executor.solver.batch_size // self._label_count)
        return BatchOptions(max_size, targets=np.arange(self._label_count))

    def solve_batch(self, solver: Solver, batch: Batch) -> list[AttributionArrays]:
        summarize = partial(
            self._attribution_task.summarize_estimate, batch, solver.explain_batch(batch)
        )
        label_arrays = list(map(summarize, range(self._label_count)))
        if not batch.game.output.has_classes:
            return label_arrays
        is_uncertain = self._thresholds.find_uncertain_predictions(batch)
        return [replace(arrays, uncertain_prediction=is_uncertain) for arrays in label_arrays]

    def build_result(
        self, arrays: list[AttributionArrays], engine: Engine[Solver], game: Game, rows: Table
    ) -> TargetAttributions:
        results = self._attribution_task.build_results(arrays, engine, game, rows)
        if engine.member_set.has_several_outputs:
            pairs = zip(results, engine.output_variances.designs, strict=True)
            results = [replace(result, retraining=design) for result, design in pairs]
        return TargetAttributions(zip(engine.member_set.labels.tolist(), results, strict=True))


@dataclass(frozen=True)
class MeanValueArrays:
    """The members' mean attributions."""

    values: Floats = per_row()


class MeanValueTask(Task[Solver, MeanValueArrays, Floats]):
    """Computes only the mean attributions, so that no (member, row, feature) array is kept."""

    def get_batch_options(self, executor: BatchExecutor[Solver]) -> BatchOptions:
        return BatchOptions(min_size=executor.solver.min_worker_rows)

    def solve_batch(self, solver: Solver, batch: Batch) -> MeanValueArrays:
        member_values = solver.estimate_conditional_attributions(batch).member_values[:, :, 0]
        return MeanValueArrays(batch.game.member_weights.compute_mean(member_values))

    def build_result(
        self, arrays: MeanValueArrays, engine: Engine[Solver], game: Game, rows: Table
    ) -> Floats:
        return arrays.values
