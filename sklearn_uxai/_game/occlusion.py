"""The values of coalitions under a user's prediction function."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sklearn_uxai._background.base import FixedBackground
from sklearn_uxai._game.batch import CoalitionGetter, compute_coalition_values
from sklearn_uxai._statistics.quality import ValueFunction
from sklearn_uxai._tables import as_table
from sklearn_uxai._typing import Floats, Indices

# Bounds the masked rows in one call of `predict`, at 8 MB of floats.
_ENTRIES_PER_CALL = 2**20


def create_value_function(
    predict: Callable[[Any], ArrayLike], X: Any, background: Any, shape: tuple[int, ...]
) -> ValueFunction:
    """Return the value function of `X`, after checking it against the attributions' `shape`."""
    rows = as_table(X)
    background_rows = as_table(background, "background")
    if rows.shape != shape or background_rows.shape[1] != shape[1]:
        raise ValueError(
            f"values has shape {shape}, which must be that of X, {rows.shape}, and have the "
            f"columns of background, {background_rows.shape}."
        )
    if rows.names and background_rows.names and rows.names != background_rows.names:
        raise ValueError(
            "X and background must have the same columns in the same order, but X has "
            f"{rows.names} and background has {background_rows.names}."
        )
    if rows.names and not background_rows.names:
        background_rows = rows.convert_table(background_rows)
    sources = background_rows.convert_table(rows).stack_rows(background_rows)
    columns = np.arange(shape[1])

    def evaluate_masked_rows(
        row_indices: Indices, background_indices: Indices, get_coalitions: CoalitionGetter
    ) -> Floats:
        outputs = np.empty(len(row_indices))
        chunk_size = max(1, _ENTRIES_PER_CALL // shape[1])
        for start in range(0, len(row_indices), chunk_size):
            chunk = slice(start, start + chunk_size)
            chunk_rows = row_indices[chunk]
            masked_rows = sources.build_masked_rows(
                chunk_rows, len(rows) + background_indices[chunk], get_coalitions(chunk), columns
            )
            predictions = np.asarray(predict(masked_rows))
            if predictions.size != len(chunk_rows) or not np.isfinite(predictions).all():
                raise ValueError(
                    "predict must return one finite number for each row, such as one column of "
                    f"predict_proba, but returned shape {predictions.shape} for "
                    f"{len(chunk_rows)} rows."
                )
            outputs[chunk] = predictions.ravel()
        return outputs

    return partial(compute_coalition_values, evaluate_masked_rows, FixedBackground(background_rows))
