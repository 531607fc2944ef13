"""Conditions background rows on the present columns of explained rows, under a copula.

The present dimensions predict the absent ones by linear regression, once from the background row's
values and once from the explained row's. The background row then moves by the difference, and so
keeps its own residuals: for normal scores, that is an exact draw from the conditional distribution.
The prediction of an indicator is its level's probability.

The regression is a Cholesky factorization that takes one present dimension at a time. All rows
share it, and so does each coalition that extends the previous one, as those of a permutation do.
"""

from typing import NamedTuple, Self

import numpy as np

from sklearn_uxai._compiled.kernel import kernel, subroutine
from sklearn_uxai._statistics.copula import CopulaArrays, CopulaDraws
from sklearn_uxai._typing import Floats, Indices, Mask


class Regression(NamedTuple):
    """The regression of every dimension on the present ones. Its last row is the draw's."""

    points: Floats  # (row + 1, dimension)
    predictions: Floats  # (row + 1, dimension)
    factors: Floats  # (present dimension, dimension): the transposed Cholesky factor
    explained_variances: Floats  # (dimension,)
    is_present: Mask  # (column,)

    @classmethod
    def from_points(cls, row_points: Floats, n_columns: int) -> Self:
        """Return the workspace for explained rows, given as (row, dimension) points."""
        n_dimensions = row_points.shape[1]
        points = np.vstack([row_points, np.zeros(n_dimensions)])
        factors = np.empty((n_dimensions, n_dimensions))
        is_present = np.zeros(n_columns, bool)
        return cls(points, np.empty_like(points), factors, np.empty(n_dimensions), is_present)


@kernel
def condition_draws(
    copula: CopulaArrays,
    draws: CopulaDraws,
    draw_indices: Indices,
    coalitions: Mask,
    gradients: Floats,
    regression: Regression,
    source_rows: Indices,
    surrogate_outputs: Floats,
) -> None:
    """Condition draw `draw_indices[c]` on the columns `coalitions[c]` of every explained row.

    Each entry of `source_rows`, as (row, coalition, column), becomes an index into the explained
    rows followed by the background. `surrogate_outputs`, as (row, coalition), become the products
    of the rows' `gradients` with the displacement of the conditioned point from the row.
    """
    n_rows, n_coalitions, n_columns = source_rows.shape
    draw_predictions = regression.predictions[n_rows]
    n_present = 0
    for c in range(n_coalitions):
        draw_index = draw_indices[c]
        draw_point = draws.points[draw_index]
        coalition = coalitions[c]
        extends_previous = c > 0 and draw_index == draw_indices[c - 1]
        for j in range(n_columns):
            extends_previous &= coalition[j] or not regression.is_present[j]
        if not extends_previous:
            _reset_regression(copula, draw_point, regression)
            n_present = 0
        for j in range(n_columns):
            if coalition[j] and not regression.is_present[j]:
                regression.is_present[j] = True
                for dimension in range(copula.dimension_starts[j], copula.dimension_starts[j + 1]):
                    _add_dimension(copula, dimension, n_present, regression)
                    n_present += 1

        for j in range(n_columns):
            if coalition[j]:
                for i in range(n_rows):
                    source_rows[i, c, j] = i
            elif copula.indicator_counts[j]:
                for i in range(n_rows):
                    source_row = _select_source_row(copula, draws, draw_index, regression, i, j)
                    source_rows[i, c, j] = n_rows + source_row
            else:
                dimension = copula.dimension_starts[j]
                residual = draws.scores[draw_index, j] - draw_predictions[dimension]
                for i in range(n_rows):
                    score = regression.predictions[i, dimension] + residual
                    source_rows[i, c, j] = n_rows + _look_up_score(copula, j, score)
        for i in range(len(gradients)):
            gradient = gradients[i]
            predictions = regression.predictions[i]
            row_point = regression.points[i]
            output = 0.0
            for k in range(len(gradient)):
                conditioned = predictions[k] + draw_point[k] - draw_predictions[k]
                output += gradient[k] * (conditioned - row_point[k])
            surrogate_outputs[i, c] = output


@subroutine
def _reset_regression(copula: CopulaArrays, draw_point: Floats, regression: Regression) -> None:
    """Start the regression of a draw, with no present dimension."""
    n_rows = len(regression.points) - 1
    for i in range(n_rows + 1):
        predictions = regression.predictions[i]
        for k in range(len(predictions)):
            predictions[k] = copula.mean[k]
    for k in range(len(draw_point)):
        regression.points[n_rows, k] = draw_point[k]
        regression.explained_variances[k] = 0.0
    for j in range(len(regression.is_present)):
        regression.is_present[j] = False


