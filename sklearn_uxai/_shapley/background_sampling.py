"""Shapley values against a sampled background, estimated from subsamples of it.

With many members, each gets an independent subsample, so that their mean covers most of the
background. That would inflate the variance across members, so the differences between them come
from a second, small subsample that they share.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from sklearn_uxai._background.base import WeightedIndices
from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._game.solver import Estimate, Solver
from sklearn_uxai._runtime.randomness import RandomStream
from sklearn_uxai._shapley.backends.base import Backend
from sklearn_uxai._shapley.efficiency import distribute_residuals
from sklearn_uxai._shapley.plan import ExactSolution, Plan
from sklearn_uxai._shapley.samplers.base import Precision
from sklearn_uxai._shapley.samplers.stratified_permutation import StratifiedPermutationSampler
from sklearn_uxai._typing import Floats

# With fewer members, separate subsamples do not repay the cost of the additional, shared one.
# benchmarks/background.py checks the error and the time on both sides, with 1 and 30 members.
_MIN_MEMBERS_FOR_SEPARATE_SUBSAMPLES = 8
# With rare outputs most rows have small values, so subsamples must be larger for the same relative
# error. The "rare" jobs of benchmarks/background.py check this factor for a single model.
_RARE_SINGLE_MODEL_FACTOR = 2
# The same factor for each of many members, which the same jobs check.
_RARE_PER_MEMBER_FACTOR = 3
# Where every standard error is zero, this distributes a residual equally.
_MIN_VARIANCE = 1e-100
# Stops sampling after the first round, whatever its error.
_FIRST_ROUND_ONLY = Precision(tolerance=0, max_draws=0)


class SubsampleSizes(NamedTuple):
    """Numbers of background rows in a subsample."""

    single_model: int
    min_per_member: int
    shared: int  # for the differences between members

    def count_value_rows(self, game: Game, is_measured: bool = False) -> int:
        """Return the size of each of the subsamples from which the mean values come.

        A member on which each row's error `is_measured` needs as many as a single model.
        """
        single_model = self.single_model
        min_per_member = self.min_per_member
        if game.background_sampler.has_rare_outputs:
            single_model *= _RARE_SINGLE_MODEL_FACTOR
            min_per_member *= _RARE_PER_MEMBER_FACTOR
        if is_measured:
            return single_model
        even_row_count = 2 * round(single_model * _compute_variance_fraction(game) / 2)
        return max(min_per_member, even_row_count)


# The largest sizes, because the time of a closed form grows far more slowly than its background.
# benchmarks/background.py checks the error, the coverage and the time of all three sets of sizes.
_CLOSED_FORM_SIZES = SubsampleSizes(single_model=512, min_per_member=128, shared=40)
# The time of an enumeration is proportional to its background.
_ENUMERATION_SIZES = SubsampleSizes(single_model=256, min_per_member=52, shared=40)
# These are only the first round of permutations, which later rounds extend.
_PERMUTATION_SIZES = SubsampleSizes(single_model=200, min_per_member=32, shared=64)


def _has_separate_subsamples(game: Game) -> bool:
    return game.n_explained_members >= _MIN_MEMBERS_FOR_SEPARATE_SUBSAMPLES


def _compute_variance_fraction(game: Game) -> float:
    """Return the subsampling variance of the members' mean, relative to that of one member."""
    return float(game.weights @ game.weights) if _has_separate_subsamples(game) else 1.0


def get_subsample_sizes(backend: Backend) -> SubsampleSizes:
    """Return the sizes of the subsamples against which a backend computes exact values."""
    if backend.has_closed_form and not backend.visits_every_pair:
        return _CLOSED_FORM_SIZES
    return _ENUMERATION_SIZES


def count_visited_rows(backend: Backend) -> int:
    """Return the maximum number of background rows for the exact values of one row."""
    game = backend.game
    return game.background.count_visited_rows(get_subsample_sizes(backend).count_value_rows(game))


