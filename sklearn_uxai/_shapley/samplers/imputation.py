"""Marginal and Gaussian conditional imputation of absent features, each with its surrogate."""

from copy import copy
from typing import NamedTuple, Self

import numpy as np

from sklearn_uxai._game.batch import Batch
from sklearn_uxai._game.categorical_columns import find_categorical_columns
from sklearn_uxai._game.game import Game
from sklearn_uxai._runtime.randomness import RandomStream
from sklearn_uxai._shapley.samplers.control_variates import (
    compute_conditional_changes,
    compute_derivatives,
    compute_quadratic_shapley,
)
from sklearn_uxai._statistics.copula import add_ridge
from sklearn_uxai._statistics.quality import ValueFunction
from sklearn_uxai._tables.embedding import Embedding
from sklearn_uxai._typing import Floats, Indices, Mask

# A surrogate has only the most frequent levels of a column, which keeps its Hessian small.
# This affects only the variance reduction, which benchmarks/control_variates.py checks.
_MAX_SURROGATE_LEVELS = 12
# The number of predictions for a Hessian grows with the square of its dimensions.
_MAX_SURROGATE_DIMENSIONS = 256
# Conditioning solves a linear system of this size for every coalition.
_MAX_GAUSSIAN_DIMENSIONS = 128
# Enough draws to replace the normal distribution. tests/explainers/test_control.py checks the
# values against their closed form.
_N_GAUSSIAN_ROWS = 4096
# Quality metrics evaluate many coalitions, so they average over only this many draws.
# tests/results/test_quality.py checks the metrics that result.
N_OCCLUSION_ROWS = 100
# Bounds the memory of the linear systems.
_COALITIONS_PER_CHUNK = 512


class CoalitionDraws(NamedTuple):
    """Draws that each have one background row and several coalitions."""

    background_indices: Indices
    coalitions: Mask  # (draw, coalition, feature)
    uniforms: Floats  # (draw, `n_uniforms` of the imputer): random numbers for the imputer

    @property
    def flat_coalitions(self) -> Mask:
        """The coalitions of all draws, as (coalition, feature)."""
        return self.coalitions.reshape(-1, self.coalitions.shape[2])

    @property
    def flat_background_indices(self) -> Indices:
        """The background row of each of `flat_coalitions`."""
        return self.background_indices.repeat(self.coalitions.shape[1])

    def take_draws(self, draw_slice: slice) -> Self:
        """Select draws."""
        return type(self)(
            self.background_indices[draw_slice],
            self.coalitions[draw_slice],
            self.uniforms[draw_slice],
        )


class Surrogate(NamedTuple):
    """A Taylor expansion around one row, minus the output for that row."""

    gradient: Floats
    hessian: Floats
    shapley_sum: float
    shapley_values: Floats
    shapley_variances: Floats  # zero, unless `shapley_values` are themselves sampled

    @classmethod
    def from_gradient(cls, gradient: Floats, offset: Floats, estimates: Floats) -> Self:
        """Return a linear surrogate, given the row's offset and (estimate, feature) values."""
        return cls(
            gradient,
            hessian=np.broadcast_to(0.0, (len(gradient), len(gradient))),
            shapley_sum=float(gradient @ offset),
            shapley_values=estimates.mean(axis=0),
            shapley_variances=estimates.var(axis=0) / max(len(estimates) - 1, 1),
        )

    def compute_outputs(self, displacements: Floats) -> Floats:
        """Evaluate the expansion at (point, dimension) displacements from the row."""
        slopes = displacements @ self.hessian / 2 + self.gradient
        return np.einsum("ij,ij->i", slopes, displacements)


