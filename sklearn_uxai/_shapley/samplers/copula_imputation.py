"""Conditional imputation by a Gaussian copula, in which every entry comes from a background row."""

from copy import copy
from typing import Any, Self

import numpy as np
from scipy import linalg, sparse

from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.categorical_columns import find_categorical_columns
from sklearn_uxai._game.encoding import Encoding
from sklearn_uxai._game.game import Game
from sklearn_uxai._models.adapter import apply_steps
from sklearn_uxai._runtime.parallel import raise_if_interrupted
from sklearn_uxai._runtime.randomness import RandomStream
from sklearn_uxai._shapley.kernels.conditioning import Regression, condition_draws
from sklearn_uxai._shapley.samplers.control_variates import compute_conditional_changes
from sklearn_uxai._shapley.samplers.imputation import (
    N_OCCLUSION_ROWS,
    CoalitionDraws,
    MarginalImputer,
    Surrogate,
    create_imputed_value_function,
)
from sklearn_uxai._statistics.copula import ColumnSupport, Copula
from sklearn_uxai._statistics.quality import ValueFunction
from sklearn_uxai._tables import Table
from sklearn_uxai._tables.profile import ColumnProfile
from sklearn_uxai._typing import Floats, Indices

# A permutation's factorization, and the surrogate's matrices, grow with the cube of this number.
_MAX_DIMENSIONS = 256
# With fewer rows for each regressor, the regression reproduces most of any column by chance.
_MIN_ROWS_PER_PARAMETER = 3
# Fewer rows do not describe even one column's distribution.
_MIN_ROWS = 20
# Bounds the memory of the masked rows in one model call, at 8 MB of floats.
_ENTRIES_PER_CALL = 2**20
# The surrogate's values are estimated in `fit`, from this many matrix entries for each estimate.
# That takes under a second. Their error is part of the standard error.
_SURROGATE_ENTRIES = 2**18
# The bounds on the permutations of one such estimate.
_SURROGATE_PERMUTATION_RANGE = (32, 1024)


def count_effective_rows(game: Game) -> float:
    """Return the number of independent rows whose mean would be as precise as the background's."""
    background = game.background
    if np.isinf(game.n_population_rows):
        return 1 / float(background.weights @ background.weights)
    # A sampled background merges duplicates, so its own weights do not show the row count.
    return 1 / (1 / game.n_population_rows + (background.variance.selection_fraction or 0.0))


def _check_size(supports: list[ColumnSupport], n_effective_rows: float) -> None:
    n_dimensions = sum(support.n_dimensions for support in supports)
    if n_dimensions > _MAX_DIMENSIONS:
        raise ValueError(
            f"conditional='copula' supports at most {_MAX_DIMENSIONS} numeric columns and category "
            f"levels in total, but the background has {n_dimensions}. Use conditional=None with "
            "feature_groups."
        )
    n_parameters = sum(support.n_parameters for support in supports)
    min_rows = max(_MIN_ROWS, _MIN_ROWS_PER_PARAMETER * n_parameters)
    if round(n_effective_rows) < min_rows:
        raise ValueError(
            f"conditional='copula' needs a background of at least {min_rows} rows to estimate how "
            f"its columns depend on each other, but it has {n_effective_rows:.0f} effective rows. "
            "Use a larger background, or conditional=None with feature_groups."
        )