def subsample_background(plan: Plan, game: Game) -> Solver:
    """Return a solver that subsamples a sampled background, or `plan` if that saves no work."""
    backends = plan.backends
    selection_fraction = game.background.variance.selection_fraction or 0.0
    if not game.background.is_subsampled or all(x.uses_background_mean for x in backends):
        return replace(plan, background_variance_fraction=selection_fraction)
    rng = RandomStream.BACKGROUND_SUBSAMPLES.create_generator(game.seed)
    shared_offset = rng.random()
    member_offsets = None
    if _has_separate_subsamples(game):
        # Evenly spaced offsets make the members' subsamples into one large systematic sample.
        member_count = game.n_explained_members
        member_offsets = (rng.permutation(member_count) + shared_offset) / member_count
    mean_plan = _assign_subsamples(
        plan,
        game,
        lambda sizes: sizes.count_value_rows(game),
        shared_offset,
        member_offsets,
        stream=0 if member_offsets is None else 1,  # the difference plan has stream 0
    )
    effective_size = min(map(count_visited_rows, backends)) / _compute_variance_fraction(game)
    mean_plan = replace(
        mean_plan,
        n_background_draws=effective_size,
        background_variance_fraction=1 / effective_size + selection_fraction,
    )
    if member_offsets is None:
        return SubsampledBackgroundSolver(mean_plan, difference_plan=None)
    difference_plan = _assign_subsamples(plan, game, lambda sizes: sizes.shared, shared_offset)
    difference_plan = replace(difference_plan, precision=_FIRST_ROUND_ONLY)
    return SubsampledBackgroundSolver(mean_plan, difference_plan)


def subsample_retrained_members(plan: Plan, game: Game) -> Plan:
    """Return a plan that solves only a deployed model against all of a sampled background.

    Its retrained models count only by their differences from it, for which a subsample suffices.
    """
    is_subsampled = game.background.is_subsampled and game.member_weights.is_deployed
    if (
        not is_subsampled
        or plan.sampled_backends
        or any(x.uses_background_mean for x in plan.backends)
    ):
        return plan
    offset = RandomStream.BACKGROUND_SUBSAMPLES.create_generator(game.seed).random()
    return _DeployedPlan(
        exact_backends=[x for x in plan.exact_backends if x.member_indices == [0]],
        sampled_backends=[],
        background_variance_fraction=plan.background_variance_fraction,
        difference_plan=_assign_subsamples(
            Plan(plan.exact_backends, []), game, lambda sizes: sizes.min_per_member, offset
        ),
    )


@dataclass(eq=False, kw_only=True)
class _DeployedPlan(Plan):
    """Solves a deployed model, and shifts the values of `difference_plan` to agree with it."""

    difference_plan: Plan

    def solve_exactly(self, backends: list[Backend], batch: Batch) -> ExactSolution:
        solution = super().solve_exactly(backends, batch)
        deployed_values = solution.member_values[0]
        plan = self.difference_plan
        values, _, methods = plan.solve_exactly(plan.exact_backends, batch)
        # A member that does not use a feature keeps its zero.
        values += (values != 0) * (deployed_values - values[0])
        values[0] = deployed_values
        return ExactSolution(values, solution.excess_variance, methods)