class MarginalImputer:
    """Takes absent features from a background row."""

    n_uniforms = 0  # the random numbers that each draw needs, besides its background row

    def __init__(self, game: Game, has_control_variate: bool) -> None:
        self.game = game
        self._has_control_variate = has_control_variate
        if has_control_variate:
            self._embed_background(
                _MAX_SURROGATE_LEVELS, _MAX_SURROGATE_DIMENSIONS, "control_variate=True"
            )

    def _embed_background(self, max_levels: int | None, max_dimensions: int, option: str) -> None:
        """Set the background's points and moments. An error names `option` as its cause."""
        background = self.game.background
        categorical_columns = find_categorical_columns(self.game.members, background.rows)
        embedding = Embedding(background.rows, categorical_columns, max_levels)
        if len(embedding) > max_dimensions:
            raise ValueError(
                f"{option} supports at most {max_dimensions} numeric columns and category levels "
                f"in total, but the background has {len(embedding)}."
            )
        self.embedding = embedding
        self.dimension_to_feature = self.game.column_to_feature[embedding.columns]
        self.points = embedding.embed_rows(background.rows)
        self.mean = background.compute_mean(self.points)
        self.covariance = np.atleast_2d(np.cov(self.points.T, ddof=0, aweights=background.weights))
        self.step_sizes = np.sqrt(self.covariance.diagonal()) / 2

    def _embed_row(self, batch: Batch, row_index: int) -> Floats:
        return self.embedding.embed_rows(batch.rows.take(slice(row_index, row_index + 1)))[0]

    def create_surrogates(self, batch: Batch) -> list[Surrogate]:
        """Expand the members' mean around each row. The list is empty without a control variate."""
        if not self._has_control_variate:
            return []
        return [self._create_surrogate(batch, row_index) for row_index in range(len(batch))]

    def _create_surrogate(self, batch: Batch, row_index: int) -> Surrogate:
        gradient, hessian = compute_derivatives(
            batch, row_index, self.embedding, self.step_sizes, is_second_order=True
        )
        offset = self._embed_row(batch, row_index) - self.mean
        dimension_values = compute_quadratic_shapley(gradient, hessian, offset, self.covariance)
        values = np.bincount(self.dimension_to_feature, dimension_values).astype(np.float64)
        return Surrogate(gradient, hessian, values.sum(), values, np.zeros(len(values)))

    def create_value_function(self, batch: Batch, member_index: int) -> ValueFunction:
        """Return the function that computes a member's coalition values."""
        return batch.create_value_function(member_index)

    def compute_background_deviations(
        self,
        batch: Batch,
        row_indices: Indices,
        background_indices: Indices,
        surrogates: list[Surrogate],
    ) -> tuple[Floats, Floats]:
        """Return the result of `evaluate_coalitions` for empty ones, minus the base values."""
        surrogate_deviations = np.zeros((len(row_indices), len(background_indices)))
        if surrogates:
            points = self.points[background_indices]
            for i, row_index in enumerate(row_indices):
                surrogate_deviations[i] = self._compute_surrogate_deviations(
                    batch, row_index, surrogates[row_index], points
                )
        targets = batch.targets[row_indices]
        member_outputs = self.game.background_outputs[:, background_indices, targets]
        return member_outputs - self.game.base_values[:, targets], surrogate_deviations

    def _compute_surrogate_deviations(
        self, batch: Batch, row_index: int, surrogate: Surrogate, points: Floats
    ) -> Floats:
        outputs = surrogate.compute_outputs(points - self._embed_row(batch, row_index))
        return outputs + surrogate.shapley_sum

    def evaluate_coalitions(
        self, batch: Batch, row_indices: Indices, draws: CoalitionDraws, surrogates: list[Surrogate]
    ) -> tuple[Floats, Floats]:
        """Return outputs as (member, row, coalition), and the surrogates' as (row, coalition).

        Each of `draws.flat_coalitions` is imputed from its row of `self.game`'s background.
        """
        background_indices = draws.flat_background_indices
        coalitions = draws.flat_coalitions
        n_coalitions = len(background_indices)
        coalition_indices = np.tile(np.arange(n_coalitions), len(row_indices))
        member_outputs = batch.evaluate_masked_rows(
            range(self.game.n_members),
            row_indices.repeat(n_coalitions),
            background_indices[coalition_indices],
            lambda chunk: coalitions.take(coalition_indices[chunk], axis=0),
        )
        surrogate_outputs = np.zeros((len(row_indices), n_coalitions))
        if surrogates:
            points = self.points[background_indices]
            is_absent = ~coalitions[:, self.dimension_to_feature]
            for i, row_index in enumerate(row_indices):
                displacements = (points - self._embed_row(batch, row_index)) * is_absent
                surrogate_outputs[i] = surrogates[row_index].compute_outputs(displacements)
        return member_outputs.reshape(-1, *surrogate_outputs.shape), surrogate_outputs


def create_imputed_value_function(
    imputer: MarginalImputer, batch: Batch, background_indices: Indices, uniforms: Floats
) -> ValueFunction:
    """Return the coalition values of a single member, as means over the given draws."""

    def compute_coalition_values(row_indices: Indices, coalitions: Mask) -> Floats:
        values = np.empty(len(row_indices))
        for row_index in np.unique(row_indices):
            is_current_row = row_indices == row_index
            row_coalitions = np.tile(coalitions[is_current_row], (len(background_indices), 1, 1))
            draws = CoalitionDraws(background_indices, row_coalitions, uniforms)
            outputs, _ = imputer.evaluate_coalitions(batch, row_index[None], draws, surrogates=[])
            values[is_current_row] = outputs.reshape(len(background_indices), -1).mean(axis=0)
        return values

    return compute_coalition_values


