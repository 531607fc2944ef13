"""The samplers for rankings, in which only the differences between features matter.

Draw p uniformly, and put each feature in a coalition S with probability p. Feature j's
replicate is f(S with j) - f(S without j), averaged with the same for the complement of
S. All features share S, so that much of the Monte Carlo error cancels in their differences. An
extracted model instead gives exact values against the draw's background row, or the marginal
contributions along a permutation.
"""

import math
from dataclasses import replace

import numpy as np

from sklearn_uxai._background.stratification import order_by_similarity
from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._shapley.backends.base import RankingDraws, Replicates
from sklearn_uxai._shapley.backends.black_box import BlackBoxBackend
from sklearn_uxai._shapley.plan import Plan
from sklearn_uxai._shapley.samplers.base import Sampler
from sklearn_uxai._shapley.samplers.permutation import create_permutation_batch
from sklearn_uxai._typing import Floats, Indices

# The black-box evaluations in a draw with two active features: 2 * (2 + 1). A draw in an extracted
# model covers all features at a similar cost, and so counts as this many evaluations.
MIN_DRAW_COST = 6
# The first interim analysis needs enough draws for a normal approximation.
# benchmarks/ranking_stress.py checks the error rate.
_MIN_DRAWS = 100
# The ratio of consecutive sample sizes. A smaller one stops sooner, but splits alpha among more
# analyses. benchmarks/ranking.py checks the error rate and the cost.
_SAMPLE_GROWTH_FACTOR = 1.5
# A variance within strata needs two draws in each, and a sweep has one.
_MIN_SWEEPS = 2
# Bounds the size of a sweep for a large background. benchmarks/ranking_stress.py checks it.
_N_STRATA = 100
# Up to this size each background row is a stratum, which removes the variance between rows.
# benchmarks/ranking_stress.py checks one background on either side.
_MAX_ROWS_AS_STRATA = 250
# Each row holds a (feature, feature) covariance matrix, which takes 128 MiB at this limit.
_MAX_FEATURES = 4096
# Bounds the memory of a chunk's (draw, feature) arrays. Each chunk is seeded separately.
_DRAW_ENTRIES_PER_CHUNK = 2**15
# A row is solved exactly once that costs at most this multiple of its sampling, which is what one
# more analysis would cost. tests/estimators/test_ranker.py checks that a near tie is solved.
_MAX_EXACT_COST_RATIO = 1.5
# Sampling can miss a rare, large replicate, so a row that takes at most this many black-box
# predictions is solved exactly at once. tests/estimators/test_ranker.py checks those values.
_MAX_CHEAP_EXACT_COST = 2**15
# A deployed model's retrained models count only by their differences from it, which shared draws
# estimate in fewer draws than the values. benchmarks/deployed.py checks the error rate.
_RETRAINED_MODEL_DRAWS = 300


def check_budget(max_evaluations: int, first_analysis_cost: int) -> None:
    """Raise if `max_evaluations` does not cover the first interim analysis."""
    if max_evaluations < first_analysis_cost:
        raise ValueError(
            f"max_evaluations={max_evaluations:,} is too small: the first interim analysis needs "
            f"{first_analysis_cost:,} evaluations for each row and member. Raise it, or use "
            "feature_groups."
        )


