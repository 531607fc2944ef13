"""Computes a member's gradients with respect to the columns of its encoding."""

import math
from typing import Any

import numpy as np

from sklearn_uxai._compiled.activations import LINEAR
from sklearn_uxai._compiled.links import DIFFERENTIABLE_LINKS
from sklearn_uxai._game.encoding import Encoding, create_validation_rows
from sklearn_uxai._game.game import Game
from sklearn_uxai._models.adapter import GradientSource, apply_steps
from sklearn_uxai._models.registry import get_adapter
from sklearn_uxai._models.representations.additive import AdditiveModel
from sklearn_uxai._models.representations.dense import DenseModel, Layer
from sklearn_uxai._models.representations.linear import LinearModel
from sklearn_uxai._tables import as_table
from sklearn_uxai._tables.points import as_points, as_rows
from sklearn_uxai._typing import Floats, Indices
from sklearn_uxai.explainers._gradients.dense import DenseGradients

# Ends the message of every error about a model that cannot be differentiated.
_ERROR_ADVICE = "Use explainer='shapley', which works for any model."
# An affine map is validated on this many background rows, and on as many random points.
_N_VALIDATION_POINTS = 32
# The random points' standard deviation relative to the background's, to expose steps that clip.
_VALIDATION_SCALE = 3
# The error allowed in an affine map, relative to the range of its outputs: float32 steps must pass.
_RANGE_TOLERANCE = 1e-5
# The additional error allowed relative to the largest output, for rounding with a large offset.
_MAGNITUDE_TOLERANCE = 1e-12


class MemberGradients:
    """A member's gradient source, composed with any affine steps that mix its columns."""

    def __init__(self, game: Game, member_index: int) -> None:
        self.encoding = game.encodings[member_index]
        has_column_mixing = self.encoding.remaining_steps and not self.encoding.reshaped_row_shape
        self._affine_map = _extract_affine_map(self.encoding) if has_column_mixing else None
        validation_rows = create_validation_rows(
            self.encoding.background, self.encoding.column_to_feature, game.n_features
        )
        validation_rows = apply_steps(self.encoding.remaining_steps, validation_rows)
        self.source = _create_gradient_source(game, member_index, validation_rows)

    def integrate_gradients(
        self, start: Floats, ends: Floats, nodes: Floats, weights: Floats, targets: Indices
    ) -> Floats:
        """Return the weighted sum of the gradients on the path from `start` to each of `ends`."""
        if self._affine_map is None:
            return self.source.integrate_gradients(start, ends, nodes, weights, targets)
        matrix, offset = self._affine_map
        start = start @ matrix + offset
        ends = ends @ matrix + offset
        return self.source.integrate_gradients(start, ends, nodes, weights, targets) @ matrix.T


def _create_gradient_source(game: Game, member_index: int, validation_rows: Any) -> GradientSource:
    """Differentiate the member's extracted model if possible, and otherwise ask its adapter."""
    extracted = game.extracted_models[member_index]
    if (
        extracted
        and not extracted.is_wrapped
        and extracted.link in DIFFERENTIABLE_LINKS
        and isinstance(extracted.representation, LinearModel | DenseModel)
        and not isinstance(extracted.representation, AdditiveModel)
    ):
        n_columns = math.prod(validation_rows.shape[1:])
        network = _convert_to_network(extracted.representation, extracted.intercept, n_columns)
        return DenseGradients(network, extracted.link, extracted.dtype)
    model = game.members[member_index].model
    source = get_adapter(model).create_gradient_source(model, validation_rows, game.output.is_raw)
    if source is None:
        raise ValueError(
            f"The estimator {type(model).__name__} has no gradients: they are available for linear "
            "models, MLPs and skorch networks that do not override skorch's prediction methods. "
            f"{_ERROR_ADVICE}"
        )
    return source


def _convert_to_network(
    representation: LinearModel | DenseModel, intercept: Floats, n_columns: int
) -> DenseModel:
    """Return a linear model as a network with one layer, and a network unchanged."""
    if isinstance(representation, DenseModel):
        return representation
    weights = np.zeros((n_columns, len(intercept)))
    weights[representation.columns] = representation.coefficients.T
    return DenseModel.from_layers([Layer(weights, intercept, LINEAR)], representation.link)


def _extract_affine_map(encoding: Encoding) -> tuple[Floats, Floats]:
    """Return the matrix and the offset of `encoding.remaining_steps`, such as a PCA.

    They are computed by finite differences. Raise a ValueError if the steps are not affine.
    """
    points = as_points(encoding.background)
    center = points.mean(axis=0)
    step_sizes = np.where(points.std(axis=0) > 0, points.std(axis=0), 1.0)
    normal_draws = np.random.default_rng(0).normal(size=(_N_VALIDATION_POINTS, len(step_sizes)))
    random_points = center + _VALIDATION_SCALE * step_sizes * normal_draws
    validation_points = np.concatenate([points[:_N_VALIDATION_POINTS], random_points])
    inputs = np.concatenate([center[None], center + np.diag(step_sizes), validation_points])
    step_name = type(encoding.remaining_steps[0]).__name__
    error_message = (
        f"The estimator's {step_name} step mixes columns, and the steps from there on are not "
        f"affine, so they cannot be differentiated. {_ERROR_ADVICE}"
    )
    try:
        transformed = apply_steps(encoding.remaining_steps, as_rows(inputs, encoding.background))
        if len(transformed.shape) > 2:
            transformed = transformed.reshape(len(inputs), -1)
        outputs = as_points(as_table(transformed))
    except ValueError as error:
        raise ValueError(error_message) from error
    matrix = (outputs[1 : len(step_sizes) + 1] - outputs[0]) / step_sizes[:, None]
    offset = outputs[0] - center @ matrix
    expected_outputs = outputs[-len(validation_points) :]
    max_error = np.abs(validation_points @ matrix + offset - expected_outputs).max()
    tolerance = (
        _RANGE_TOLERANCE * np.ptp(outputs, axis=0).max()
        + _MAGNITUDE_TOLERANCE * np.abs(outputs).max()
    )
    if max_error > tolerance:
        raise ValueError(error_message)
    return matrix, offset