class GaussianImputer(MarginalImputer):
    """Draws absent features from a normal fit to the background, given the present ones.

    The game's background is replaced by draws from that fit. A draw is conditioned by adding the
    regression of its absent dimensions on its residuals in the present ones. A category is drawn
    as indicators, and rounded to the level with the largest.
    """

    def __init__(self, game: Game, has_control_variate: bool) -> None:
        if game.n_background < 2:
            raise ValueError(
                "conditional='gaussian' needs a background of at least 2 rows to estimate a "
                f"covariance, got {game.n_background}."
            )
        self.game = game
        self._original_background = game.background.rows
        self._has_control_variate = has_control_variate
        self._embed_background(
            max_levels=None,
            max_dimensions=_MAX_GAUSSIAN_DIMENSIONS,
            option="conditional='gaussian'",
        )
        self.covariance = add_ridge(self.covariance)

        rng = RandomStream.GAUSSIAN_IMPUTATION.create_generator(game.seed)
        normal_draws = rng.standard_normal((_N_GAUSSIAN_ROWS // 2, len(self.mean)))
        # Whitened and antithetic, so that the draws have exactly the fitted moments.
        whitened = np.linalg.qr(normal_draws)[0] * np.sqrt(len(normal_draws))
        cholesky_factor = np.linalg.cholesky(self.covariance)
        self.points = self.mean + np.concatenate([whitened, -whitened]) @ cholesky_factor.T
        rows = self._original_background.compose_rows(
            *self.embedding.find_nearest_rows(self.points)
        )
        self.game = game.with_background(rows)
        if has_control_variate:
            self._conditional_changes = compute_conditional_changes(
                self.covariance, self.dimension_to_feature, rng
            )

    def _create_surrogate(self, batch: Batch, row_index: int) -> Surrogate:
        gradient, _ = compute_derivatives(
            batch, row_index, self.embedding, self.step_sizes, is_second_order=False
        )
        offset = self._embed_row(batch, row_index) - self.mean
        estimates = self._conditional_changes @ offset @ gradient
        return Surrogate.from_gradient(gradient, offset, estimates)

    def evaluate_coalitions(
        self, batch: Batch, row_indices: Indices, draws: CoalitionDraws, surrogates: list[Surrogate]
    ) -> tuple[Floats, Floats]:
        background_indices = draws.flat_background_indices
        coalitions = draws.flat_coalitions
        rows = batch.rows.take(row_indices)
        row_points = self.embedding.embed_rows(rows)
        row_entries = self.embedding.get_entries(rows)
        is_present = coalitions[:, self.dimension_to_feature]
        is_column_present = coalitions[:, self.game.column_to_feature]
        points = self._condition_draws(row_points, self.points[background_indices], is_present)
        source_rows = rows.stack_rows(self._original_background)
        member_outputs = np.empty((self.game.n_members, len(rows), len(background_indices)))
        surrogate_outputs = np.zeros(member_outputs.shape[1:])
        for i, row_index in enumerate(row_indices):
            # Present entries come from the row, even if they are missing or of an unseen category.
            imputed = np.where(is_present & self.embedding.is_numeric, row_entries[i], points[i])
            nearest_indices, numeric_columns = self.embedding.find_nearest_rows(imputed)
            source_indices = np.where(is_column_present, i, len(rows) + nearest_indices)
            masked_rows = source_rows.compose_rows(source_indices, numeric_columns)
            target_index = batch.targets[row_index, 0]
            member_outputs[:, i] = self.game.predict_target(masked_rows, target_index)
            if surrogates:
                surrogate_outputs[i] = (points[i] - row_points[i]) @ surrogates[row_index].gradient
        return member_outputs, surrogate_outputs

    def create_value_function(self, batch: Batch, member_index: int) -> ValueFunction:
        member_imputer = copy(self)
        member_imputer.game = self.game.select_member(member_index, self.game.seed)
        # The antithetic partner of each draw is in the second half of the background.
        draw_indices = np.arange(N_OCCLUSION_ROWS // 2)
        background_indices = np.concatenate([draw_indices, draw_indices + _N_GAUSSIAN_ROWS // 2])
        uniforms = np.empty((len(background_indices), 0))
        return create_imputed_value_function(member_imputer, batch, background_indices, uniforms)

    def _condition_draws(self, row_points: Floats, draws: Floats, is_present: Mask) -> Floats:
        """Return the draws conditioned on each row, as (row, coalition, dimension)."""
        points = np.empty((len(row_points), *draws.shape))
        identity = np.eye(row_points.shape[1])
        for start in range(0, len(draws), _COALITIONS_PER_CHUNK):
            chunk = slice(start, start + _COALITIONS_PER_CHUNK)
            mask = is_present[chunk, :, None]
            covariances = np.where(mask & mask.transpose(0, 2, 1), self.covariance, identity)
            residuals = (row_points.T - draws[chunk, :, None]) * mask
            coefficients = np.linalg.solve(covariances, residuals)
            points[:, chunk] = draws[chunk] + (self.covariance @ coefficients).transpose(2, 0, 1)
        return points
