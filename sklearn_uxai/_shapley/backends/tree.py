"""The backends for sums of trees."""

from collections.abc import Iterable
from functools import cached_property, partial
from typing import Self

import numpy as np
from scipy import linalg
from scipy.special import expit, exprel

from sklearn_uxai._background.base import N_GROUPS, WeightedIndices
from sklearn_uxai._compiled.kernel import as_contiguous
from sklearn_uxai._compiled.links import IDENTITY
from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.game import Game
from sklearn_uxai._models.extraction import MAX_TERM_MAGNITUDE, ExtractedModel
from sklearn_uxai._models.representations.trees import Edges, TreeModel, compute_edges
from sklearn_uxai._shapley.backends.extracted import ExtractedBackend
from sklearn_uxai._shapley.kernels import (
    permutations,
    single_row,
    tree_coalitions,
    tree_enumeration,
)
from sklearn_uxai._shapley.kernels.cached_leaves.blocks import compute_block_values
from sklearn_uxai._shapley.kernels.cached_leaves.classes import LeafClasses, TreeSlots
from sklearn_uxai._shapley.kernels.cached_leaves.rows import compute_row_values
from sklearn_uxai._shapley.kernels.leaf_tables import WeightedRows, sum_over_background
from sklearn_uxai._shapley.kernels.reduction import Reduction
from sklearn_uxai._shapley.kernels.tree_enumeration import BackgroundTile
from sklearn_uxai._statistics.quality import ValueFunction
from sklearn_uxai._typing import Floats, Indices, Mask

# Bounds the memory of the dense, encoded background rows, at 32 MB of floats.
_BACKGROUND_ENTRIES_PER_CHUNK = 2**22
# Each chunk takes a pass over the trees, so it stays large even with many columns.
_MIN_BACKGROUND_ROWS_PER_CHUNK = 64
# The members cache one chunk in total, or this many of a fixed background, whose rows they all use.
_MAX_CACHED_CHUNKS = 8
# Bounds the memory of the background's classes, or of its tiles, over all members of a plan.
_MAX_CACHE_BYTES = 2**28
# The part reserved for a deployed model's tiles, since it gets more draws than retrained models.
_DEPLOYED_CACHE_FRACTION = 0.25
# Fewer rows are explained faster one at a time.
MIN_BLOCK_ROWS = 8
# The permutation kernel visits every node, and a prediction only one path. For larger trees,
# predicting is the faster way to the outputs of single coalitions.
_MAX_MEAN_NODES_PER_TREE = 2048
# The coalition kernel tests many background rows at once, so it gains nothing from fewer.
_MIN_COALITION_KERNEL_BACKGROUND_ROWS = 8
# The margins at which the basis of secants is fitted. A secant changes quickly with a margin near
# zero, and ever more slowly beyond. tests/explainers/test_trees.py checks extreme margins.
_SECANT_MARGIN_GRID = np.sinh(np.linspace(-12, 12, 200))
# Relatively smaller pivots are dropped from that basis. The same tests compare it with shap.
_SECANT_RANK_TOLERANCE = 1e-10
# Bounds the kernel's workspace, which holds each row's values once for each secant in the basis.
_RESCALED_BATCH_SIZE = 4096