@subroutine
def _add_dimension(
    copula: CopulaArrays, dimension: int, n_present: int, regression: Regression
) -> None:
    """Extend the factorization by `dimension`, and update every row's predictions."""
    factor = regression.factors[n_present]
    covariances = copula.covariance[dimension]
    for k in range(len(factor)):
        factor[k] = covariances[k]
    for previous_index in range(n_present):
        previous_factor = regression.factors[previous_index]
        loading = previous_factor[dimension]
        for k in range(len(factor)):
            factor[k] -= loading * previous_factor[k]
    scale = 1 / np.sqrt(factor[dimension])
    for k in range(len(factor)):
        factor[k] *= scale
        regression.explained_variances[k] += factor[k] * factor[k]
    for i in range(len(regression.points)):
        predictions = regression.predictions[i]
        innovation = scale * (regression.points[i, dimension] - predictions[dimension])
        for k in range(len(factor)):
            predictions[k] += innovation * factor[k]


@subroutine
def _look_up_score(copula: CopulaArrays, column: int, score: float) -> int:
    """Return a background row whose value in the remainder of `column` has that score."""
    n_cells = copula.quantile_rows.shape[1]
    cell = (score / copula.max_grid_score + 1) * (n_cells / 2)
    return int(copula.quantile_rows[column, int(min(max(cell, 0.0), n_cells - 1.0))])


@subroutine
def _select_source_row(
    copula: CopulaArrays,
    draws: CopulaDraws,
    draw_index: int,
    regression: Regression,
    row_index: int,
    column: int,
) -> int:
    """Return the background row that supplies an absent column which has levels."""
    row_predictions = regression.predictions[row_index]
    draw_predictions = regression.predictions[len(regression.predictions) - 1]
    start = copula.dimension_starts[column]
    end = start + copula.indicator_counts[column]
    draw_indicator = start + draws.level_indices[draw_index, column]
    uniform = draws.uniforms[draw_index, column]
    indicator = _select_indicator(
        row_predictions, draw_predictions, start, end, draw_indicator, uniform
    )
    if indicator < start + copula.level_counts[column]:
        if indicator == draw_indicator:
            return draws.row_indices[draw_index]
        return int(copula.level_rows[indicator])

    # A level has a score of zero, so a mean within the remainder is the prediction divided by the
    # remainder's probability. A probability below the overall one would amplify noise.
    fraction = copula.remainder_fractions[column]
    score = draws.scores[draw_index, column]
    if indicator == draw_indicator:
        score -= draw_predictions[end] / min(max(draw_predictions[indicator], fraction), 1.0)
    else:  # the score is a fresh standard normal draw, which needs the residuals' scale
        score *= np.sqrt(max(1 - regression.explained_variances[end] / fraction**2, 0.0))
    score += row_predictions[end] / min(max(row_predictions[indicator], fraction), 1.0)
    return _look_up_score(copula, column, score)


@subroutine
def _select_indicator(
    row_predictions: Floats,
    draw_predictions: Floats,
    start: int,
    end: int,
    draw_indicator: int,
    uniform: float,
) -> int:
    """Change a level as seldom as possible, so that it has the explained row's probabilities.

    A level that has become less probable is kept with the ratio of its two probabilities. Otherwise
    it is replaced by one that has become more probable, in proportion to the increase.
    """
    row_probability = _clip_probability(row_predictions[draw_indicator])
    draw_probability = _clip_probability(draw_predictions[draw_indicator])
    if uniform * draw_probability <= row_probability:
        return draw_indicator
    total_increase = 0.0
    for k in range(start, end):
        total_increase += _compute_increase(row_predictions[k], draw_predictions[k])
    # Given that the level changes, this fraction is uniform again.
    fraction = (uniform * draw_probability - row_probability) / (draw_probability - row_probability)
    remaining_increase = fraction * total_increase
    for k in range(start, end):
        remaining_increase -= _compute_increase(row_predictions[k], draw_predictions[k])
        if remaining_increase < 0:
            return k
    return draw_indicator


@subroutine
def _compute_increase(row_prediction: float, draw_prediction: float) -> float:
    return max(_clip_probability(row_prediction) - _clip_probability(draw_prediction), 0.0)


@subroutine
def _clip_probability(prediction: float) -> float:
    return min(max(prediction, 0.0), 1.0)
