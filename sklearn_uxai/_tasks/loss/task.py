"""Splits each row's loss, less its mean loss over the background, among the features."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import gen_batches

from sklearn_uxai._background.base import BackgroundVariance
from sklearn_uxai._engine.engine import Engine
from sklearn_uxai._engine.executor import BatchExecutor, BatchOptions
from sklearn_uxai._engine.output_scale import select_output_scale
from sklearn_uxai._engine.task import BaseTask
from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._game.loss_batch import LossBatch
from sklearn_uxai._game.losses import Loss
from sklearn_uxai._game.solver import Estimate, Solver
from sklearn_uxai._results.attributions import Attributions
from sklearn_uxai._runtime.parallel import limit_blas_threads
from sklearn_uxai._runtime.randomness import RandomStream
from sklearn_uxai._shapley.planner import Purpose, plan_backends
from sklearn_uxai._shapley.samplers.permutation import draw_permutation_batch
from sklearn_uxai._tables import Table
from sklearn_uxai._tasks.attribution import AttributionArrays, AttributionTask
from sklearn_uxai._tasks.loss.request import create_loss_request, resolve_loss
from sklearn_uxai._tasks.out_of_bag import (
    detect_out_of_bag_members,
    mark_out_of_bag_members,
    remove_deployed_flag,
    summarize_out_of_bag,
)
from sklearn_uxai._typing import Floats
from sklearn_uxai.explainers._base import Explainer

# The background rows that show how much one of them moves a row's values: one block of the
# permutation kernels. benchmarks/loss.py checks the coverage that results.
_N_VARIANCE_DRAWS = 32
# Bounds the memory of those draws, at 4 MB of floats.
_ENTRIES_PER_CHUNK = 2**19


class LossSolver:
    """Solves the game of a loss, and measures the background's variance for each row.

    The variance that `fit` measured is in the units of the output, and so does not apply.
    """

    def __init__(self, game: Game, loss: Loss, explainer: Explainer) -> None:
        variance = game.background.variance
        selection_fraction = variance.selection_fraction
        if selection_fraction is None:  # `fit` skips it if a linear model has the training means
            weights = game.background.weights
            selection_fraction = float(weights @ weights) if variance.linear_means else 0.0
        # A useless feature has a mean of zero only against the population, of which the training
        # set is itself a sample.
        self._variance_fraction = selection_fraction + 1 / game.n_population_rows
        subsample_variance = BackgroundVariance(
            selection_fraction=0.0 if game.background.is_subsampled else None
        )
        self.game = replace(game.with_background_variance(subsample_variance), loss=loss)
        self.solver = explainer.prepare(self.game)
        self.batch_size = self.solver.batch_size
        if self._variance_fraction:
            self._prepare_draws()

    def _prepare_draws(self) -> None:
        game = self.game
        member_index = int(game.weights.argmax())
        self._member_game = game.select_member(member_index, game.seed)
        (self._backend,) = plan_backends(self._member_game, Purpose.EXACT_VALUES).backends
        rng = RandomStream.BACKGROUND_VARIANCE_PILOT.create_generator(game.seed)
        quantiles = (np.arange(_N_VARIANCE_DRAWS) + rng.random()) / _N_VARIANCE_DRAWS
        indices = game.background.draw_indices(quantiles)
        self._draws = draw_permutation_batch(rng, game.n_features, indices, np.ones(len(indices)))

    def explain_batch(self, batch: LossBatch) -> Estimate:
        """Return the values, with a standard error that covers the background."""
        estimate = self.solver.estimate_conditional_attributions(batch)
        variances = np.square(estimate.standard_error) + estimate.excess_variance
        if self._variance_fraction:
            variances += self._variance_fraction * self._measure_draw_variance(batch)
        return estimate._replace(standard_error=np.sqrt(variances))

    def _measure_draw_variance(self, batch: LossBatch) -> Floats:
        """Return the variance of one member's values across single background rows."""
        member_batch = batch.take(slice(None), self._member_game)
        rows_per_chunk = _ENTRIES_PER_CHUNK // (_N_VARIANCE_DRAWS * self.game.n_features) + 1
        variances = []
        for chunk in gen_batches(len(batch), rows_per_chunk):
            rows = np.arange(chunk.start, chunk.stop)
            ((_, draws),) = self._backend.sample_contributions(member_batch, rows, self._draws)
            variances.append(draws.var(axis=1, ddof=1))
        return np.concatenate(variances)


class LossTask(BaseTask[Solver, LossSolver, AttributionArrays, Attributions]):
    """Explains each row's loss. An instance serves one call, whose labels are `y`."""

    def __init__(
        self,
        engine: Engine[Solver],
        explainer: Explainer,
        loss: str | Callable[..., Any],
        y: Any,
        rows: Table,
        out_of_bag: bool | str,
    ) -> None:
        loss = resolve_loss(loss, engine.member_set)
        if loss != "log_loss" or engine.member_set.is_multilabel:
            engine.check_target()
        self._game = engine.game if callable(loss) else select_output_scale(engine, "auto")
        self._request = create_loss_request(loss, y, engine.member_set, self._game, len(rows))
        self._row_inputs: tuple[NDArray[Any], ...] = (self._request.labels,)
        if out_of_bag == "auto":
            member_mask = detect_out_of_bag_members(engine, rows)
        else:
            member_mask = mark_out_of_bag_members(engine, rows) if out_of_bag else None
        self._is_out_of_bag = member_mask is not None
        if member_mask is not None:
            self._row_inputs += (member_mask,)
        self._explainer = explainer
        # A row is uncertain by its prediction, whichever class the loss reads.
        thresholds = replace(engine.state.thresholds, variance_by_output=None)
        self._attribution_task = AttributionTask(engine, thresholds)

    def _describe_loss(self, engine: Engine[Solver]) -> str:
        """Return the result's `output`, by which the losses of different outputs are told apart."""
        name = self._request.loss.name
        if engine.member_set.classes is None and self._game.base_values.shape[1] > 1:
            index = self._game.output.target_index
            return name if index is None else f"{name} of output {index}"
        return name

    def create_executor(self, engine: Engine[Solver]) -> BatchExecutor[LossSolver]:
        prepare_solver = partial(LossSolver, loss=self._request.loss, explainer=self._explainer)
        with limit_blas_threads(is_single_threaded=True):
            executor = engine.get_executor().with_solver(prepare_solver, self._game)
        executor.solver.solver.check_row_count(len(self._request.labels))
        return executor

    def get_batch_options(self, executor: BatchExecutor[LossSolver]) -> BatchOptions:
        return BatchOptions(targets=self._request.targets, row_inputs=self._row_inputs)

    def solve_batch(self, solver: LossSolver, batch: Batch) -> AttributionArrays:
        loss_batch = LossBatch(batch, solver.game, batch.row_inputs[0])
        estimate = solver.explain_batch(loss_batch)
        arrays = self._attribution_task.summarize_estimate(loss_batch, estimate)
        if not self._is_out_of_bag:
            return arrays
        return summarize_out_of_bag(arrays, loss_batch, estimate, batch.row_inputs[1])

    def build_result(
        self, arrays: AttributionArrays, engine: Engine[Solver], game: Game, rows: Table
    ) -> Attributions:
        result = self._attribution_task.build_result(arrays, engine, game, rows)
        if self._is_out_of_bag:
            result = remove_deployed_flag(result)
        # These variances are in the units of the output.
        design = replace(
            result.retraining, background_variance=0.0, typical_variance=None, noise_variance=np.nan
        )
        return replace(
            result,
            target=np.full(len(rows), None),
            output=self._describe_loss(engine),
            retraining=design,
        )