class TreeBackend(ExtractedBackend):
    """Computes with the leaves that the masked rows of each pair can reach."""

    def __init__(self, game: Game, member_index: int, extracted: ExtractedModel[TreeModel]) -> None:
        self._model = extracted.representation
        self._trees = extracted.representation.trees
        n_columns = len(self._model.columns)
        split_columns = self._trees.column[self._trees.right >= 0]
        split_counts = np.bincount(split_columns, minlength=n_columns)
        super().__init__(game, member_index, extracted, split_counts)
        is_within_player_limit = len(self.features) <= permutations.MAX_TREE_PLAYERS
        n_nodes, margins_per_leaf = self._model.values.shape
        is_faster_than_predicting = is_within_player_limit and (
            n_nodes <= _MAX_MEAN_NODES_PER_TREE * len(self._trees.outputs)
        )
        self.is_usable = self.has_closed_form or is_within_player_limit
        if game.loss and extracted.link == IDENTITY:  # a forest, whose trees may be very large
            self.is_usable = is_faster_than_predicting
        self.supports_coalition_outputs = (
            margins_per_leaf == 1  # the permutation kernel reads a single one
            and is_faster_than_predicting
            and self._model.max_abs_leaf_value <= MAX_TERM_MAGNITUDE
        )
        # A wide encoding, such as a sparse one, is densified in chunks, and never cached.
        self.background_rows_per_chunk = max(
            _MIN_BACKGROUND_ROWS_PER_CHUNK, _BACKGROUND_ENTRIES_PER_CHUNK // n_columns
        )
        members_per_chunk: float = game.n_members
        if not game.background.is_subsampled:
            members_per_chunk = max(game.n_members / _MAX_CACHED_CHUNKS, 1)
        self._cached_background: Floats | None = None
        if members_per_chunk * game.n_background <= self.background_rows_per_chunk:
            self._cached_background = self._model.encode_input(self.encoding.background.native)
        # A list, so that the copies from `with_background_subsample` share its one entry.
        self._edge_cache: list[Edges] = []
        self._tile_cache: dict[bytes, list[BackgroundTile]] = {}  # by the bytes of row indices
        self._leaves_by_target: dict[int, tuple[Indices, Floats, float]] = {}

    @property
    def _edges(self) -> Edges:
        if not self._edge_cache:
            edges = compute_edges(self._model, self.column_to_player, self.extracted.scale)
            self._edge_cache.append(edges)
        return self._edge_cache[0]

    def with_background_subsample(
        self, subsample: WeightedIndices, member_indices: list[int]
    ) -> Self:
        backend = super().with_background_subsample(subsample, member_indices)
        vars(backend).pop("_leaf_classes", None)
        return backend

    @cached_property
    def _leaf_classes(self) -> LeafClasses | None:
        """The classes of `background_selection`, or None if they might exceed their memory."""
        indices, weights = self.background_selection
        tree_slots = TreeSlots.from_trees(self._trees, self.column_to_player)
        measured_count = np.count_nonzero(self.game.measured_weights)
        backend_count = self.game.n_members + (N_GROUPS - 1) * measured_count
        max_bytes = _MAX_CACHE_BYTES * self.game.cache_fraction / backend_count
        is_small = len(indices) <= self.background_rows_per_chunk
        if not is_small or tree_slots.count_max_bytes(len(indices)) > max_bytes:
            return None
        return LeafClasses.from_background(tree_slots, self._encode_background(indices), weights)

    def _select_leaves(self, target: int) -> tuple[Indices, Floats, float]:
        """Return the trees and the node values of a target's margin, and their factor."""
        if target not in self._leaves_by_target:
            margin_index, sign = self.extracted.get_target_margin(target)
            values = self._model.values
            tree_indices = np.arange(len(self._trees.outputs))
            if values.shape[1] > 1:
                node_values = as_contiguous(values[:, margin_index])
            else:
                tree_indices = tree_indices[self._trees.outputs == margin_index]
                node_values = values[:, 0]
            self._leaves_by_target[target] = tree_indices, node_values, sign * self.extracted.scale
        return self._leaves_by_target[target]

    def compute_closed_form(
        self, encoded: Floats, target: int, selection: WeightedIndices
    ) -> Floats:
        if selection is self.background_selection and (classes := self._leaf_classes):
            tree_indices, node_values, factor = self._select_leaves(target)
            is_block = encoded.shape[1] >= MIN_BLOCK_ROWS
            compute_values = compute_block_values if is_block else compute_row_values
            values = compute_values(classes, tree_indices, node_values, encoded, len(self.features))
            values *= factor
            return values
        if encoded.shape[1] == 1 and self._model.max_depth <= single_row.MAX_DEPTH:
            return self._explain_single_row(encoded[:, 0], target, selection)[None]
        rows = WeightedRows(encoded, np.ones((encoded.shape[1], 1)))
        background_factors = np.ones((self.game.n_background, 1))
        return self._sum_leaves(rows, target, selection, background_factors)

    def _explain_single_row(self, row: Floats, target: int, selection: WeightedIndices) -> Floats:
        tree_indices, node_values, factor = self._select_leaves(target)
        compute_values = partial(
            single_row.compute_single_row_values,
            self._trees,
            tree_indices,
            node_values,
            self.column_to_player,
            row,
        )
        chunk_values = [
            compute_values(self._encode_background(indices), weights)
            for indices, weights in self._split_selection(selection)
        ]
        return np.sum(chunk_values, axis=0) * factor

    def compute_closed_form_interactions(self, encoded: Floats, target: int) -> Floats:
        rows = WeightedRows(encoded, np.ones((encoded.shape[1], 1)))
        background_factors = np.ones((self.game.n_background, 1))
        return self._sum_leaves(
            rows,
            target,
            self.background_selection,
            background_factors,
            n_paired_features=self.game.n_features,
        )

    def enumerate_pairs(
        self, encoded: Floats, background_indices: Indices, reduction: Reduction
    ) -> None:
        tree_enumeration.enumerate_pairs(
            self._trees,
            self._edges,
            self.extracted.n_margins,
            encoded,
            self._get_tiles(background_indices, should_cache=encoded.shape[1] < MIN_BLOCK_ROWS),
            self.features,
            reduction,
        )

    def _get_tiles(self, indices: Indices, should_cache: bool) -> Iterable[BackgroundTile]:
        """Return the background tiles for `indices`, which seeded draws repeat in every call."""
        key = indices.astype(np.intp).tobytes()
        if (cached_tiles := self._tile_cache.get(key)) is not None:
            return cached_tiles
        tiles = tree_enumeration.generate_background_tiles(
            self._trees, self._edges, self.extracted.intercept, self._encode_background(indices)
        )
        if not (should_cache and self._fits_tile_cache(key)):
            return tiles
        cached_tiles = self._tile_cache.setdefault(key, list(tiles))
        if not self._fits_tile_cache(key):  # another thread has added tiles meanwhile
            self._tile_cache.pop(key, None)
        return cached_tiles

    def _fits_tile_cache(self, key: bytes) -> bool:
        """Return whether the cached tiles and those of `key` are within this member's limit."""
        row_count = sum(map(len, {key, *self._tile_cache})) // np.intp().itemsize
        byte_count = tree_enumeration.count_tile_bytes(self._trees, self._edges, row_count)
        reserved_fraction = _DEPLOYED_CACHE_FRACTION if self.game.member_weights.is_deployed else 0
        fraction = (1 - reserved_fraction) / self.game.n_members
        if self.member_index == 0:
            fraction += reserved_fraction
        return byte_count <= _MAX_CACHE_BYTES * self.game.cache_fraction * fraction

    def evaluate_permutation_blocks(
        self, encoded: Floats, blocks: list[permutations.PermutationBlock]
    ) -> None:
        intercept = self.extracted.intercept
        permutations.evaluate_tree_permutations(
            self._trees, self._edges, intercept, encoded, self._encode_background, blocks
        )

    def create_value_function(self, batch: Batch, member_index: int) -> ValueFunction:
        n_nodes, margins_per_leaf = self._model.values.shape
        is_kernel_faster = (
            len(self.features) <= tree_coalitions.MAX_PLAYERS
            and n_nodes <= 2 * tree_coalitions.MAX_LEAVES
            and margins_per_leaf == 1
            and self.game.n_background >= _MIN_COALITION_KERNEL_BACKGROUND_ROWS
            and self._cached_background is not None
        )
        if is_kernel_faster:
            return partial(self._compute_coalition_values, batch)
        return batch.create_value_function(member_index)

    def _encode_background(self, background_indices: Indices | slice) -> Floats:
        """Return background rows as the extracted model's (column, row) input."""
        if self._cached_background is not None:
            return self._cached_background[:, background_indices]
        return self._model.encode_input(self.encoding.background.take(background_indices).native)

    def _sum_leaves(
        self,
        rows: WeightedRows,
        target: int,
        selection: WeightedIndices,
        background_factors: Floats,
        n_paired_features: int = 0,
    ) -> Floats:
        """Return (row, player) values, or (row, pair) interactions if `n_paired_features` is set.

        The values against a background row are multiplied by the inner product of its
        `background_factors` with the explained row's factors.
        """
        tree_indices, node_values, factor = self._select_leaves(target)
        column_to_player = self.column_to_player
        if n_paired_features:  # pairs are numbered by the game's features
            column_to_player = self.features[column_to_player]
        sum_over_chunk = partial(
            sum_over_background,
            self._trees,
            tree_indices,
            node_values,
            column_to_player,
            n_paired_features,
            rows,
        )
        background_chunks = (
            WeightedRows(
                self._encode_background(indices), background_factors[indices] * weights[:, None]
            )
            for indices, weights in self._split_selection(selection)
        )
        sums = sum(map(sum_over_chunk, background_chunks))
        return np.transpose(sums) * factor

    def _compute_coalition_values(
        self, batch: Batch, row_indices: Indices, coalitions: Mask
    ) -> Floats:
        player_bits = 1 << np.arange(len(self.features))
        coalition_bits = (coalitions[:, self.features] @ player_bits).astype(np.int32)
        targets = batch.get_extracted_targets(self.member_index)[row_indices, 0]
        values = np.zeros(len(row_indices))
        tree_coalitions.add_coalition_values(
            self._trees,
            self._edges,
            self.extracted,
            batch.inputs.get_extracted_input(self.member_index),
            self._encode_background(slice(None)),
            self.game.background.weights,
            tree_coalitions.Coalitions(row_indices, coalition_bits, targets, values),
        )
        return values


