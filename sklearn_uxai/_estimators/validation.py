"""Checks the rows that users pass against the training columns."""

from collections.abc import Sized
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from sklearn_uxai._engine.engine import Engine
from sklearn_uxai._engine.executor import BatchSolver
from sklearn_uxai._engine.schema import InputLayout
from sklearn_uxai._tables import Table

# Scores are means over rows, for which a fixed sample of this size is precise enough.
# benchmarks/selection.py checks which candidates the scores select.
_SCORED_ROW_COUNT = 200


def conform_rows(
    estimator: BaseEstimator, X: Any, layout: InputLayout, training: Table, name: str
) -> Table:
    """Check the argument `name` against the `training` columns, and give it their container."""
    table = layout.as_table(X, name)
    if table.names != training.names or table.shape[1] != training.shape[1]:
        try:  # scikit-learn names the difference, or warns that the names are missing
            validate_data(estimator, table.native, reset=False, skip_check_array=True)
            if table.names and training.names and table.names != training.names:
                raise ValueError(
                    f"The columns of {name} are {table.names}, but were {training.names} in fit."
                )
        except ValueError as error:
            error.add_note(f"This concerns the columns of {name}.")
            raise
    return training.convert_table(table)


def validate_rows(estimator: BaseEstimator, engine: Engine[BatchSolver], X: Any) -> Table:
    """Return `X` in the container of the rows with which `estimator` was fitted."""
    layout = engine.state.schema.layout
    background_rows = engine.state.background.rows
    if layout.vectorizer is None and sparse.issparse(X) != sparse.issparse(background_rows.native):
        engine.member_set.check_sparsity(X, background_rows.native, "X")
    return conform_rows(estimator, X, layout, background_rows, "X")


def is_empty(estimator: BaseEstimator, X: Any) -> bool:
    """Return whether `X` has no rows. If so, check its columns as `validate_rows` would."""
    shape = getattr(X, "shape", None) or (len(X) if isinstance(X, Sized) else None,)
    if not isinstance(shape[0], int) or shape[0]:
        return False
    if len(shape) == 2:
        validate_data(estimator, X, reset=False, skip_check_array=True)
    return True


def sample_rows_to_score(estimator: BaseEstimator, engine: Engine[BatchSolver], X: Any) -> Table:
    """Return the fixed sample of `X` on which explanations are scored."""
    engine.check_target()
    rows = validate_rows(estimator, engine, X)
    return rows.take(np.random.default_rng(0).permutation(len(rows))[:_SCORED_ROW_COUNT])
