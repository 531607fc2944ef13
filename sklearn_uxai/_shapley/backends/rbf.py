"""The backend for kernel machines with a Gaussian (RBF) kernel."""

from collections.abc import Iterator

import numpy as np
from sklearn.utils import gen_batches

from sklearn_uxai._background.base import WeightedIndices
from sklearn_uxai._compiled.kernel import allocate_aligned_zeros, as_contiguous
from sklearn_uxai._game.game import Game
from sklearn_uxai._models.extraction import ExtractedModel
from sklearn_uxai._models.representations.rbf import RBFModel
from sklearn_uxai._runtime.parallel import raise_if_interrupted
from sklearn_uxai._shapley.backends.extracted import ExtractedBackend
from sklearn_uxai._shapley.kernels import rbf
from sklearn_uxai._shapley.kernels.permutations import PermutationBlock
from sklearn_uxai._shapley.kernels.rbf import TILE_SIZE, SupportVectorTile
from sklearn_uxai._shapley.kernels.reduction import Reduction
from sklearn_uxai._typing import Floats, Indices

# The factors of a chunk of background rows are read once for each row, so they should fit in cache.
_FACTORS_PER_CHUNK = 2**15
# Each chunk recomputes the explained rows' factors, so it stays large even with many features.
_MIN_BACKGROUND_ROWS_PER_CHUNK = 32
# Bounds the memory of the margins of enumerated coalitions.
_COALITIONS_PER_CHUNK = 2**18


class RBFBackend(ExtractedBackend):
    """Computes with each feature's factor in the kernel, one tile of support vectors at a time."""

    coalitions_per_prediction = 4
    visits_every_pair = True
    supports_interactions = False
    # Every support vector adds to the cost of a coalition, and of the closed form.
    _MAX_CHEAP_COALITIONS = 256
    _LINKED_BATCH_SIZE = 256
    _CLOSED_FORM_BATCH_SIZE = 256

    def __init__(self, game: Game, member_index: int, extracted: ExtractedModel[RBFModel]) -> None:
        model = extracted.representation
        super().__init__(game, member_index, extracted, np.ones(len(model.columns), np.intp))
        padding = ((0, 0), (0, -len(model.vectors) % TILE_SIZE))
        self._support_vectors = np.pad(model.vectors.T, padding, mode="edge")
        self._vector_weights = np.pad(extracted.scale * model.weights, padding)
        self._n_players = len(self.features)
        self.background_rows_per_chunk = (
            _FACTORS_PER_CHUNK // (TILE_SIZE * self._n_players) + _MIN_BACKGROUND_ROWS_PER_CHUNK
        )

    @property
    def typical_coalition_count(self) -> float:
        return 2.0**self._n_players

    def compute_closed_form(
        self, encoded: Floats, target: int, selection: WeightedIndices
    ) -> Floats:
        margin_index, sign = self.extracted.get_target_margin(target)
        quadrature_rules = rbf.get_quadrature_rules(self._n_players)
        values = np.zeros((encoded.shape[1], self._n_players))
        workspace = allocate_aligned_zeros((4, self._n_players, TILE_SIZE))
        for background_indices, background_weights in self._split_selection(selection):
            tiles = self._iter_tile_factors(encoded, self._encode_background(background_indices))
            for tile_weights, row_factors, background_factors in tiles:
                rbf.add_integrals(
                    row_factors,
                    background_factors,
                    as_contiguous(background_weights),
                    tile_weights[margin_index],
                    quadrature_rules,
                    workspace,
                    values,
                )
        return sign * values

    def enumerate_pairs(
        self, encoded: Floats, background_indices: Indices, reduction: Reduction
    ) -> None:
        background = self._encode_background(background_indices)
        n_coalitions = 1 << self._n_players
        workspace = allocate_aligned_zeros((2, 2 << (self._n_players // 2), TILE_SIZE))
        pairs_per_chunk = _COALITIONS_PER_CHUNK // n_coalitions + 1
        for background_slice in gen_batches(background.shape[1], pairs_per_chunk):
            n_background = background_slice.stop - background_slice.start
            for row_slice in gen_batches(encoded.shape[1], pairs_per_chunk // n_background):
                n_rows = row_slice.stop - row_slice.start
                intercepts = self.extracted.intercept.repeat(n_coalitions)
                margins = np.tile(intercepts, (n_rows, n_background, 1))
                tiles = self._iter_tile_factors(
                    encoded[:, row_slice], background[:, background_slice]
                )
                for tile_weights, row_factors, background_factors in tiles:
                    rbf.add_subset_margins(
                        row_factors, background_factors, tile_weights, workspace, margins
                    )
                rbf.reduce_subsets(
                    margins, self.features, row_slice.start, background_slice.start, reduction
                )

    def evaluate_permutation_blocks(self, encoded: Floats, blocks: list[PermutationBlock]) -> None:
        n_steps = self._n_players + 1
        workspace = allocate_aligned_zeros((n_steps, TILE_SIZE))
        for block in blocks:
            margins = np.zeros(
                (self.extracted.n_margins, encoded.shape[1], block.n_permutations, n_steps)
            )
            order = as_contiguous(block.order.T)
            # A permutation and its reverse share a background row.
            background = self._encode_background(block.background_rows[: block.n_permutations : 2])
            tiles = self._iter_tile_factors(encoded, background)
            for tile_weights, row_factors, background_factors in tiles:
                for weights, out in zip(tile_weights, margins, strict=True):
                    rbf.add_permutation_margins(
                        row_factors, background_factors, weights, order, workspace, out
                    )
            rbf.add_margin_contributions(margins, self.extracted.intercept, block)

    def _encode_background(self, background_indices: Indices) -> Floats:
        rows = self.encoding.background.take(background_indices)
        return self.extracted.representation.encode_input(rows.native)

    def _iter_tile_factors(
        self, encoded: Floats, encoded_background: Floats
    ) -> Iterator[tuple[Floats, Floats, Floats]]:
        """Yield each tile's weights, its factors for the rows, and those for the background."""
        rows = as_contiguous(encoded.T)
        background_rows = as_contiguous(encoded_background.T)
        for vector_slice in gen_batches(self._vector_weights.shape[1], TILE_SIZE):
            raise_if_interrupted()
            vectors = as_contiguous(self._support_vectors[:, vector_slice])
            weights = as_contiguous(self._vector_weights[:, vector_slice])
            tile = SupportVectorTile(vectors, weights, self.column_to_player)
            row_factors = rbf.compute_factors(tile, rows, self._n_players)
            background_factors = rbf.compute_factors(tile, background_rows, self._n_players)
            yield weights, row_factors, background_factors
