"""Selects a given number of equally weighted rows that represent the training set.

benchmarks/background.py measures the error that results from the constants here, for 100 rows.
tests/game/test_background.py checks it against random rows, and for larger backgrounds.
"""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._background.base import Background
from sklearn_uxai._tables import Table
from sklearn_uxai._tables.arrays import SparseTable
from sklearn_uxai._tables.profile import ColumnProfile
from sklearn_uxai._typing import Floats, Indices, Mask

# The target means come from this many reference rows, which bounds the cost on a large table.
_BASE_REFERENCE_ROWS = 30_000
# A large background gets more of them, so that the target's error stays below the background's.
_REFERENCE_ROWS_PER_ROW = 30
# Each candidate row costs a prediction, and is scored in every swap.
_BASE_CANDIDATES = 4_000
# A large background gets more candidates, so that each swap still has a choice.
_CANDIDATES_PER_ROW = 4
# Bounds the number of balancing variables on a wide table.
_MAX_COLUMNS = 64
# Bounds the number of balancing variables for many classes, since each has its own effects.
_MAX_OUTPUTS = 10
# Bounds the number of indicators of a categorical column, whose most frequent levels come first.
_MAX_LEVELS = 40
# A numeric column's distribution is matched at this many quantiles, each a balancing variable.
_N_QUANTILES = 16
# Above this frequency of its mode, a column's quantiles resolve too few of its other values.
_MAX_MODE_FRACTION = 0.25
# Each pass tries one swap for every selected row, so the time is proportional to this.
_N_PASSES = 3
# A larger selection is partitioned, because the time to balance it is quadratic in its size.
_MAX_UNPARTITIONED_ROWS = 1_000
# Each partition selects this many rows from separate candidates, which makes the time linear.
_ROWS_PER_PARTITION = 100


def select_representative_rows(
    training: Background,
    profile: ColumnProfile,
    row_count: int,
    rng: np.random.Generator,
    predict: Callable[[Table], Floats],
) -> Table:
    """Select `row_count` rows whose columns and predictions are distributed as in `training`."""
    table = training.rows
    order = rng.permutation(len(table))
    n_reference_rows = max(_BASE_REFERENCE_ROWS, _REFERENCE_ROWS_PER_ROW * row_count)
    if np.ptp(training.weights):
        quantiles = (np.arange(n_reference_rows) + 0.5) / n_reference_rows
        order = rng.permutation(training.draw_indices(quantiles, order))
    reference = table.take(order[:n_reference_rows])
    candidates = reference.take(slice(max(_BASE_CANDIDATES, _CANDIDATES_PER_ROW * row_count)))
    outputs = predict(candidates)
    outputs = outputs[:, 1:] if outputs.shape[1] == 2 else outputs[:, :_MAX_OUTPUTS]
    outputs = outputs - outputs.mean(axis=0)
    column_indicators = [
        _create_centered_indicators(
            profile.encode_column(reference, j), len(candidates), is_categorical=j in profile.levels
        )
        for j in select_correlated_columns(candidates, profile, outputs, _MAX_COLUMNS)
    ]
    variables = (
        _create_balancing_variables(column_indicators, outputs)
        if outputs.std() > 0
        else column_indicators
    )
    balancing_variables = np.ascontiguousarray(np.concatenate(variables, dtype=np.float32).T)
    selected_indices = _select_balanced_rows(balancing_variables, row_count)
    return table.take(np.sort(order[selected_indices]))


def select_correlated_columns(
    table: Table, profile: ColumnProfile, outputs: Floats, max_columns: int
) -> Indices:
    """Return the `max_columns` columns that are most correlated with the centered `outputs`."""
    if table.shape[1] <= max_columns:
        return np.arange(table.shape[1])
    if isinstance(table, SparseTable):
        codes = table.native.astype(np.float64)
        scales = np.sqrt(np.ravel(codes.power(2).sum(axis=0)))
    else:
        codes = np.nan_to_num(profile.encode_table(table), posinf=0, neginf=0)
        scales = codes.std(axis=0)
    association = np.linalg.norm(codes.T @ outputs, axis=1) / np.where(scales > 0, scales, np.inf)
    return np.sort(np.argsort(-association, kind="stable")[:max_columns])