class AnalysisSchedule:
    """A game's plan for ranking, its background's strata, and each interim analysis's sample size.

    A small background's strata are its rows. A large one's are runs of rows for which the model's
    outputs are similar. A *sweep* is one draw in each stratum.
    """

    def __init__(self, game: Game, plan: Plan, max_evaluations: int) -> None:
        self.game = game
        self.plan = plan
        self.max_evaluations = max_evaluations
        self.is_sampled = bool(plan.sampled_backends)
        self.has_black_box = any(isinstance(backend, BlackBoxBackend) for backend in plan.backends)
        self.has_sampled_extracted_model = len(plan.sampled_backends) > int(self.has_black_box)
        row_count = game.n_background
        self.n_strata = row_count if row_count <= _MAX_ROWS_AS_STRATA else _N_STRATA
        self.background_order = np.arange(row_count)
        if self.is_sampled and self.n_strata < row_count and not game.background.is_subsampled:
            outputs = np.tensordot(game.weights, game.background_outputs, 1)
            self.background_order = order_by_similarity(
                game.background.rows, outputs, 2 * _N_STRATA
            )
        self.analysis_sample_sizes = self._plan_sample_sizes() if self.is_sampled else [0]
        self.deployed_plan = None
        if game.member_weights.is_deployed and (
            backends := plan.select_members([0]).sampled_backends
        ):
            self.deployed_plan = replace(plan, exact_backends=[], sampled_backends=backends)

    @property
    def extracted_draw_cost(self) -> int:
        """The evaluations that one draw counts as in the extracted models that are sampled."""
        return MIN_DRAW_COST if self.has_sampled_extracted_model else 0

    def _plan_sample_sizes(self) -> list[int]:
        n_features = self.game.n_features
        if n_features > _MAX_FEATURES:
            raise ValueError(
                f"Ranking by sampling takes at most {_MAX_FEATURES} features, but X has "
                f"{n_features}. Use feature_groups, or output='raw' for a linear model."
            )
        sweep_counts = [max(_MIN_SWEEPS, math.ceil(_MIN_DRAWS / self.n_strata))]
        first_analysis_cost = int(sweep_counts[0] * self.compute_sweep_cost(n_features))
        check_budget(self.max_evaluations, first_analysis_cost)
        while sweep_counts[-1] * self.n_strata * MIN_DRAW_COST < self.max_evaluations:
            sweep_counts.append(math.ceil(sweep_counts[-1] * _SAMPLE_GROWTH_FACTOR))
        return [sweep_count * self.n_strata for sweep_count in sweep_counts]

    def compute_sweep_cost(self, active_feature_counts: Indices | int) -> Indices:
        """Return the maximum number of evaluations that one draw in each stratum can take."""
        counts = np.asarray(active_feature_counts)
        black_box_costs = 2 * (counts + 1) if self.has_black_box else np.zeros_like(counts)
        return self.n_strata * np.maximum(black_box_costs, self.extracted_draw_cost)

    def estimate_exact_costs(self, batch: Batch) -> Floats:
        """Return each row's evaluations for exact values, counted only up to `max_evaluations`."""
        if not self.plan.enumerates_cheap_rows:
            return np.full(len(batch), np.inf)
        costs = np.full(len(batch), float(self.extracted_draw_cost * self.game.n_background))
        if self.plan.black_box_member_indices:
            distinct_rows = self.game.background.distinct_rows.rows
            black_box_costs = batch.estimate_enumeration_costs(distinct_rows, self.max_evaluations)
            return np.maximum(costs, black_box_costs)
        return costs


