"""One ranking for many rows, by their importance.

The rows count as draws from a population, whose mean is the estimand.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import or_
from typing import cast

import numpy as np
from scipy.special import stdtrit

from sklearn_uxai._engine.batch_arrays import accumulated
from sklearn_uxai._engine.engine import Engine
from sklearn_uxai._engine.executor import BatchExecutor, BatchOptions
from sklearn_uxai._engine.task import BaseTask
from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._results.base import per_row
from sklearn_uxai._results.ranking import Ranking
from sklearn_uxai._statistics.importance import ImportanceEstimate, RowSample
from sklearn_uxai._statistics.importance_ranks import compute_rank_intervals
from sklearn_uxai._statistics.intervals import AttributionInference
from sklearn_uxai._statistics.ranks import RankComparison, RankingCriterion
from sklearn_uxai._summaries.subgroups import describe_missing_interval
from sklearn_uxai._tables import Table
from sklearn_uxai._tasks.ranking.method import RankingMethod
from sklearn_uxai._tasks.ranking.procedure import RankingOutcome, RankingProcedure
from sklearn_uxai._tasks.ranking.sampling import SharedCoalitionSampler
from sklearn_uxai._tasks.ranking.sequential import SequentialProcedure
from sklearn_uxai._tasks.ranking.task import RankingArrays, build_ranking, summarize_outcome
from sklearn_uxai._typing import Floats, Indices

# A batch's rows share their draws, so its size is fixed to keep the result independent of n_jobs.
_ROWS_PER_BATCH = 128
# The sampling error allowed in a row, relative to the norm of its values. It equals the default of
# `Shapley` for a sampled background. tests/estimators/test_ranker.py checks the importances.
_TOLERANCE = 0.05
# A variance needs two sampling units. Their effective count is fractional, and so is rounded.
_MIN_EFFECTIVE_UNITS = 1.5


@dataclass(frozen=True, kw_only=True)
class GlobalRankingArrays:
    """Each row's Shapley values, with their sampling variances and replicate bounds."""

    member_values: Floats = per_row(axis=1)
    value_frequencies: Floats = per_row()
    variances: Floats = per_row()
    replicate_bounds: Floats = per_row()
    n_evaluations: Indices = per_row()
    methods: set[str] = accumulated(or_)


