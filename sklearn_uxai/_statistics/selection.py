"""Tests whether a feature's attribution predicts what the other features leave unexplained.

The attribution u, and the residual e without it, come from out-of-bag members. The other
features' additive effects are regressed out of both. If the feature adds no information, the
product of the two residuals has mean zero, provided that either regression is accurate.

benchmarks/feature_selection.py checks the constants here by the false discovery rate and power.
"""

from collections.abc import Iterator

import numpy as np
from scipy import linalg
from scipy.special import stdtr

from sklearn_uxai._statistics.association import compute_orthonormal_basis, create_indicators
from sklearn_uxai._statistics.importance import RowSample
from sklearn_uxai._typing import Floats, Indices

# Keeps one categorical column from taking most of a regression's terms.
_MAX_CATEGORIES = 30
# Even a small sample is adjusted for the most correlated features.
_MIN_TERMS = 8
# Bounds the cost of the regression, which is solved once for each feature.
_MAX_TERMS = 200
# Each term costs a degree of freedom, so the number of terms is limited by the sample size.
_UNITS_PER_TERM = 5
# Makes the regression solvable where different features' terms are collinear.
_RIDGE_PENALTY = 1e-9
# A residual below this fraction of the attribution's sum of squares is rounding error.
_MIN_RESIDUAL_FRACTION = 1e-10


def create_additive_terms(values: Floats, is_categorical: bool, weights: Floats) -> Floats:
    """Return a basis of a column's indicators, or of a linear spline with knots at quartiles."""
    is_finite = np.isfinite(values)
    if is_categorical or not is_finite.any():
        return compute_orthonormal_basis(create_indicators(values, _MAX_CATEGORIES), weights)
    knots = np.unique(np.quantile(values[is_finite], [0, 0.25, 0.5, 0.75], method="lower"))
    hinges = np.maximum(np.where(is_finite, values, knots[0])[:, None] - knots, 0)
    return compute_orthonormal_basis(np.column_stack([hinges, is_finite]), weights)


def compute_relevance_pvalues(
    terms: Floats,
    term_to_feature: Indices,
    attributions_and_residuals: Iterator[tuple[Floats, Floats]],
    retraining_variances: Floats,
    rows: RowSample,
) -> Floats:
    """Return a one-sided p-value for each feature, given its (row, output) u and e in turn.

    Column k of `terms` comes from `create_additive_terms` of feature `term_to_feature[k]`.
    `retraining_variances` are what retraining adds to the mean square of each feature's u.
    """
    gram = terms.T @ terms
    sqrt_weights = np.sqrt(rows.weights)[:, None]
    max_terms = int(np.clip(rows.n_units / _UNITS_PER_TERM, _MIN_TERMS, _MAX_TERMS))
    # A term that varies within the sampling units takes less than one of their degrees of freedom.
    term_degrees = rows.compute_between_unit_fractions(terms)
    pvalues = []
    for feature, attribution_and_residual in enumerate(attributions_and_residuals):
        responses = np.hstack(attribution_and_residual)
        responses = (responses - rows.weights @ responses) * sqrt_weights
        projections = terms.T @ responses
        selected_terms = _select_adjustment_terms(
            projections, np.square(responses).sum(axis=0), term_to_feature, feature, max_terms
        )
        penalty = _RIDGE_PENALTY * np.eye(len(selected_terms))
        coefficients = np.zeros_like(projections)
        coefficients[selected_terms] = linalg.solve(
            gram[np.ix_(selected_terms, selected_terms)] + penalty,
            projections[selected_terms],
            assume_a="pos",
        )
        u, e = np.hsplit(responses - terms @ coefficients, 2)

        # An attribution that other features determine, as a duplicate column's, leaves no residual.
        residual_sum_of_squares = np.square(u).sum()
        total_sum_of_squares = np.square(np.hsplit(responses, 2)[0]).sum()
        has_residual = residual_sum_of_squares > _MIN_RESIDUAL_FRACTION * total_sum_of_squares
        # Rows train the members that test other rows. That adds to the variance in proportion
        # to the fraction of u that is retraining error, and so at most doubles it.
        inflation = 1 + np.clip(
            retraining_variances[feature] / (residual_sum_of_squares or 1), 0, 1
        )
        influence = rows.compute_influence(
            (u * e).sum(axis=1, keepdims=True) / rows.weights[:, None]
        )
        degrees_of_freedom = max(rows.n_units - 1 - term_degrees[selected_terms].sum(), 1)
        # Where a few rows carry u, they may all lack a large residual, such as a rare outcome.
        pooled_variance = np.square(u).sum(axis=1) @ rows.weights * np.square(e).sum() / e.shape[1]
        product_variance = max(np.square(influence).sum(), pooled_variance)
        variance = inflation * product_variance * rows.n_units / degrees_of_freedom
        if has_residual and variance > 0:
            pvalues.append(stdtr(degrees_of_freedom, -(u * e).sum() / np.sqrt(variance)))
        else:
            pvalues.append(1.0)
    return np.array(pvalues)


def _select_adjustment_terms(
    projections: Floats,
    sums_of_squares: Floats,
    term_to_feature: Indices,
    feature_index: int,
    max_terms: int,
) -> Indices:
    """Return the other features' terms, up to `max_terms`, by their correlation with u or e."""
    term_r2 = np.square(projections) / np.where(sums_of_squares > 0, sums_of_squares, np.inf)
    term_counts = np.bincount(term_to_feature, minlength=feature_index + 1)
    feature_r2 = np.max(
        [np.bincount(term_to_feature, r2, minlength=len(term_counts)) for r2 in term_r2.T], axis=0
    )
    term_counts[feature_index] = 0
    order = np.argsort(-feature_r2 / np.sqrt(term_counts.clip(min=1)), kind="stable")
    # The first feature is selected even if its terms alone exceed `max_terms`.
    selected_features = order[np.cumsum(term_counts[order]) - term_counts[order] < max_terms]
    is_selected = np.isin(term_to_feature, selected_features) & (term_to_feature != feature_index)
    return np.flatnonzero(is_selected)
