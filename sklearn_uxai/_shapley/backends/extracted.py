"""The base class of the backends that evaluate an extracted model."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import TypeAlias

import numpy as np
from scipy import sparse
from sklearn.utils import gen_batches

from sklearn_uxai._background.base import WeightedIndices
from sklearn_uxai._compiled.links import IDENTITY, NO_CURVE
from sklearn_uxai._compiled.losses import NO_LOSS, NO_SHIFTS
from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._game.loss_batch import LossBatch
from sklearn_uxai._models.extraction import ExtractedModel, split_targets
from sklearn_uxai._shapley.backends.base import (
    CoalitionOutputBackend,
    RankingDraws,
    Replicates,
    count_first_round_rows,
    create_reduction,
)
from sklearn_uxai._shapley.kernels.masked_rows import MaskedRowCalls
from sklearn_uxai._shapley.kernels.permutations import (
    PermutationBatch,
    PermutationBlock,
    split_permutation_batch,
)
from sklearn_uxai._shapley.kernels.reduction import MARGINS, PAIRS, VALUES, KernelInputs, Reduction
from sklearn_uxai._typing import Floats, Indices, Mask

# The input of an extracted model, as (column, row). Only that of a linear model can be sparse.
EncodedRows: TypeAlias = Floats | sparse.csc_array

# Replaces the kernel output that is not requested, because a compiled signature is fixed.
_UNUSED_OUTPUT = np.empty((0, 0, 0, 0))


class ExtractedBackend(CoalitionOutputBackend):
    """Serves one extracted model. Its *players* are the features that it uses, most used first."""

    coalitions_per_prediction = 100
    # The default explainer enumerates up to this many coalitions for each first-round row.
    # tests/explainers/test_trees.py checks that narrow models are exact, and wide ones sampled.
    _MAX_CHEAP_COALITIONS = 4096
    # A row unlike the background may differ on every feature, so the players are limited too.
    _MAX_CHEAP_PLAYERS = 18
    # A closed form is faster for each row, so it needs more rows to repay the overhead of a call.
    _LINKED_BATCH_SIZE = 512
    _CLOSED_FORM_BATCH_SIZE = 16_384

    def __init__(
        self, game: Game, member_index: int, extracted: ExtractedModel, column_usage: Indices
    ) -> None:
        super().__init__(game)
        self.member_index = member_index
        self.member_indices = [member_index]
        self.extracted = extracted
        self.has_closed_form = extracted.link == IDENTITY and game.loss is None
        self.encoding = game.encodings[member_index]
        column_features = self.encoding.column_to_feature[extracted.representation.columns]
        used_features, inverse = np.unique(column_features, return_inverse=True)
        usage_order = np.argsort(-np.bincount(inverse, column_usage), kind="stable")
        self.features = used_features[usage_order]
        self._has_feature_order = np.array_equal(self.features, np.arange(game.n_features))
        self.column_to_player = np.argsort(usage_order)[inverse]
        self.batch_size = (
            self._CLOSED_FORM_BATCH_SIZE if self.has_closed_form else self._LINKED_BATCH_SIZE
        )
        if self.has_closed_form and not self.visits_every_pair:
            self.steps_per_row = float(column_usage.sum())
        self.background_rows_per_chunk = game.n_background

    @abstractmethod
    def compute_closed_form(
        self, encoded: EncodedRows, target: int, selection: WeightedIndices
    ) -> Floats:
        """Return the exact (row, player) values of a model without a link."""

    @abstractmethod
    def enumerate_pairs(
        self, encoded: EncodedRows, background_indices: Indices, reduction: Reduction
    ) -> None:
        """Reduce the coalition values of every pair of a row and one of the background rows."""

    @abstractmethod
    def evaluate_permutation_blocks(
        self, encoded: EncodedRows, blocks: list[PermutationBlock]
    ) -> None:
        """Write the marginal contributions, or the margins, into the blocks' output array."""

    def compute_closed_form_interactions(self, encoded: EncodedRows, target: int) -> Floats | float:
        """Return the (row, pair) interactions without a link. An additive model has none."""
        return 0.0

    @cached_property
    def is_cheap_to_enumerate(self) -> bool:
        max_coalitions = (
            self._MAX_CHEAP_COALITIONS * count_first_round_rows(self.game) / self.game.n_background
        )
        has_few_players = len(self.features) <= self._MAX_CHEAP_PLAYERS
        return has_few_players and self.typical_coalition_count <= max_coalitions

    def get_method_names(self, suffix: str) -> set[str]:
        return {f"{self.extracted.representation.family}_{suffix}"}

    def write_exact_values(self, batch: Batch, values: Floats) -> None:
        inputs = self._get_inputs(batch)
        out = values[self.member_index]
        if self.has_closed_form:
            self._write_closed_form(inputs, self.background_selection, out)
        else:
            self.enumerate_selection(inputs, out, VALUES)

    def compute_interactions(self, batch: Batch) -> Replicates:
        inputs = self._get_inputs(batch)
        interactions = np.zeros((len(batch), 1, math.comb(self.game.n_features, 2)))
        if self.has_closed_form:
            for target, row_indices, _ in split_targets(inputs.targets):
                interactions[row_indices, 0] = self.compute_closed_form_interactions(
                    inputs.encoded[:, row_indices], target
                )
        else:
            self.enumerate_selection(inputs, interactions, PAIRS)
        yield self.member_index, interactions[:, 0]

    def sample_contributions(
        self, batch: Batch, row_indices: Indices, permutations: PermutationBatch
    ) -> Replicates:
        contributions = batch.allocate_replicates(row_indices, len(permutations.weights))
        inputs = self._get_inputs(batch).take(row_indices)
        self.evaluate_permutations(inputs, permutations, contributions, _UNUSED_OUTPUT)
        yield self.member_index, contributions

    def evaluate_permutation_steps(
        self,
        batch: Batch,
        row_indices: Indices,
        permutations: PermutationBatch,
        calls: MaskedRowCalls,
    ) -> Replicates:
        n_margins = self.extracted.n_margins
        shape = (len(row_indices), len(permutations.order), len(self.features) + 1)
        margins = np.empty((n_margins, *shape))
        inputs = self._get_inputs(batch).take(row_indices)
        self.evaluate_permutations(inputs, permutations, _UNUSED_OUTPUT, margins)
        # The steps in `calls` count all features, and those in `margins` only the players.
        player_counts = np.isin(permutations.order, self.features).cumsum(axis=1)
        player_steps = player_counts[calls.draws, calls.steps_or_toggles]
        flat_indices = np.ravel_multi_index((calls.rows, calls.draws, player_steps), shape)
        step_margins = margins.reshape(n_margins, -1).take(flat_indices, axis=1)
        step_targets = inputs.targets.take(calls.rows, axis=0)
        yield self.member_index, self.extracted.apply_link_to_margins(step_margins, step_targets)

    def evaluate_coalitions(
        self, batch: Batch, row_indices: Indices, background_indices: Indices, coalitions: Mask
    ) -> Replicates:
        targets = batch.get_extracted_targets(self.member_index)
        row_slice = slice(row_indices[0], row_indices[-1] + 1)
        encoded = batch.inputs.get_extracted_input(self.member_index)[:, row_slice]
        distinct_indices = np.flatnonzero(np.bincount(background_indices))
        n_distinct = len(distinct_indices)
        n_features = coalitions.shape[1]
        margins = np.empty((encoded.shape[1], n_distinct, self.extracted.n_margins, 2**n_features))
        # The kernels skip pairs that do not differ, whose margins are those of the row.
        margins[:] = self.extracted.compute_margins(encoded).T[:, None, :, None]
        reduction = create_reduction(
            IDENTITY,
            NO_CURVE,
            targets[row_slice],
            bins=np.arange(n_distinct),
            weights=np.ones(n_distinct),
            out=margins,
            max_players=len(self.features),
            reduction_kind=MARGINS,
        )
        self.enumerate_pairs(encoded, distinct_indices, reduction)
        bins = np.searchsorted(distinct_indices, background_indices)
        coalition_bits = coalitions @ (1 << np.arange(n_features))
        coalition_margins = margins[row_indices - row_slice.start, bins, :, coalition_bits]
        outputs = self.extracted.apply_link_to_margins(
            coalition_margins.T, targets.take(row_indices, axis=0)
        )
        yield self.member_index, outputs

    def sample_ranking_replicates(
        self, batch: Batch, row_indices: Indices, draws: RankingDraws, is_required: Mask | None
    ) -> Replicates:
        return self.compute_single_reference_values(batch, row_indices, draws.permutations)

    def compute_single_reference_values(
        self, batch: Batch, row_indices: Indices, permutations: PermutationBatch
    ) -> Replicates:
        if not (self.has_closed_form or self.is_cheap_to_enumerate):
            yield from self.sample_contributions(batch, row_indices, permutations)
            return
        inputs = self._get_inputs(batch).take(row_indices)
        background_indices = permutations.background_rows
        n_draws = len(background_indices)
        values = batch.allocate_replicates(row_indices, n_draws)
        if self.has_closed_form:
            for i in range(n_draws):
                single_row = WeightedIndices(background_indices[[i]], np.ones(1))
                self._write_closed_form(inputs, single_row, values[:, i])
        else:
            bins = np.arange(n_draws)
            reduction = self._create_reduction(inputs, bins, permutations.weights, values, VALUES)
            self.enumerate_pairs(inputs.encoded, background_indices, reduction)
        yield self.member_index, values

    def _get_inputs(self, batch: Batch) -> KernelInputs:
        encoded = batch.inputs.get_extracted_input(self.member_index)
        targets = batch.get_extracted_targets(self.member_index)
        if not isinstance(batch, LossBatch):
            return KernelInputs(encoded, targets, NO_LOSS, NO_SHIFTS)
        shifts = batch.labels + self.extracted.offset
        return KernelInputs(encoded, targets, batch.loss.kernel_code, shifts)

    def _split_selection(self, selection: WeightedIndices) -> Iterator[WeightedIndices]:
        for chunk in gen_batches(len(selection.rows), self.background_rows_per_chunk):
            yield WeightedIndices(selection.rows[chunk], selection.weights[chunk])

    def _write_closed_form(
        self, inputs: KernelInputs, selection: WeightedIndices, out: Floats
    ) -> None:
        """Write the players' values into the (row, output, feature) array `out`."""
        for target, row_indices, output_index in split_targets(inputs.targets):
            values = self.compute_closed_form(inputs.encoded[:, row_indices], target, selection)
            if self._has_feature_order:
                out[row_indices, output_index] = values
            elif isinstance(row_indices, slice):
                out[:, output_index, self.features] = values
            else:
                out[row_indices[:, None], output_index, self.features] = values

    def enumerate_selection(self, inputs: KernelInputs, out: Floats, reduction_kind: int) -> None:
        """Add the weighted sum over the selected background rows to `out`."""
        for background_indices, weights in self._split_selection(self.background_selection):
            bins = np.zeros(len(background_indices), np.intp)
            reduction = self._create_reduction(inputs, bins, weights, out[:, None], reduction_kind)
            self.enumerate_pairs(inputs.encoded, background_indices, reduction)

    def _create_reduction(
        self, inputs: KernelInputs, bins: Indices, weights: Floats, out: Floats, reduction_kind: int
    ) -> Reduction:
        link = self.extracted.link
        curve = self.extracted.curve
        reduction = create_reduction(
            link, curve, inputs.targets, bins, weights, out, len(self.features), reduction_kind
        )
        return reduction._replace(loss=inputs.loss, loss_shifts=inputs.loss_shifts)

    def evaluate_permutations(
        self,
        inputs: KernelInputs,
        permutations: PermutationBatch,
        contributions: Floats,
        margins: Floats,
    ) -> None:
        """Fill `contributions` or `margins`. The other one must be `_UNUSED_OUTPUT`."""
        blocks = split_permutation_batch(
            permutations, self.features, self.extracted, inputs, contributions, margins
        )
        self.evaluate_permutation_blocks(inputs.encoded, list(blocks))
