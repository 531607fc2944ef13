"""Shapley interaction values of all pairs of features, for one member at a time.

Pairs are indexed in the order of `np.triu_indices`. A pair's value is its total effect: the mean
over coalitions of the two features' joint contribution, less their separate contributions.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from sklearn.utils import gen_batches

from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._game.solver import compute_student_factor
from sklearn_uxai._runtime.randomness import RandomStream
from sklearn_uxai._shapley.backends.base import Backend
from sklearn_uxai._shapley.planner import Purpose, plan_backends
from sklearn_uxai._typing import Floats, Indices, Mask

# The subsamples of a sampled background, whose differences give the standard error.
# tests/summaries/test_interactions.py checks the coverage of its intervals.
_N_SUBSAMPLES = 4
# The rows in each subsample, for a backend with a closed form. The same test checks the width.
_CLOSED_FORM_SUBSAMPLE_SIZE = 128
# Fewer for a backend that enumerates, since each row then costs every coalition.
# tests/summaries/test_interactions.py checks enumeration, but only for a fixed background.
_ENUMERATION_SUBSAMPLE_SIZE = 48
# Enumeration holds 2 ** n_features outputs for each background row, which is 2 MiB at this limit.
_MAX_ENUMERATED_FEATURES = 18
# Exact values have no Monte Carlo error, and so may cost this multiple of sampling.
_MAX_EXACT_COST_RATIO = 2
# A call that needs more predictions than this would take hours.
_MAX_TOTAL_COST = 10**10
# Bounds the memory of a chunk's outputs, at about 16 MiB.
_OUTPUTS_PER_CHUNK = 2**21
# Bounds the time between progress updates where some member is sampled.
_MAX_SAMPLED_BATCH_SIZE = 64
# The same for exact values, which take less time for each row.
_MAX_EXACT_BATCH_SIZE = 4096
# Conservatively counts this many draws as one degree of freedom of the sampling variance.
# tests/summaries/test_interactions.py checks the coverage.
_DRAWS_PER_DEGREE_OF_FREEDOM = 4


class PairEstimate(NamedTuple):
    """The members' values as (member, row, pair), and the variance of their mean."""

    member_values: Floats
    variances: Floats
    methods: set[str]


