"""The backend for linear models."""

import numpy as np
from scipy import sparse
from sklearn.utils import gen_batches

from sklearn_uxai._background.base import WeightedIndices
from sklearn_uxai._compiled.kernel import allocate_aligned_zeros, as_contiguous
from sklearn_uxai._game.game import Game
from sklearn_uxai._models.extraction import MAX_TERM_MAGNITUDE, ExtractedModel
from sklearn_uxai._models.representations.linear import LinearModel
from sklearn_uxai._runtime.parallel import raise_if_interrupted
from sklearn_uxai._shapley.backends.extracted import EncodedRows, ExtractedBackend
from sklearn_uxai._shapley.kernels import linear
from sklearn_uxai._shapley.kernels.permutations import (
    PermutationBlock,
    evaluate_linear_permutations,
)
from sklearn_uxai._shapley.kernels.reduction import Reduction
from sklearn_uxai._typing import Floats, Indices

# Short kernel calls let Python handle a KeyboardInterrupt.
_COALITIONS_PER_CALL = 2**28


class LinearBackend(ExtractedBackend):
    """Computes with each feature's *term*: its additive contribution to a margin."""

    # With smaller batches, the calls to a member's Pipeline would dominate the time.
    _LINKED_BATCH_SIZE = 1024
    # The closed form is bound by memory bandwidth, so its temporary arrays should stay in a cache.
    _CLOSED_FORM_BATCH_SIZE = 8192

    def __init__(
        self, game: Game, member_index: int, extracted: ExtractedModel[LinearModel]
    ) -> None:
        model = extracted.representation
        super().__init__(game, member_index, extracted, np.ones(len(model.columns), np.intp))
        self._coefficients = as_contiguous(extracted.scale * model.coefficients)
        # Terms for the whole background would take (row, class, feature) floats for each member.
        self._encoded_background = model.encode_input(self.encoding.background.native)
        mean_row = (game.background.variance.linear_means or {}).get(member_index)
        if mean_row is None:
            mean_row = self._encoded_background @ game.background.weights
        self._mean_row = as_contiguous(mean_row, np.float64)
        self.is_usable = self.has_closed_form or self._compute_term_bound() <= MAX_TERM_MAGNITUDE

    @property
    def uses_background_mean(self) -> bool:
        return self.has_closed_form

    def compute_closed_form(
        self, encoded: EncodedRows, target: int, selection: WeightedIndices
    ) -> Floats:
        margin_index, sign = self.extracted.get_target_margin(target)
        mean_row = self._mean_row
        if selection is not self.background_selection:
            mean_row = self._encoded_background[:, selection.rows] @ selection.weights
        coefficients = self._coefficients[margin_index : margin_index + 1]
        signed_coefficients = coefficients if sign > 0 else -coefficients
        return self._compute_centered_terms(encoded, signed_coefficients, mean_row)[:, 0]

    def enumerate_pairs(
        self, encoded: EncodedRows, background_indices: Indices, reduction: Reduction
    ) -> None:
        terms = self._compute_terms(encoded)
        n_coalitions = len(reduction.values)
        margin_buffer = allocate_aligned_zeros(self.extracted.n_margins * n_coalitions)
        background_terms, background_margins = self._evaluate_background(background_indices)
        rows_per_call = _COALITIONS_PER_CALL // len(reduction.bins) // n_coalitions + 1
        for row_slice in gen_batches(len(terms), rows_per_call):
            raise_if_interrupted()
            chunk_reduction = reduction._replace(
                targets=reduction.targets[row_slice],
                loss_shifts=reduction.loss_shifts[row_slice],
                out=reduction.out[row_slice],
            )
            linear.enumerate_pairs(
                terms[row_slice],
                background_terms,
                background_margins,
                self.features,
                margin_buffer,
                chunk_reduction,
            )

    def evaluate_permutation_blocks(
        self, encoded: EncodedRows, blocks: list[PermutationBlock]
    ) -> None:
        terms = self._compute_terms(encoded)
        distinct_indices = np.unique([block.background_rows for block in blocks])
        background_terms, background_margins = self._evaluate_background(distinct_indices)
        for block in blocks:
            indices = np.searchsorted(distinct_indices, block.background_rows)
            evaluate_linear_permutations(
                terms, background_terms, background_margins, block._replace(background_rows=indices)
            )

    def _compute_terms(self, encoded: EncodedRows) -> Floats:
        """Return the terms as (row, margin, player)."""
        origin = np.zeros(encoded.shape[0])
        return self._compute_centered_terms(encoded, self._coefficients, origin)

    def _compute_centered_terms(
        self, encoded: EncodedRows, coefficients: Floats, origin: Floats
    ) -> Floats:
        """Return the rows' terms less those of the row `origin`, given signed coefficients."""
        if isinstance(encoded, np.ndarray):
            terms = np.empty((encoded.shape[1], len(coefficients), len(self.features)))
            column_to_player = self.column_to_player.view(np.uintp)
            linear.write_terms(
                coefficients, column_to_player, as_contiguous(encoded.T), origin, terms
            )
            return terms
        coordinates = (np.arange(encoded.shape[0]), self.column_to_player)
        matrices = (sparse.csr_array((row, coordinates)) for row in coefficients)
        return np.stack([(encoded.T @ x).toarray() - origin @ x for x in matrices], axis=1)

    def _compute_term_bound(self) -> float:
        """Return an upper bound on the absolute term of any feature in the background."""
        column_maxima = abs(self._encoded_background).max(axis=1)
        if sparse.issparse(column_maxima):
            column_maxima = column_maxima.toarray().ravel()
        return float(np.abs(self._coefficients * column_maxima).max())

    def _evaluate_background(self, background_indices: Indices) -> tuple[Floats, Floats]:
        """Return the terms and the (row, margin) margins of the background rows."""
        terms = self._compute_terms(self._encoded_background[:, background_indices])
        return terms, terms.sum(axis=2) + self.extracted.intercept