class GlobalRankingTask(
    BaseTask[RankingProcedure, SequentialProcedure, GlobalRankingArrays, Ranking]
):
    """Ranks the features by their importance over a `sample` of rows."""

    def __init__(
        self, engine: Engine[RankingProcedure], method: RankingMethod, sample: RowSample
    ) -> None:
        if method.name != "sequential":
            raise ValueError(
                f"explain_global needs method='sequential', got method={method.name!r}."
            )
        target_index = engine.state.output.target_index
        if target_index is None:
            raise ValueError(
                f"explain_global would mix the {len(engine.member_set.labels)} classes, since "
                "target=None explains each row's predicted class. Set target to one class."
            )
        if sample.n_units < _MIN_EFFECTIVE_UNITS:
            raise ValueError(
                "explain_global needs at least two rows or groups to estimate a variance, but X "
                f"has {sample.n_units:.2g}."
            )
        self._method = method
        self._sample = sample
        self._target_index = target_index

    def create_executor(
        self, engine: Engine[RankingProcedure]
    ) -> BatchExecutor[SequentialProcedure]:
        # The constructor has rejected every other procedure.
        return cast(BatchExecutor[SequentialProcedure], engine.get_executor())

    def get_batch_options(self, executor: BatchExecutor[SequentialProcedure]) -> BatchOptions:
        if executor.solver.schedule.is_sampled:
            return BatchOptions(_ROWS_PER_BATCH, is_balanced=False)
        return BatchOptions(is_balanced=False)

    @staticmethod  # so that workers do not receive the weights of all rows
    def solve_batch(solver: SequentialProcedure, batch: Batch) -> GlobalRankingArrays:
        """Estimate the rows' values to a fixed tolerance, with a random stream for this batch."""
        sampler = SharedCoalitionSampler(solver.schedule, batch, stream=1 + batch.start)

        def select_imprecise_rows(rows: Indices) -> Indices:
            values = batch.game.member_weights.compute_mean(sampler.member_values[:, rows])
            max_variances = _TOLERANCE**2 * np.square(values).sum(axis=1)
            is_imprecise = sampler.variances[rows].sum(axis=1) > max_variances
            return rows[is_imprecise & ~sampler.is_out_of_budget[rows]]

        sampler.run_interim_analyses(
            np.arange(len(batch)), solver.schedule.analysis_sample_sizes, select_imprecise_rows
        )
        return GlobalRankingArrays(
            member_values=sampler.member_values,
            value_frequencies=batch.value_frequencies,
            variances=sampler.variances,
            replicate_bounds=sampler.replicate_bound,
            n_evaluations=sampler.n_evaluations,
            methods=sampler.methods,
        )

    def build_result(
        self, arrays: GlobalRankingArrays, engine: Engine[RankingProcedure], game: Game, rows: Table
    ) -> Ranking:
        criterion = self._method.criterion
        over = engine.design.resolve_scope(self._method.over)
        weights = game.member_weights
        values = weights.compute_mean(arrays.member_values)
        standard_error = game.background.compute_standard_error(values, arrays.variances)
        inference = AttributionInference(
            values,
            weights.select_retrained(arrays.member_values),
            standard_error,
            engine.design,
            over,
            reference_values=weights.select_reference(arrays.member_values),
            value_frequencies=arrays.value_frequencies,
        )
        means = ImportanceEstimate.from_inference(inference, self._sample, criterion.absolute)
        outcome = self._test_ranks(arrays, inference.full_fit_values, means, game, over)
        target_indices = np.array([self._target_index])
        ranking = summarize_outcome(outcome, criterion, weights, means.values[None], target_indices)
        if reason := describe_missing_interval(engine.design, over, self._sample, has_groups=True):
            warnings.warn(reason, stacklevel=5)
        else:
            ranking = _add_intervals(ranking, means, criterion)
        return build_ranking(ranking, self._method, engine, np.arange(1))

    def _test_ranks(
        self,
        arrays: GlobalRankingArrays,
        full_fit_values: Floats,
        means: ImportanceEstimate,
        game: Game,
        over: str,
    ) -> RankingOutcome:
        """Return the global ranking. Its `member_values` are each member's uncorrected means."""
        criterion = self._method.criterion
        sample = self._sample
        to_importance: Callable[[Floats], Floats] = np.abs if criterion.absolute else np.asarray
        importances = means.values[None]
        full_fit_importances = sample.weights[None] @ to_importance(full_fit_values)
        retrained_importances = None
        if game.member_weights.is_deployed:
            # The order is the deployed model's, and retrained models must confirm each difference.
            retrained_importances = importances
            importances = full_fit_importances
        signed_criterion = replace(criterion, absolute=False)
        order = signed_criterion.sort_features(importances)
        comparison = RankComparison(
            signed_criterion, importances, order, game.tie_tolerance, retrained_importances
        )
        lower, upper = means.errors.compute_margins(means.values, 1 - criterion.alpha / 2)
        top_features = comparison.top_features[0]
        covariances = means.compute_correlations(top_features) * np.outer(
            lower[top_features], upper
        )
        squared_margins = comparison.compute_variances(
            upper[None] ** 2, covariances, lower[None] ** 2
        )
        # A rare, large value may be absent from the sampled rows.
        quantile = stdtrit(max(sample.n_units - 1, 1), criterion.alpha / 2)
        squared_margins += quantile**2 * comparison.compute_tail_variance(
            arrays.replicate_bounds.max(), sample.n_units
        )
        is_significant = comparison.find_significant(squared_margins)
        if game.member_weights.has_trailing_reference and over == "data":
            is_significant &= RankComparison(
                signed_criterion, full_fit_importances, order, game.tie_tolerance
            ).find_significant(0.0)
        n_verified, blocking = comparison.count_verified_ranks(is_significant)
        member_means = [[sample.weights @ to_importance(x)] for x in arrays.member_values]
        return RankingOutcome(
            order=comparison.top_features,
            n_verified=n_verified,
            blocking=blocking,
            out_of_budget=np.zeros(1, bool),
            n_evaluations=arrays.n_evaluations.sum(keepdims=True),
            member_values=np.array(member_means),
            standard_error=np.sqrt(means.errors.variances[None, 1:].sum(axis=1)),
            methods=arrays.methods,
        )


def _add_intervals(
    ranking: RankingArrays, means: ImportanceEstimate, criterion: RankingCriterion
) -> RankingArrays:
    """Return `ranking` with confidence intervals for the importances and for their ranks."""
    lower, upper = means.errors.compute_margins(means.values, 1 - criterion.alpha / 2)
    ranking = replace(ranking, low=ranking.values - lower, high=ranking.values + upper)
    if criterion.direction == "negative":
        return ranking
    implied = ranking.rank_interval
    rank_interval = compute_rank_intervals(means, criterion.alpha).clip(
        implied[..., :1], implied[..., 1:]
    )
    return replace(ranking, rank_interval=rank_interval)
