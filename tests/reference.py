"""Reference Shapley values, computed from the definition independently of the package."""

from itertools import permutations
from math import factorial

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator

from sklearn_uxai import ExplanationUncertainty


def make_masked_rows(row, background, masks):
    """Return one row per mask and background row, with the masked-in columns from `row`."""
    n_background = background.shape[0]
    is_from_row = np.repeat(masks, n_background, axis=0)
    if isinstance(background, pd.DataFrame):
        stacked_rows = pd.concat([background, row], ignore_index=True)
        source_indices = np.where(
            is_from_row, n_background, np.tile(np.arange(n_background), len(masks))[:, None]
        )
        columns = [
            stacked_rows.iloc[source_indices[:, j], j].reset_index(drop=True)
            for j in range(stacked_rows.shape[1])
        ]
        return pd.concat(columns, axis=1)
    if sparse.issparse(background):
        return sparse.csr_matrix(make_masked_rows(row.toarray(), background.toarray(), masks))
    return np.where(is_from_row, row, np.tile(background, (len(masks), 1)))


def list_coalitions(n_players):
    return (np.arange(2**n_players)[:, None] >> np.arange(n_players) & 1).astype(bool)


def compute_shapley_values(coalition_values):
    """Return the Shapley values of a game, from coalition values in `list_coalitions` order."""
    n_players = len(coalition_values).bit_length() - 1
    masks = list_coalitions(n_players)
    subsets = np.arange(len(coalition_values))
    weight_by_size = [
        factorial(subset_size) * factorial(n_players - subset_size - 1) / factorial(n_players)
        for subset_size in range(n_players)
    ]
    weights = np.array([*weight_by_size, 0])  # no player can join the full coalition
    weighted_contributions = [
        weights[masks.sum(axis=1)] * (coalition_values[subsets | 1 << j] - coalition_values)
        for j in range(n_players)
    ]
    return np.sum(weighted_contributions, axis=1)


def compute_interaction_values(coalition_values):
    """Return a game's Shapley interaction values, with the main effects on the diagonal."""
    n_players = len(coalition_values).bit_length() - 1
    interactions = np.zeros((n_players, n_players))
    for i, j in permutations(range(n_players), 2):
        for subset in range(len(coalition_values)):
            if subset & (1 << i | 1 << j):
                continue
            subset_size = subset.bit_count()
            with_i = subset | 1 << i
            with_j = subset | 1 << j
            weight = (
                factorial(subset_size)
                * factorial(n_players - subset_size - 2)
                / (2 * factorial(n_players - 1))
            )
            second_difference = (
                coalition_values[with_i | with_j]
                - coalition_values[with_i]
                - coalition_values[with_j]
                + coalition_values[subset]
            )
            interactions[i, j] += weight * second_difference
    return interactions + np.diag(
        compute_shapley_values(coalition_values) - interactions.sum(axis=1)
    )


def enumerate_shapley_values(
    predict, X, background, column_to_feature=None, reduce=compute_shapley_values
):
    """Return the Shapley values of `predict` for each row of X."""
    column_to_feature = (
        np.arange(X.shape[1]) if column_to_feature is None else np.asarray(column_to_feature)
    )
    masks = list_coalitions(column_to_feature.max() + 1)[:, column_to_feature]
    values = []
    for i in range(X.shape[0]):
        outputs = np.asarray(predict(make_masked_rows(X[i : i + 1], background, masks)), float)
        values.append(reduce(outputs.reshape(len(masks), -1).mean(axis=1)))
    return np.array(values)


def enumerate_loss_values(compute_losses, X, y, background):
    """Return the Shapley values of `compute_losses(rows, labels)`, with each row's label fixed."""
    return np.concatenate(
        [
            enumerate_shapley_values(
                lambda rows, label=label: compute_losses(rows, np.full(rows.shape[0], label)),
                X[i : i + 1],
                background,
            )
            for i, label in enumerate(y)
        ]
    )


def compute_log_losses(probabilities, y, classes):
    """Return each row's log loss, with the clipping that `explain_loss` documents."""
    return -np.log(np.maximum(probabilities[y[:, None] == np.asarray(classes)], 1e-7))


def make_output_function(model, column=-1):
    if is_classifier(model):
        return lambda X: model.predict_proba(X)[:, column]
    return model.predict


def explain_model(model, X, background, seed=0, **options):
    """Explain the rows of `X` with the fitted `model` and a fixed `background`."""
    explainer = ExplanationUncertainty(
        FrozenEstimator(model), background=background, random_state=seed, **options
    )
    return explainer.fit(background).explain(X)


def assert_efficient(result, predictions, atol=1e-6):
    reconstructed_outputs = result.base_values + result.values.sum(axis=1)
    np.testing.assert_allclose(reconstructed_outputs, predictions, rtol=0, atol=atol)


def assert_exact(model, X, background, method, **options):
    """Assert that `method` ran, and that its values equal those from enumeration."""
    target_params = {"target": model.classes_[-1]} if is_classifier(model) else {}
    result = explain_model(model, X, background, **target_params, **options)
    assert result.method == method
    expected = enumerate_shapley_values(make_output_function(model), X, background)
    np.testing.assert_allclose(result.values, expected, rtol=0, atol=1e-6)
    assert not result.standard_error.any()
