"""Quality metrics of one model's attributions, which have shape (n_rows, n_features)."""

from collections.abc import Callable

import numpy as np
from scipy.special import entr

from sklearn_uxai._typing import Floats, Indices, Mask

# Takes row indices and a coalition for each, and returns the coalitions' outputs.
ValueFunction = Callable[[Indices, Mask], Floats]

# The direction in which each metric gets worse.
METRIC_SIGNS = {
    "variance": 1,
    "complexity": 1,
    "monotonicity": -1,
    "efficiency": -1,
    "faithfulness": -1,
}
# Bounds the memory of the coalitions and masked rows in one call of the value function.
_ENTRIES_PER_CHUNK = 2**20
# Differences below this fraction of the largest output are rounding error.
_RELATIVE_ROUNDING_ERROR = 1e-13


def compute_complexity(values: Floats) -> Floats:
    """Return the entropy of each row's normalized absolute attributions."""
    totals = np.abs(values).sum(axis=1, keepdims=True)
    return entr(np.abs(values) / np.where(totals > 0, totals, np.nan)).sum(axis=1)


def compute_monotonicity(
    values: Floats, value_function: ValueFunction, tie_tolerance: float
) -> Floats:
    """Return the fraction of features whose marginal contribution does not oppose their sign.

    Features are added in order of increasing importance.
    """
    order = np.argsort(np.abs(values), axis=1, kind="stable")
    ranks = np.argsort(order, axis=1)
    outputs = _evaluate_coalitions(
        value_function, values.shape, lambda rows, coalition_sizes: ranks[rows] < coalition_sizes
    )
    signs = np.sign(np.take_along_axis(values, order, axis=1))
    return (signs * np.diff(outputs) >= -tie_tolerance).mean(axis=1)


def compute_faithfulness(
    values: Floats, value_function: ValueFunction, tie_tolerance: float
) -> Floats:
    """Return Pearson's correlation of `values` with the effects of masking each feature."""
    features = np.arange(values.shape[1])
    # The last coalition masks no feature.
    outputs = _evaluate_coalitions(
        value_function, values.shape, lambda _, masked_features: features != masked_features
    )
    effects = outputs[:, -1:] - outputs[:, :-1]
    tolerances = np.maximum(tie_tolerance, _RELATIVE_ROUNDING_ERROR * np.abs(outputs).max(axis=1))
    is_defined = (np.ptp(values, axis=1) > tolerances) & (np.ptp(effects, axis=1) > tolerances)
    centered_values = values - values.mean(axis=1, keepdims=True)
    centered_effects = effects - effects.mean(axis=1, keepdims=True)
    products = (centered_values * centered_effects).sum(axis=1)
    norms = np.sqrt(
        np.square(centered_values).sum(axis=1) * np.square(centered_effects).sum(axis=1)
    )
    return np.clip(products / np.where(is_defined, norms, np.nan), -1, 1)


def _evaluate_coalitions(
    value_function: ValueFunction,
    shape: tuple[int, ...],
    create_coalitions: Callable[[Indices, Indices], Mask],
) -> Floats:
    """Return the outputs of `n_features + 1` coalitions for each row.

    `create_coalitions` takes row indices, and a column of coalition indices.
    """
    n_rows, n_features = shape
    outputs = np.empty(n_rows * (n_features + 1))
    chunk_size = max(1, _ENTRIES_PER_CHUNK // n_features)
    for start in range(0, len(outputs), chunk_size):
        stop = min(start + chunk_size, len(outputs))
        rows, coalition_indices = np.divmod(np.arange(start, stop), n_features + 1)
        coalitions = create_coalitions(rows, coalition_indices[:, None])
        outputs[start:stop] = value_function(rows, coalitions)
    return outputs.reshape(n_rows, -1)