class CopulaImputer(MarginalImputer):
    """Moves a background row's absent features to where the present ones predict them.

    The empty coalition leaves the row as it is, so the base value is that of marginal imputation.
    The control variate is the regression of the background's outputs on the copula's dimensions.
    It needs no predictions, and so is always used.
    """

    def __init__(self, game: Game) -> None:
        super().__init__(game, has_control_variate=False)
        background = game.background
        self.n_effective_rows = count_effective_rows(game)
        self.n_uniforms = 2 * background.rows.shape[1]
        self._profile = ColumnProfile.from_table(background.rows)
        codes = self._profile.encode_table(background.rows)
        unordered_columns = find_categorical_columns(game.members, background.rows)
        unordered_columns |= self._profile.levels.keys()
        counts = background.weights * self.n_effective_rows
        supports = [
            ColumnSupport.from_codes(column, counts, is_ordered=j not in unordered_columns)
            for j, column in enumerate(codes.T)
        ]
        _check_size(supports, self.n_effective_rows)
        self.copula = Copula(codes, supports, background.weights)
        self.points = self.copula.embed_codes(codes)
        self._fit_surrogate()

    def _fit_surrogate(self) -> None:
        """Set the (class, dimension) gradients, and the matrices that give their Shapley values."""
        game = self.game
        arrays = self.copula.arrays
        outputs = np.tensordot(game.weights, game.background_outputs, 1)
        weighted_deviations = (self.points - arrays.mean).T * game.background.weights
        factorization = linalg.cho_factor(arrays.covariance)
        self._gradients = linalg.cho_solve(factorization, weighted_deviations @ outputs).T
        changes = compute_conditional_changes(
            arrays.covariance,
            game.column_to_feature.repeat(np.diff(arrays.dimension_starts)),
            RandomStream.GAUSSIAN_IMPUTATION.create_generator(game.seed),
            int(
                np.clip(_SURROGATE_ENTRIES // arrays.covariance.size, *_SURROGATE_PERMUTATION_RANGE)
            ),
        )
        # The axes are (class, estimate, feature, dimension).
        self._value_matrices = np.tensordot(self._gradients, changes, (1, 2))
        self._has_control_variate = True

    def with_copula(self, copula: Copula) -> Self:
        """Return an imputer that uses `copula`, and has no control variate."""
        imputer = copy(self)
        imputer.copula = copula
        imputer._has_control_variate = False
        return imputer

    def _embed_rows(self, rows: Table) -> Floats:
        return self.copula.embed_codes(self._profile.encode_table(rows))

    def create_surrogates(self, batch: Batch) -> list[Surrogate]:
        if not self._has_control_variate:
            return []
        offsets = self._embed_rows(batch.rows) - self.copula.arrays.mean
        return [
            Surrogate.from_gradient(
                self._gradients[target], offset, self._value_matrices[target] @ offset
            )
            for offset, target in zip(offsets, batch.targets[:, 0], strict=True)
        ]

    def _compute_surrogate_deviations(
        self, batch: Batch, row_index: int, surrogate: Surrogate, points: Floats
    ) -> Floats:
        return (points - self.copula.arrays.mean) @ surrogate.gradient

    def create_value_function(self, batch: Batch, member_index: int) -> ValueFunction:
        game = self.game.select_member(member_index, self.game.seed)
        rng = RandomStream.GAUSSIAN_IMPUTATION.create_generator(game.seed)
        return create_imputed_value_function(
            self,
            batch.with_game(game),
            game.background.take_unweighted_indices(N_OCCLUSION_ROWS),
            rng.random((N_OCCLUSION_ROWS, self.n_uniforms)),
        )

    def evaluate_coalitions(
        self, batch: Batch, row_indices: Indices, draws: CoalitionDraws, surrogates: list[Surrogate]
    ) -> tuple[Floats, Floats]:
        game = batch.game
        coalitions = draws.flat_coalitions
        draw_indices = np.arange(len(coalitions)) // draws.coalitions.shape[1]
        rows = batch.rows.take(row_indices)
        row_points = self._embed_rows(rows)
        copula_draws = self.copula.prepare_draws(draws.background_indices, draws.uniforms)
        gradients = np.array([surrogates[i].gradient for i in row_indices if surrogates])
        gradients = gradients.reshape(-1, row_points.shape[1])
        member_outputs = np.empty((game.n_members, len(rows), len(coalitions)))
        surrogate_outputs = np.zeros(member_outputs.shape[1:])

        # The outputs of the full and the empty coalition are known.
        is_full = coalitions.all(axis=1)
        is_empty = ~coalitions.any(axis=1)
        empty_draws = draw_indices[is_empty]
        member_outputs[:, :, is_full] = batch.outputs[:, row_indices]
        member_outputs[:, :, is_empty] = game.background_outputs[
            :, draws.background_indices[empty_draws], batch.targets[row_indices]
        ]
        for i, gradient in enumerate(gradients):
            displacements = copula_draws.points[empty_draws] - row_points[i]
            surrogate_outputs[i, is_empty] = displacements @ gradient

        predictor = _ComposedRowPredictor(batch, row_indices)
        regression = Regression.from_points(row_points, rows.shape[1])
        partial_indices = np.flatnonzero(~(is_full | is_empty))
        chunk_size = max(1, predictor.rows_per_call // len(rows))
        for start in range(0, len(partial_indices), chunk_size):
            raise_if_interrupted()
            indices = partial_indices[start : start + chunk_size]
            source_rows = np.empty((len(rows), len(indices), rows.shape[1]), np.intp)
            chunk_outputs = np.zeros((len(rows), len(indices)))
            condition_draws(
                self.copula.arrays,
                copula_draws,
                draw_indices[indices],
                coalitions[indices].take(game.column_to_feature, axis=1),
                gradients,
                regression,
                source_rows,
                chunk_outputs,
            )
            surrogate_outputs[:, indices] = chunk_outputs
            member_outputs[:, :, indices] = predictor.predict(source_rows)
        return member_outputs, surrogate_outputs


class _ComposedRowPredictor:
    """Predicts rows whose entries each come from an explained row or from a background row."""

    def __init__(self, batch: Batch, row_indices: Indices) -> None:
        game = batch.game
        self._batch = batch
        self._row_indices = row_indices
        self._member_groups = game.group_by_encoding(range(game.n_members))
        widths = [encoding.entries_per_row for encoding in self._member_groups]
        self.rows_per_call = _ENTRIES_PER_CALL // max(len(game.column_to_feature), *widths)

    def predict(self, source_rows: Indices) -> Floats:
        """Return (member, row, coalition) outputs, for (row, coalition, column) source rows."""
        game = self._batch.game
        outputs = np.empty((game.n_members, *source_rows.shape[:2]))
        row_indices = self._row_indices.repeat(source_rows.shape[1])
        for encoding, member_indices in self._member_groups.items():
            encoded_rows = self._compose_rows(encoding, source_rows.reshape(len(row_indices), -1))
            model_input = apply_steps(encoding.remaining_steps, encoded_rows)
            for i in member_indices:
                outputs[i] = self._batch.predict_masked_rows(
                    i, model_input, row_indices, game.get_fast_extracted_model(i)
                ).reshape(outputs.shape[1:])
        return outputs

    def _compose_rows(self, encoding: Encoding, source_rows: Indices) -> Any:
        """Return the rows in the columns of `encoding`, skipping its encoders if possible."""
        game = self._batch.game
        # An encoded column is traced to its feature, which for a group does not identify the source
        # row. A sparse encoding may be too wide to compose entry by entry.
        has_groups = game.n_features < source_rows.shape[1]
        if not encoding.encoders or has_groups or sparse.issparse(encoding.background.native):
            sources = self._batch.rows.take(self._row_indices).stack_rows(game.background.rows)
            return encoding.encode_rows(sources.compose_rows(source_rows, {})).native
        encoded_rows = self._batch.inputs.get_encoded_table(encoding).take(self._row_indices)
        source_columns = np.argsort(game.column_to_feature)[encoding.column_to_feature]
        sources = encoded_rows.stack_rows(encoding.background)
        return sources.compose_rows(source_rows.take(source_columns, axis=1), {}).native