class SharedCoalitionSampler(Sampler[RankingDraws]):
    """Estimates of one output, refined at each interim analysis until a row is solved or stopped.

    Attributes
    ----------
    member_values, variances : ndarray
        The latest estimates as (member, row, feature), and the variance of their mean.
    excess_variances : ndarray of shape (n_rows, n_features)
        The background's variance for exact values, beyond what `fit` measured.
    is_active : ndarray of bool, shape (n_rows, n_features)
        The features that are still sampled. Callers may only clear entries, unless a row is exact.
    is_exact, is_out_of_budget : ndarray of bool, shape (n_rows,)
        Whether the row has been solved exactly, and whether its budget is exhausted.
    replicate_bound : ndarray of shape (n_rows,)
        The assumed magnitude of an unobserved replicate: the outputs' range, or the largest
        replicate so far.
    """

    def __init__(self, schedule: AnalysisSchedule, batch: Batch, stream: int = 0) -> None:
        self.schedule = schedule
        self.plan = schedule.plan
        self.has_covariances = schedule.is_sampled
        self.n_strata = schedule.n_strata if schedule.is_sampled else 1
        super().__init__(batch, 1, stream)
        entries_per_sweep = self.n_strata * self.game.n_features
        self.draws_per_chunk = max(1, _DRAW_ENTRIES_PER_CHUNK // entries_per_sweep) * self.n_strata
        self._solution = self.plan.solve_exactly(self.plan.exact_backends, batch)
        self._values = self._solution.member_values
        self.methods = self._solution.methods
        self.excess_variances = self._solution.excess_variance[:, 0]
        self._sampled_members = [
            i for backend in self.plan.sampled_backends for i in backend.member_indices
        ]
        self.member_values = self._values[:, :, 0]
        self.variances = np.zeros_like(self.moments.square_sums)
        self.is_active = self.moments.is_active
        self.replicate_bound = self.moments.max_abs_replicates
        self.replicate_bound[:] = batch.compute_output_range()
        self.is_exact = np.full(len(batch), not schedule.is_sampled)
        self.is_out_of_budget = np.zeros(len(batch), bool)
        self.n_evaluations = np.zeros(len(batch), np.intp)
        self.exact_costs = schedule.estimate_exact_costs(batch)

    @property
    def remaining_evaluations(self) -> Indices:
        """The unused part of each row's budget."""
        return self.schedule.max_evaluations - self.n_evaluations

    def extend_samples(self, rows: Indices, n_draws: int) -> None:
        """Sample `rows` up to `n_draws` or their budget, or solve them where that is cheap."""
        rows = rows[~self.is_exact[rows]]
        remaining_evaluations = self.remaining_evaluations[rows]
        requested_sweeps = (n_draws - self.n_draws[rows]) // self.n_strata
        sweep_costs = self.schedule.compute_sweep_cost(self.is_active[rows].sum(axis=1))
        affordable_sweeps = remaining_evaluations // np.maximum(sweep_costs, 1)
        sweep_counts = np.minimum(requested_sweeps, affordable_sweeps)

        sampling_costs = self.n_evaluations[rows] + sweep_counts * sweep_costs
        max_exact_costs = _MAX_EXACT_COST_RATIO * sampling_costs
        if self.plan.black_box_member_indices:
            max_exact_costs = np.maximum(max_exact_costs, _MAX_CHEAP_EXACT_COST)
        is_solved = self.exact_costs[rows] <= np.minimum(max_exact_costs, remaining_evaluations)
        self.enumerate_rows(rows[is_solved])
        self.is_out_of_budget[rows] = ~is_solved & (sweep_counts < requested_sweeps)

        for sweep_count in np.unique(sweep_counts[~is_solved]):
            sampled_rows = rows[~is_solved & (sweep_counts == sweep_count)]
            plan = self._select_plan(sampled_rows)
            previous_values = self._values[0, sampled_rows]
            draw_count = self.n_draws[sampled_rows[0]] + sweep_count * self.n_strata
            super().extend_samples(sampled_rows, draw_count)
            values, variances = self.compute_estimates(sampled_rows)
            members = [i for backend in plan.sampled_backends for i in backend.member_indices]
            self._values[np.ix_(members, sampled_rows)] = values[members]
            self._shift_retrained_models(plan, sampled_rows, previous_values)
            self.variances[sampled_rows] = variances[:, 0]

    def enumerate_rows(self, rows: Indices) -> None:
        """Replace the estimates of `rows` with exact values."""
        for draw_count in np.unique(self.n_draws[rows]):
            solved_rows = rows[self.n_draws[rows] == draw_count]
            plan = self._select_plan(solved_rows)
            previous_values = self._values[0, solved_rows]
            plan.enumerate_rows(self.batch, solved_rows, self._solution)
            self._shift_retrained_models(plan, solved_rows, previous_values)
        self.n_evaluations[rows] += self.exact_costs[rows].astype(np.intp)
        self.is_exact[rows] = True
        self.variances[rows] = 0

    def _select_plan(self, rows: Indices) -> Plan:
        """Return the plan of the members that still need draws, for rows of one sample size."""
        deployed_plan = self.schedule.deployed_plan
        is_large_sample = self.n_draws[rows[0]] >= _RETRAINED_MODEL_DRAWS
        return deployed_plan if deployed_plan and is_large_sample else self.plan

    def _shift_retrained_models(self, plan: Plan, rows: Indices, previous_values: Floats) -> None:
        """If `plan` refined only the deployed model, keep the others' differences from it."""
        if plan is self.schedule.deployed_plan:
            entries = np.ix_(np.setdiff1d(self._sampled_members, 0), rows)
            values = self._values[entries]
            # A member that does not use a feature keeps its zero.
            values += (values != 0) * (self._values[0, rows] - previous_values)
            self._values[entries] = values

    def compute_covariances(self, rows: Indices, top_features: Indices) -> Floats | float:
        """Return the sampling covariances of active features, as (row, top feature, feature)."""
        if not self.schedule.is_sampled:
            return 0.0
        divisors = np.where(
            self.is_exact[rows], np.inf, self.compute_covariance_divisor(self.n_draws[rows])
        )
        return self.moments.product_sums[rows[:, None], top_features] / divisors[:, None, None]

    def generate_draws(self, rng: np.random.Generator, draw_indices: range) -> RankingDraws:
        # One array in draw order, so that a row whose budget ends early gets the same first draws.
        uniforms = rng.random((len(draw_indices), self.game.n_features + 2))
        stratum_offsets = uniforms[:, 0]
        inclusion_probabilities = uniforms[:, 1:2]
        feature_keys = uniforms[:, 2:]
        quantiles = (np.array(draw_indices) % self.n_strata + stratum_offsets) / self.n_strata
        background_indices = self.game.background.draw_indices(
            quantiles, self.schedule.background_order
        )
        # Only extracted models use the permutations.
        permutation_count = len(draw_indices) if self.schedule.has_sampled_extracted_model else 0
        orders = feature_keys[:permutation_count].argsort(axis=1)
        permutations = create_permutation_batch(
            orders, background_indices, np.ones(len(background_indices))
        )
        return RankingDraws(
            background_indices, feature_keys < inclusion_probabilities, permutations
        )

    def compute_replicates(self, rows: Indices, draws: RankingDraws) -> Replicates:
        costs = np.full(len(rows), self.schedule.extracted_draw_cost * len(draws.background_rows))
        is_evaluated = None  # (row, draw, feature)
        if self.schedule.has_black_box:
            is_different = self.batch.find_differences(rows[:, None], draws.background_rows)
            is_evaluated = np.ascontiguousarray(is_different & self.is_active[rows, None])
            # `sum` is slow on a short axis.
            feature_counts = np.einsum("ijk->ij", is_evaluated, dtype=np.intp)
            costs = np.maximum(costs, 2 * (feature_counts + (feature_counts > 0)).sum(axis=1))
        self.n_evaluations[rows] += costs
        for backend in self._select_plan(rows).sampled_backends:
            self.methods |= backend.get_method_names("sampling")
            yield from backend.sample_ranking_replicates(self.batch, rows, draws, is_evaluated)


def draw_contributions(
    batch: Batch, row_index: int, features: Indices, n_draws: int, rng: np.random.Generator
) -> Floats:
    """Return RankSHAP's independent marginal contributions, as (member, feature, draw)."""
    game = batch.game
    draw_count = len(features) * n_draws
    # These coalitions are distributed as a feature's predecessors in a permutation are.
    uniforms = rng.random((draw_count, game.n_features + 1), np.float32)
    coalitions = np.tile(uniforms[:, 1:] < uniforms[:, :1], (2, 1))
    # Each coalition is evaluated with its feature in the first half, and without it in the second.
    coalition_indices = np.arange(2 * draw_count)
    drawn_features = np.tile(features.repeat(n_draws), 2)
    coalitions[coalition_indices, drawn_features] = coalition_indices < draw_count
    background_indices = np.tile(game.background.draw_indices(rng.random(draw_count)), 2)
    rows = np.full(2 * draw_count, row_index)
    outputs = batch.evaluate_masked_rows(
        range(game.n_members), rows, background_indices, coalitions.__getitem__
    )
    contributions = outputs[:, :draw_count] - outputs[:, draw_count:]
    return contributions.reshape(game.n_members, len(features), n_draws)