class RescaledTreeBackend(TreeBackend):
    """TreeSHAP for a probability: each pair's values of the margin, times the link's secant."""

    def __init__(self, game: Game, member_index: int, extracted: ExtractedModel[TreeModel]) -> None:
        super().__init__(game, member_index, extracted)
        self.has_closed_form = True
        self.batch_size = _RESCALED_BATCH_SIZE
        # The matrix of secants has low rank. A pivoted QR decomposition selects a few background
        # margins, and expresses the secants to all of them in terms of the secants to those few.
        chunks = (
            self._encode_background(x.rows)
            for x in self._split_selection(self.background_selection)
        )
        margins = np.concatenate([extracted.compute_margins(chunk)[0] for chunk in chunks])
        secants = _compute_logistic_secants(_SECANT_MARGIN_GRID, margins)
        r, pivots = linalg.qr(secants, mode="r", pivoting=True)
        rank = np.count_nonzero(np.abs(r.diagonal()) > _SECANT_RANK_TOLERANCE * abs(r[0, 0]))
        coefficients = linalg.solve_triangular(r[:rank, :rank], r[:rank, np.argsort(pivots)])
        self._basis_margins = margins[pivots[:rank]]
        self._basis_coefficients = as_contiguous(coefficients.T)

    def get_method_names(self, suffix: str) -> set[str]:
        return {"tree_rescaled"}

    def compute_closed_form(
        self, encoded: Floats, target: int, selection: WeightedIndices
    ) -> Floats:
        margins = self.extracted.compute_margins(encoded)[0]
        rows = WeightedRows(encoded, _compute_logistic_secants(margins, self._basis_margins))
        return self._sum_leaves(rows, target, selection, self._basis_coefficients)


def _compute_logistic_secants(left_margins: Floats, right_margins: Floats) -> Floats:
    """Return the logistic function's slope between every two margins, without cancellation."""
    high = np.maximum.outer(left_margins, right_margins)
    low = np.minimum.outer(left_margins, right_margins)
    return expit(high) * expit(-low) * exprel(low - high)