class PairSolver:
    """Uses closed forms, enumerates where that costs about as much as sampling, or else samples.

    A sampled background is subsampled several times, and the subsamples' differences give the
    standard error.
    """

    def __init__(self, game: Game, n_draws: int) -> None:
        self._game = game
        self._n_draws = n_draws
        self._left_features, self._right_features = np.triu_indices(game.n_features, 1)
        self._pair_count = len(self._left_features)
        self._draw_cost = 2 * (1 + game.n_features + self._pair_count)
        backends = plan_backends(game, Purpose.INTERACTIONS).backends
        self._exact_backends = [backend for backend in backends if self._is_exact(backend)]
        self._sampled_members = [
            member
            for backend in backends
            if backend not in self._exact_backends
            for member in backend.member_indices
        ]
        self._subsamples_by_size = {}
        if game.background.is_subsampled:
            shift = RandomStream.INTERACTION_SUBSAMPLES.create_generator(game.seed).random()
            offsets = (np.arange(_N_SUBSAMPLES) + shift) / _N_SUBSAMPLES
            self._subsamples_by_size = {
                row_count: [game.background_sampler.draw_sample(row_count, x) for x in offsets]
                for row_count in (_CLOSED_FORM_SUBSAMPLE_SIZE, _ENUMERATION_SUBSAMPLE_SIZE)
            }
        max_batch_size = _MAX_SAMPLED_BATCH_SIZE if self._sampled_members else _MAX_EXACT_BATCH_SIZE
        self.batch_size = min(max_batch_size, *(backend.batch_size for backend in backends))

    def _count_background_rows(self, backend: Backend) -> int:
        """Return the background rows that one exact pass of `backend` visits."""
        if not self._game.background.is_subsampled:
            return len(backend.background_selection.rows)
        if backend.has_closed_form:
            return _CLOSED_FORM_SUBSAMPLE_SIZE
        return _ENUMERATION_SUBSAMPLE_SIZE

    def _estimate_exact_cost(self, backend: Backend) -> float:
        """Return the cost of exact values for one row and member, in predictions."""
        if backend.has_closed_form:
            return 0.0
        coalition_count = backend.typical_coalition_count * self._count_background_rows(backend)
        return coalition_count / backend.coalitions_per_prediction

    def _is_exact(self, backend: Backend) -> bool:
        is_feasible = backend.has_closed_form or len(backend.features) <= _MAX_ENUMERATED_FEATURES
        max_cost = _MAX_EXACT_COST_RATIO * self._n_draws * self._draw_cost
        return is_feasible and self._estimate_exact_cost(backend) <= max_cost

    def check_cost(self, n_rows: int) -> None:
        """Raise if `n_rows` rows would take more than `_MAX_TOTAL_COST` predictions."""
        exact_cost = sum(
            self._estimate_exact_cost(backend) * len(backend.member_indices)
            for backend in self._exact_backends
        )
        sampling_cost = len(self._sampled_members) * self._n_draws * self._draw_cost
        total_cost = n_rows * (exact_cost + sampling_cost)
        if total_cost > _MAX_TOTAL_COST:
            raise ValueError(
                f"Interactions for {n_rows:,} rows of X with n_draws={self._n_draws} cost about "
                f"{total_cost:.1g} predictions, above the limit of {_MAX_TOTAL_COST:.0g}. Use "
                "fewer rows, a lower n_draws, or feature_groups."
            )

    def solve_pairs(self, batch: Batch) -> PairEstimate:
        """Return the pairs' values for the batch's single output."""
        game = self._game
        member_values = np.zeros((game.n_members, len(batch), self._pair_count))
        variances = self._fill_exact_values(batch, member_values)
        methods = {
            name for backend in self._exact_backends for name in backend.get_method_names("exact")
        }
        if self._sampled_members:
            variances += self._fill_sampled_values(batch, member_values)
            methods |= {
                f"{prefix}sampling"
                for member in self._sampled_members
                for prefix in game.get_method_prefixes(member)
            }
        return PairEstimate(member_values, variances, methods)

    def _fill_exact_values(self, batch: Batch, member_values: Floats) -> Floats:
        """Write the exact backends' `member_values`, and return the variance from subsampling.

        A member with a large weight uses every subsample. Each pair of the others uses one.
        """
        weights = self._game.weights
        uses_all_subsamples = weights > 1 / (2 * _N_SUBSAMPLES)
        subsample_sums = np.zeros((_N_SUBSAMPLES, *member_values.shape[1:]))
        subsample_weights = np.zeros(_N_SUBSAMPLES)
        for backend in self._exact_backends:
            if not self._subsamples_by_size or backend.uses_background_mean:
                for member, pair_values in backend.compute_interactions(batch):
                    member_values[member] = pair_values
                continue
            subsamples = self._subsamples_by_size[self._count_background_rows(backend)]
            for subsample_index, subsample in enumerate(subsamples):
                members = [
                    i
                    for i in backend.member_indices
                    if uses_all_subsamples[i] or i // 2 % _N_SUBSAMPLES == subsample_index
                ]
                if not members:
                    continue
                subsample_backend = backend.with_background_subsample(subsample, members)
                for member, pair_values in subsample_backend.compute_interactions(batch):
                    fraction = 1 / _N_SUBSAMPLES if uses_all_subsamples[member] else 1
                    member_values[member] += fraction * pair_values
                    subsample_sums[subsample_index] += fraction * weights[member] * pair_values
                    subsample_weights[subsample_index] += fraction * weights[member]

        is_used = subsample_weights > 0
        used_count = np.count_nonzero(is_used)
        if used_count < 2:
            return np.zeros(member_values.shape[1:])
        scales = subsample_weights.sum() / subsample_weights[is_used]
        means = subsample_sums[is_used] * scales[:, None, None]
        return means.var(axis=0, ddof=1) / used_count * compute_student_factor(used_count - 1) ** 2

    def _draw_coalitions(self) -> Iterator[tuple[int, Mask]]:
        """Yield background indices, each with a coalition of one inclusion probability."""
        game = self._game
        n_draws = self._n_draws
        rng = RandomStream.INTERACTION_COALITIONS.create_generator(game.seed)
        quantiles = (np.arange(n_draws) + rng.random()) / n_draws
        background_indices = game.background.draw_indices(quantiles)
        inclusion_probabilities = (rng.permutation(n_draws) + rng.random(n_draws)) / n_draws
        coalitions = rng.random((n_draws, game.n_features)) < inclusion_probabilities[:, None]
        return zip(background_indices, coalitions, strict=True)

    def _fill_sampled_values(self, batch: Batch, member_values: Floats) -> Floats:
        """Write the sampled members' `member_values`, and return the variance of their mean.

        A replicate averages the second differences at a coalition and at its complement.
        """
        n_draws = self._n_draws
        weights = self._game.weights[self._sampled_members]
        sums = np.zeros(member_values.shape[1:])
        square_sums = np.zeros_like(sums)
        rows_per_chunk = _OUTPUTS_PER_CHUNK // (self._draw_cost * len(weights)) + 1
        compute_differences = self._compute_second_differences
        for background_index, coalition in self._draw_coalitions():
            for row_slice in gen_batches(len(batch), rows_per_chunk):
                rows = np.arange(len(batch))[row_slice]
                replicates = compute_differences(batch, rows, background_index, coalition) / 2
                replicates += compute_differences(batch, rows, background_index, ~coalition) / 2
                member_values[self._sampled_members, row_slice] += replicates / n_draws
                mean_replicate = np.tensordot(weights, replicates, 1)
                sums[row_slice] += mean_replicate
                square_sums[row_slice] += mean_replicate**2
        variances = (square_sums - sums**2 / n_draws).clip(min=0) / (n_draws * (n_draws - 1))
        return variances * compute_student_factor(n_draws / _DRAWS_PER_DEGREE_OF_FREEDOM) ** 2

    def _compute_second_differences(
        self, batch: Batch, rows: Indices, background_index: int, coalition: Mask
    ) -> Floats:
        """Return (member, row, pair) effects, from flipping each feature and each pair."""
        left_features = self._left_features
        right_features = self._right_features
        n_features = self._game.n_features
        flips = np.eye(n_features + 1, n_features, dtype=bool)  # the last row flips nothing
        # A variant of the coalition applies two flips: in turn each feature, none, and each pair.
        left_flips = np.append(np.arange(n_features + 1), left_features)
        right_flips = np.append(np.full(n_features + 1, n_features), right_features)
        variant_count = len(left_flips)
        row_indices, variants = np.divmod(np.arange(len(rows) * variant_count), variant_count)

        def build_coalitions(chunk: slice) -> Mask:
            chunk_variants = variants[chunk]
            return (
                coalition ^ flips[left_flips[chunk_variants]] ^ flips[right_flips[chunk_variants]]
            )

        background_indices = np.full(len(row_indices), background_index)
        outputs = batch.evaluate_masked_rows(
            self._sampled_members, rows[row_indices], background_indices, build_coalitions
        ).reshape(-1, len(rows), variant_count)
        pair_outputs = outputs[..., n_features + 1 :]
        unflipped_outputs = outputs[..., [n_features]]
        left_outputs = outputs[..., left_features]
        right_outputs = outputs[..., right_features]
        signs = np.where(coalition[left_features] == coalition[right_features], 1, -1)
        return signs * (pair_outputs + unflipped_outputs - left_outputs - right_outputs)
