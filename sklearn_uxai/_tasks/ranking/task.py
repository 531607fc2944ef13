"""Ranks each row's features, and adds signs and rank intervals for the unverified ranks."""

from dataclasses import dataclass, replace
from operator import or_
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._engine.batch_arrays import accumulated, format_methods
from sklearn_uxai._engine.engine import Engine
from sklearn_uxai._engine.task import Task
from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._results.base import per_row
from sklearn_uxai._results.ranking import Ranking
from sklearn_uxai._statistics.intervals import AttributionInference
from sklearn_uxai._statistics.members import MemberWeights, compute_member_variance
from sklearn_uxai._statistics.ranks import (
    RankingCriterion,
    compute_agreement,
    compute_verified_ranks,
    create_unclaimed_fields,
    create_unknown_predictions,
)
from sklearn_uxai._tables import Table
from sklearn_uxai._tasks.ranking.method import RankingMethod
from sklearn_uxai._tasks.ranking.procedure import RankingOutcome, RankingProcedure
from sklearn_uxai._tasks.ranking.slime import SLime
from sklearn_uxai._typing import Floats, Indices, Mask


@dataclass(frozen=True, kw_only=True)
class RankingArrays:
    """The fields of `Ranking` that batches compute."""

    order: Indices = per_row()
    n_verified: Indices = per_row()
    blocking: Indices = per_row()
    out_of_budget: Mask = per_row()
    n_evaluations: Indices = per_row()
    values: Floats = per_row()
    standard_error: Floats = per_row()
    member_std: Floats = per_row()
    agreement: Floats = per_row()
    sign_verified: Mask = per_row()
    rank_interval: Indices = per_row()
    replication: Floats = per_row()
    low: Floats = per_row()
    high: Floats = per_row()
    feature_values: NDArray[Any] = per_row()
    predictions: Floats = per_row()
    base_values: Floats = per_row()
    novel: Mask = per_row()
    target_indices: Indices = per_row()
    methods: set[str] = accumulated(or_)


def summarize_outcome(
    outcome: RankingOutcome,
    criterion: RankingCriterion,
    weights: MemberWeights,
    values: Floats,
    target_indices: Indices,
) -> RankingArrays:
    """Return a ranking's arrays, with no claim beyond the verified ranks."""
    retrained_values = weights.select_retrained(outcome.member_values)
    order = criterion.exclude_opposed(outcome.order, values)
    # With a direction, a row may have fewer than k features, and then no pair blocks the next rank.
    is_exhausted = (order >= 0).sum(axis=1) == outcome.n_verified
    return RankingArrays(
        order=order,
        n_verified=outcome.n_verified,
        blocking=np.where(is_exhausted[:, None], -1, outcome.blocking),
        out_of_budget=outcome.out_of_budget,
        n_evaluations=outcome.n_evaluations,
        values=values,
        standard_error=outcome.standard_error,
        member_std=np.sqrt(compute_member_variance(retrained_values, weights.retrained)),
        agreement=compute_agreement(criterion, retrained_values, weights.retrained),
        target_indices=target_indices,
        methods=outcome.methods,
        **create_unknown_predictions(len(order)),
        **create_unclaimed_fields(order, outcome.n_verified, criterion.guarantee, values.shape[1]),
    )


def build_ranking(
    arrays: RankingArrays, method: RankingMethod, engine: Engine[RankingProcedure], index: Any
) -> Ranking:
    """Return the result for rows with the labels `index`."""
    criterion = method.criterion
    return Ranking(
        index=index,
        order=arrays.order,
        n_verified=arrays.n_verified,
        sign_verified=arrays.sign_verified,
        rank_interval=arrays.rank_interval,
        replication=arrays.replication,
        blocking=arrays.blocking,
        out_of_budget=arrays.out_of_budget,
        n_evaluations=arrays.n_evaluations,
        values=arrays.values,
        low=arrays.low,
        high=arrays.high,
        feature_values=arrays.feature_values,
        standard_error=arrays.standard_error,
        member_std=arrays.member_std,
        agreement=arrays.agreement,
        predictions=arrays.predictions,
        base_values=arrays.base_values,
        novel=arrays.novel,
        target=engine.member_set.labels[arrays.target_indices],
        feature_names=engine.state.schema.feature_names.copy(),
        alpha=criterion.alpha,
        over=engine.design.resolve_scope(method.over),
        guarantee=criterion.guarantee,
        absolute=criterion.absolute,
        direction=criterion.direction,
        output=engine.get_output_name(engine.game),
        method=format_methods(arrays.methods),
        n_members=len(engine.design.weights),
        n_background=engine.game.n_background,
        population=engine.state.population,
    )


