"""ControlSHAP's Taylor surrogates, and their Shapley values in closed form.

Any fixed gradient and symmetric Hessian keep a control variate unbiased, so finite differences
suffice for every model. The theorems are those of Goldwasser and Hooker, "Stabilizing Estimates of
Shapley Values with Control Variates".
"""

import math
from itertools import permutations

import numpy as np

from sklearn_uxai._game.batch import Batch
from sklearn_uxai._tables.embedding import Embedding
from sklearn_uxai._typing import Floats, Indices

# Up to here, all permutations (7! = 5,040) are fewer than those of the sampled estimates.
# tests/explainers/test_control.py checks the values on both sides, with 4 and 9 features.
_MAX_ENUMERATED_FEATURES = 7
# Enough independent estimates to give a variance. The same test checks the resulting error.
_N_ESTIMATES = 8
# These are drawn once for all rows, so there can be many. benchmarks/control_variates.py checks the
# variance reduction that results.
_PERMUTATIONS_PER_ESTIMATE = 1024
# Bounds the memory of the Cholesky factors.
_PERMUTATIONS_PER_CHUNK = 128


def compute_derivatives(
    batch: Batch, row_index: int, embedding: Embedding, step_sizes: Floats, *, is_second_order: bool
) -> tuple[Floats, Floats]:
    """Return the gradient and the Hessian of the members' mean output, in the embedding.

    A numeric dimension gets a central difference. The slope of a level is the change in output from
    switching to it, and the Hessian is zero between the levels of one column.
    """
    game = batch.game
    n_dimensions = len(embedding)
    numeric = np.flatnonzero(embedding.is_numeric)
    # Step 0 changes nothing. Then each dimension increases, and then each numeric one decreases.
    step_dimensions = np.concatenate([[0], np.arange(n_dimensions), numeric])
    step_signs = np.repeat([0, 1, -1], [1, n_dimensions, len(numeric)])
    n_steps = len(step_dimensions)
    forward = 1 + np.arange(n_dimensions)
    backward = np.zeros(n_dimensions, np.intp)
    backward[numeric] = 1 + n_dimensions + np.arange(len(numeric))
    # Each perturbed row takes two steps. For the gradient alone, one of them is step 0.
    left_steps, right_steps = np.triu_indices(n_steps if is_second_order else 1, m=n_steps)

    row = batch.rows.take(slice(row_index, row_index + 1))
    source_indices = np.zeros((len(left_steps), row.shape[1]), np.intp)
    entries = np.tile(embedding.get_entries(row), (len(left_steps), 1))
    for steps in (left_steps, right_steps):
        changed_rows = np.flatnonzero(steps)
        dimensions = step_dimensions[steps[changed_rows]]
        columns = embedding.columns[dimensions]
        source_indices[changed_rows, columns] = 1 + embedding.level_rows[dimensions]
        signs = step_signs[steps[changed_rows]]
        entries[changed_rows, dimensions] += signs * step_sizes[dimensions]
    numeric_columns = {embedding.columns[j]: entries[:, j] for j in numeric}
    perturbed_rows = row.stack_rows(game.background.rows).compose_rows(
        source_indices, numeric_columns
    )
    outputs = game.weights @ game.predict_target(perturbed_rows, batch.targets[row_index, 0])
    changes = np.zeros((n_steps, n_steps))
    changes[left_steps, right_steps] = outputs - outputs[0]
    changes[right_steps, left_steps] = outputs - outputs[0]

    spans = np.where(embedding.is_numeric, 2 * step_sizes, 1.0)
    gradient = (changes[0, forward] - changes[0, backward]) / spans
    if not is_second_order:
        return gradient, np.zeros((n_dimensions, n_dimensions))
    differences = changes[forward] - changes[backward]
    hessian = (differences[:, forward] - differences[:, backward]) / np.outer(spans, spans)
    hessian[embedding.columns[:, None] == embedding.columns] = 0
    second_differences = changes[0, forward] + changes[0, backward]
    hessian[numeric, numeric] = second_differences[numeric] / step_sizes[numeric] ** 2
    return gradient, hessian


def compute_quadratic_shapley(
    gradient: Floats, hessian: Floats, offset: Floats, covariance: Floats
) -> Floats:
    """Return each dimension's value under marginal imputation (Theorem 1).

    `offset` is the row minus the background's mean, and `covariance` must have `ddof=0`. The value
    of a feature is the sum over its dimensions.
    """
    return (
        gradient * offset - offset * (hessian @ offset) / 2 - (covariance * hessian).sum(axis=1) / 2
    )


def compute_conditional_changes(
    covariance: Floats,
    dimension_to_feature: Indices,
    rng: np.random.Generator,
    permutations_per_estimate: int = _PERMUTATIONS_PER_ESTIMATE,
) -> Floats:
    """Return matrices D such that `gradient @ D[j] @ offset` is feature j's value (Theorem 2).

    The shape is (estimate, feature, dimension, dimension). There is one exact estimate for a few
    features, and otherwise several independent ones, whose variance gives their error.
    """
    n_features = int(dimension_to_feature.max()) + 1
    n_dimensions = len(dimension_to_feature)
    if n_features <= _MAX_ENUMERATED_FEATURES:
        sort_keys = np.array(list(permutations(range(n_features))))[None]
    else:
        forward_keys = rng.random((_N_ESTIMATES, permutations_per_estimate // 2, n_features))
        sort_keys = np.concatenate([forward_keys, -forward_keys], axis=1)
    n_estimates, n_permutations, _ = sort_keys.shape
    n_chunks = math.ceil(n_permutations / _PERMUTATIONS_PER_CHUNK)
    changes = np.zeros((n_estimates, n_features, n_dimensions, n_dimensions))
    for estimate, estimate_keys in zip(changes, sort_keys, strict=True):
        for chunk_keys in np.array_split(estimate_keys, n_chunks):
            # A feature's dimensions are permuted together. Here, unlike in Theorem 1, its value is
            # not the sum of those that they would have as separate players.
            order = np.argsort(chunk_keys[:, dimension_to_feature], axis=1, kind="stable")
            ordered_factors = np.linalg.cholesky(covariance[order[:, :, None], order[:, None]])
            rank = np.argsort(order, axis=1)
            permutation_indices = np.arange(len(chunk_keys))[:, None, None]
            original_order = (permutation_indices, rank[:, :, None], rank[:, None])
            factors = ordered_factors[original_order]
            inverses = np.linalg.inv(ordered_factors)[original_order]
            # Adding a dimension changes the conditional mean by its column of the Cholesky factor
            # times its row of the inverse.
            change_sums = factors.transpose(2, 1, 0).copy() @ inverses.transpose(1, 0, 2)
            np.add.at(estimate, dimension_to_feature, change_sums / n_permutations)
    return changes
