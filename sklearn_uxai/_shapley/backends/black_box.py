"""The model-agnostic backend, whose members predict masked rows."""

import math
from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np
from sklearn.utils import gen_batches

from sklearn_uxai._compiled.kernel import as_contiguous
from sklearn_uxai._compiled.links import IDENTITY, NO_CURVE
from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._shapley.backends.base import (
    CoalitionOutputBackend,
    RankingDraws,
    Replicates,
    count_first_round_rows,
    create_reduction,
)
from sklearn_uxai._shapley.kernels import masked_rows
from sklearn_uxai._shapley.kernels.masked_rows import MaskedRowCalls
from sklearn_uxai._shapley.kernels.permutations import PermutationBatch
from sklearn_uxai._shapley.kernels.reduction import PAIRS, VALUES
from sklearn_uxai._typing import Floats, Indices, Mask

# Bounds the memory of comparing rows with background rows.
_PAIRS_PER_CHUNK = 2**14
# Bounds the memory of the indices and outputs of enumerated coalitions.
_COALITIONS_PER_CHUNK = 2**18
# Members share their masked rows, but the outputs of all that do are in memory together.
_MEMBERS_PER_CHUNK = 10
# The first round has two permutations for each background row, and the reverse of each.
_PERMUTATIONS_PER_BACKGROUND_ROW = 4
# The default explainer enumerates for up to this multiple of the first round's predictions.
# tests/explainers/test_other_models.py checks that a costlier job is sampled.
_MAX_ENUMERATION_COST_RATIO = 3
# Bounds the cost of a row that, unlike a typical one, differs from the background on every feature.
MAX_CHEAP_FEATURES = 12

# (row, output, feature) values, by member index.
_MemberValues = Floats | dict[int, Floats]