class RankingTask(Task[RankingProcedure, RankingArrays, Ranking]):
    """Ranks each row's features."""

    def __init__(self, engine: Engine[RankingProcedure], method: RankingMethod) -> None:
        self._method = method
        self._design = engine.design
        self._over = engine.design.resolve_scope(method.over)
        self._profile = engine.novelty_profile
        self._ignored_columns = engine.state.schema.ignored_columns.indices

    def solve_batch(self, solver: RankingProcedure, batch: Batch) -> RankingArrays:
        outcome = solver.rank_batch(batch)
        criterion = self._method.criterion
        tie_tolerance = batch.game.tie_tolerance
        weights = batch.game.member_weights
        values = weights.compute_mean(outcome.member_values)
        inference = AttributionInference(
            values,
            weights.select_retrained(outcome.member_values),
            outcome.standard_error,
            self._design,
            self._over,
            outcome.tail_allowance,
            outcome.n_analyses,
            weights.select_reference(outcome.member_values),
            batch.value_frequencies,
        )
        is_refit = weights.is_deployed and self._over == "data"
        interval_inference = inference.create_refit_inference() if is_refit else inference
        low, high = interval_inference.compute_interval(criterion.alpha / 2)
        arrays = replace(
            summarize_outcome(outcome, criterion, weights, values, batch.targets[:, 0]),
            feature_values=batch.get_feature_values(self._ignored_columns),
            predictions=weights.compute_mean(batch.outputs[..., 0]),
            base_values=weights.compute_mean(batch.compute_training_base_values()[..., 0]),
            novel=self._profile.is_novel(batch.rows),
            low=low,
            high=high,
        )
        if isinstance(solver, SLime):  # it ranks by order of entry, and not by its values
            sign_verified = inference.verify_signs(criterion.alpha, tie_tolerance)
            return replace(arrays, sign_verified=sign_verified)
        replication = inference.compute_replication(criterion, outcome.order)
        return replace(
            arrays,
            replication=np.where(arrays.order < 0, np.nan, replication),
            **inference.compute_weaker_claims(
                criterion, outcome.order, outcome.n_verified, tie_tolerance
            ),
        )

    def build_result(
        self, arrays: RankingArrays, engine: Engine[RankingProcedure], game: Game, rows: Table
    ) -> Ranking:
        return build_ranking(arrays, self._method, engine, rows.index)


@dataclass(frozen=True)
class VerifiedRanks:
    """Each feature's verified rank or 0, and the rows that exhausted their budget."""

    ranks: Indices = per_row()
    out_of_budget: Mask = per_row()


class VerifiedRankTask(Task[RankingProcedure, VerifiedRanks, VerifiedRanks]):
    """Computes only the verified ranks."""

    def solve_batch(self, solver: RankingProcedure, batch: Batch) -> VerifiedRanks:
        outcome = solver.rank_batch(batch)
        guarantee = solver.criterion.guarantee
        ranks = compute_verified_ranks(
            outcome.order, outcome.n_verified, guarantee, batch.game.n_features
        )
        return VerifiedRanks(ranks, outcome.out_of_budget)

    def build_result(
        self, arrays: VerifiedRanks, engine: Engine[RankingProcedure], game: Game, rows: Table
    ) -> VerifiedRanks:
        return arrays