def _assign_subsamples(
    plan: Plan,
    game: Game,
    select_size: Callable[[SubsampleSizes], int],
    shared_offset: float,
    member_offsets: Floats | None = None,
    stream: int = 0,
) -> Plan:
    """Return the plan with a subsample for each member, or a shared one if they have no offsets."""
    subsamples: dict[tuple[int, float], WeightedIndices] = {}

    def get_subsample(row_count: int, offset: float) -> WeightedIndices:
        # `Plan.enumerate_rows` groups members by the identity of their subsamples.
        if (row_count, offset) not in subsamples:
            subsamples[row_count, offset] = game.background_sampler.draw_sample(row_count, offset)
        return subsamples[row_count, offset]

    def split_backend(backend: Backend) -> list[Backend]:
        if backend.uses_background_mean:
            return [backend]
        sizes = get_subsample_sizes(backend)
        if member_offsets is None:
            subsample = get_subsample(select_size(sizes), shared_offset)
            return [backend.with_background_subsample(subsample, backend.member_indices)]
        row_counts = {
            i: sizes.count_value_rows(game, game.measured_weights[i] > 0)
            for i in backend.member_indices
        }
        return [
            backend.with_background_subsample(get_subsample(row_counts[i], member_offsets[i]), [i])
            for i in backend.member_indices
            if game.weights[i] != 0
        ]

    return replace(
        plan,
        exact_backends=[x for backend in plan.exact_backends for x in split_backend(backend)],
        sampled_backends=[x for backend in plan.sampled_backends for x in split_backend(backend)],
        sampler_factory=partial(
            StratifiedPermutationSampler,
            background_sampler=game.background_sampler,
            n_initial_draws=select_size(_PERMUTATION_SIZES),
            has_separate_draws=member_offsets is not None,
            stream=stream,
        ),
    )


@dataclass(frozen=True)
class SubsampledBackgroundSolver(Solver):
    """Takes the members' mean from one plan, and their differences from another if there is one."""

    mean_plan: Plan
    difference_plan: Plan | None

    @property
    def batch_size(self) -> int:  # type: ignore[override]
        return self.mean_plan.batch_size

    @property
    def min_worker_rows(self) -> int:
        return self.mean_plan.min_worker_rows

    def check_row_count(self, n_rows: int) -> None:
        self.mean_plan.check_row_count(n_rows)

    def estimate_conditional_attributions(self, batch: Batch) -> Estimate:
        estimate = self.mean_plan.estimate_conditional_attributions(batch)
        weights = batch.game.weights
        expected_sums = batch.outputs - estimate.base_values
        enforce_efficiency = partial(
            distribute_residuals,
            variances=np.square(estimate.standard_error) + _MIN_VARIANCE,
            tie_tolerance=batch.game.tie_tolerance,
        )
        if self.difference_plan is None:
            enforce_efficiency(estimate.member_values, expected_sums)
            return estimate
        mean_values = np.tensordot(weights, estimate.member_values, 1)[None]
        enforce_efficiency(mean_values, np.tensordot(weights, expected_sums, 1)[None])
        values = self.difference_plan.estimate_conditional_attributions(batch).member_values
        enforce_efficiency(values, expected_sums)
        # Shift the members to `mean_values`. A member that does not use a feature keeps its zero,
        # unless no member with a positive weight uses it.
        is_shifted = values != 0
        shifted_weights = np.tensordot(weights, is_shifted, 1)
        is_shifted |= (shifted_weights == 0) & (weights > 0).reshape(-1, 1, 1, 1)
        residuals = mean_values - np.tensordot(weights, values, 1)
        values += is_shifted * (residuals / np.where(shifted_weights != 0, shifted_weights, 1))
        enforce_efficiency(values, expected_sums)
        return estimate._replace(member_values=values)


def create_low_budget_solver(solver: Solver, member_indices: list[int]) -> Solver | None:
    """Return a solver of some members, from few shared draws, or None if that saves nothing."""
    plan = solver
    draw_count = None
    if isinstance(solver, SubsampledBackgroundSolver):
        plan = solver.difference_plan or solver.mean_plan
        draw_count = solver.mean_plan.n_background_draws
    if not isinstance(plan, Plan) or all(x.uses_background_mean for x in plan.backends):
        return None
    game = plan.backends[0].game
    # Other members get another offset and stream, so that the errors of their subsamples cancel.
    offset = RandomStream.BACKGROUND_SUBSAMPLES.create_generator(game.seed).random()
    offset = (offset + member_indices[0] / game.n_explained_members) % 1
    member_plan = _assign_subsamples(
        plan.select_members(member_indices),
        game,
        lambda sizes: sizes.shared,
        offset,
        stream=member_indices[0],
    )
    member_plan = replace(member_plan, precision=_FIRST_ROUND_ONLY, n_background_draws=draw_count)
    return SubsampledBackgroundSolver(member_plan, difference_plan=None)