class BlackBoxBackend(CoalitionOutputBackend):
    """Predicts masked rows, and skips the features on which a pair of rows agrees."""

    def __init__(self, game: Game, member_indices: list[int]) -> None:
        super().__init__(game)
        self.member_indices = member_indices
        self.features = np.arange(game.n_features)
        self.background_selection = game.background.distinct_rows
        self.pairs_per_chunk = _PAIRS_PER_CHUNK

    @property
    def is_cheap_to_enumerate(self) -> bool:
        mean_step_count = max(self.game.typical_differences.sum(axis=1).mean(), 1)
        max_coalitions = (
            _MAX_ENUMERATION_COST_RATIO
            * _PERMUTATIONS_PER_BACKGROUND_ROW
            * mean_step_count
            * count_first_round_rows(self.game)
            / self.game.n_background
        )
        has_few_features = len(self.features) <= MAX_CHEAP_FEATURES
        return has_few_features and self.typical_coalition_count <= max_coalitions

    def get_method_names(self, suffix: str) -> set[str]:
        return {
            prefix + suffix
            for member_index in self.member_indices
            for prefix in self.game.get_method_prefixes(member_index)
        }

    def _predict_masked_rows(
        self,
        batch: Batch,
        row_indices: Indices,
        background_indices: Indices,
        write_coalitions: Callable[..., None],
        *coalition_args: Indices,
    ) -> Replicates:
        """Yield each member's (masked row, output) outputs.

        `write_coalitions` takes a slice of each of `coalition_args`, and then the mask to fill.
        """

        def build_coalitions(chunk: slice) -> Mask:
            coalitions = np.empty((len(row_indices[chunk]), self.game.n_features), bool)
            write_coalitions(*(array[chunk] for array in coalition_args), coalitions)
            return coalitions

        for member_slice in gen_batches(len(self.member_indices), _MEMBERS_PER_CHUNK):
            member_indices = self.member_indices[member_slice]
            outputs = batch.evaluate_masked_rows(
                member_indices, row_indices, background_indices, build_coalitions
            )
            yield from zip(member_indices, outputs, strict=True)

    # A subclass may have a faster method for the coalitions of an enumeration.
    _predict_enumerated_rows = _predict_masked_rows

    def evaluate_coalitions(
        self, batch: Batch, row_indices: Indices, background_indices: Indices, coalitions: Mask
    ) -> Replicates:
        outputs = batch.evaluate_masked_rows(
            self.member_indices, row_indices, background_indices, coalitions.__getitem__
        )
        return zip(self.member_indices, outputs, strict=True)

    def write_exact_values(self, batch: Batch, values: Floats) -> None:
        self._enumerate_background(batch, values, VALUES)

    def compute_interactions(self, batch: Batch) -> Replicates:
        shape = (len(batch), 1, math.comb(self.game.n_features, 2))
        interactions = {member_index: np.zeros(shape) for member_index in self.member_indices}
        self._enumerate_background(batch, interactions, PAIRS)
        return ((member_index, values[:, 0]) for member_index, values in interactions.items())

    def _enumerate_background(
        self, batch: Batch, values: _MemberValues, reduction_kind: int
    ) -> None:
        """Add the values of every pair of a row and a selected background row, in chunks."""
        n_selected = len(self.background_selection.rows)
        for pair_slice in gen_batches(len(batch) * n_selected, self.pairs_per_chunk):
            pair_indices = np.arange(pair_slice.start, pair_slice.stop)
            row_indices, selection_indices = np.divmod(pair_indices, n_selected)
            background_indices = self.background_selection.rows[selection_indices]
            weights = self.background_selection.weights[selection_indices]
            is_different = as_contiguous(batch.find_differences(row_indices, background_indices))
            chunk_ids = np.cumsum(1 << is_different.sum(axis=1)) // _COALITIONS_PER_CHUNK
            chunk_starts = np.flatnonzero(np.diff(chunk_ids)) + 1
            for chunk in np.split(np.arange(len(row_indices)), chunk_starts):
                self._enumerate_pair_chunk(
                    batch,
                    row_indices[chunk],
                    background_indices[chunk],
                    weights[chunk],
                    is_different[chunk],
                    values,
                    reduction_kind,
                )

    def _enumerate_pair_chunk(
        self,
        batch: Batch,
        row_indices: Indices,
        background_indices: Indices,
        weights: Floats,
        is_different: Mask,
        values: _MemberValues,
        reduction_kind: int,
    ) -> None:
        difference_counts = is_different.sum(axis=1)
        max_players = int(difference_counts.max())
        bins = np.zeros(len(row_indices), np.intp)
        # The empty and the full coalition are the two rows themselves, whose outputs are known.
        masked_row_counts = np.maximum((1 << difference_counts) - 2, 0)
        pair_indices = np.repeat(np.arange(len(row_indices)), masked_row_counts)
        pair_offsets = np.cumsum(masked_row_counts) - masked_row_counts
        subset_bits = np.arange(len(pair_indices)) - pair_offsets[pair_indices] + 1
        predictions = self._predict_enumerated_rows(
            batch,
            row_indices[pair_indices],
            background_indices[pair_indices],
            partial(masked_rows.mark_subsets, is_different),
            pair_indices,
            subset_bits,
        )
        for member_index, masked_outputs in predictions:
            background_outputs = batch.get_background_outputs(
                member_index, row_indices, background_indices
            )
            row_outputs = batch.outputs[member_index, row_indices]
            out = values[member_index][:, None]
            reduction = create_reduction(
                IDENTITY, NO_CURVE, batch.targets, bins, weights, out, max_players, reduction_kind
            )
            masked_rows.reduce_pairs(
                is_different,
                row_indices,
                background_outputs,
                masked_outputs,
                row_outputs,
                reduction,
            )

    def evaluate_permutation_steps(
        self,
        batch: Batch,
        row_indices: Indices,
        permutations: PermutationBatch,
        calls: MaskedRowCalls,
    ) -> Replicates:
        return self._predict_masked_rows(
            batch,
            row_indices.take(calls.rows),
            permutations.background_rows.repeat(2).take(calls.draws),
            partial(masked_rows.mark_steps, permutations.rank),
            calls.draws,
            calls.steps_or_toggles,
        )

    def sample_contributions(
        self, batch: Batch, row_indices: Indices, permutations: PermutationBatch
    ) -> Replicates:
        background_indices = permutations.background_rows
        is_different = as_contiguous(
            batch.find_differences(row_indices[:, None], background_indices)
        )
        step_counts = as_contiguous(is_different.sum(axis=2), np.intp)
        # The kernel writes one entry past the end of each list.
        call_buffer = np.empty((3, 2 * np.maximum(step_counts - 1, 0).sum() + 1), np.intp)
        added_features = np.empty(2 * step_counts.sum() + 1, np.intp)
        masked_rows.list_steps(
            is_different, permutations.order, MaskedRowCalls(*call_buffer), added_features
        )
        calls = MaskedRowCalls(*call_buffer[:, :-1])
        predictions = self.evaluate_permutation_steps(batch, row_indices, permutations, calls)
        for member_index, masked_outputs in predictions:
            background_outputs = batch.get_background_outputs(
                member_index, row_indices[:, None], background_indices
            )
            contributions = batch.allocate_replicates(row_indices, len(permutations.weights))
            masked_rows.add_step_contributions(
                step_counts,
                added_features,
                background_outputs,
                masked_outputs,
                batch.outputs[member_index, row_indices],
                contributions,
            )
            contributions *= permutations.weights[:, None, None]
            yield member_index, contributions

    def sample_ranking_replicates(
        self, batch: Batch, row_indices: Indices, draws: RankingDraws, is_required: Mask | None
    ) -> Replicates:
        is_required = cast(Mask, is_required)
        n_rows, n_draws, n_features = is_required.shape
        # A coalition and its complement each take one prediction, and one for each toggled feature.
        max_calls = 2 * (np.count_nonzero(is_required) + n_rows * n_draws)
        call_buffer = np.empty((3, max_calls + 1), np.intp)
        n_calls = masked_rows.list_toggles(is_required, MaskedRowCalls(*call_buffer))
        calls = MaskedRowCalls(*call_buffer[:, :n_calls])
        coalitions = np.stack([draws.coalitions, ~draws.coalitions], axis=1).reshape(-1, n_features)
        predictions = self._predict_masked_rows(
            batch,
            row_indices.take(calls.rows),
            draws.background_rows.repeat(2).take(calls.draws),
            partial(masked_rows.mark_toggles, coalitions),
            calls.draws,
            calls.steps_or_toggles,
        )
        for member_index, outputs in predictions:
            contributions = batch.allocate_replicates(row_indices, n_draws)
            masked_rows.add_toggle_contributions(coalitions, calls, outputs, contributions)
            yield member_index, contributions
