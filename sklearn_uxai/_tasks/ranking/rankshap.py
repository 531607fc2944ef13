"""RankSHAP (Goldwasser and Hooker): resample the pair that fails, until all tests pass.

Unlike the original, a top feature is tested against every later feature, since testing the
next one alone is valid only for equal variances, and a tie never passes.
"""

import numpy as np
from scipy.special import ndtri

from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._statistics.ranks import RankComparison, RankingCriterion
from sklearn_uxai._tasks.ranking.procedure import RankingOutcome
from sklearn_uxai._tasks.ranking.sampling import check_budget, draw_contributions

# Enough draws of each feature for a normal approximation. benchmarks/ranking.py checks the errors.
_INITIAL_DRAWS = 100
# A draw evaluates a coalition with its feature and without it.
_EVALUATIONS_PER_DRAW = 2
# A feature's draws are capped at `max_evaluations` over this, so that resampling one pair takes at
# most a fifth of the budget. benchmarks/ranking.py checks how many ranks are verified.
_BUDGET_TO_DRAWS_RATIO = 20
# Bounds the memory of a chunk's (draw, feature) coalitions.
_ENTRIES_PER_CHUNK = 2**21
# Keeps the square of a tied pair's difference above zero.
_MIN_DIFFERENCE = 1e-150


class RankShap:
    """Estimates each feature from independent draws."""

    # Rows are ranked one at a time, so a larger batch would only delay progress updates.
    batch_size = 16

    def __init__(self, game: Game, criterion: RankingCriterion, max_evaluations: int) -> None:
        check_budget(max_evaluations, _EVALUATIONS_PER_DRAW * _INITIAL_DRAWS * game.n_features)
        self.criterion = criterion
        self._max_evaluations = max_evaluations
        self._max_draws = max(_INITIAL_DRAWS, max_evaluations // _BUDGET_TO_DRAWS_RATIO)

    def rank_batch(self, batch: Batch) -> RankingOutcome:
        outcome = RankingOutcome.create_unverified(batch.game, len(batch), self.criterion.k)
        outcome.methods.add("rankshap")
        for row_index in range(len(batch)):
            self._rank_row(batch, row_index, outcome)
        return outcome

    def _rank_row(self, batch: Batch, row_index: int, outcome: RankingOutcome) -> None:
        game = batch.game
        criterion = self.criterion
        z = -ndtri(criterion.alpha / 2)
        # The factor of two requires that a second run would reproduce the order.
        squared_threshold = 2 * z**2
        rng = np.random.default_rng(game.seed)
        member_values = outcome.member_values[:, row_index : row_index + 1]
        draw_variances = np.zeros((1, game.n_features))
        draw_counts = np.zeros((1, game.n_features))
        features = np.arange(game.n_features)
        n_draws = _INITIAL_DRAWS
        background_variance = game.background.variance.selection_variance
        while True:
            chunk_size = max(1, _ENTRIES_PER_CHUNK // (n_draws * game.n_features))
            for chunk in np.split(features, range(chunk_size, len(features), chunk_size)):
                contributions = draw_contributions(batch, row_index, chunk, n_draws, rng)
                member_values[:, 0, chunk] = contributions.mean(axis=2)
                mean_contributions = game.member_weights.compute_mean(contributions)
                draw_variances[0, chunk] = mean_contributions.var(axis=1, ddof=1)
            draw_counts[0, features] = n_draws
            outcome.n_evaluations[row_index] += _EVALUATIONS_PER_DRAW * n_draws * len(features)

            values = game.member_weights.compute_mean(member_values)
            variances = draw_variances / draw_counts + background_variance
            order = criterion.sort_features(values)
            comparison = RankComparison(criterion, values, order, game.tie_tolerance)
            n_verified, blocking = comparison.count_verified_ranks(
                comparison.find_significant(
                    squared_threshold * comparison.compute_variances(variances)
                )
            )
            features = blocking[0]  # only the blocking pair is resampled
            if features[0] < 0 or not draw_variances[0, features].any():
                break
            if criterion.exclude_opposed(features[None, :1], values)[0, 0] < 0:
                break
            importances = criterion.compute_importance(values[0, features])
            difference = max(float(np.ptp(importances)), _MIN_DIFFERENCE)
            required_draws = squared_threshold * draw_variances[0, features].sum() / difference**2
            n_draws = int(np.ceil(np.clip(required_draws, _INITIAL_DRAWS, self._max_draws)))
            is_capped = draw_counts[0, features].min() == self._max_draws
            pair_cost = _EVALUATIONS_PER_DRAW * n_draws * len(features)
            if is_capped or outcome.n_evaluations[row_index] + pair_cost > self._max_evaluations:
                outcome.out_of_budget[row_index] = True
                break
        outcome.order[row_index] = comparison.top_features
        outcome.standard_error[row_index] = np.sqrt(variances)
        outcome.n_verified[row_index] = n_verified[0]
        outcome.blocking[row_index] = blocking[0]