def _create_balancing_variables(
    column_indicators: list[NDArray[np.float32]], outputs: Floats
) -> list[NDArray[np.floating]]:
    """Weight each column's indicators by its effect on `outputs`, and add the effects themselves.

    An additive fit gives each column's effect. Balancing the effects, and their products
    with the output, is a proxy for balancing the attributions.
    """
    design_matrix = np.concatenate(column_indicators, dtype=np.float64)
    coefficients = np.linalg.solve(
        design_matrix @ design_matrix.T + np.eye(len(design_matrix)), design_matrix @ outputs
    )
    boundaries = np.cumsum([len(indicators) for indicators in column_indicators[:-1]])
    effects = np.array(
        [
            column_coefficients.T @ indicators
            for column_coefficients, indicators in zip(
                np.split(coefficients, boundaries), column_indicators, strict=True
            )
        ]
    )
    effect_sizes = np.sqrt(np.square(effects).mean(axis=2).sum(axis=1))
    scale = np.linalg.norm(effect_sizes)
    if scale == 0:
        return list(column_indicators)
    products = effects * outputs.T / outputs.std()
    residuals = outputs.T - effects.sum(axis=0)
    # The factors of 2 and 1/2 are the relative weights of the groups of variables.
    return [
        *(
            indicators * np.sqrt(effect_size / effect_sizes.max())
            for indicators, effect_size in zip(column_indicators, effect_sizes, strict=True)
        ),
        *(2 * effects / scale),
        *((products - products.mean(axis=2, keepdims=True)) / scale),
        2 * (residuals - residuals.mean(axis=1, keepdims=True)) / scale,
        *(
            _create_centered_indicators(output, len(output), is_categorical=False) / 2
            for output in outputs.T
        ),
    ]


def _create_centered_indicators(
    values: Floats, n_rows: int, *, is_categorical: bool
) -> NDArray[np.float32]:
    """Return a column's indicators for its first `n_rows` rows, minus their means over all rows."""
    indicators = np.array(list(_iter_indicators(values, is_categorical)))
    return (indicators[:, :n_rows] - indicators.mean(axis=1, keepdims=True)).astype(np.float32)


def _iter_indicators(values: Floats, is_categorical: bool) -> Iterator[Mask]:
    """Yield the indicator of missing values, then those of levels or of exceeding quantiles."""
    is_missing = np.isnan(values)
    yield is_missing
    levels, counts = np.unique(values[~is_missing], return_counts=True)
    if is_categorical:
        yield from (values == level for level in levels[:_MAX_LEVELS])
    elif len(levels) > 1:
        probabilities = (np.arange(_N_QUANTILES) + 0.5) / _N_QUANTILES
        thresholds = [levels[np.searchsorted(np.cumsum(counts), probabilities * counts.sum())]]
        # Isolate a dominant value, such as zero, and add quantiles of the remaining values.
        if counts.max() > _MAX_MODE_FRACTION * counts.sum():
            mode_index = counts.argmax()
            thresholds.append(levels[[mode_index, mode_index - 1]])
            counts[mode_index] = 0
            indices = np.searchsorted(np.cumsum(counts), probabilities[::2] * counts.sum())
            thresholds.append(levels[indices])
        yield from (values > threshold for threshold in np.unique(np.concatenate(thresholds)))


def _select_balanced_rows(balancing_variables: NDArray[np.float32], row_count: int) -> Indices:
    """Swap rows greedily, to bring the sum of their centered `balancing_variables` near zero."""
    n_partitions = 1 if row_count <= _MAX_UNPARTITIONED_ROWS else row_count // _ROWS_PER_PARTITION
    partitions = np.array_split(balancing_variables, n_partitions)
    # The indices of the selected rows within each partition, which start as its first rows.
    selections = [np.arange(len(x)) for x in np.array_split(np.arange(row_count), n_partitions)]
    imbalance = sum(
        variables[selected_indices].sum(axis=0)
        for variables, selected_indices in zip(partitions, selections, strict=True)
    )
    for _ in range(_N_PASSES):
        for variables, selected_indices in zip(partitions, selections, strict=True):
            half_squared_norms = np.einsum("ij,ij->i", variables, variables) / 2
            for i in range(len(selected_indices)):
                imbalance -= variables[selected_indices[i]]
                costs = variables @ imbalance + half_squared_norms
                costs[np.delete(selected_indices, i)] = np.inf
                selected_indices[i] = costs.argmin()
                imbalance += variables[selected_indices[i]]
    partition_rows = np.array_split(np.arange(len(balancing_variables)), n_partitions)
    return np.concatenate(
        [
            rows[selected_indices]
            for rows, selected_indices in zip(partition_rows, selections, strict=True)
        ]
    )
